"""The counts of several models side by side."""

from collections.abc import Sequence

from ffn_inspect.params import Params
from ffn_inspect.views.document import SideBySide
from ffn_inspect.views.facts import PART_WORDS, column_names, quantization_text
from ffn_inspect.views.params.tables import percent
from ffn_inspect.wording import short_bytes, short_count

BUDGET_LABELS = ("width/d", "of 8d²")
LABELS = (
    *("type", "counted from", "quantized", "total", "active", "all FFNs", "MTP", "adapter", *PART_WORDS.values()),
    *BUDGET_LABELS,
    *("FFN FLOPs", "stored", "bytes", "bits per weight", "FFN bits per weight"),
)
_COUNTED_FROM = {"headers": "", "one_shard": "one shard", "config": "the config alone"}


def side_by_side(reports: Sequence[Params]) -> SideBySide:
    return SideBySide(column_names(reports), [counts_column(report) for report in reports], LABELS, is_numeric=True)


def counts_column(report: Params) -> dict[str, str]:
    column = {
        "type": report.inspection.type_title or "?",
        "counted from": _COUNTED_FROM[report.basis],
        "quantized": quantization_text(report.inspection),
        "total": "?" if report.total is None else short_count(report.total),
        "active": "?" if report.active is None else short_count(report.active),
        "MTP": short_count(report.mtp) if report.mtp else "",
        "FFN FLOPs": short_count(report.ffn_flops) if report.ffn_flops else "",
        "bits per weight": f"{report.bits_per_weight:.2f}" if report.bits_per_weight else "",
        "FFN bits per weight": f"{report.ffn_bits_per_weight:.2f}" if report.ffn_bits_per_weight else "",
    }
    shares = {"all FFNs": report.ffn, "adapter": report.adapter.total if report.adapter else None}
    shares |= {PART_WORDS[part]: count for part, count in report.parts.items()}
    for label, count in shares.items():
        if count:
            share = f" {percent(count / report.total):>6}" if report.total else ""
            column[label] = short_count(count) + share
    if report.budgets:
        main = [budget for budget in report.budgets if budget.tower == report.budgets[0].tower]
        column["width/d"] = _extremes([budget.width_ratio for budget in main], ".2f")
        column["of 8d²"] = _extremes([budget.of_plain for budget in main], ".0%")
    if report.stored:
        column["stored"] = short_count(report.stored.count)
        column["bytes"] = short_bytes(report.stored.nbytes or 0)
    return column


def _extremes(values: Sequence[float], spec: str) -> str:
    return "…".join(dict.fromkeys(format(value, spec) for value in (min(values), max(values))))
