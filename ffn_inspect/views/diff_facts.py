"""What the views of a comparison share: its results in words."""

import math
from collections.abc import Iterable, Sequence

from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import SAME, Change, Place
from ffn_inspect.views.show_facts import ROLE_WORDS, grouped
from ffn_inspect.wording import counted, ranges

_NOUNS = {"dense": "dense FFN", "routed_experts": "expert", "shared_experts": "shared FFN"}
_ROUTER = {True: "the router followed. ", False: "the router did not follow. ", None: ""}
_VERDICTS = {
    "same": "the FFNs are the same",
    "same_structure": "the FFNs have the same structure",
    "different": "the FFNs differ",
    "unconfirmed": "the FFNs were compared only in part",
}
_MOST_MOVES = 64


def summary(diff: Diff) -> list[str]:
    """`0 of 128 experts changed`, and so on."""
    findings = [change for change in diff.changes if change.relation not in SAME]
    is_reordered = _is_only_reordered(diff.changes)
    facts = ["the structure differs"] * any(difference.finding for difference in diff.structure)
    facts += [
        f"{tally.changed:,} of {counted(tally.compared, _NOUNS[role])} "
        + ("were only reordered, and their routers followed" if is_reordered and tally.changed else "changed")
        + f" ({tally.total - tally.compared:,} more not compared)" * (tally.compared < tally.total)
        for role, tally in diff.tallies.items()
        if tally.compared
    ]
    if places := {change.place for change in findings if change.place.role == "mixture" and not is_reordered}:
        facts.append(f"the router or other parts of {counted(len(places), 'MoE layer')} changed")
    if parts := {change.part for change in findings if change.place.role == "unrecognised"}:
        facts.append(f"{counted(len(parts), 'unrecognised tensor')} changed")
    missing = [change for change in findings if change.relation == "missing" and change.part == "all"]
    for changes in grouped(missing, lambda change: (bool(change.experts), change.detail)):
        count = sum(len(change.experts) or 1 for change in changes)
        facts.append(f"{counted(count, 'expert' if changes[0].experts else 'FFN')} {changes[0].detail}")
    if qualifier := _qualifier(diff):
        facts.append(qualifier)
    return [*facts, _scope(diff)]


def _scope(diff: Diff) -> str:
    verdict = _VERDICTS[diff.status]
    in_a, in_b = diff.other_tensors
    if in_a != in_b:
        return f"{verdict}; {counted(in_a, 'other tensor')} of A and {in_b:,} of B were not compared"
    if not in_a:
        return f"{verdict}; nothing else was compared"
    return f"{verdict}; {counted(in_a, 'other tensor was', 'other tensors were')} not compared"


def _is_only_reordered(changes: Sequence[Change]) -> bool:
    """Whether whole experts moved, none was copied over another, and the routers went with them."""
    findings = [change for change in changes if change.relation not in SAME]
    moves = [change for change in findings if change.place.role != "mixture"]
    moved = {(change.place, expert) for change in moves for expert in change.experts}
    # A bias of zeros is the same wherever it lies.
    stayed = (change for change in changes if change.relation in SAME and change.part in ("gate", "up", "down"))
    return (
        all(change.relation == "permuted" for change in findings)
        and {c.place.layer for c in findings} == {c.place.layer for c in moves}
        and all(c.router_followed and not c.detail and sorted(c.permutation) == sorted(c.experts) for c in moves)
        and not any((change.place, expert) in moved for change in stayed for expert in change.experts)
    )


def _qualifier(diff: Diff) -> str:
    if diff.headers_only or not any(tally.compared for tally in diff.tallies.values()):
        return "no values were compared"
    if diff.status != "same":
        return ""
    errors = [change.error or 0 for change in diff.changes if change.relation == "close"]
    if not errors:
        return "all FFN values are identical"
    is_quantized = diff.a.checkpoint.quantization or diff.b.checkpoint.quantization
    bound = (
        "the tolerance" if diff.tolerance is not None else "what quantization explains" if is_quantized else "rounding"
    )
    return f"the largest error, {percent(max(errors))}, is within {bound}"


def percent(error: float | None) -> str:
    if error is None:
        return ""
    if error >= 10:
        return "∞" if math.isinf(error) else f"{error:.3g}×"
    return f"{error * 100:.3g}%" if error >= 1e-5 or not error else f"{error * 100:.1e}%"


class Namer:
    """Names places as briefly as the model allows."""

    def __init__(self, diff: Diff) -> None:
        ffns = [*diff.a.ffns, *diff.b.ffns]
        self._has_stacks = any(len({ffn.stack for ffn in side.ffns}) > 1 for side in (diff.a, diff.b))
        self._has_roles = len({ffn.role for ffn in ffns}) > 1 or ffns[0].role != "dense"
        self._has_modules = any(
            len({ffn.module for ffn in alike}) > 1
            for side in (diff.a, diff.b)
            for alike in grouped(side.ffns, lambda ffn: (ffn.stack, ffn.role))
        )

    def kind(self, place: Place) -> str:
        """What a place is, apart from its layer."""
        role = ROLE_WORDS.get(place.role, "MoE") * self._has_roles
        words = (place.stack * self._has_stacks, place.module * self._has_modules, role)
        return "unrecognised" if place.role == "unrecognised" else " ".join(filter(None, words))

    def places(self, places: Iterable[Place]) -> str:
        """`routed 3-60; dense 0-2`."""
        return "; ".join(f"{self.kind(alike[0])} {layers(alike)}".strip() for alike in grouped(places, self.kind))


def layers(places: Iterable[Place]) -> str:
    return ranges((place.layer for place in places if place.layer is not None), most=3)


def remarks(changes: Sequence[Change]) -> list[str]:
    """The detail of the worst of some changes, and the permutation that they share."""
    worst = max(changes, key=lambda c: (bool(c.detail), math.inf if c.error is None else c.error))
    lines = []
    if worst.detail:
        is_general = all(change.detail == worst.detail for change in changes)
        lines.append(worst.detail if is_general else f"{worst.part} of layer {worst.place.layer}: {worst.detail}")
    if worst.permutation:
        moves = [f"{number}←{source}" for number, source in zip(worst.experts, worst.permutation, strict=True)]
        rest = f" and {len(moves) - _MOST_MOVES:,} more (see --json)" * (len(moves) > _MOST_MOVES)
        lines.append(f"{_ROUTER[worst.router_followed]}B←A: {' '.join(moves[:_MOST_MOVES])}{rest}")
    return lines
