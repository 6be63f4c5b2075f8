"""Parameter counts as tables of words, for the terminal and for Markdown alike."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ffn_inspect.params import Params
from ffn_inspect.params.parts import FFN_PARTS, PARTS, Part
from ffn_inspect.params.report import Step
from ffn_inspect.views.show_facts import ROLE_WORDS, grouped, quantization_text
from ffn_inspect.wording import counted, ranges, short_bytes, short_count

PART_WORDS: dict[Part, str] = {part: part.replace("_", " ") for part in PARTS}
PART_WORDS |= {"dense": "dense FFN", "latent": "latent projections"}
_SHORT_WORDS = {"embeddings": "embed", "attention": "attn", "routed_experts": "routed", "shared_experts": "shared"}
_MOST_BUDGETS, _MOST_NAMES = 8, 3


class Row(Struct, frozen=True):
    cells: tuple[str, ...]
    is_sum: bool = False
    share: float | None = None  # to be drawn as a bar


class Table(Struct, frozen=True):
    """The first column holds words, and the others numbers."""

    title: str
    columns: tuple[str, ...]
    rows: list[Row]
    remarks: tuple[str, ...] = ()


def tables(report: Params, by_layer: bool) -> list[Table]:
    found = [_parts(report), _towers(report), _per_token(report), _budget(report), _stored(report)]
    return [table for table in found + (layer_tables(report) if by_layer else []) if table.rows]


def _share_row(label: str, count: int, whole: int, *more: str) -> Row:
    share = count / (whole or 1)
    return Row((label, f"{count:,}", *more, _percent(share)), share=share)


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _signed(count: int) -> str:
    return f"{count:+,}".replace("-", "−")


def _parts(report: Params) -> Table:
    rows = [_share_row(PART_WORDS[part], n, report.total or report.ffn or 0) for part, n in report.parts.items()]
    if report.total is None:
        rows += [Row(("all FFNs", f"{report.ffn:,}", ""), is_sum=True)] if report.ffn else []
        remark = "Routers are not included. The total is unknown: a config does not give the rest of a model."
        return Table("FFN parameters, from the config alone", ("part", "parameters", "share"), rows, (remark,))
    label = "total of this shard" if report.basis == "one_shard" else "total"
    return Table("Parameters", ("part", "parameters", "share"), [*rows, Row((label, f"{report.total:,}", ""), True)])


def _towers(report: Params) -> Table:
    rows = [
        _share_row(
            tower, sum(parts.values()), sum(report.parts.values()), f"{sum(parts.get(p, 0) for p in FFN_PARTS):,}"
        )
        for tower, parts in report.towers.items()
    ]
    return Table("By tower", ("tower", "parameters", "in FFNs", "share"), rows if len(rows) > 1 else [])


def _per_token(report: Params) -> Table:
    rows = []
    if report.active is not None:
        if report.active_steps:
            rows = [Row(("total", f"{report.total:,}"))]
            rows += [Row((step.text, _signed(step.count))) for step in report.active_steps]
        rows.append(Row(("active", f"{report.active:,}"), is_sum=True))
        if report.active_steps and report.active_text not in (None, report.active):
            without = "input embeddings" + " and other towers" * (len(report.towers) > 1)
            rows.append(Row((f"active without {without}", f"{report.active_text:,}")))
    if report.ffn_flops:
        tower = f" in the {report.inspection.ffns[0].tower} tower" * (len(report.towers) > 1)
        rows.append(Row((f"FFN FLOPs{tower}, 2 for each weight used", f"{report.ffn_flops:,}")))
    return Table("Per token", ("", "count"), rows)


def _budget(report: Params) -> Table:
    budgets = report.budgets
    names_towers = len({budget.tower for budget in budgets}) > 1
    has_experts = any(budget.of_plain_per_token != budget.of_plain for budget in budgets)
    rows = []
    for budget in budgets[:_MOST_BUDGETS]:
        label = f"{budget.tower} " * names_towers + ROLE_WORDS[budget.role]
        sizes = map(str, (budget.hidden_size, budget.intermediate_size, budget.equal_budget_width))
        per_token = "?" if budget.of_plain_per_token is None else f"{budget.of_plain_per_token:.1%}"
        ratios = (f"{budget.width_ratio:.2f}", f"{budget.of_plain:.1%}", *[per_token] * has_experts)
        rows.append(Row((label, *sizes, *ratios)))
    columns = ("", "d", "width", "equal budget", "width/d", "of 8d²", *["per token"] * has_experts)
    remarks = ["A plain FFN of width 4d has 8d² weights; a gated one has as many at 8d/3."]
    remarks += [f"--json has {counted(len(budgets) - len(rows), 'more size')}."] * (len(budgets) > len(rows))
    return Table("FFN budget", columns, rows, tuple(remarks))


def _stored(report: Params) -> Table:
    if not (stored := report.stored):
        return Table("", (), [])
    steps = report.reconciliation[1:]
    rows = [Row((stored.text, f"{stored.count:,}", short_bytes(stored.nbytes or 0)))]
    rows += [Row((s.text, _signed(s.count), f"−{short_bytes(-s.nbytes)}" if s.nbytes else "")) for s in steps]
    if steps:
        nbytes = sum(step.nbytes or 0 for step in report.reconciliation)
        rows.append(Row(("total", f"{report.total:,}", short_bytes(nbytes)), is_sum=True))
    remarks = [_names(step) for step in steps if step.names]
    if report.bits_per_weight:
        scales = ", scales included" * any(step.kind == "scales" for step in steps)
        remarks.insert(0, f"{report.bits_per_weight:.2f} bits per weight{scales}")
    return Table("From the files to the total", ("", "elements", "bytes"), rows, tuple(remarks))


def _names(step: Step) -> str:
    more = f" and {len(step.names) - _MOST_NAMES} more" * (len(step.names) > _MOST_NAMES)
    return f"{step.text}: {', '.join(step.names[:_MOST_NAMES])}{more}"


def layer_tables(report: Params) -> list[Table]:
    """One for each stack. Layers with equal counts share a row."""
    found = []
    for layers in grouped(report.layers, lambda layer: layer.stack):
        parts = [part for part in PARTS if any(part in layer.parts for layer in layers)]
        rows = []
        for alike in grouped(layers, lambda layer: (layer.mtp, *layer.parts.items())):
            first = alike[0]
            label = ranges((layer.layer for layer in alike), most=len(alike)) + " MTP" * first.mtp
            counts = (short_count(first.parts[part]) if part in first.parts else "-" for part in parts)
            rows.append(Row((label, *counts, short_count(sum(first.parts.values())))))
        columns = ("layers", *(_SHORT_WORDS.get(part, part) for part in parts), "each")
        found.append(Table(f"By layer, in {layers[0].stack}", columns, rows))
    return found


COMPARED = (
    *("type", "counted from", "quantized", "total", "active", "all FFNs", "MTP", *PART_WORDS.values()),
    *("width/d", "of 8d²", "FFN FLOPs", "stored", "bytes", "bits per weight"),
)


def compared(report: Params) -> dict[str, str]:
    """One model's column when several are set side by side, by the labels of `COMPARED`."""
    column = {"type": report.inspection.model_type or "?", "quantized": quantization_text(report.inspection)}
    column["counted from"] = {"headers": "", "one_shard": "one shard", "config": "the config alone"}[report.basis]
    column |= {k: "?" if n is None else short_count(n) for k, n in (("total", report.total), ("active", report.active))}
    column |= dict(_counts(report))
    if main := [budget for budget in report.budgets if budget.tower == report.budgets[0].tower]:
        column["width/d"] = _extremes([budget.width_ratio for budget in main], ".2f")
        column["of 8d²"] = _extremes([budget.of_plain for budget in main], ".0%")
    if report.stored:
        column |= {"stored": short_count(report.stored.count), "bytes": short_bytes(report.stored.nbytes or 0)}
    return column | ({"bits per weight": f"{report.bits_per_weight:.2f}"} if report.bits_per_weight else {})


def _counts(report: Params) -> Iterator[tuple[str, str]]:
    for label, count in (("all FFNs", report.ffn), *((PART_WORDS[part], n) for part, n in report.parts.items())):
        if count:
            yield label, short_count(count) + (f" {_percent(count / report.total):>6}" if report.total else "")
    yield from ((label, short_count(n)) for label, n in (("MTP", report.mtp), ("FFN FLOPs", report.ffn_flops)) if n)


def _extremes(values: Sequence[float], spec: str) -> str:
    return "…".join(dict.fromkeys(format(value, spec) for value in (min(values), max(values))))
