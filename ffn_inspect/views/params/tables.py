"""One model's counts. In each table the first column holds words, and the others numbers."""

from collections.abc import Iterator, Sequence

from ffn_inspect.groups import by_key
from ffn_inspect.params import Params
from ffn_inspect.params.parts import FFN_PARTS, PARTS
from ffn_inspect.params.report import Step
from ffn_inspect.views.document import Bar, Cell, Paragraph, Section, Table, quiet, strong
from ffn_inspect.views.facts import PART_WORDS, ROLE_WORDS
from ffn_inspect.wording import counted, ranges, short_bytes, short_count

_SHORT_WORDS = {"embeddings": "embed", "attention": "attn", "routed_experts": "routed", "shared_experts": "shared"}
_MOST_BUDGETS, _MOST_NAMES = 8, 3

Row = Sequence[Cell]


def count_sections(report: Params) -> list[Section]:
    return [
        *_parts(report),
        *_adapter(report),
        *_towers(report),
        *_per_token(report),
        *_budget(report),
        *_stored(report),
    ]


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _section(
    title: str, titles: Sequence[str], rows: Sequence[Row], remarks: Sequence[str] = (), aside: str = ""
) -> Iterator[Section]:
    """Nothing, if there are no rows."""
    if rows:
        numbers = [at for at, cell in enumerate(rows[0]) if at and not isinstance(cell, Bar)]
        table = Table(rows, titles, right=numbers)
        yield Section(title, [table, *(Paragraph(quiet(remark)) for remark in remarks)], asides=[aside])


def _sum_row(*cells: str) -> Row:
    return [strong(cell) for cell in cells]


def _share(count: int, whole: int) -> Row:
    share = count / (whole or 1)
    return percent(share), Bar(share)


def _signed(count: int) -> str:
    return f"{count:+,}".replace("-", "−")


def _parts(report: Params) -> Iterator[Section]:
    titles = ("part", "parameters", "share", "")
    whole = report.total or report.ffn or 0
    rows: list[Row] = [(PART_WORDS[part], f"{n:,}", *_share(n, whole)) for part, n in report.parts.items()]
    if report.total is None:
        if report.ffn:
            rows.append(_sum_row("all FFNs", f"{report.ffn:,}", "", ""))
        remark = "Routers are not included. The total is unknown: a config does not give the rest of a model."
        return _section("FFN parameters, from the config alone", titles, rows, [remark])
    label = "total of this shard" if report.basis == "one_shard" else "total"
    rows.append(_sum_row(label, f"{report.total:,}", "", ""))
    return _section("Parameters", titles, rows)


def _adapter(report: Params) -> Iterator[Section]:
    counts = report.adapter
    if counts is None:
        return

    def of(count: int, whole: int | None) -> str:
        return f"{count / whole:.2%}" if whole else "?"

    rows: list[Row] = [
        ("for the FFNs", f"{counts.ffn:,}", of(counts.ffn, report.total)),
        ("other", f"{counts.total - counts.ffn:,}", of(counts.total - counts.ffn, report.total)),
        _sum_row("adapter", f"{counts.total:,}", of(counts.total, report.total)),
    ]
    remark = f"It takes {short_bytes(counts.nbytes)}. The other counts are the base's, and a merge keeps them."
    yield from _section("Adapter", ("", "parameters", "of the total"), rows, [remark])


def _towers(report: Params) -> Iterator[Section]:
    rows: list[Row] = []
    if len(report.towers) > 1:
        for tower, parts in report.towers.items():
            count = sum(parts.values())
            in_ffns = sum(parts.get(part, 0) for part in FFN_PARTS)
            rows.append((tower, f"{count:,}", f"{in_ffns:,}", *_share(count, sum(report.parts.values()))))
    return _section("By tower", ("tower", "parameters", "in FFNs", "share", ""), rows)


