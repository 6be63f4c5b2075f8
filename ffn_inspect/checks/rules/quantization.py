"""Rules that set the FFN tensors against the declared quantization."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT, Quantization, Weight
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.ignore_lists import Patterns
from ffn_inspect.checks.places import names_of, numbered, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.detect.catalog.special_cases import is_kept_in_float32
from ffn_inspect.detect.config import lookup, part_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import is_plain_cast, layout_of, layouts_written_by
from ffn_inspect.layouts.fp8 import FP8

_AGAIN = "quantize or export the model again"
_SIMULATING = ("initialized", "calibration", "frozen")  # compressed-tensors keeps the weights as floats in these
_GOING_BY_TENSORS = ("mlx", "torchao", "hqq", "quanto")  # their loaders take a weight as it is stored


def _quantized(context: Context) -> list[Weight]:
    return [weight for weight in context.gaps.seen_weights if weight.layout and not weight.has_unknown_packing]


def _experts_without(context: Context, weight: Weight, role: str) -> set[int]:
    companions = [stored for stored, own in zip(weight.companions, weight.roles, strict=True) if own == role]
    if sum(stored.count for stored in companions) >= weight.count:
        return set()
    ids = context.checkpoint.expert_ids
    return set(ids(weight)).difference(*map(ids, companions))


@rule("FFN401", "error", "ffns")
def broken_scales(context: Context) -> Outcomes:
    """A quantized FFN weight lacks its scales or zero points, or their shape does not fit its blocks."""
    faulty = [weight for weight in _quantized(context) if weight.fault]
    if context.gaps.has_unknown_losses:
        faulty = [weight for weight in faulty if not weight.lacks]
        yield Skip("scales may lie in a file that was not read", partly=True)
    for weights in by_key(faulty, lambda weight: weight.lacks).values():
        first, names = weights[0], names_of(weights)
        alike = names_of(weight for weight in weights if weight.fault == first.fault)
        experts: set[int] = set()
        for weight in weights:
            experts.update(*(_experts_without(context, weight, role) for role in weight.roles if role != "input_scale"))
        message = f"{where(alike, 3)} {first.fault}"
        if experts:
            message += f": {numbered('expert', experts)}"
        if others := [name for name in names if name not in alike]:
            message += f"; likewise {where(others)}"
        yield Finding(message, _AGAIN, tensors=names, experts=tuple(sorted(experts)))


def _groups(scheme: Quantization) -> list[dict[str, Any]]:
    return [group for group in part_of(scheme.raw, ("config_groups",)).values() if isinstance(group, dict)]


def _has_static_inputs(scheme: Quantization) -> bool:
    if "activation_scheme" in scheme.raw:
        return bool(scheme.raw["activation_scheme"] == "static")
    dynamic = [lookup(group, "input_activations.dynamic") for group in _groups(scheme)]
    return bool(dynamic) and all(value in (False, "local") for value in dynamic)


@rule("FFN402", "error", "layers")
def missing_input_scale(context: Context) -> Outcomes:
    """Activations are quantized with stored scales, but some weights have none. Experts that calibration never
    reached are the usual cause, and give NaN only on the prompts that reach them."""
    scheme = context.checkpoint.quantization
    weights = [weight for weight in _quantized(context) if len(weight.shape) == 2]
    # Even where the config is silent, experts of one matrix are treated alike.
    layouts = {weight.layout for weight in weights if weight.per_expert and weight.companion("input_scale")}
    is_static = scheme is not None and _has_static_inputs(scheme)
    needing = [w for w in weights if is_static or (w.layout in layouts and w.companion("input_scale"))]
    without = {weight: _experts_without(context, weight, "input_scale") for weight in needing}
    if names := names_of(weight for weight in needing if without[weight] or not weight.companion("input_scale")):
        experts = tuple(sorted(set().union(*without.values())))
        message = f"{where(names, 3)} has no input scale" + (f" in {numbered('expert', experts)}" if experts else "")
        yield Finding(message, "calibrate again, with every expert reached", tensors=names, experts=experts)


@rule("FFN403", "note", "config")
def weight_only(context: Context) -> Outcomes:
    """The scheme quantizes no activations, so it rightly stores no input scales. An engine must not expect any."""
    if not (scheme := context.checkpoint.quantization):
        return
    groups, weights = _groups(scheme), [] if context.gaps.has_unknown_losses else _quantized(context)
    is_usually_static = not groups and scheme.method == "modelopt" and scheme.format in ("nvfp4", "fp8")
    if groups and all(group.get("input_activations") is None for group in groups):
        message = "the quantization is weight-only: input_activations is null"
        yield Finding(message, file=scheme.file, keys=(scheme.key,))
    elif is_usually_static and weights and not any(weight.companion("input_scale") for weight in weights):
        message = f"no FFN weight has an input scale, so this {scheme.title} checkpoint can only run weight-only"
        yield _against(scheme, message, "calibrate it, if activations are to be quantized")


def _modules(context: Context, weights: Iterable[Weight]) -> Iterator[tuple[Weight, str]]:
    """Each weight with the name of its module; a per-expert weight, with that of its first expert."""
    variants = Counter(weight.name for weight in context.ffn_weights)
    for weight in weights:
        first = min(context.checkpoint.expert_ids(weight), default=0) if variants[weight.name] > 1 else 0
        yield weight, weight.name.removesuffix(".weight").replace(EXPERT, str(first))


def _ignored(scheme: Quantization) -> Patterns:
    dynamic = part_of(scheme.raw, ("dynamic",))
    left_out = [f"re:{key.removeprefix('-:')}" for key in dynamic if key.startswith("-:")]
    return Patterns([*scheme.ignore, *left_out], scheme.method)


def _targets(scheme: Quantization) -> Patterns | None:
    """The modules that the scheme is limited to, if it is limited."""
    if layers := part_of(scheme.raw, ("quantized_layers",)):
        return Patterns(layers, scheme.method)
    lists = [group.get("targets") for group in _groups(scheme)]
    within = scheme.raw.get("modules_in_block_to_quantize")
    if isinstance(within, list):
        lists += within
    targets = [name for names in lists if isinstance(names, list) for name in names if isinstance(name, str)]
    return Patterns(targets, scheme.method) if targets and "Linear" not in targets else None


def _left_out(patterns: Patterns, partly: bool = False) -> Skip | None:
    """Loaders would apply a costly pattern, so without it there is no verdict."""
    if costly := next(iter(patterns.matcher.costly), None):
        return Skip(f"the pattern {costly:.60} is too costly to match", partly, decisive=True)
    if invalid := patterns.matcher.invalid:
        return Skip(f"the pattern {invalid[0]:.60} is invalid", partly)
    return None


def _is_covered(scheme: Quantization, ffn: LayerFfn, weight: Weight) -> bool:
    """Whether the method's loader expects such a weight quantized, unless it is told otherwise."""
    if scheme.method == "mxfp4":
        return ffn.role == "routed_experts"
    if scheme.method in ("gptq", "bitsandbytes"):
        is_expected = len(weight.shape) == 2 or (scheme.method == "bitsandbytes" and ffn.role == "routed_experts")
        return is_expected and ffn.tower == "text" and not ffn.mtp
    if scheme.method == "compressed-tensors" and not scheme.settings:  # it only transforms or prunes
        return False
    is_simulated = scheme.format == "dense" or scheme.raw.get("quantization_status") in _SIMULATING
    return scheme.method not in _GOING_BY_TENSORS and not (is_simulated and weight.companions)


