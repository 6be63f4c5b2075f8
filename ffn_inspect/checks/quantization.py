"""Rules that set the FFN tensors against the declared quantization."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ffn_inspect.checkpoint import EXPERT, Quantization, Weight
from ffn_inspect.checks.findings import Finding, Severity, Skip
from ffn_inspect.checks.ignore_lists import Patterns
from ffn_inspect.checks.places import experts_named, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.subject import Subject
from ffn_inspect.checks.tensors import is_kept_in_float32
from ffn_inspect.detect.config import lookup, part_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import layouts_written_by

_AGAIN = "quantize or export the model again"


def _names(weights: Sequence[Weight]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(weight.name for weight in weights))


def _quantized(subject: Subject) -> list[Weight]:
    return [weight for weight in subject.seen_weights if weight.layout not in (None, "unknown")]


def _title(scheme: Quantization) -> str:
    return f"{scheme.method} ({scheme.format})" if scheme.format else scheme.method


def _experts_without(subject: Subject, weight: Weight, role: str) -> set[int]:
    companions = [stored for stored, own in zip(weight.companions, weight.roles, strict=True) if own == role]
    if sum(stored.count for stored in companions) >= weight.count:
        return set()
    ids = subject.checkpoint.expert_ids
    return set(ids(weight)).difference(*map(ids, companions))


@rule("FFN401", "error", "ffns")
def broken_scales(subject: Subject) -> Outcomes:
    """A quantized FFN weight lacks its scales or zero points, or theirs is not the shape that its blocks need."""
    faulty = [weight for weight in _quantized(subject) if weight.fault]
    if subject.has_unknown_losses:
        faulty = [weight for weight in faulty if not weight.lacks]
        yield Skip("scales may lie in a file that was not read", partly=True)
    for weights in by_key(faulty, lambda weight: weight.lacks).values():
        first, names = weights[0], _names(weights)
        alike = [weight for weight in weights if weight.fault == first.fault]
        message = f"{where(_names(alike), 3)} {first.fault}"
        experts = {
            n for w in weights for role in set(w.roles) - {"input_scale"} for n in _experts_without(subject, w, role)
        }
        message += f": {experts_named(experts)}" if experts else ""
        message += f"; likewise {where(n for n in names if n not in _names(alike))}" * (len(_names(alike)) < len(names))
        yield Finding(message, _AGAIN, None, names, tuple(sorted(experts)))


def _groups(scheme: Quantization) -> list[dict[str, Any]]:
    return [group for group in part_of(scheme.raw, ("config_groups",)).values() if isinstance(group, dict)]


def _has_static_inputs(scheme: Quantization) -> bool:
    if "activation_scheme" in scheme.raw:
        return bool(scheme.raw["activation_scheme"] == "static")
    dynamic = [lookup(group, "input_activations.dynamic") for group in _groups(scheme)]
    return bool(dynamic) and all(value in (False, "local") for value in dynamic)


@rule("FFN402", "error", "layers")
def missing_input_scale(subject: Subject) -> Outcomes:
    """Activations are quantized with stored scales, but some weights have none. Experts that calibration never
    reached are the usual cause, and give NaN only on the prompts that reach them."""
    scheme = subject.checkpoint.quantization
    weights = [weight for weight in _quantized(subject) if len(weight.shape) == 2]
    # Even where the config is silent, experts of one matrix are treated alike.
    layouts = {weight.layout for weight in weights if weight.per_expert and weight.companion("input_scale")}
    is_static = scheme is not None and _has_static_inputs(scheme)
    needing = [w for w in weights if is_static or (w.layout in layouts and w.companion("input_scale"))]
    lacking = {
        w: ids for w in needing if (ids := _experts_without(subject, w, "input_scale")) or "input_scale" not in w.roles
    }
    if lacking:
        names, experts = _names(list(lacking)), set().union(*lacking.values())
        message = f"{where(names, 3)} has no input scale" + (f" in {experts_named(experts)}" if experts else "")
        yield Finding(message, "calibrate again, with every expert reached", None, names, tuple(sorted(experts)))


@rule("FFN403", "note", "config")
def weight_only(subject: Subject) -> Outcomes:
    """The scheme quantizes no activations, so it rightly stores no input scales. An engine must not expect any."""
    if not (scheme := subject.checkpoint.quantization):
        return
    groups, weights = _groups(scheme), [] if subject.has_unknown_losses else _quantized(subject)
    is_usually_static = not groups and scheme.method == "modelopt" and scheme.format in ("nvfp4", "fp8")
    if groups and all(group.get("input_activations") is None for group in groups):
        message = "the quantization is weight-only: input_activations is null"
        yield Finding(message, file=scheme.file, keys=(scheme.key,))
    elif is_usually_static and weights and not any(weight.companion("input_scale") for weight in weights):
        message = f"no FFN weight has an input scale, so this {_title(scheme)} checkpoint can only run weight-only"
        yield Finding(message, "calibrate it, if activations are to be quantized", scheme.file, keys=(scheme.key,))


def _module(subject: Subject, weight: Weight, siblings: int = 1) -> str:
    """The name of a weight's module; of a per-expert weight, that of its first expert."""
    first = min(subject.checkpoint.expert_ids(weight), default=0) if siblings > 1 else 0
    return weight.name.removesuffix(".weight").replace(EXPERT, str(first))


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
    lists += within if isinstance(within, list) else []
    targets = [
        target for entries in lists if isinstance(entries, list) for target in entries if isinstance(target, str)
    ]
    return Patterns(targets, scheme.method) if targets and "Linear" not in targets else None


