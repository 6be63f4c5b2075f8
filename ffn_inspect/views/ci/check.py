"""A check's results as JUnit cases and as GitHub's annotations."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ffn_inspect.checks import RULES, CheckResult, Finding, Skip
from ffn_inspect.groups import by_key
from ffn_inspect.views.check import skipped_rules, tally
from ffn_inspect.views.ci.github import Annotation, Level, as_github
from ffn_inspect.views.ci.junit import Case, Suite, as_junit


def check_junit(results: Sequence[CheckResult]) -> str:
    """A suite a model and a case a rule. A rule that ran only in part counts as skipped."""
    return as_junit(map(_suite, results))


def check_github(results: Sequence[CheckResult]) -> str:
    return as_github(annotation for result in results for annotation in _annotations(result))


def verdict_of(result: CheckResult) -> str:
    return f"{result.status}: {result.scope}"


def local_file(result: CheckResult, finding: Finding) -> Path | None:
    """A file to pin the finding to, relative to the working directory if it lies within."""
    if result.folder is None:
        return None
    name = finding.file if finding.file in result.files else next(iter(result.files), "")
    path = Path(result.folder, name).absolute()
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _suite(result: CheckResult) -> Suite:
    findings = by_key(result.findings, lambda finding: finding.code)
    skips = by_key(result.skipped, lambda skip: skip.code)
    codes = sorted({*findings, *skips, *result.passed})
    cases = [_case(result, code, findings.get(code, []), skips.get(code, [])) for code in codes]
    lines = [f"note: {note}" for note in result.notes]
    if result.status == "unchecked":
        cases.append(Case("could be checked", "error", result.unchecked or ""))
    else:
        lines.append(verdict_of(result))
    return Suite(result.model, cases, lines)


def _case(result: CheckResult, code: str, findings: list[Finding], skips: list[Skip]) -> Case:
    name = f"{code} {RULES[code].name}"
    lines = [line for finding in findings for line in _lines(finding, f"{finding.severity}: ")]
    failed = next(filter(result.fails, findings), None)
    if failed:
        return Case(name, "failure", failed.message, kind=code, lines=lines)
    if skips:
        reasons = (f"in part: {skip.reason}" if skip.partly else skip.reason for skip in skips)
        return Case(name, "skipped", "; ".join(reasons), lines=lines)
    return Case(name, lines=lines)


def _lines(finding: Finding, prefix: str) -> Iterator[str]:
    yield prefix + finding.message
    if finding.hint:
        yield f"help: {finding.hint}"


def _annotations(result: CheckResult) -> Iterator[Annotation]:
    """One for each error and warning. All that needs no action goes with the verdict."""
    remarks: list[str] = []
    for finding in result.findings:
        rule = f"{finding.code} {finding.name}"
        if finding.severity == "note":
            remarks += _lines(finding, f"note {rule}: ")
        else:
            level: Level = "error" if result.fails(finding) else "warning"
            yield Annotation(level, rule, list(_lines(finding, f"{result.model}: ")), local_file(result, finding))
    remarks += [f"note: {note}" for note in result.notes]
    if result.status == "unchecked":
        yield Annotation("error", "not checked", [f"{result.model}: {result.unchecked}", *remarks])
    else:
        skipped = [f"skipped {rules}" for rules in skipped_rules(result)]
        lines = [f"{result.model}: {tally(result)}", result.scope, *skipped, *remarks]
        yield Annotation("notice", result.status, lines)
