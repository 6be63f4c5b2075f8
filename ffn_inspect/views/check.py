"""The document of `check`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from ffn_inspect.checks import CheckResult, Finding
from ffn_inspect.checks.findings import SEVERITIES
from ffn_inspect.checks.places import some
from ffn_inspect.groups import by_key
from ffn_inspect.trained.results import SIGN, LayerScores
from ffn_inspect.views.document import (
    Block,
    Document,
    Labelled,
    LayerPlot,
    Paragraph,
    Pictures,
    Section,
    Series,
    Span,
    Table,
    Tone,
    quiet,
    strong,
)
from ffn_inspect.views.facts import short_revision
from ffn_inspect.wording import counted, short_bytes

_TONES: dict[str, Tone] = {"error": "bad", "warning": "doubt", "note": "accent"}
_LEVELS = {"chance": SIGN}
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
    if result.scores:
        blocks.append(Pictures(partial(_score_plots, result.scores)))
    blocks.append(Table([(Span("note", "accent"), note) for note in result.notes]))
    summary = str(result.unchecked) if result.status == "unchecked" else tally(result)
    blocks.append(Paragraph((_VERDICTS[result.status], "  ", summary)))
    blocks.append(Labelled(list(_scope(result))))
    return Section(result.model, blocks, asides=[result.model_type or "", short_revision(result.revision)])


def _finding(finding: Finding) -> Iterator[Paragraph]:
    severity = finding.severity or "note"
    yield Paragraph((strong(severity, _TONES[severity]), " ", strong(finding.code), " ", quiet(finding.name)))
    yield Paragraph(finding.message, depth=2)
    if finding.code.startswith("FFN1") and 0 < len(finding.tensors) <= 3:  # these messages name only layers
        yield Paragraph(quiet(f"tensors: {some(finding.tensors)}"), depth=2)
    if finding.hint:
        yield Paragraph((Span("help: ", "accent"), finding.hint), depth=2)


def _score_plots(scores: Sequence[LayerScores]) -> Iterator[LayerPlot]:
    for (stack, module), layers in by_key(scores, lambda each: (each.stack, each.module)).items():
        place = f"{stack}.#.{module}".removesuffix(".") + (", the worst expert" if layers[0].experts else "")
        faulty = [each.layer for each in layers if each.has_fault]
        ties = {each.layer: each.tie for each in layers}
        yield LayerPlot("tie between the matrices", place, [Series("tie", ties)], levels=_LEVELS, marked=faulty)
        gates = {each.layer: each.gate_lean for each in layers if each.gate_lean is not None}
        ups = {each.layer: each.up_lean for each in layers if each.up_lean is not None}
        if gates:
            lines = [Series("gate, which leans", gates), Series("up, which should not", ups, colour=1)]
            yield LayerPlot("lean of the rows", place, lines, levels=_LEVELS, marked=faulty)
        routers = {each.layer: each.router for each in layers if each.router is not None}
        if routers:
            lines = [Series("router", routers)]
            yield LayerPlot("router against its experts", stack, lines, levels=_LEVELS, marked=faulty)


def _scope(result: CheckResult) -> Iterator[tuple[str, str]]:
    if result.status != "unchecked":
        yield "checked", "; ".join(result.checked) or "nothing"
        yield "not checked", "; ".join(result.not_checked)
    for rules in skipped_rules(result):
        yield "skipped", rules


def skipped_rules(result: CheckResult) -> Iterator[str]:
    """A line for each reason."""
    for (reason, partly), skips in by_key(result.skipped, lambda skip: (skip.reason, skip.partly)).items():
        codes = [skip.code for skip in skips]
        rules = some(codes) if len(codes) < 3 else counted(len(codes), "rule")
        yield f"{rules} in part: {reason}" if partly else f"{rules}: {reason}"


def tally(result: CheckResult) -> str:
    """`1 error, 51 rules passed, 16 skipped`"""
    counts = Counter(finding.severity for finding in result.findings)
    parts = [counted(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    parts.append(f"{counted(len(result.passed), 'rule')} passed")
    skipped = {skip.code for skip in result.skipped if not skip.partly}
    in_part = {skip.code for skip in result.skipped} - skipped
    if in_part:
        parts.append(f"{len(in_part)} ran in part")
    if skipped:
        parts.append(f"{len(skipped)} skipped")
    if result.bytes_read is not None:
        parts.append(f"{short_bytes(result.bytes_read)} of weights read")
    return ", ".join(parts)