def _left_out(patterns: Patterns, partly: bool = False) -> Skip | None:
    """Loaders would apply a costly pattern, so without it there is no verdict."""
    if costly := next(iter(patterns.matcher.costly), None):
        return Skip(f"the pattern {costly:.60} is too costly to match", partly, decisive=True)
    if invalid := patterns.matcher.invalid:
        return Skip(f"the pattern {invalid[0]:.60} is invalid", partly)
    return None


def _is_covered(scheme: Quantization, pair: LayerFfn, weight: Weight) -> bool:
    """Whether the method's loader expects such a weight quantized, unless it is told otherwise."""
    if scheme.method == "mxfp4":
        return pair.role == "routed_experts"
    if scheme.method in ("gptq", "bitsandbytes"):
        return len(weight.shape) == 2 and pair.tower == "text" and not pair.mtp
    if scheme.method == "compressed-tensors" and not scheme.settings:  # it only transforms or prunes
        return False
    is_simulated = scheme.format == "dense" or scheme.raw.get("quantization_status") in (
        "initialized",
        "calibration",
        "frozen",
    )
    # MLX goes by which weights have scales.
    return scheme.method != "mlx" and not (is_simulated and weight.companions)


@rule("FFN404", "error", "config", "ffns")
def not_quantized(subject: Subject) -> Outcomes:
    """The scheme covers an FFN matrix that is stored unquantized, and no entry of the ignore list names it. It is a
    note in vision and audio towers, which most engines leave alone, and for experts that bitsandbytes passed over."""
    if not (scheme := subject.checkpoint.quantization):
        return
    if not layouts_written_by(scheme.method):
        yield Skip(f"it is not known what {scheme.method} leaves unquantized")
        return
    pairs = {p.weight.name: pair for pair in subject.pairs for p in pair.projections.values()}
    by_name = by_key((weight for weight in subject.ffn_weights if weight.name in pairs), lambda weight: weight.name)
    plain = [
        (weight, _module(subject, weight, len(weights)))
        for name, weights in by_name.items()
        for weight in weights
        if weight.layout is None and not is_kept_in_float32(weight) and _is_covered(scheme, pairs[name], weight)
    ]
    if not plain:
        return
    ignored = _ignored(scheme)
    plain = [(weight, module) for weight, module in plain if not ignored.may_name(module)]
    targets = _targets(scheme)
    wrong = [weight for weight, module in plain if targets is None or targets.may_name(module)]
    if plain and (doubt := _left_out(ignored) or (targets and _left_out(targets))):
        yield doubt
        return
    matrices = [weight for weights in by_name.values() for weight in weights]
    share = sum(w.elements for w in matrices if w.layout) / max(1, sum(w.elements for w in matrices))
    # transformers stacks the experts as it loads them, and bitsandbytes takes only linear layers.
    routed = [weight for weight in matrices if pairs[weight.name].role == "routed_experts"]
    is_passed_over = scheme.method == "bitsandbytes" and not any(weight.layout for weight in routed)
    excused = {weight.name for weight in routed if is_passed_over}
    for is_fault, weights in by_key(wrong, lambda w: pairs[w.name].tower == "text" and w.name not in excused).items():
        modules = where(pairs[weight.name].path for weight in weights)
        dtype = some(weight.values.dtype for weight in weights)
        message = f"{modules} is {dtype}, but {scheme.file} declares {_title(scheme)} and does not ignore it"
        message += f"; {math.floor(100 * share)}% of the FFN weights are quantized" * is_fault
        hint = f"add {modules} to the ignore list, or {_AGAIN}"
        severity: Severity | None = None if is_fault else "note"
        yield Finding(message, hint, scheme.file, _names(weights), (), (scheme.key,), _title(scheme), dtype, severity)


