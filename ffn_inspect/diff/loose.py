"""The weights that are no projections: routers, selection biases, norms within an FFN, and unrecognised tensors."""

import re
from collections.abc import Iterable, Mapping

from msgspec import Struct

from ffn_inspect.checkpoint import EXPERT, Checkpoint, Weight
from ffn_inspect.detect.blocks import Block, Inspection
from ffn_inspect.diff.pairing import Pair, match
from ffn_inspect.diff.results import Change, Difference, Ledger, Place
from ffn_inspect.diff.structure import mixture_place, storage_of

UNRECOGNISED = Place("other", "", None, "", "unrecognised")


class Loose(Struct, frozen=True):
    """Two weights of one meaning and shape. `transposed` says of each whether its last axis counts the experts."""

    place: Place
    part: str
    a: Weight
    b: Weight
    expert: int | None = None
    transposed: tuple[bool, bool] = (False, False)


def loose_weights(pair: Pair, ledger: Ledger) -> list[Loose]:
    """Those that both sides have. The rest go in the ledger."""
    a, b = pair.a, pair.b
    if not a.block or not b.block:
        return []
    for name, part in _lone(a.others, b.others):
        if not re.search(
            "norm|(^|[._])ln", part
        ):  # the norm before an FFN is inside its module in one scheme, and outside in another
            ledger.skip(f"{part}, which has no known role and is not in {name}", a.place)
    others = [name for name in a.others if name in b.others]
    ours, theirs = ({name: side.others[name] for name in others} for side in (a, b))
    groups = [(a.place, _extras(a.block) | ours, _extras(b.block) | theirs)]
    if a.mixture and b.mixture:
        groups.append((mixture_place(a), a.mixture.weights, b.mixture.weights))
    found = []
    for place, ours, theirs in groups:
        for name, part in _lone(ours, theirs):
            if (a if name == "A" else b).checkpoint.partial:
                ledger.skip(f"weights that lie outside the shard given as {name}", place)
            else:
                ledger.changes.append(Change(place, part, "missing", detail=f"not in {name}"))
        for part in (part for part in ours if part in theirs):
            found += _matched(_loose(pair, place, part, ours[part], theirs[part]), a.checkpoint, b.checkpoint, ledger)
    return found


def router_of(pair: Pair, parts: Iterable[str]) -> list[Loose]:
    """These parts of both mixtures, whatever their shapes: pruning leaves fewer rows."""
    ours, theirs = (side.mixture.weights if side.mixture else {} for side in (pair.a, pair.b))
    shared = [part for part in parts if part in ours and part in theirs]
    return [_loose(pair, mixture_place(pair.a), part, ours[part], theirs[part]) for part in shared]


def _loose(pair: Pair, place: Place, part: str, a: Weight, b: Weight) -> Loose:
    turned = _is_turned(part, a, pair.a.ffn.experts), _is_turned(part, b, pair.b.ffn.experts)
    return Loose(place, part, a, b, None, turned)


def unrecognised_weights(a: Inspection, b: Inspection, ledger: Ledger) -> list[Loose]:
    """Having no role, they can be matched only by name, or by the part of it that follows the stack's."""
    keys = (lambda w: (w.name, w.shape), lambda w: w.name, lambda w: re.sub(r"^\D*", "", w.name))
    pairs, only_a, only_b = match(list(a.unrecognised), list(b.unrecognised), keys)
    for name, lone in (("A", only_a), ("B", only_b)):
        if lone:
            more = f" and {len(lone) - 1:,} more" if len(lone) > 1 else ""
            ledger.skip(f"unrecognised FFN tensors that only {name} has: {lone[0].name}{more}")
    shared = [Loose(UNRECOGNISED, one.name, one, other) for one, other in pairs]
    return [member for loose in shared for member in _matched(loose, a.checkpoint, b.checkpoint, ledger)]


def _extras(block: Block) -> dict[str, Weight]:
    return {f"{extra.kind}.{name}": weight for extra in block.extras for name, weight in extra.weights.items()}


def _lone(a: Mapping[str, Weight], b: Mapping[str, Weight]) -> list[tuple[str, str]]:
    """The side that lacks a part, and the part."""
    return [("B", part) for part in a if part not in b] + [("A", part) for part in b if part not in a]


def _is_turned(part: str, weight: Weight, experts: int | None) -> bool:
    return part == "router" and len(weight.shape) == 2 and weight.shape[0] != weight.shape[1] == experts


def _matched(loose: Loose, a: Checkpoint, b: Checkpoint, ledger: Ledger) -> list[Loose]:
    """One for each expert that it stands for, or none if the two cannot be set against each other."""
    place, part, weights = loose.place, loose.part, (loose.a, loose.b)
    one, other = (
        [side for side in weight.shape if side != 1][:: -1 if turned else 1]
        for weight, turned in zip(weights, loose.transposed, strict=True)
    )
    if one != other:
        ledger.differ(place, f"{part} shape", str(list(loose.a.shape)), str(list(loose.b.shape)), "reshaped")
        return []
    if storage_of(loose.a) != storage_of(loose.b):
        ledger.structure.append(Difference(place, part, storage_of(loose.a), storage_of(loose.b), finding=False))
    if any(weight.name.count(EXPERT) > 1 for weight in weights) or loose.a.per_expert != loose.b.per_expert:
        ledger.skip(f"{part}, whose experts cannot be matched", place)
        return []
    if not loose.a.per_expert:
        return [loose]
    ours, theirs = set(a.expert_ids(loose.a)), set(b.expert_ids(loose.b))
    for name, absent in (("B", ours - theirs), ("A", theirs - ours)):
        if absent:
            ledger.changes.append(Change(place, part, "missing", detail=f"not in {name}", experts=(*sorted(absent),)))
    return [Loose(place, part, loose.a, loose.b, number) for number in sorted(ours & theirs)]