@rule("FFN404", "error", "config", "ffns")
def not_quantized(context: Context) -> Outcomes:
    """The scheme covers an FFN matrix that is stored unquantized, and no entry of the ignore list names it. It is a
    note in vision and audio towers, which most engines leave alone, and for experts that bitsandbytes passed over."""
    if not (scheme := context.checkpoint.quantization):
        return
    if not layouts_written_by(scheme.method):
        yield Skip(f"it is not known what {scheme.method} leaves unquantized")
        return
    owners = {weight: ffn for ffn in context.ffns for p in ffn.projections.values() for weight in p.matrices}
    plain = [w for w in owners if not w.layout and not is_kept_in_float32(w) and _is_covered(scheme, owners[w], w)]
    if not plain:
        return
    ignored, targets = _ignored(scheme), _targets(scheme)
    unnamed = [(weight, module) for weight, module in _modules(context, plain) if not ignored.may_name(module)]
    wrong = [weight for weight, module in unnamed if targets is None or targets.may_name(module)]
    doubt = _left_out(ignored) or (targets and _left_out(targets))
    if unnamed and doubt:
        yield doubt
        return
    share = sum(w.elements for w in owners if w.layout) / max(1, sum(w.elements for w in owners))
    routed = {weight for weight, ffn in owners.items() if ffn.role == "routed_experts"}
    passed_over: set[Weight] = set()
    if scheme.method == "bitsandbytes":  # it takes only linear layers, and transformers stacks the experts as it loads
        passed_over = {w for w in routed if not w.per_expert} if any(w.layout for w in routed) else routed
    for is_fault, weights in by_key(wrong, lambda w: owners[w].tower == "text" and w not in passed_over).items():
        modules = where(owners[weight].path for weight in weights)
        dtype = some(weight.values.dtype for weight in weights)
        message = f"{modules} is {dtype}, but {scheme.file} declares {scheme.title} and does not ignore it"
        if is_fault:
            message += f"; {math.floor(100 * share)}% of the FFN weights are quantized"
        finding = _against(scheme, message, f"add {modules} to the ignore list, or {_AGAIN}", names_of(weights))
        yield replace(finding, expected=scheme.title, found=dtype, severity=None if is_fault else "note")


