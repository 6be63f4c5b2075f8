"""Rules about which layers and experts there are."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.keys import expert_counts
from ffn_inspect.checks.pairs import Pair
from ffn_inspect.checks.places import experts_named, grouped, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.shapes import WRONG_SOURCE, against, not_declared, paths
from ffn_inspect.checks.subject import Subject, lies_in
from ffn_inspect.detect.config import MTP_COUNT_KEYS, dotted, first_size, part_of, quoted, scopes, size_of
from ffn_inspect.detect.declared import Declared, Origin
from ffn_inspect.detect.names import sounds_like_mtp
from ffn_inspect.wording import counted, ranges

_ROLES = {"dense": "the dense FFN is", "routed_experts": "the experts are", "shared_experts": "the shared experts are"}
_MOST_LISTED = 100_000  # a config can declare billions of experts


@rule("FFN220", "error", "config", "layers")
def layer_mismatch(subject: Subject) -> Outcomes:
    """A layer lacks an FFN that the config declares, or holds one that it does not. transformers fills the first with
    random weights and drops the second."""
    stacks = grouped((pair for pair in subject.all_pairs if pair.stack), lambda pair: pair.ffn.stack)
    for name, pairs in stacks.items():
        yield from _compare_stack(subject, name, pairs)
    paired = {id(entry) for pairs in stacks.values() for entry in pairs[0].stack}
    absent = [
        d for d in subject.declared if id(d) not in paired and d.layers.certain and d.ffn.layers and not d.ffn.mtp
    ]
    unpaired = [pair for pair in subject.pairs if not pair.stack and not pair.ffn.mtp]
    # Tensors that were not read, or not understood, may be the very stack that seems absent.
    towers = {pair.ffn.tower for pair in unpaired}
    if (absent := [entry for entry in absent if entry.ffn.tower not in towers]) and not subject.unsettled:
        places = tuple(_path(d.ffn.stack, layer, d) for d in absent for layer in d.ffn.layers)
        is_whole_model = not any(pair.ffn.tower == "text" for pair in subject.pairs) and (
            not subject.pairs or any(entry.ffn.tower == "text" for entry in absent)
        )
        message = f"the config declares FFNs at {where(places)}, but none is stored"
        hint = f"{WRONG_SOURCE}, unless only a part of the model was meant to be saved"
        keys = absent[0].layers.keys
        yield Finding(message, hint, None, places, keys=keys, severity=None if is_whole_model else "warning")
    if unsure := [
        d.ffn.stack for d in subject.declared if id(d) not in paired and d.site and not d.ffn.mtp and d not in absent
    ]:
        yield Skip(f"it is not known whether there should be FFNs in {some(unsure)}", partly=True)
    unknown = [pair for pair in subject.pairs if pair.declared and not pair.declared.ffn.layers]
    yield from not_declared([*unpaired, *unknown], "layers")


def _path(stack: str, layer: int, declared: Declared) -> str:
    return f"{stack}.{layer}.{declared.ffn.module}".rstrip(".")


def _compare_stack(subject: Subject, stack: str, pairs: list[Pair]) -> Iterator[Finding]:
    if not (entries := [entry for entry in pairs[0].stack if entry.ffn.layers]):
        return

    def is_settled(layer: int) -> bool:
        return not lies_in(f"{stack}.{layer}.", subject.unsettled)

    stored = {(id(pair.declared), pair.block.layer) for pair in pairs}
    missing = [(d, n) for d in entries for n in d.ffn.layers if (id(d), n) not in stored and is_settled(n)]
    depth = max(entry.depth or 0 for entry in entries)
    # An FFN at a place of which the catalog knows nothing is no sign of a fault, unless its whole layer is too many.
    surplus = [
        pair
        for pair in pairs
        if not pair.declared
        and is_settled(pair.block.layer)
        and ((pair.site and _is_accounted_for(pair)) or pair.block.layer >= depth)
        and not _predicts_further(subject, stack, pair.block.layer)
    ]
    if not missing and not surplus:
        return
    parts = [
        f"{_ROLES[role]} missing from {_layers([layer for _, layer in members])}"
        for role, members in grouped(missing, lambda item: item[0].ffn.role).items()
    ]
    parts += [
        f"{_ROLES[role]} stored but not declared in {_layers([pair.block.layer for pair in members])}"
        for role, members in grouped(surplus, lambda pair: pair.ffn.role).items()
    ]
    origins = [entry.layers for entry, _ in missing] + [entry.layers for entry in entries if surplus]
    origin = max(origins, key=lambda origin: origin.certain)
    if _lacks_whole_layers(subject, stack, pairs, {layer for _, layer in missing}) and not origin.default:
        origin = replace(origin, certain=True)
    places = (*(_path(stack, layer, entry) for entry, layer in missing), *paths(surplus))
    expected = ranges(layer for entry in entries for layer in entry.ffn.layers)
    finding = against(origin, "", [], expected, ranges(pair.block.layer for pair in pairs))
    yield replace(finding, message=f"in {stack}, {'; '.join(parts)} ({origin.text})", tensors=places)


def _is_accounted_for(pair: Pair) -> bool:
    """Whether the config says in which layers FFNs of this role lie, even if that is in none."""
    alike = [entry for entry in pair.stack if entry.ffn.role == pair.ffn.role]
    return all(entry.ffn.layers for entry in alike) if alike else all(entry.layers.certain for entry in pair.stack)


def _lacks_whole_layers(subject: Subject, stack: str, pairs: list[Pair], missing: set[int]) -> bool:
    """No code of its own excuses a gap in the numbering, nor a short stack of a known type, which shares no layers."""
    stored = next(found.layers for found in subject.inspection.stacks if found.name == stack)
    is_known = all(pair.site and not (pair.declared and pair.declared.layers.doubt) for pair in pairs)
    return any(layer not in stored and (is_known or layer < max(stored)) for layer in missing)


def _layers(numbers: list[int]) -> str:
    return f"layer{'s' * (len(set(numbers)) > 1)} {ranges(numbers)}"


def _predicts_further(subject: Subject, stack: str, layer: int) -> bool:
    """DeepSeek's kind of multi-token-prediction layer, which loaders pass over whether or not it is declared."""
    return any(weight.name.startswith(f"{stack}.{layer}.eh_proj") for weight in subject.checkpoint.weights)


