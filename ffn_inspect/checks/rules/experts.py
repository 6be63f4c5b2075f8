"""Rules about which experts there are, and their routers."""

import math
from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import lies_in, numbered, paths, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.rules.keys import expert_counts
from ffn_inspect.checks.rules.mismatches import against, not_declared
from ffn_inspect.detect.catalog.loading import loading_for
from ffn_inspect.detect.catalog.special_cases import idle_experts, spare_router_rows
from ffn_inspect.detect.config import part_of
from ffn_inspect.detect.evidence import SURE, Origin
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_MOST_LISTED = 100_000  # a config can declare billions of experts


class _Census(Struct, frozen=True):
    """The experts of one layer, against those that it should have."""

    whole: int  # how many have all of their tensors
    missing: tuple[int, ...]
    surplus: tuple[int, ...]


def expert_layout(ffn: LayerFfn) -> str:
    return "one tensor each" if ffn.down.weight.per_expert else "stacked"


@rule("FFN222", "note", "ffns")
def mixed_expert_layout(context: Context) -> Outcomes:
    """Some layers stack their experts in one tensor, and others store them one by one. Not every loader takes both."""
    if len(layouts := by_key(context.routed_ffns, expert_layout)) > 1:
        parts = (f"{layout} in {where(paths(ffns))}" for layout, ffns in layouts.items())
        rarest = min(layouts.values(), key=len)
        yield Finding(f"experts are stored {' and '.join(parts)}", tensors=paths(rarest))


@rule("FFN223", "error", "layers")
def expert_mismatch(context: Context) -> Outcomes:
    """The stored experts are not numbered from 0 up to the config's count: there are too many, or some lack one or all
    of their tensors. Where the config gives no count, the numbering must have no gaps."""
    by_name = by_key(context.ffn_weights, lambda weight: weight.name)
    faults: dict[tuple[Origin, int], dict[_Census, list[LayerFfn]]] = defaultdict(lambda: defaultdict(list))
    unknown = []
    for ffn in {ffn.path: ffn for ffn in context.routed_ffns}.values():
        weights = [weight for p in ffn.projections.values() for weight in (p.weight, p.bias) if weight]
        stored = [_ids(context, ffn, by_name[weight.name]) for weight in weights]
        whole, anywhere = set.intersection(*stored), set.union(*stored)
        count, origin = _declared_count(context, ffn)
        if count is None:
            unknown.append(ffn)
            count, origin = _evident_count(ffn, anywhere)
        missing = tuple(number for number in range(min(count, _MOST_LISTED)) if number not in whole)
        idle = range(count, count + idle_experts(part_of(context.config, ffn.scope)))
        surplus = tuple(sorted(n for n in anywhere if n >= count and (n in whole or n not in idle)))
        if missing or surplus:
            faults[origin, count][_Census(len(whole), missing, surplus)].append(ffn)
    for (origin, count), by_census in faults.items():
        parts = (_described(census, ffns) for census, ffns in by_census.items())
        message = f"{some(parts, between='; ')}; there should be {count:,}, by {origin.text}"
        places = paths(ffn for ffns in by_census.values() for ffn in ffns)
        experts = {number for census in by_census for number in (*census.missing, *census.surplus)}
        finding = against(origin, message, places, expected=count, found=next(iter(by_census)).whole)
        yield replace(finding, experts=tuple(sorted(experts)))
    if context.checkpoint.format != "gguf":  # whose metadata has a rule of its own
        yield from not_declared(unknown, "expert count")


def _described(census: _Census, ffns: list[LayerFfn]) -> str:
    text = f"{where(paths(ffns))} holds {counted(census.whole, 'expert')}"
    if ffns[0].down.weight.per_expert and census.missing:
        text += f", with {numbered('expert', census.missing)} missing or incomplete"
    if ffns[0].down.weight.per_expert and census.surplus:
        text += f", with {numbered('expert', census.surplus)} too many"
    return text


def _ids(context: Context, ffn: LayerFfn, weights: list[Weight]) -> set[int]:
    if not weights[0].per_expert:
        return set(range(min(ffn.experts or 0, _MOST_LISTED + 1)))
    return {number for weight in weights for number in context.checkpoint.expert_ids(weight)}


def _declared_count(context: Context, ffn: LayerFfn) -> tuple[int | None, Origin]:
    declared = ffn.declared
    if not declared or not declared.experts or len(set(expert_counts(context, ffn.scope).values())) > 1:
        return None, Origin()
    # Unlike a width's, the meaning of these keys does not vary between model types.
    origin = declared.origins.experts
    return declared.experts, replace(origin, certain=origin.certain or not (origin.doubt or origin.default))


def _evident_count(ffn: LayerFfn, ids: set[int]) -> tuple[int, Origin]:
    count = max(ids, default=0) + 1
    router = ffn.mixture.weights.get("router") if ffn.mixture else None
    if router and len(router.shape) == 2 and count < router.shape[0] != ffn.hidden_size:
        return router.shape[0], Origin(f"the router's {router.shape[0]} rows")
    return count, Origin("their numbering", certain=True)


