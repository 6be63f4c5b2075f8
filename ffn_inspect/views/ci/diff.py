"""A comparison as JUnit cases and as GitHub's annotations."""

from collections.abc import Iterator

from ffn_inspect.checks.places import where
from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import Change, Gap, Place
from ffn_inspect.groups import by_key
from ffn_inspect.views.ci.github import Annotation, as_github
from ffn_inspect.views.ci.junit import Case, Suite, as_junit
from ffn_inspect.views.diff.summary import percent, summary, worst_of
from ffn_inspect.wording import ranges

_MOST_EXAMPLES = 10


def diff_junit(diff: Diff) -> str:
    """A case for each FFN and router that has a result. One for the model holds what belongs to none of them."""
    changes = by_key(diff.changes, lambda change: change.place)
    gaps = by_key(diff.gaps, lambda gap: gap.place)
    places = [place for place in changes | gaps if place]
    cases = [_case(_name(place), changes.get(place, []), gaps.get(place, [])) for place in places]
    if None in gaps or not cases:
        cases.append(_case("the whole model", [], gaps.get(None, [])))
    return as_junit([Suite(_subject(diff), cases, [*_notes(diff), f"{diff.status}: {'; '.join(summary(diff))}"])])


def diff_github(diff: Diff) -> str:
    return as_github(_annotations(diff))


def _case(name: str, changes: list[Change], gaps: list[Gap]) -> Case:
    lines = [*map(_line, changes), *(f"not compared: {gap.reason}" for gap in gaps)]
    findings = [change for change in changes if not change.is_same]
    if findings:
        worst = worst_of(findings)
        return Case(name, "failure", _line(worst), kind=worst.relation, lines=lines)
    if gaps:
        return Case(name, "error", f"not compared: {gaps[0].reason}", lines=lines)
    if changes and all(change.part.startswith("input_norm") for change in changes):
        return Case(name, "skipped", "only the norm before it was compared", lines=lines)
    return Case(name, lines=lines)


def _annotations(diff: Diff) -> Iterator[Annotation]:
    """GitHub shows only ten errors of a step, so all findings of one relation share one."""
    subject = _subject(diff)
    findings = [change for change in diff.changes if not change.is_same]
    for relation, changes in by_key(findings, lambda change: change.relation).items():
        paths = dict.fromkeys(_path(change.place) or change.place.role for change in changes)
        causes = by_key(changes, lambda change: (change.part, change.detail))
        examples = [worst_of(alike) for alike in causes.values()]
        lines = [f"{subject}: {where(list(paths))}"]
        lines += [f"{_name(example.place)}: {_line(example)}" for example in examples[:_MOST_EXAMPLES]]
        if len(examples) > _MOST_EXAMPLES:
            lines.append(f"and {len(examples) - _MOST_EXAMPLES:,} more")
        yield Annotation("error", relation, lines)
    gaps = [f"not compared: {reason}" for reason in dict.fromkeys(gap.reason for gap in diff.gaps)]
    lines = [f"{subject}: {'; '.join(summary(diff))}", *gaps, *_notes(diff)]
    yield Annotation("error" if diff.status == "unconfirmed" else "notice", diff.status, lines)


def _subject(diff: Diff) -> str:
    return f"{diff.a.checkpoint.name} → {diff.b.checkpoint.name}"


def _notes(diff: Diff) -> list[str]:
    return [f"note: {note}" for note in diff.notes]


def _path(place: Place) -> str:
    return ".".join(str(word) for word in (place.stack, place.layer, place.module) if word not in ("", None))


def _name(place: Place) -> str:
    path = _path(place)
    return f"{path} ({place.role})" if path else place.role


def _line(change: Change) -> str:
    """`up of experts 2-5: changed, error 31% where 15% is allowed; scaled by 1.3`"""
    part = f"{change.part} of experts {ranges(change.experts, most=3)}" if change.experts else change.part
    line = change.relation if part == "all" else f"{part}: {change.relation}"
    if change.error:
        line += f", error {percent(change.error)}"
    if change.error and change.allowed is not None:
        line += f" where {percent(change.allowed)} is allowed"
    return f"{line}; {change.detail}" if change.detail else line
