"""Parameter counts as Markdown, for a model card."""

import re
from collections.abc import Sequence

from ffn_inspect.params import Params
from ffn_inspect.views.params_tables import COMPARED, Row, Table, compared, layer_tables, tables
from ffn_inspect.views.show_facts import column_names, named_notes, totals_text
from ffn_inspect.wording import printable

# An underscore within a word is never emphasis. A colon, an at sign or `www.` could begin a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def params_markdown(reports: Sequence[Params], by_layer: bool) -> str:
    names = column_names(reports)
    if len(reports) == 1:
        blocks = [f"## {_escaped(names[0])}", _escaped(totals_text(reports[0]))]
        blocks += map(_table, tables(reports[0], by_layer))
    else:
        columns = [compared(report) for report in reports]
        labels = [label for label in COMPARED if any(column.get(label) for column in columns)]
        rows = [Row((label, *(column.get(label) or "-" for column in columns)), label == "total") for label in labels]
        blocks = [_table(Table("Parameters", ("", *names), rows))]
        for name, report in zip(names, reports, strict=True) if by_layer else ():
            blocks += [f"## {_escaped(name)}", *map(_table, layer_tables(report))]
    blocks += (f"Note: {_escaped(note)}" for note in named_notes(reports))
    return "\n\n".join(filter(None, blocks))


def _table(table: Table) -> str:
    lines = [list(map(_escaped, table.columns)), [":--", *["--:"] * (len(table.columns) - 1)]]
    for row in table.rows:
        lines.append([f"**{cell}**" if cell and row.is_sum else cell for cell in map(_escaped, row.cells)])
    grid = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return "\n\n".join([f"### {_escaped(table.title)}", grid, *map(_escaped, table.remarks)])


def _escaped(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(words)).translate(_ENTITIES)