def _row_counts(weight: Weight, hidden_size: int | None) -> list[int]:
    """Routers are stored either way round, and biases in one row or in several."""
    sizes = list(weight.shape)
    if len(sizes) > 1 and hidden_size in sizes:
        sizes.remove(hidden_size)
    return [*sizes, math.prod(sizes)]


@rule("FFN224", "error", "layers")
def router_mismatch(context: Context) -> Outcomes:
    """A router or its bias does not have one row for each expert. Or a layer lacks a part of its router that the other
    layers have, or that the model type always has. It is a warning if the routing rule needs a selection bias and no
    layer has one."""
    layers = by_key(context.routed_ffns, lambda ffn: (ffn.stack, ffn.layer)).values()
    if wrong := [fault for ffns in layers for fault in _misshapen_parts(context, ffns)]:
        (weight, count), names = wrong[0], tuple(weight.name for weight, _ in wrong)
        message = f"{where(names)}: of shape {list(weight.shape)}, for {counted(count, 'expert')}"
        hint = "keep one row for each expert, also when pruning or adding experts"
        yield Finding(message, hint, tensors=names, expected=count, found=str(list(weight.shape)))
    settled = [ffn for ffn, *_ in layers if not lies_in(f"{ffn.path}.", context.gaps.unsettled)]
    for ffns in by_key(settled, lambda ffn: (ffn.stack, ffn.mixture and ffn.mixture.routing.hashed)).values():
        if mixtures := [ffn.mixture for ffn in ffns if ffn.mixture]:
            is_known = ffns[0].basis in SURE and mixtures[0].needs_router
            yield from _absent_parts(mixtures, _fixed_parts(context, ffns[0]), is_known)


def _misshapen_parts(context: Context, ffns: list[LayerFfn]) -> Iterator[tuple[Weight, int]]:
    """Those of one layer's router, each with the number of experts that it should serve."""
    first = ffns[0]
    if not first.mixture or "router" not in first.mixture.weights:
        return
    stored = sum(ffn.experts or 0 for ffn in ffns)
    count, _ = _declared_count(context, first)
    # A layer can keep its text and vision experts in two modules, each with a router of its own.
    by_module = [sum(ffn.experts or 0 for ffn in own) for own in by_key(ffns, lambda ffn: ffn.module).values()]
    spare = spare_router_rows(part_of(context.config, first.scope))
    counts = (stored, count or stored, first.mixture.experts or stored, *by_module)
    allowed = {experts + rows for experts in counts for rows in spare} | {first.mixture.router_rows or stored}
    for role in ("router", "router_bias", "selection_bias"):
        weight = first.mixture.weights.get(role)
        if not weight or allowed.intersection(_row_counts(weight, first.hidden_size if role == "router" else None)):
            continue
        # Without a count from the config, rows to spare are reported as missing experts.
        if count or min(weight.shape[:1], default=0) < stored:
            yield weight, count or stored


def _fixed_parts(context: Context, ffn: LayerFfn) -> tuple[str, ...]:
    """The roles that transformers builds for this FFN's model type, whatever the config says."""
    known = context.known_at(ffn.site)
    loading = loading_for(known.model_type) if known and not known.overridden and not ffn.mtp else None
    return loading.mixture_parts if loading else ()


def _has_part(mixture: Mixture, role: str) -> bool:
    return (mixture.routing.matrix_roles[-1] if role == "router" else role) in mixture.weights


def _absent_parts(alike: list[Mixture], fixed: tuple[str, ...], is_known: bool) -> Outcomes:
    routing, hint = alike[0].routing, "convert the weights again"
    for role in ("router",) if routing.hashed else ("router", "router_bias", "selection_bias", "shared_gate"):
        places = tuple(mixture.path for mixture in alike if not _has_part(mixture, role))
        if not places:
            continue
        message = f"{where(places)} has no {role.replace('_', ' ')}"
        is_bare = role == "router" and is_known and not any(mixture.all_weights for mixture in alike)
        has_only_router = list(alike[0].weights) == ["router"] and not alike[0].strays
        if len(places) < len(alike) or is_bare or (role in fixed and is_known and "router" in alike[0].weights):
            yield Finding(message, hint, tensors=places)
        elif role == "router":
            yield Skip(f"no router was recognised in {where(places)}", partly=True)
        elif role == "selection_bias" and is_known and routing.selection_bias and has_only_router:
            yield Finding(f"{message}, so loaders take it to be zero", hint, tensors=places, severity="warning")


@rule("FFN225", "warning", "ffns")
def rounded_selection_bias(context: Context) -> Outcomes:
    """An `e_score_correction_bias` is stored in 16 bits. The families that have one keep it in float32, because its
    values lie so close together that rounding changes which experts win."""
    biases = [weight for m in context.inspection.mixtures if (weight := m.weights.get("selection_bias"))]
    rounded = [w for w in biases if w.name.endswith("e_score_correction_bias") and w.values.dtype in ("BF16", "F16")]
    if rounded:
        names, dtype = tuple(weight.name for weight in rounded), rounded[0].values.dtype
        message = f"{where(names)} is {dtype}; rounding it from F32 can change which experts win"
        yield Finding(message, "if the source has it in F32, copy that", tensors=names, expected="F32", found=dtype)
