"""Parameter counts in the terminal."""

from collections.abc import Sequence

from ffn_inspect.params import Params
from ffn_inspect.views.page import Page
from ffn_inspect.views.params_tables import COMPARED, Table, compared, layer_tables, tables
from ffn_inspect.views.show import print_notes, print_title
from ffn_inspect.views.show_facts import column_names, named_notes
from ffn_inspect.views.terminal import ACCENT, QUIET, bar, text

_BAR_WIDTH = 24


def print_params(reports: Sequence[Params], by_layer: bool) -> None:
    page = Page()
    write_params(page, reports, by_layer)
    page.print()


def write_params(page: Page, reports: Sequence[Params], by_layer: bool) -> None:
    if len(reports) == 1:
        print_title(page, reports[0])
        for table in tables(reports[0], by_layer):
            _print_table(page, table)
    else:
        names = column_names(reports)
        page.side_by_side(names, [compared(report) for report in reports], COMPARED, right=True)
        for name, report in zip(names, reports, strict=True) if by_layer else ():
            for table in layer_tables(report):
                _print_table(page, table, name)
    print_notes(page, named_notes(reports))


def _print_table(page: Page, table: Table, aside: str = "") -> None:
    page.heading(table.title, aside)
    rows = [
        [
            *(text(cell, "bold" if row.is_sum else "") for cell in row.cells),
            text(bar(row.share or 0, min(_BAR_WIDTH, page.width // 4)), ACCENT),
        ]
        for row in table.rows
    ]
    page.columns(rows, (*table.columns, "") if len(table.columns) > 2 else (), right=range(1, len(table.columns)))
    for remark in table.remarks:
        page.paragraph(text(remark, QUIET))
