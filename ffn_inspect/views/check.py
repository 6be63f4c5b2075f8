"""A check's result in the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from ffn_inspect.checks import CheckResult
from ffn_inspect.checks.findings import SEVERITIES
from ffn_inspect.checks.places import some
from ffn_inspect.groups import by_key
from ffn_inspect.views.page import Page
from ffn_inspect.views.terminal import ACCENT, BAD, DOUBT, GOOD, QUIET, text
from ffn_inspect.wording import counted, short_bytes

_COLOURS = {"error": BAD, "warning": DOUBT, "note": ACCENT, "passed": GOOD, "failed": BAD, "unchecked": DOUBT}
_VERDICTS = {"passed": "✓ passed", "failed": "✗ failed", "unchecked": "? not checked"}


def print_results(results: Sequence[CheckResult]) -> None:
    page = Page()
    for result in results:
        page.heading(result.model, result.model_type or "", (result.revision or "")[:7])
        _findings(page, result)
        _skipped(page, result)
        page.columns([(text("note", ACCENT), note) for note in result.notes])
        verdict = text(_VERDICTS[result.status], f"bold {_COLOURS[result.status]}")
        page.paragraph(verdict + text(f"  {_summary(result)}"))
    if results:
        page.print()


def _findings(page: Page, result: CheckResult) -> None:
    for finding in result.findings:
        severity = finding.severity or "note"
        title = text(severity, f"bold {_COLOURS[severity]}"), text(finding.code, "bold"), text(finding.name, QUIET)
        page.paragraph(Text(" ").join(title))
        page.paragraph(finding.message, indent=4)
        if finding.code.startswith("FFN1") and 0 < len(finding.tensors) <= 3:  # these messages name only layers
            page.paragraph(text(f"tensors: {some(finding.tensors)}", QUIET), indent=4)
        if finding.hint:
            page.paragraph(text("help: ", ACCENT) + text(finding.hint), indent=4)


def _skipped(page: Page, result: CheckResult) -> None:
    rows = []
    for (reason, partly), skips in by_key(result.skipped, lambda skip: (skip.reason, skip.partly)).items():
        codes = [skip.code for skip in skips]
        rules = some(codes) if len(codes) < 3 else counted(len(codes), "rule")
        rows.append([text("in part" if partly else "skipped", QUIET), text(rules, QUIET), text(reason, QUIET)])
    page.columns(rows)


def _summary(result: CheckResult) -> str:
    if result.status == "unchecked":
        return result.unchecked or ""
    counts = Counter(finding.severity for finding in result.findings)
    parts = [counted(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    parts.append(f"{counted(len(result.passed), 'rule')} passed")
    if result.bytes_read is not None:
        parts.append(f"{short_bytes(result.bytes_read)} of weights read")
    return f"{', '.join(parts)}; {result.scope}"