def _entries(subject: Subject, scheme: Quantization, entry_for: Callable[[str], str | None]) -> dict[str, str]:
    """The quantized weights for whose module there is an entry, and that entry."""
    if scheme.format == "mixed_precision":  # a second scheme, laid over the first, ignores what that one quantized
        return {}
    by_name = by_key(subject.seen_weights, lambda weight: weight.name)
    modules = [(weight.name, _module(subject, weight, len(by_name[weight.name]))) for weight in _quantized(subject)]
    return {name: entry for name, module in modules if (entry := entry_for(module))}


@rule("FFN405", "error", "config", "ffns")
def quantized_but_ignored(subject: Subject) -> Outcomes:
    """The ignore list names a module that is stored quantized, so loaders take its codes for plain weights."""
    if scheme := subject.checkpoint.quantization:
        ignored = _ignored(scheme)
        if wrong := _entries(subject, scheme, ignored.surely_naming):
            message = f"{where(wrong, 3)} is quantized, but the ignore list has {some(wrong.values())}"
            yield Finding(message, "remove the entry", scheme.file, tuple(wrong), keys=(scheme.key,))
        if doubt := _left_out(ignored, partly=True):
            yield doubt


@rule("FFN406", "note", "config", "ffns")
def ignore_prefix(subject: Subject) -> Outcomes:
    """An entry of the ignore list, such as the router's `mlp.gate`, is the beginning of a quantized module's name.
    That is valid, but loaders that match by prefix leave `mlp.gate_proj` out too."""
    scheme = subject.checkpoint.quantization
    found = _entries(subject, scheme, _ignored(scheme).beginning) if scheme else {}
    if scheme and found:
        message = f"the ignore entry {some(found.values())} is valid, but as a prefix it also matches {where(found)}"
        yield Finding(message, None, scheme.file, tuple(found), keys=(scheme.key,))


@rule("FFN407", "warning", "config", "ffns")
def scale_name(subject: Subject) -> Outcomes:
    """Block FP8 scales are called `weight_scale`, where loaders of `quant_method: fp8` look for `weight_scale_inv`."""
    scheme = subject.checkpoint.quantization
    if scheme and scheme.method == "fp8" and scheme.raw.get("weight_block_size"):
        scales = [weight.companion("scale") for weight in _quantized(subject) if weight.layout == "fp8"]
        if names := tuple(scale.name for scale in scales if scale and scale.name.endswith(".weight_scale")):
            message = f"{where(names, 3)}: block FP8 loaders look for the suffix weight_scale_inv"
            yield Finding(message, "rename them", None, names, expected="weight_scale_inv", found="weight_scale")


@rule("FFN408", "error", "config", "ffns")
def scheme_mismatch(subject: Subject) -> Outcomes:
    """FFN weights are quantized in another layout or bit width than the config declares, or it declares none. Scales
    beside an unquantized weight, with no scheme declared, count too."""
    scheme = subject.checkpoint.quantization
    if not scheme:
        # FP8 without scales is a plain cast, which needs no scheme.
        weights = [w for w in subject.seen_weights if w.companions or w.layout not in (None, "fp8")]
        weights = [weight for weight in weights if not weight.packing]  # its writer keeps the scheme elsewhere
        if weights:
            found = some(w.layout if w.layout and w.layout != "unknown" else w.values.dtype for w in weights)
            scales = " with scales" * bool(weights[0].companions)
            message = f"{where(_names(weights), 3)} is {found}{scales}, but the config declares no quantization"
            hint = "restore quantization_config, or dequantize the weights and drop their scales"
            yield Finding(message, hint, None, _names(weights), keys=("quantization_config",), found=found)
    elif layouts := layouts_written_by(scheme.method):
        widths = {setting.bits for setting in scheme.settings} if scheme.method in ("gptq", "awq") else set()
        weights = [w for w in _quantized(subject) if w.layout not in layouts or (widths and w.bits not in widths)]
        if weights:
            found = some(f"{weight.bits}-bit {weight.layout}" for weight in weights)
            expected = some(f"{bits}-bit " for bits in widths) + _title(scheme)
            message = f"{where(_names(weights), 3)} is {found}, but {scheme.file} declares {expected}"
            yield Finding(
                message, "correct the config", scheme.file, _names(weights), (), (scheme.key,), expected, found
            )


@rule("FFN409", "error", "ffns")
def unreadable_packing(subject: Subject) -> Outcomes:
    """FFN weights are packed in a way that ffn-inspect cannot read. That proves no fault, so it is never a finding:
    the rule is skipped, and the exit code is 2. Ignore it to let the other rules decide."""
    if weights := subject.unreadable_weights:
        fault = weights[0].fault or "is packed in a layout that is not known"
        yield Skip(f"{where(_names(weights))} {fault}", decisive=True)
