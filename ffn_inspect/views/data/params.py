"""Parameter counts for programs: JSON and CSV."""

import csv
import io
from collections.abc import Iterator, Sequence

from ffn_inspect.params import Params
from ffn_inspect.params.parts import PARTS
from ffn_inspect.views.data.json_lines import json_line
from ffn_inspect.views.data.show import identity, totals
from ffn_inspect.wording import printable

_TOTALS = ("total", "active", "ffn", "mtp", "basis")
_MEASURES = ("stored_elements", "stored_bytes", "bits_per_weight", "ffn_flops_per_token", "ffn_bits_per_weight")


def params_json(report: Params, by_layer: bool) -> str:
    details: dict[str, object] = {
        "parts": report.parts,
        "towers": report.towers,
        "reconciliation": report.reconciliation,
        "active_steps": report.active_steps,
        "active_text": report.active_text,
        "budgets": report.budgets,
        "adapter": report.adapter,
    }
    if by_layer:
        details["layers"] = report.layers
    counts = totals(report) | _measures(report) | details
    notes = [*report.inspection.notes, *report.notes]
    return json_line(identity(report.inspection) | {"params": counts, "notes": notes})


def params_csv(reports: Sequence[Params], by_layer: bool) -> str:
    """A row a model, or a row a layer. An empty cell is not known."""
    output = io.StringIO()
    rows = _layer_rows(reports) if by_layer else _model_rows(reports)
    csv.writer(output, lineterminator="\n").writerows(map(_as_text, row) for row in rows)
    return output.getvalue()


def _measures(report: Params) -> dict[str, float | None]:
    stored = (report.stored.count, report.stored.nbytes) if report.stored else (None, None)
    measures = (*stored, report.bits_per_weight, report.ffn_flops, report.ffn_bits_per_weight)
    return dict(zip(_MEASURES, measures, strict=True))


def _model_rows(reports: Sequence[Params]) -> Iterator[Sequence[object]]:
    yield "model", "model_type", *_TOTALS, *PARTS, *_MEASURES
    for report in reports:
        parts = (report.parts.get(part, None if report.total is None else 0) for part in PARTS)
        name, counts = report.inspection.checkpoint.name, totals(report)
        yield name, report.inspection.model_type, *map(counts.get, _TOTALS), *parts, *_measures(report).values()


def _layer_rows(reports: Sequence[Params]) -> Iterator[Sequence[object]]:
    yield "model", "stack", "layer", "mtp", "basis", "total", *PARTS
    for report in reports:
        is_whole = report.total is not None
        for layer in report.layers:
            place = report.inspection.checkpoint.name, layer.stack, layer.layer, int(layer.mtp), report.basis
            parts = (layer.parts.get(part, 0 if is_whole else None) for part in PARTS)
            yield *place, sum(layer.parts.values()) if is_whole else None, *parts


def _as_text(cell: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{printable(cell)}"
    return printable(cell)
