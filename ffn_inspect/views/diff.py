"""A comparison on one screen."""

import math
from collections.abc import Hashable, Sequence

from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import Change
from ffn_inspect.views.diff_facts import Namer, layers, percent, remarks, summary
from ffn_inspect.views.page import Cell, Page
from ffn_inspect.views.show import print_notes
from ffn_inspect.views.show_facts import grouped, quantization_text
from ffn_inspect.views.terminal import BAD, DOUBT, GOOD, QUIET, bar, sparkline, text
from ffn_inspect.wording import counted, ranges

_VERDICTS = {
    "same": ("Same FFNs", GOOD),
    "same_structure": ("Same FFN structure", GOOD),
    "different": ("Different FFNs", BAD),
    "unconfirmed": ("Unconfirmed", DOUBT),
}
_STYLES = {"identical": QUIET, "close": GOOD}
_MOST_ROWS, _MOST_GAPS, _MOST_RANKED, _BAR_WIDTH = 24, 6, 5, 24


def print_diff(diff: Diff) -> None:
    page = Page()
    write_diff(page, diff)
    page.print()


def write_diff(page: Page, diff: Diff) -> None:
    namer = Namer(diff)
    for name, inspection in (("A", diff.a), ("B", diff.b)):
        checkpoint = inspection.checkpoint
        facts = (inspection.model_type, quantization_text(inspection), checkpoint.revision and checkpoint.revision[:7])
        about = text(" · ".join(filter(None, facts)), QUIET)
        page.paragraph(text(f"{name}  ") + text(f"{checkpoint.name}  ", "bold") + about, indent=0)
    _structure(page, diff, namer)
    _values(page, diff, namer)
    _ranking(page, diff, namer)
    _gaps(page, diff, namer)
    print_notes(page, diff.notes)
    word, style = _VERDICTS[diff.status]
    page.heading(text(word, f"bold {style}"))
    for fact in summary(diff):
        page.paragraph(fact)


def _structure(page: Page, diff: Diff, namer: Namer) -> None:
    rows: list[list[Cell]] = [
        [
            text(alike[0].what, BAD if alike[0].finding else QUIET),
            alike[0].a,
            alike[0].b,
            text(namer.places(difference.place for difference in alike), QUIET),
        ]
        for alike in grouped(sorted(diff.structure, key=lambda d: not d.finding), lambda d: (d.what, d.a, d.b))
    ]
    if rows:
        page.heading("Structure")
        _table(page, rows, ("", "A", "B", "layers"))


def _values(page: Page, diff: Diff, namer: Namer) -> None:
    """Parts that fared alike share a row, and then layers that fared alike."""
    told = {(difference.place, difference.what) for difference in diff.structure if difference.finding}
    changes = [change for change in diff.changes if (change.place, change.part) not in told]
    within_layers = grouped(changes, lambda c: (c.place, _fate(c), c.relation not in _STYLES and c.experts))
    rows = grouped(within_layers, lambda cs: (namer.kind(cs[0].place), tuple(c.part for c in cs), _fate(cs[0])))
    members = [[change for alike in row for change in alike] for row in rows]
    members.sort(key=lambda row: (row[0].relation in _STYLES, row[0].relation == "identical"))
    if members:
        page.heading("Weights")
        titles = ("", "layers", "parts", "experts", "", "error")
        _table(page, [_row(row, namer) for row in members], titles, right=(5,))
        lines = dict.fromkeys(
            (row[0].relation, line) for row in members[:_MOST_ROWS] for line in _remarks(row, members, namer)
        )
        page.columns([(text(f"{relation}:", _STYLES.get(relation, BAD)), line) for relation, line in lines])


def _remarks(row: list[Change], rows: list[list[Change]], namer: Namer) -> list[str]:
    """With the place, where the relation alone would not tell which row is meant."""
    relation = row[0].relation
    lines = remarks(row)
    details = {change.detail for other in rows for change in other if change.relation == relation}
    has_peers = sum(other[0].relation == relation for other in rows) > 1
    if has_peers and (len(details) > 1 or row[0].permutation) and len({change.detail for change in row}) == 1:
        parts = ", ".join(dict.fromkeys(change.part for change in row if change.part != "all"))
        where = f"{parts} in {namer.places(change.place for change in row)}".removeprefix(" in ")
        lines = [f"{line} ({where})" for line in lines]
    return lines


def _fate(change: Change) -> Hashable:
    is_named = change.relation in ("swapped", "transposed", "missing", "permuted")
    moves = change.permutation and (change.experts, change.permutation, change.router_followed)
    return change.relation, is_named and change.detail, moves


def _row(changes: Sequence[Change], namer: Namer) -> list[Cell]:
    first = changes[0]
    errors = [change.error for change in changes if change.error]
    experts = {expert for change in changes for expert in change.experts}
    varies = len({change.experts for change in changes}) > 1
    return [
        namer.kind(first.place),
        layers(change.place for change in changes),
        ", ".join(dict.fromkeys(change.part for change in changes)),
        "by layer" if varies else ranges(experts, most=3),
        text(first.relation, _STYLES.get(first.relation, f"bold {BAD}")),
        "…".join(dict.fromkeys(map(percent, (min(errors), max(errors))))) if errors else "",
    ]


def _table(page: Page, rows: Sequence[Sequence[Cell]], titles: Sequence[str], right: Sequence[int] = ()) -> None:
    page.columns(rows[:_MOST_ROWS], titles, right)
    if len(rows) > _MOST_ROWS:
        page.paragraph(text(f"and {counted(len(rows) - _MOST_ROWS, 'more row')}; --json has all", QUIET))


def _ranking(page: Page, diff: Diff, namer: Namer) -> None:
    ranked = [found for found in diff.output_errors if found.error]
    if not ranked:
        return
    page.heading("Output error", "on shared probes, the worst layers first", key="ranking")
    peak = max((found.error for found in ranked if math.isfinite(found.error)), default=1)
    rows: list[list[Cell]] = [
        [namer.kind(f.place), f"layer {f.place.layer}", percent(f.error), text(bar(f.error / peak, _BAR_WIDTH), DOUBT)]
        for f in ranked[:_MOST_RANKED]
    ]
    page.columns(rows, right=(2,))
    if len(ranked) > _MOST_RANKED:
        in_order = sorted(diff.output_errors, key=lambda found: found.place.layer or 0)
        lines: list[list[Cell]] = [
            [
                text(f"{namer.kind(alike[0].place)} layers {layers(f.place for f in alike)}".strip(), QUIET),
                text(sparkline([min(found.error, peak) for found in alike]), DOUBT),
            ]
            for alike in grouped(in_order, lambda found: namer.kind(found.place))
            if len(alike) > 1
        ]
        page.columns(lines)


def _gaps(page: Page, diff: Diff, namer: Namer) -> None:
    groups = grouped(diff.gaps, lambda gap: gap.reason)
    if groups:
        page.heading(text("Not compared", f"bold {DOUBT}"))
    for alike in groups[:_MOST_GAPS]:
        where = namer.places(gap.place for gap in alike if gap.place)
        page.paragraph(text(alike[0].reason) + text(f" (layers: {where})" if where else "", QUIET))
    if len(groups) > _MOST_GAPS:
        page.paragraph(text(f"and {len(groups) - _MOST_GAPS:,} more; --json has all", QUIET))
