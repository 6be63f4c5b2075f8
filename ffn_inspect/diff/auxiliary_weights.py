"""Match the weights that are no projections: routers, selection biases, norms within an FFN, and the unexplained."""

import re
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from ffn_inspect.checkpoint import EXPERT, Checkpoint, Weight
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import pattern_of, sounds_like_ffn, sounds_like_norm
from ffn_inspect.detect.routing.rule import UNUSED, Mixture
from ffn_inspect.diff.pairing import Counterparts, match
from ffn_inspect.diff.results import Change, Difference, Ledger, Place
from ffn_inspect.diff.structure import hides_extras, mixture_place
from ffn_inspect.layouts import storage_of

UNRECOGNISED = Place("other", "", None, "", "unrecognised")


class Auxiliary(Struct, frozen=True):
    """Two weights of one meaning and shape. `transposed` says of each whether its last axis counts the experts."""

    place: Place
    part: str
    a: Weight
    b: Weight
    expert: int | None = None
    transposed: tuple[bool, bool] = (False, False)


def auxiliary_weights(pair: Counterparts, a: Checkpoint, b: Checkpoint, ledger: Ledger) -> list[Auxiliary]:
    """Those that both sides have. The rest go in the ledger."""
    if not (pair.a.is_stored and pair.b.is_stored):
        return []
    ours, theirs = _around(pair.a), _around(pair.b)
    _report_lost_norm(pair, a, b, ledger)
    for name, part in _lone(ours, theirs):
        # The norm before an FFN is inside its module in one scheme, and outside in another.
        if not sounds_like_norm(part):
            ledger.skip(f"{part}, which is not in {name}", pair.place)
    ours, theirs = ours | _unexplained(pair.a), theirs | _unexplained(pair.b)
    found = [Auxiliary(pair.place, part, ours[part], theirs[part]) for part in ours if part in theirs]
    groups = []
    if not hides_extras(pair, a, b):
        groups.append((pair.place, _of_extras(pair.a), _of_extras(pair.b)))
    if pair.a.mixture and pair.b.mixture:
        groups.append((mixture_place(pair), _used(pair.a.mixture), _used(pair.b.mixture)))
    for place, ours, theirs in groups:
        for name, part in _lone(ours, theirs):
            if (a if name == "A" else b).partial:
                ledger.skip(f"weights that lie outside the shard given as {name}", place)
            else:
                ledger.changes.append(Change(place, part, "missing", detail=f"not in {name}"))
        found += [_auxiliary(pair, place, part, ours[part], theirs[part]) for part in ours if part in theirs]
    return [member for both in found for member in _by_expert(both, a, b, ledger)]


def _used(mixture: Mixture) -> dict[str, Weight]:
    return {role: weight for role, weight in mixture.weights.items() if not role.startswith(UNUSED)}


def _report_lost_norm(pair: Counterparts, a: Checkpoint, b: Checkpoint, ledger: Ledger) -> None:
    """Under other names, or in another model type, a norm that is not found may still be there."""
    ours, theirs = pair.a.input_norm, pair.b.input_norm
    if ours and theirs and ours[0].elements != theirs[0].elements and pair.a.hidden_size == pair.b.hidden_size:
        ledger.differ(pair.place, "input_norm shape", str(list(ours[0].shape)), str(list(theirs[0].shape)), "reshaped")
    is_one_scheme = pair.a.site is not None and pair.a.site == pair.b.site and not (a.partial or b.partial)
    if is_one_scheme and bool(ours) != bool(theirs):
        ledger.changes.append(Change(pair.place, "input_norm", "missing", detail=f"not in {'B' if ours else 'A'}"))


def _around(ffn: LayerFfn) -> dict[str, Weight]:
    """What the FFN's own module holds before and after it, but for the norm that feeds it."""
    if not sounds_like_ffn(pattern_of(ffn.path)):
        return {}
    return {w.name.removeprefix(f"{ffn.path}."): w for w in ffn.outside if w.name.startswith(f"{ffn.path}.")}


def _unexplained(ffn: LayerFfn) -> dict[str, Weight]:
    weights = [item.weight for item in ffn.unexplained if item.kind == "tensor" and item.weight]
    layer_path = f"{ffn.stack}.{ffn.layer}."
    return {w.name.removeprefix(f"{ffn.path}.").removeprefix(layer_path): w for w in weights}


