"""What a comparison comes to, in sentences."""

import math
from collections.abc import Iterator, Sequence

from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import REPEATED, Change
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_NOUNS = {"dense": "dense FFN", "routed_experts": "expert", "shared_experts": "shared FFN"}
_HARMLESS = {
    "rescaled": "moved scales",
    "rotated": "a rotation",
    "padded": "padding",
    "pruned": "the removal of dead channels",
    "permuted": "the order of channels",
}
_VERDICTS = {
    "same": "the FFNs are the same",
    "same_structure": "the FFNs have the same structure",
    "different": "the FFNs differ",
    "unconfirmed": "the FFNs were compared only in part",
}


def summary(diff: Diff) -> list[str]:
    """`0 of 128 experts changed`, and so on."""
    findings = [change for change in diff.changes if not change.is_same]
    facts = []
    if any(difference.finding for difference in diff.structure):
        facts.append("the structure differs")
    facts += _surgery(diff.changes)
    for role, tally in diff.tallies.items():
        if tally.compared:
            rest = f" ({tally.total - tally.compared:,} more not compared)" if tally.compared < tally.total else ""
            facts.append(f"{tally.changed:,} of {counted(tally.compared, _NOUNS[role])} changed{rest}")
    mixtures = {change.place for change in findings if change.place.role == "mixture"}
    if mixtures:
        facts.append(f"the router or other parts of {counted(len(mixtures), 'MoE layer')} changed")
    if norms := {(c.place.stack, c.place.layer) for c in findings if c.part.startswith("input_norm")}:
        facts.append(f"the norm before the FFN changed in {counted(len(norms), 'layer')}")
    if scales := {(c.place.stack, c.place.layer) for c in findings if c.part.endswith("input_scale")}:
        facts.append(f"activation scales are wrong in {counted(len(scales), 'layer')}")
    facts += [change.detail for change in findings if change.part == "residual_stream" and change.detail]
    unrecognised = {change.part for change in findings if change.place.role == "unrecognised"}
    if unrecognised:
        facts.append(f"{counted(len(unrecognised), 'unrecognised tensor')} changed")
    missing = [change for change in findings if change.relation == "missing" and change.part == "all"]
    for (are_experts, detail), changes in by_key(missing, lambda change: (bool(change.experts), change.detail)).items():
        count = sum(len(change.experts) or 1 for change in changes)
        facts.append(f"{counted(count, 'expert' if are_experts else 'FFN')} {detail}")
    return [fact for fact in (*facts, _harmless(diff), _qualifier(diff), _scope(diff)) if fact]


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


def _harmless(diff: Diff) -> str | None:
    """What was done without changing the function."""
    done = set()
    for change in diff.changes:
        if change.harmless and change.permutation:
            done.add("the order of experts and of their routers' rows")
        elif change.harmless and change.relation in _HARMLESS and change.place.role != "mixture":
            done.add(_HARMLESS[change.relation])
    return f"undone before comparing: {', '.join(sorted(done))}" if done else None


def _qualifier(diff: Diff) -> str | None:
    if diff.headers_only or not any(tally.compared for tally in diff.tallies.values()):
        return "no values were compared"
    if diff.status != "same":
        return None
    # A rescaled norm is not near A's, and need not be: its readers have the error that counts.
    moved = [change for change in diff.changes if change.relation not in ("identical", "upcycled")]
    errors = [c.error or 0 for c in moved if c.relation == "close" or not c.part.startswith("input_norm")]
    if not moved:
        return "all FFN values are identical"
    if not errors or (not max(errors) and _harmless(diff)):
        return "no error remains"
    is_quantized = any(weight.layout for side in (diff.a, diff.b) for weight in side.ffn_weights)
    bound = "what quantization explains" if is_quantized else "rounding"
    if diff.tolerance is not None:
        bound = "the tolerance"
    return f"the largest error, {percent(max(errors))}, is within {bound}"


def worst_of(changes: Sequence[Change]) -> Change:
    """One that names a cause, if there is any."""
    return max(changes, key=lambda change: (bool(change.detail), math.inf if change.error is None else change.error))


def percent(error: float) -> str:
    if error >= 10:
        return "∞" if math.isinf(error) else f"{error:.3g}×"
    return f"{error * 100:.3g}%" if error >= 1e-5 or not error else f"{error * 100:.1e}%"