@rule("FFN221", "warning", "config", "layers")
def absent_mtp(subject: Subject) -> Outcomes:
    """The config declares multi-token-prediction layers that are not stored. transformers drops them when it saves,
    and GGUF converters and speculative decoding then fail."""
    names = (weight.name for weight in subject.checkpoint.weights)
    if any(ffn.mtp for ffn in subject.inspection.ffns) or any(map(sounds_like_mtp, [*names, *subject.lost_layers])):
        return
    for scope in scopes(subject.checkpoint.config):
        if found := first_size(part_of(subject.config, scope), MTP_COUNT_KEYS):
            if subject.unsettled:
                yield Skip("the multi-token-prediction layers may be among those that could not be judged")
                return
            key = dotted(scope, found[0])
            message = f"{quoted(subject.config, key)}, but no multi-token-prediction layer is stored"
            layouts = {_layout(pair) for pair in _routed(subject)}
            hint = f"set {key} to 0, or copy the layers from the source"
            hint += f"; the other layers store their experts {layouts.pop()}" if len(layouts) == 1 else ""
            yield Finding(message, hint, keys=(key,), expected=found[1], found=0)
            return


def _routed(subject: Subject) -> list[Pair]:
    return [pair for pair in subject.pairs if pair.ffn.role == "routed_experts"]


def _layout(pair: Pair) -> str:
    return "one tensor each" if pair.block.down.weight.per_expert else "stacked"


@rule("FFN222", "note", "ffns")
def mixed_expert_layout(subject: Subject) -> Outcomes:
    """Some layers stack their experts in one tensor, and others store them one by one. Not every loader takes both."""
    if len(layouts := grouped(_routed(subject), _layout)) > 1:
        parts = (f"{layout} in {where(paths(pairs))}" for layout, pairs in layouts.items())
        yield Finding(f"experts are stored {' and '.join(parts)}", tensors=paths(min(layouts.values(), key=len)))


