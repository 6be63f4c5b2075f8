"""Rules about which experts there are, and their routers."""

import math

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.keys import expert_counts
from ffn_inspect.checks.places import experts_named, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.shapes import against, not_declared, paths
from ffn_inspect.checks.subject import Subject, lies_in
from ffn_inspect.detect.config import part_of, size_of
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_MOST_LISTED = 100_000  # a config can declare billions of experts


def routed_pairs(subject: Subject) -> list[LayerFfn]:
    return [pair for pair in subject.pairs if pair.role == "routed_experts"]


def expert_layout(pair: LayerFfn) -> str:
    return "one tensor each" if pair.down.weight.per_expert else "stacked"


@rule("FFN222", "note", "ffns")
def mixed_expert_layout(subject: Subject) -> Outcomes:
    """Some layers stack their experts in one tensor, and others store them one by one. Not every loader takes both."""
    if len(layouts := by_key(routed_pairs(subject), expert_layout)) > 1:
        parts = (f"{layout} in {where(paths(pairs))}" for layout, pairs in layouts.items())
        yield Finding(f"experts are stored {' and '.join(parts)}", tensors=paths(min(layouts.values(), key=len)))


@rule("FFN223", "error", "layers")
def expert_mismatch(subject: Subject) -> Outcomes:
    """The stored experts are not those numbered from 0 up to the config's count: some are missing, in all or one of
    their tensors, or there are too many. Where the config gives no count, the numbering must have no gaps."""
    by_name = by_key(subject.ffn_weights, lambda weight: weight.name)
    routers = _routers(subject)
    faults: list[tuple[LayerFfn, Origin, int, int, tuple[int, ...], tuple[int, ...]]] = []
    unknown = []
    for pair in {pair.path: pair for pair in routed_pairs(subject)}.values():
        projections = pair.projections.values()
        stored = [_ids(subject, pair, by_name[w.name]) for p in projections for w in (p.weight, p.bias) if w]
        whole, anywhere = set.intersection(*stored), set.union(*stored)
        count, origin = _declared_count(subject, pair)
        if count is None:
            unknown.append(pair)
            router = routers.get((pair.stack, pair.layer))
            count, origin = max(anywhere, default=0) + 1, Origin("their numbering", certain=True)
            if router and len(router.shape) == 2 and count < router.shape[0] != pair.hidden_size:
                count, origin = router.shape[0], Origin(f"the router's {router.shape[0]} rows")
        missing = tuple(number for number in range(min(count, _MOST_LISTED)) if number not in whole)
        # Some releases of transformers also save a matrix for each of LongCat's experts that do nothing.
        idle = size_of(part_of(subject.config, pair.scope), ("zero_expert_num",)) or 0
        surplus = tuple(sorted(number for number in anywhere if number >= count + idle * (number not in whole)))
        if missing or surplus:
            faults.append((pair, origin, count, len(whole), missing, surplus))
    for (origin, count), members in by_key(faults, lambda fault: fault[1:3]).items():
        parts = []
        for (found, missing, surplus), alike in by_key(members, lambda fault: fault[3:]).items():
            part = f"{where(paths([fault[0] for fault in alike]))} holds {counted(found, 'expert')}"
            if alike[0][0].down.weight.per_expert:
                part += f", with {experts_named(missing)} missing or incomplete" if missing else ""
                part += f", with {experts_named(surplus)} too many" if surplus else ""
            parts.append(part)
        message = f"{some(parts, between='; ')}; there should be {count:,}, by {origin.text}"
        finding = against(origin, message, [fault[0] for fault in members], count, members[0][3])
        yield replace(finding, experts=tuple(sorted({n for fault in members for n in (*fault[4], *fault[5])})))
    yield from not_declared(unknown, "expert count")


def _ids(subject: Subject, pair: LayerFfn, weights: list[Weight]) -> set[int]:
    if not weights[0].per_expert:
        return set(range(min(pair.experts or 0, _MOST_LISTED + 1)))
    return {number for weight in weights for number in subject.checkpoint.expert_ids(weight)}


def _declared_count(subject: Subject, pair: LayerFfn) -> tuple[int | None, Origin]:
    declared = pair.declared
    if not declared or not declared.experts or len(set(expert_counts(subject, pair.scope).values())) > 1:
        return None, Origin()
    # Unlike a width's, the meaning of these keys does not vary between model types.
    origin = declared.origins.experts
    return declared.experts, replace(origin, certain=origin.certain or not (origin.doubt or origin.default))