def _against(scheme: Quantization, message: str, hint: str | None, tensors: Iterable[str] = ()) -> Finding:
    return Finding(message, hint, file=scheme.file, tensors=tuple(tensors), keys=(scheme.key,))


def _entries(context: Context, scheme: Quantization, entry_for: Callable[[str], str | None]) -> dict[str, str]:
    """The quantized weights for whose module there is an entry, and that entry."""
    if scheme.format == "mixed_precision":  # a second scheme, laid over the first, ignores what that one quantized
        return {}
    modules = _modules(context, _quantized(context))
    return {weight.name: entry for weight, module in modules if (entry := entry_for(module))}


@rule("FFN405", "error", "config", "ffns")
def quantized_but_ignored(context: Context) -> Outcomes:
    """The ignore list names a module that is stored quantized, so loaders take its codes for plain weights."""
    if scheme := context.checkpoint.quantization:
        ignored = _ignored(scheme)
        if wrong := _entries(context, scheme, ignored.surely_naming):
            message = f"{where(wrong, 3)} is quantized, but the ignore list has {some(wrong.values())}"
            yield _against(scheme, message, "remove the entry", wrong)
        if doubt := _left_out(ignored, partly=True):
            yield doubt


@rule("FFN406", "note", "config", "ffns")
def ignore_prefix(context: Context) -> Outcomes:
    """An entry of the ignore list, such as the router's `mlp.gate`, is the beginning of a quantized module's name.
    That is valid, but loaders that match by prefix leave `mlp.gate_proj` out too."""
    scheme = context.checkpoint.quantization
    found = _entries(context, scheme, _ignored(scheme).beginning) if scheme else {}
    if scheme and found:
        message = f"the ignore entry {some(found.values())} is valid, but as a prefix it also matches {where(found)}"
        yield _against(scheme, message, hint=None, tensors=found)


@rule("FFN407", "warning", "config", "ffns")
def scale_name(context: Context) -> Outcomes:
    """Block FP8 scales are called `weight_scale`, where loaders of `quant_method: fp8` look for `weight_scale_inv`."""
    scheme = context.checkpoint.quantization
    if scheme and scheme.method == "fp8" and scheme.raw.get("weight_block_size"):
        scales = [weight.companion("scale") for weight in _quantized(context) if layout_of(weight) is FP8]
        if names := tuple(scale.name for scale in scales if scale and scale.name.endswith(".weight_scale")):
            message = f"{where(names, 3)}: block FP8 loaders look for the suffix weight_scale_inv"
            yield Finding(message, "rename them", tensors=names, expected="weight_scale_inv", found="weight_scale")


@rule("FFN408", "error", "config", "ffns")
def scheme_mismatch(context: Context) -> Outcomes:
    """FFN weights are quantized in another layout or bit width than the config declares. Or the config declares no
    quantization, but weights are quantized or have scales beside them."""
    scheme = context.checkpoint.quantization
    if not scheme:
        # The writer of a packing that has a name keeps its scheme elsewhere.
        weights = [w for w in context.gaps.seen_weights if not is_plain_cast(w) and not w.packing]
        weights = [weight for weight in weights if layout_of(weight).needs_scheme]
        if weights := [weight for weight in weights if weight.layout or weight.companions]:
            names = names_of(weights)
            found = some(w.layout if w.layout and not w.has_unknown_packing else w.values.dtype for w in weights)
            stored = f"{found} with scales" if weights[0].companions else found
            message = f"{where(names, 3)} is {stored}, but the config declares no quantization"
            hint = "restore quantization_config, or dequantize the weights and drop their scales"
            yield Finding(message, hint, tensors=names, keys=("quantization_config",), found=found)
    elif layouts := layouts_written_by(scheme.method):
        widths = {setting.bits for setting in scheme.settings} if scheme.method in ("gptq", "awq") else set()
        weights = [w for w in _quantized(context) if w.layout not in layouts or (widths and w.bits not in widths)]
        if names := names_of(weights):
            found = some(f"{weight.bits}-bit {weight.layout}" for weight in weights)
            expected = some(f"{bits}-bit " for bits in widths) + scheme.title
            message = f"{where(names, 3)} is {found}, but {scheme.file} declares {expected}"
            yield replace(_against(scheme, message, "correct the config", names), expected=expected, found=found)


@rule("FFN409", "error", "ffns")
def unreadable_packing(context: Context) -> Outcomes:
    """FFN weights are packed in a way that ffn-inspect cannot read. That proves no fault, so it is never a finding:
    the rule is skipped, and the exit code is 2. Ignore it to let the other rules decide."""
    if weights := context.gaps.unreadable_weights:
        fault = weights[0].fault or "is packed in a layout that is not known"
        yield Skip(f"{where(names_of(weights))} {fault}", decisive=True)