@rule("FFN223", "error", "layers")
def expert_mismatch(subject: Subject) -> Outcomes:
    """The stored experts are not those numbered from 0 up to the config's count: some are missing, in all or one of
    their tensors, or there are too many. Where the config gives no count, the numbering must have no gaps."""
    by_name = grouped(subject.ffn_weights, lambda weight: weight.name)
    routers = _routers(subject)
    faults: list[tuple[Pair, Origin, int, int, tuple[int, ...], tuple[int, ...]]] = []
    unknown = []
    for pair in {pair.block.path: pair for pair in _routed(subject)}.values():
        projections = pair.block.projections.values()
        stored = [_ids(subject, pair, by_name[w.name]) for p in projections for w in (p.weight, p.bias) if w]
        whole, anywhere = set.intersection(*stored), set.union(*stored)
        count, origin = _declared_count(subject, pair)
        if count is None:
            unknown.append(pair)
            router = routers.get((pair.ffn.stack, pair.block.layer))
            count, origin = max(anywhere, default=0) + 1, Origin("their numbering", certain=True)
            if router and len(router.shape) == 2 and count < router.shape[0] != pair.ffn.hidden_size:
                count, origin = router.shape[0], Origin(f"the router's {router.shape[0]} rows")
        missing = tuple(number for number in range(min(count, _MOST_LISTED)) if number not in whole)
        # Some releases of transformers also save a matrix for each of LongCat's experts that do nothing.
        idle = size_of(part_of(subject.config, pair.ffn.scope), ("zero_expert_num",)) or 0
        surplus = tuple(sorted(number for number in anywhere if number >= count + idle * (number not in whole)))
        if missing or surplus:
            faults.append((pair, origin, count, len(whole), missing, surplus))
    for (origin, count), members in grouped(faults, lambda fault: fault[1:3]).items():
        parts = []
        for (found, missing, surplus), alike in grouped(members, lambda fault: fault[3:]).items():
            part = f"{where(paths([fault[0] for fault in alike]))} holds {counted(found, 'expert')}"
            if alike[0][0].block.down.weight.per_expert:
                part += f", with {experts_named(missing)} missing or incomplete" if missing else ""
                part += f", with {experts_named(surplus)} too many" if surplus else ""
            parts.append(part)
        message = f"{some(parts, between='; ')}; there should be {count:,}, by {origin.text}"
        finding = against(origin, message, [fault[0] for fault in members], count, members[0][3])
        yield replace(finding, experts=tuple(sorted({n for fault in members for n in (*fault[4], *fault[5])})))
    yield from not_declared(unknown, "expert count")


def _ids(subject: Subject, pair: Pair, weights: list[Weight]) -> set[int]:
    if not weights[0].per_expert:
        return set(range(min(pair.ffn.experts or 0, _MOST_LISTED + 1)))
    return {number for weight in weights for number in subject.checkpoint.expert_ids(weight)}


def _declared_count(subject: Subject, pair: Pair) -> tuple[int | None, Origin]:
    declared = pair.declared
    if not declared or not declared.ffn.experts or len(set(expert_counts(subject, pair.ffn.scope).values())) > 1:
        return None, Origin()
    # Unlike a width's, the meaning of these keys does not vary between model types.
    origin = declared.experts
    return declared.ffn.experts, replace(origin, certain=origin.certain or not (origin.doubt or origin.default))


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
    """A router, or its bias, has another number of rows than there are experts, or a layer lacks one that the
    other layers have."""
    layers = grouped(_routed(subject), lambda pair: (pair.ffn.stack, pair.block.layer))
    mixtures = [m for m in subject.inspection.mixtures if (m.stack, m.layer) in layers]
    wrong: list[tuple[Weight, int]] = []
    for mixture in mixtures:
        pairs = layers[mixture.stack, mixture.layer]
        stored = sum(pair.ffn.experts or 0 for pair in pairs)
        count = _declared_count(subject, pairs[0])[0]
        part = part_of(subject.config, pairs[0].ffn.scope)
        # LongCat also routes to experts that do nothing, and Inkling to its shared ones.
        further = {0, *(size_of(part, (key,)) or 0 for key in ("zero_expert_num", "n_shared_experts"))}
        allowed = {experts + more for experts in (stored, count or stored) for more in further}
        for role in ("router", "router_bias", "selection_bias"):
            weight = mixture.weights.get(role) if "router" in mixture.weights else None
            # Without a count from the config, rows to spare are reported as missing experts.
            if (
                weight
                and allowed.isdisjoint(_row_counts(weight, pairs[0].ffn.hidden_size))
                and (count or min(weight.shape[:1], default=0) < stored)
            ):
                wrong.append((weight, count or stored))
    if wrong:
        (weight, count), names = wrong[0], tuple(weight.name for weight, _ in wrong)
        message = f"{where(names)}: of shape {list(weight.shape)}, for {counted(count, 'expert')}"
        hint = "keep one row for each expert, also when pruning or adding experts"
        yield Finding(message, hint, None, names, expected=count, found=str(list(weight.shape)))
    settled = [m for m in mixtures if not lies_in(f"{m.path}.", subject.unsettled)]
    for (_, is_hashed), alike in grouped(settled, lambda m: (m.stack, m.routing.hashed)).items():
        for role in ("router",) if is_hashed else ("router", "selection_bias"):
            places = tuple(m.path for m in alike if role not in m.weights)
            has_parts = role != "router" or any(m.weights for m in alike)
            is_known = layers[alike[0].stack, alike[0].layer][0].ffn.basis == "catalog"
            if places and (len(places) < len(alike) or (is_known and not has_parts)):
                yield Finding(
                    f"{where(places)} has no {role.replace('_', ' ')}", "convert the weights again", None, places
                )
            elif places and role == "router":
                yield Skip(f"no router was recognised in {where(places)}", partly=True)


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
