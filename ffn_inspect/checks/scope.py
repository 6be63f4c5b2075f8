"""What a check's verdict covers, in words."""

from collections.abc import Iterator, Sequence

from ffn_inspect.checks.registry import Rule
from ffn_inspect.checks.subject import Subject
from ffn_inspect.wording import counted


def scope_of(subject: Subject, ran: Sequence[Rule], left_out: int) -> str:
    """`left_out` counts the rules that the user did not select."""
    clauses = [*_headers(subject, ran), *_values(subject, ran)]
    if left_out:
        clauses.append(f"{counted(left_out, 'rule')} not selected")
    return "; ".join(clauses)


def _headers(subject: Subject, ran: Sequence[Rule]) -> Iterator[str]:
    needs = {need for rule in ran if "values" not in rule.needs for need in rule.needs}
    covered = {
        "the files": "files" in needs,
        "the config": "config" in needs,
        "the FFNs' shapes": bool(needs - {"files", "config"} and subject.ffn_weights),
    }
    if parts := [part for part, is_covered in covered.items() if is_covered]:
        other_shapes = "no other shapes" if covered["the FFNs' shapes"] else "no shapes"
        yield f"covers {', '.join(parts)} and {other_shapes}"


def _values(subject: Subject, ran: Sequence[Rule]) -> Iterator[str]:
    rules = [rule for rule in ran if "values" in rule.needs]
    if not rules:
        yield "no values were read"
        return
    scan = subject.scan
    others = scan.other_tensors if any("ffns" not in rule.needs for rule in rules) else 0
    clause = f"covers the values of {counted(scan.ffn_tensors, 'FFN tensor')}"
    if others:
        clause += f", and only NaN and infinity in {counted(others, 'other tensor')}"
    yield clause
    if rest := sum(stored.count for stored in subject.checkpoint.stored) - scan.ffn_tensors - others:
        yield f"the values of {counted(rest, 'tensor')} were not checked"