def _per_token(report: Params) -> Iterator[Section]:
    has_towers = len(report.towers) > 1
    rows: list[Row] = []
    if report.active is not None:
        if report.active_steps:
            rows.append(("total", f"{report.total:,}"))
            rows += [(step.text, _signed(step.count)) for step in report.active_steps]
        rows.append(_sum_row("active", f"{report.active:,}"))
        if report.active_steps and report.active_text not in (None, report.active):
            without = "input embeddings and other towers" if has_towers else "input embeddings"
            rows.append((f"active without {without}", f"{report.active_text:,}"))
    if report.ffn_flops:
        tower = f" in the {report.inspection.ffns[0].tower} tower" if has_towers else ""
        rows.append((f"FFN FLOPs{tower}, 2 for each weight used", f"{report.ffn_flops:,}"))
    return _section("Per token", (), rows)


def _budget(report: Params) -> Iterator[Section]:
    budgets = report.budgets
    has_towers = len({budget.tower for budget in budgets}) > 1
    has_experts = any(budget.of_plain_per_token != budget.of_plain for budget in budgets)
    rows: list[Row] = []
    for budget in budgets[:_MOST_BUDGETS]:
        label = f"{budget.tower} {ROLE_WORDS[budget.role]}" if has_towers else ROLE_WORDS[budget.role]
        sizes = map(str, (budget.hidden_size, budget.intermediate_size, budget.equal_budget_width))
        per_token = "?" if budget.of_plain_per_token is None else f"{budget.of_plain_per_token:.1%}"
        ratios = f"{budget.width_ratio:.2f}", f"{budget.of_plain:.1%}", per_token if has_experts else ""
        rows.append((label, *sizes, *ratios))
    remarks = ["A plain FFN of width 4d has 8d² weights; a gated one has as many at 8d/3."]
    if len(budgets) > _MOST_BUDGETS:
        remarks.append(f"--json has {counted(len(budgets) - _MOST_BUDGETS, 'more size')}.")
    return _section("FFN budget", ("", "d", "width", "equal budget", "width/d", "of 8d²", "per token"), rows, remarks)


def _stored(report: Params) -> Iterator[Section]:
    stored, steps = report.stored, report.reconciliation[1:]
    if not stored:
        return
    rows: list[Row] = [(stored.text, f"{stored.count:,}", short_bytes(stored.nbytes or 0))]
    for step in steps:
        rows.append((step.text, _signed(step.count), f"−{short_bytes(-step.nbytes)}" if step.nbytes else ""))
    if steps:
        nbytes = sum(step.nbytes or 0 for step in report.reconciliation)
        rows.append(_sum_row("total", f"{report.total:,}", short_bytes(nbytes)))
    remarks = []
    if report.bits_per_weight:
        scales = ", scales included" if any(step.kind == "scales" for step in steps) else ""
        overall, in_ffns = f"{report.bits_per_weight:.2f}", f"{report.ffn_bits_per_weight or 0:.2f}"
        own = f"; {in_ffns} in the FFNs" if report.ffn_bits_per_weight and in_ffns != overall else ""
        remarks.append(f"{overall} bits per weight{scales}{own}")
    remarks += [_names(step) for step in steps if step.names]
    yield from _section("From the files to the total", ("", "elements", "bytes"), rows, remarks)


def _names(step: Step) -> str:
    more = f" and {len(step.names) - _MOST_NAMES} more" if len(step.names) > _MOST_NAMES else ""
    return f"{step.text}: {', '.join(step.names[:_MOST_NAMES])}{more}"


def layer_sections(report: Params, aside: str = "") -> Iterator[Section]:
    """One for each stack. Layers with equal counts share a row."""
    for stack, layers in by_key(report.layers, lambda layer: layer.stack).items():
        parts = [part for part in PARTS if any(part in layer.parts for layer in layers)]
        rows: list[Row] = []
        for alike in by_key(layers, lambda layer: (layer.mtp, *layer.parts.items())).values():
            first = alike[0]
            numbers = ranges((layer.layer for layer in alike), most=len(alike))
            counts = (short_count(first.parts[part]) if part in first.parts else "-" for part in parts)
            rows.append((f"{numbers} MTP" if first.mtp else numbers, *counts, short_count(sum(first.parts.values()))))
        titles = ("layers", *(_SHORT_WORDS.get(part, part) for part in parts), "each")
        yield from _section(f"By layer, in {stack}", titles, rows, aside=aside)
