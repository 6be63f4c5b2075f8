"""A verification as JUnit cases and as GitHub's annotations."""

from collections.abc import Iterator

from ffn_inspect.groups import by_key
from ffn_inspect.verify.results import Verdict, Verification
from ffn_inspect.views.ci.github import Annotation, as_github
from ffn_inspect.views.ci.junit import Case, Suite, as_junit
from ffn_inspect.views.verify import PART_WORDS, error_text, finding_text
from ffn_inspect.wording import counted


def verify_junit(verification: Verification) -> str:
    """A case for each part of each layer that was verified."""
    cases = [_case(verdict, is_engine) for verdict, is_engine in _verdicts(verification)]
    if not verification.is_complete or not cases:
        cases.append(Case("all that was asked for", "error", "; ".join(_remarks(verification))))
    lines = [*_remarks(verification), f"{verification.status}: {verification.coverage.text}"]
    return as_junit([Suite(verification.inspection.checkpoint.name, cases, lines)])


def verify_github(verification: Verification) -> str:
    return as_github(_annotations(verification))


def _verdicts(verification: Verification) -> list[tuple[Verdict, bool]]:
    """Each with whether it is about the user's engine."""
    return [(verdict, False) for verdict in verification.blocks] + [(verdict, True) for verdict in verification.engine]


def _case(verdict: Verdict, is_engine: bool) -> Case:
    name, lines = _name(verdict, is_engine), list(_details(verdict))
    if verdict.status == "verified":
        return Case(name, lines=lines)
    if verdict.status == "mismatch":
        return Case(name, "failure", finding_text(verdict, is_engine), kind="mismatch", lines=lines)
    return Case(name, "error", finding_text(verdict, is_engine), lines=lines)


def _annotations(verification: Verification) -> Iterator[Annotation]:
    """GitHub shows only ten errors of a step, so all verdicts with one cause share one."""
    model = verification.inspection.checkpoint.name
    faulty = [(verdict, is_engine) for verdict, is_engine in _verdicts(verification) if verdict.status != "verified"]
    for (status, finding), alike in by_key(faulty, lambda each: (each[0].status, finding_text(*each))).items():
        first, is_engine = alike[0]
        more = f" and {counted(len(alike) - 1, 'other part')}" if len(alike) > 1 else ""
        yield Annotation("error", status, [f"{model}: {_name(first, is_engine)}{more}: {finding}", *_details(first)])
    is_unexplained = verification.status != "verified" and not faulty
    lines = [f"{model}: {verification.coverage.text}", *_remarks(verification)]
    yield Annotation("error" if is_unexplained else "notice", verification.status, lines)


def _name(verdict: Verdict, is_engine: bool) -> str:
    whose = "your engine's " if is_engine else ""
    return f"{verdict.name} ({whose}{PART_WORDS[verdict.part]})"


def _details(verdict: Verdict) -> Iterator[str]:
    if verdict.form:
        yield f"tested: {verdict.form}"
    if verdict.errors:
        worst = error_text(max(verdict.errors.values()))
        yield f"error {worst} against {verdict.against}, where {error_text(verdict.tolerance)} is allowed"
    for note in verdict.notes:
        yield f"note: {note}"


def _remarks(verification: Verification) -> Iterator[str]:
    yield f"reference: {verification.reference or 'none'}, on {verification.device}"
    for gap in verification.not_covered:
        yield f"not covered: {gap}"
    for note in verification.notes:
        yield f"note: {note}"
