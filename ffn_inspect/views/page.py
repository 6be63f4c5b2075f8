"""Headings, hanging paragraphs and aligned columns, printed in one go.

`rich.table` would do the columns, but importing it takes longer than inspecting a small model.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import accumulate, groupby

from rich.cells import cell_len
from rich.text import Text

from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.views.terminal import QUIET, console, text

Cell = str | Text
_WIDEST = 110  # longer lines are hard to read
_GAP, _INDENT, _NARROWEST_COLUMN = 2, 2, 9
_LABEL_WIDTH, _MODEL_WIDTH = 16, 21


def styled(cell: Cell, style: str = "") -> Text:
    return text(cell, style) if isinstance(cell, str) else cell


class Page:
    def __init__(self) -> None:
        self._console = console()
        self._lines: list[Text] = []
        self.width = max(40, min(self._console.width, _WIDEST))

    def heading(self, title: Cell, *asides: Cell, key: Hashable = None) -> None:
        """`key` lets another view find the section, to add pictures to it."""
        if self._lines:
            self._lines.append(Text())
        self.paragraph(Text("  ").join([styled(title, "bold"), *(styled(a, QUIET) for a in asides if a)]), indent=0)

    def paragraph(self, words: Cell, indent: int = _INDENT) -> None:
        self._lines += [Text(" " * indent) + line for line in self._wrapped(styled(words), self.width - indent)]

    def columns(self, rows: Sequence[Sequence[Cell]], titles: Sequence[str] = (), right: Collection[int] = ()) -> None:
        """Columns with nothing in them are left out. The widest ones wrap until all fit."""
        cells = [[styled(cell) for cell in row] for row in rows]
        shown = [at for at, column in enumerate(zip(*cells, strict=True)) if any(column)]
        if titles:
            cells.insert(0, [text(title, QUIET) for title in titles])
        widths = {at: max(cell_len(line) for row in cells for line in row[at].plain.split("\n")) for at in shown}
        room = self.width - _INDENT - _GAP * (len(shown) - 1)
        widths = {at: min(width, self.width) for at, width in widths.items()}
        while sum(widths.values()) > room and max(widths.values()) > _NARROWEST_COLUMN:
            widths[max(widths, key=widths.__getitem__)] -= 1
        for row in cells:
            wrapped = {at: self._wrapped(row[at], widths[at]) for at in shown}
            for number in range(max(map(len, wrapped.values()), default=0)):
                pieces = [lines[number] if number < len(lines) else Text() for lines in wrapped.values()]
                for at, piece in zip(shown, pieces, strict=True):
                    padding = widths[at] - piece.cell_len
                    piece.pad_left(padding) if at in right else piece.pad_right(padding)
                self._lines.append(Text(" " * _INDENT) + Text(" " * _GAP).join(pieces))

    def labelled(self, rows: Sequence[tuple[str, Cell]]) -> None:
        """A label stands once: beside the first of its rows or, if it is long, above it."""
        width = max((len(label) for label, _ in rows if len(label) <= _LABEL_WIDTH), default=0)
        indent = _INDENT + width + _GAP * any(label for label, _ in rows)
        for label, members in groupby(rows, lambda row: row[0]):
            title = text(label, QUIET)
            if title.cell_len > width:
                self.paragraph(title)
            first = len(self._lines)
            for _, cell in members:
                self.paragraph(cell, indent)
            if 0 < title.cell_len <= width:
                self._lines[first] = Text(" " * _INDENT) + title + self._lines[first][_INDENT + title.cell_len :]

    def side_by_side(
        self, names: Sequence[str], models: Sequence[Mapping[str, Cell]], labels: Sequence[str], right: bool = False
    ) -> None:
        """A column a model, in as many tables as the width needs. A row that no model fills is left out."""
        table_count = ceil_div(len(models), max(1, (self.width - _LABEL_WIDTH) // _MODEL_WIDTH))
        length = ceil_div(len(models), table_count)
        for start in range(0, len(models), length):
            shown = models[start : start + length]
            rows: list[list[Cell]] = [["", *(text(name, "bold") for name in names[start : start + length])]]
            for label in labels:
                if any(model.get(label) for model in shown):
                    rows.append([text(label, QUIET), *(model.get(label) or text("-", QUIET) for model in shown)])
            self._lines += [Text()] * bool(self._lines)
            self.columns(rows, right=range(1, length + 1) if right else ())

    def print(self) -> None:
        for line in self._lines:
            line.rstrip()
        self._console.print(Text("\n").join(self._lines), soft_wrap=True)

    def _wrapped(self, words: Text, width: int) -> list[Text]:
        if words.cell_len <= width and "\n" not in words.plain:
            return [words.copy()]
        if (
            width > 1 and words.plain.isascii() and not re.search(r"\s", words.plain)
        ):  # a name, best broken after a hyphen or slash
            pieces = re.findall(rf".{{1,{width}}}$|.{{1,{width - 1}}}[-/]|.{{{width}}}", words.plain)
            return list(words.divide(accumulate(map(len, pieces[:-1]))))
        lines = list(words.wrap(self._console, width, overflow="fold"))
        for line in lines:
            line.rstrip()
        return lines
