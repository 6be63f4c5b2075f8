"""What a comparison comes to, in sentences."""

import math
from collections.abc import Iterator, Sequence

from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import REPEATED, SAME, Change
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_NOUNS = {"dense": "dense FFN", "routed_experts": "expert", "shared_experts": "shared FFN"}
_VERDICTS = {
    "same": "the FFNs are the same",
    "same_structure": "the FFNs have the same structure",
    "different": "the FFNs differ",
    "unconfirmed": "the FFNs were compared only in part",
}


def summary(diff: Diff) -> list[str]:
    """`0 of 128 experts changed`, and so on."""
    findings = [change for change in diff.changes if not change.is_same]
    is_reordered = _is_only_reordered(diff.changes)
    facts = []
    if any(difference.finding for difference in diff.structure):
        facts.append("the structure differs")
    facts += _surgery(diff.changes)
    for role, tally in diff.tallies.items():
        if tally.compared:
            fate = "were only reordered, and their routers followed" if is_reordered and tally.changed else "changed"
            rest = f" ({tally.total - tally.compared:,} more not compared)" if tally.compared < tally.total else ""
            facts.append(f"{tally.changed:,} of {counted(tally.compared, _NOUNS[role])} {fate}{rest}")
    mixtures = {change.place for change in findings if change.place.role == "mixture"}
    if mixtures and not is_reordered:
        facts.append(f"the router or other parts of {counted(len(mixtures), 'MoE layer')} changed")
    unrecognised = {change.part for change in findings if change.place.role == "unrecognised"}
    if unrecognised:
        facts.append(f"{counted(len(unrecognised), 'unrecognised tensor')} changed")
    missing = [change for change in findings if change.relation == "missing" and change.part == "all"]
    for (are_experts, detail), changes in by_key(missing, lambda change: (bool(change.experts), change.detail)).items():
        count = sum(len(change.experts) or 1 for change in changes)
        facts.append(f"{counted(count, 'expert' if are_experts else 'FFN')} {detail}")
    return [fact for fact in (*facts, _qualifier(diff), _scope(diff)) if fact]


def _surgery(changes: Sequence[Change]) -> Iterator[str]:
    if moved := [change for change in changes if change.relation == "moved"]:
        fact = f"{counted(len(moved), 'FFN comes', 'FFNs come')} from another layer"
        repeats = sum(change.detail == REPEATED for change in moved)
        yield f"{fact} ({repeats:,} repeated)" if repeats else fact
    if upcycled := sum(change.relation == "upcycled" for change in changes):
        yield f"{counted(upcycled, 'dense FFN was', 'dense FFNs were')} upcycled into experts"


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
    findings = [change for change in changes if not change.is_same]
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


def _qualifier(diff: Diff) -> str | None:
    if diff.headers_only or not any(tally.compared for tally in diff.tallies.values()):
        return "no values were compared"
    if diff.status != "same":
        return None
    errors = [change.error or 0 for change in diff.changes if change.relation == "close"]
    if not errors:
        return "all FFN values are identical"
    is_quantized = any(weight.layout for side in (diff.a, diff.b) for weight in side.ffn_weights)
    bound = "what quantization explains" if is_quantized else "rounding"
    if diff.tolerance is not None:
        bound = "the tolerance"
    return f"the largest error, {percent(max(errors))}, is within {bound}"


def percent(error: float) -> str:
    if error >= 10:
        return "∞" if math.isinf(error) else f"{error:.3g}×"
    return f"{error * 100:.3g}%" if error >= 1e-5 or not error else f"{error * 100:.1e}%"