def _of_extras(ffn: LayerFfn) -> dict[str, Weight]:
    computed = (extra for extra in ffn.extras if not extra.is_of_storage)
    return {f"{extra.kind}.{name}": weight for extra in computed for name, weight in extra.weights.items()}


def router_of(pair: Counterparts, parts: Iterable[str]) -> list[Auxiliary]:
    """These parts of both mixtures, whatever their shapes: pruning leaves fewer rows."""
    if not (pair.a.mixture and pair.b.mixture):
        return []
    ours, theirs = pair.a.mixture.weights, pair.b.mixture.weights
    shared = [part for part in parts if part in ours and part in theirs]
    return [_auxiliary(pair, mixture_place(pair), part, ours[part], theirs[part]) for part in shared]


def _auxiliary(pair: Counterparts, place: Place, part: str, a: Weight, b: Weight) -> Auxiliary:
    transposed = _is_turned(part, pair.a), _is_turned(part, pair.b)
    return Auxiliary(place, part, a, b, transposed=transposed)


def _is_turned(part: str, ffn: LayerFfn) -> bool:
    if ffn.mixture and part in ffn.mixture.turned:
        return True
    return part in ("router", "image_router") and ffn.mixture is not None and ffn.mixture.is_router_turned


def unrecognised_weights(a: Inspection, b: Inspection, ledger: Ledger) -> list[Auxiliary]:
    """Those that no FFN owns. Having no role, they can be matched only by name, or by its part after the stack's."""
    keys = (lambda w: (w.name, w.shape), lambda w: w.name, lambda w: re.sub(r"^\D*", "", w.name))
    pairs, only_a, only_b = match(a.ownerless, b.ownerless, keys)
    for name, lone in (("A", only_a), ("B", only_b)):
        if lone:
            more = f" and {len(lone) - 1:,} more" if len(lone) > 1 else ""
            ledger.skip(f"unrecognised FFN tensors that only {name} has: {lone[0].name}{more}")
    shared = [Auxiliary(UNRECOGNISED, one.name, one, other) for one, other in pairs]
    return [member for both in shared for member in _by_expert(both, a.checkpoint, b.checkpoint, ledger)]


def _lone(a: Mapping[str, Weight], b: Mapping[str, Weight]) -> list[tuple[str, str]]:
    """The side that lacks a part, and the part."""
    return [("B", part) for part in a if part not in b] + [("A", part) for part in b if part not in a]


def _by_expert(both: Auxiliary, a: Checkpoint, b: Checkpoint, ledger: Ledger) -> Iterator[Auxiliary]:
    """One for each expert that it stands for, or none if the two cannot be set against each other."""
    place, part = both.place, both.part
    for weight in (both.a, both.b):
        if weight.has_unknown_packing:
            ledger.skip(f"{pattern_of(weight.name)}, which {weight.fault}", place)
            return
    if _sides(both.a, both.transposed[0]) != _sides(both.b, both.transposed[1]):
        ledger.differ(place, f"{part} shape", str(list(both.a.shape)), str(list(both.b.shape)), "reshaped")
        return
    if storage_of(both.a) != storage_of(both.b):
        ledger.structure.append(Difference(place, part, storage_of(both.a), storage_of(both.b), finding=False))
    is_nested = any(weight.name.count(EXPERT) > 1 for weight in (both.a, both.b))
    if is_nested or both.a.per_expert != both.b.per_expert:
        ledger.skip(f"{part}, whose experts cannot be matched", place)
        return
    if not both.a.per_expert:
        yield both
        return
    ours, theirs = set(a.expert_ids(both.a)), set(b.expert_ids(both.b))
    for name, absent in (("B", ours - theirs), ("A", theirs - ours)):
        if absent:
            experts = tuple(sorted(absent))
            ledger.changes.append(Change(place, part, "missing", detail=f"not in {name}", experts=experts))
    for number in sorted(ours & theirs):
        yield Auxiliary(place, part, both.a, both.b, expert=number)


def _sides(weight: Weight, transposed: bool) -> list[int]:
    sides = [side for side in weight.shape if side != 1]
    return sides[::-1] if transposed else sides