def _routers(subject: Subject) -> dict[tuple[str, int], Weight]:
    return {(m.stack, m.layer): m.weights["router"] for m in subject.inspection.mixtures if "router" in m.weights}


def _row_counts(weight: Weight, hidden_size: int | None) -> list[int]:
    """Routers are stored either way round, and biases in one row or in several."""
    sizes = list(weight.shape)
    if len(sizes) > 1 and hidden_size in sizes:
        sizes.remove(hidden_size)
    return [*sizes, math.prod(sizes)]


@rule("FFN224", "error", "layers")
def router_mismatch(subject: Subject) -> Outcomes:
    """A router, or its bias, has another number of rows than there are experts, or a layer lacks a part of its
    router that the other layers have. A selection bias that the rule needs and no layer has is a warning."""
    layers = by_key(routed_pairs(subject), lambda pair: (pair.stack, pair.layer))
    mixtures = [m for m in subject.inspection.mixtures if (m.stack, m.layer) in layers]
    wrong: list[tuple[Weight, int]] = []
    for mixture in mixtures:
        pairs = layers[mixture.stack, mixture.layer]
        stored = sum(pair.experts or 0 for pair in pairs)
        count = _declared_count(subject, pairs[0])[0]
        part = part_of(subject.config, pairs[0].scope)
        # LongCat also routes to experts that do nothing, and Inkling to its shared ones.
        further = {0, *(size_of(part, (key,)) or 0 for key in ("zero_expert_num", "n_shared_experts"))}
        # ERNIE 4.5 VL can keep its text and vision experts in two modules, each with a router of its own.
        by_module = [sum(p.experts or 0 for p in own) for own in by_key(pairs, lambda p: p.module).values()]
        allowed = {experts + more for experts in (stored, count or stored, *by_module) for more in further}
        for role in ("router", "router_bias", "selection_bias"):
            weight = mixture.weights.get(role) if "router" in mixture.weights else None
            # Without a count from the config, rows to spare are reported as missing experts.
            if (
                weight
                and allowed.isdisjoint(_row_counts(weight, pairs[0].hidden_size))
                and (count or min(weight.shape[:1], default=0) < stored)
            ):
                wrong.append((weight, count or stored))
    if wrong:
        (weight, count), names = wrong[0], tuple(weight.name for weight, _ in wrong)
        message = f"{where(names)}: of shape {list(weight.shape)}, for {counted(count, 'expert')}"
        hint = "keep one row for each expert, also when pruning or adding experts"
        yield Finding(message, hint, None, names, expected=count, found=str(list(weight.shape)))
    settled = [m for m in mixtures if not lies_in(f"{m.path}.", subject.unsettled)]
    for alike in by_key(settled, lambda m: (m.stack, m.routing.hashed)).values():
        yield from _absent_parts(alike, is_known=layers[alike[0].stack, alike[0].layer][0].basis == "catalog")


def _absent_parts(alike: list[Mixture], is_known: bool) -> Outcomes:
    routing, hint = alike[0].routing, "convert the weights again"
    for role in ("router",) if routing.hashed else ("router", "router_bias", "selection_bias", "shared_gate"):
        if not (places := tuple(m.path for m in alike if role not in m.weights)):
            continue
        message = f"{where(places)} has no {role.replace('_', ' ')}"
        if len(places) < len(alike) or (role == "router" and is_known and not any(m.weights for m in alike)):
            yield Finding(message, hint, None, places)
        elif role == "router":
            yield Skip(f"no router was recognised in {where(places)}", partly=True)
        elif role == "selection_bias" and is_known and routing.selection_bias and list(alike[0].weights) == ["router"]:
            yield Finding(f"{message}, so loaders take it to be zero", hint, None, places, severity="warning")


@rule("FFN225", "warning", "ffns")
def rounded_selection_bias(subject: Subject) -> Outcomes:
    """An `e_score_correction_bias` is stored in 16 bits. The families that have one keep it in float32, as its
    values lie so close that rounding changes which experts win."""
    biases = [weight for m in subject.inspection.mixtures if (weight := m.weights.get("selection_bias"))]
    rounded = [w for w in biases if w.name.endswith("e_score_correction_bias") and w.values.dtype in ("BF16", "F16")]
    if rounded:
        names, dtype = tuple(weight.name for weight in rounded), rounded[0].values.dtype
        message = f"{where(names)} is {dtype}; rounding it from F32 can change which experts win"
        yield Finding(message, "if the source has it in F32, copy that", None, names, expected="F32", found=dtype)
