"""The document of `check`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ffn_inspect.checks import CheckResult, Finding
from ffn_inspect.checks.findings import SEVERITIES
from ffn_inspect.checks.places import some
from ffn_inspect.groups import by_key
from ffn_inspect.views.document import Block, Document, Paragraph, Section, Span, Table, Tone, quiet, strong
from ffn_inspect.views.facts import short_revision
from ffn_inspect.wording import counted, short_bytes

_TONES: dict[str, Tone] = {"error": "bad", "warning": "doubt", "note": "accent"}
_VERDICTS = {
    "passed": strong("✓ passed", "good"),
    "failed": strong("✗ failed", "bad"),
    "unchecked": strong("? not checked", "doubt"),
}


def check_document(results: Sequence[CheckResult]) -> Document:
    subject = ", ".join(result.model for result in results)
    return Document(command="check", subject=subject, body=[_section(result) for result in results])


def _section(result: CheckResult) -> Section:
    blocks: list[Block] = [paragraph for finding in result.findings for paragraph in _finding(finding)]
    blocks.append(_skipped(result))
    blocks.append(Table([(Span("note", "accent"), note) for note in result.notes]))
    blocks.append(Paragraph((_VERDICTS[result.status], "  ", _summary(result))))
    return Section(result.model, blocks, asides=[result.model_type or "", short_revision(result.revision)])


def _finding(finding: Finding) -> Iterator[Paragraph]:
    severity = finding.severity or "note"
    yield Paragraph((strong(severity, _TONES[severity]), " ", strong(finding.code), " ", quiet(finding.name)))
    yield Paragraph(finding.message, depth=2)
    if finding.code.startswith("FFN1") and 0 < len(finding.tensors) <= 3:  # these messages name only layers
        yield Paragraph(quiet(f"tensors: {some(finding.tensors)}"), depth=2)
    if finding.hint:
        yield Paragraph((Span("help: ", "accent"), finding.hint), depth=2)


def _skipped(result: CheckResult) -> Table:
    rows = []
    for (reason, partly), skips in by_key(result.skipped, lambda skip: (skip.reason, skip.partly)).items():
        codes = [skip.code for skip in skips]
        rules = some(codes) if len(codes) < 3 else counted(len(codes), "rule")
        rows.append([quiet("in part" if partly else "skipped"), quiet(rules), quiet(reason)])
    return Table(rows)


def _summary(result: CheckResult) -> str:
    if result.status == "unchecked":
        return result.unchecked or ""
    counts = Counter(finding.severity for finding in result.findings)
    parts = [counted(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    parts.append(f"{counted(len(result.passed), 'rule')} passed")
    if result.bytes_read is not None:
        parts.append(f"{short_bytes(result.bytes_read)} of weights read")
    return f"{', '.join(parts)}; {result.scope}"
