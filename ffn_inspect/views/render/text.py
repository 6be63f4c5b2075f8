"""A document in the terminal: headings, hanging paragraphs and aligned columns.

`rich.table` would do the columns, but importing it takes longer than inspecting a small model.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

from rich.cells import cell_len
from rich.text import Text

from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.views.document import (
    Bar,
    Block,
    Bullets,
    Cell,
    Document,
    Labelled,
    LayerKind,
    LayerMap,
    Lines,
    Paragraph,
    Section,
    SideBySide,
    Span,
    Sparkline,
    Table,
    Tone,
    Words,
    quiet,
    spans,
    strong,
)
from ffn_inspect.views.render.glyphs import bar, sparkline
from ffn_inspect.views.terminal import console
from ffn_inspect.wording import printable

_COLOURS: dict[Tone, str] = {
    "plain": "",
    "good": "green",
    "bad": "red",
    "doubt": "yellow",
    "accent": "cyan",
    "quiet": "dim",
}
_LAYER_MARKS: dict[LayerKind, Span] = {
    "dense": Span("▄"),
    "MoE": Span("█", "accent"),
    "MTP": quiet("░"),
    "without an FFN": quiet("·"),
    "identical": quiet("="),
    "close": Span("≈", "good"),
    "different": Span("✗", "bad"),
    "not compared": Span("?", "doubt"),
}
_WIDEST = 110  # longer lines are hard to read
_GAP, _INDENT, _NARROWEST_COLUMN = 2, 2, 9
_LABEL_WIDTH, _MODEL_WIDTH = 16, 21


def print_text(document: Document) -> None:
    screen = _Screen()
    if document.header:
        screen.section(document.header)
    for section in (*document.body, *document.conclusion):
        if not section.is_only_pictures:
            screen.section(section)
    screen.print()


def _text(words: Words) -> Text:
    """Every string goes through here, so that a name from a checkpoint cannot drive the terminal."""
    text = Text()
    for span in spans(words):
        colour = _COLOURS[span.tone]
        text.append(printable(span.text), f"bold {colour}".strip() if span.strong else colour)
    return text


def _aside(words: str | Span) -> Text:
    return _text(quiet(words) if isinstance(words, str) else words)


def _legend(blocks: Sequence[Block]) -> list[Text]:
    used = {kind for block in blocks if isinstance(block, LayerMap) for kind in block.kinds.values()}
    return [_text((mark, quiet(f" {kind}"))) for kind, mark in _LAYER_MARKS.items() if kind in used]


def _cell(cell: Cell, bar_width: int = 0, step: int = 1) -> Text:
    match cell:
        case Lines():
            return Text("\n").join(map(_text, cell.lines))
        case Bar():
            return _text(Span(bar(cell.share, bar_width), cell.tone))
        case Sparkline():
            return _text(Span(sparkline(cell.values, step), cell.tone))
    return _text(cell)


def _width(column: Sequence[Text]) -> int:
    return max(cell_len(line) for cell in column for line in cell.plain.split("\n"))


class _Screen:
    """Gathers lines, and prints them in one go."""

    def __init__(self) -> None:
        self._console = console()
        self._lines: list[Text] = []
        self._width = max(40, min(self._console.width, _WIDEST))

    def section(self, section: Section) -> None:
        if section.title:
            title = strong(section.title) if isinstance(section.title, str) else section.title
            pieces = [_text(title), *map(_aside, section.asides), *_legend(section.blocks)]
            self._blank_line()
            self._paragraph(Text("  ").join(filter(None, pieces)), indent=0)
        for block in section.blocks:
            self._block(block)

    def print(self) -> None:
        for line in self._lines:
            line.rstrip()
        if self._lines:
            self._console.print(Text("\n").join(self._lines), soft_wrap=True)

    def _block(self, block: Block) -> None:
        match block:
            case Paragraph():
                self._paragraph(_text(block.words), _INDENT * block.depth)
            case Bullets():
                self._table(Table([(quiet("-"), item) for item in block.items]))
            case Labelled():
                self._labelled(block)
            case Table():
                self._table(block)
            case SideBySide():
                for table in block.tables(most_models=(self._width - _LABEL_WIDTH) // _MODEL_WIDTH):
                    self._blank_line()
                    self._table(table)
            case LayerMap():
                self._paragraph(_text((quiet(f"{block.stack}: "), block.caption)), _INDENT)
                if len(set(block.kinds.values())) > 1:
                    self._table(Table(list(self._map_rows(block)), right=(0,)))

    def _blank_line(self) -> None:
        if self._lines:
            self._lines.append(Text())

    def _paragraph(self, words: Text, indent: int) -> None:
        self._lines += [Text(" " * indent) + line for line in self._wrapped(words, self._width - indent)]

    def _labelled(self, block: Labelled) -> None:
        """A label stands once: beside the first of its rows or, if it is long, above it."""
        labels = [label for label, _ in block.rows]
        width = max((len(label) for label in labels if len(label) <= _LABEL_WIDTH), default=0)
        indent = _INDENT + width + _GAP if any(labels) else _INDENT
        for label, rows in groupby(block.rows, lambda row: row[0]):
            title = _aside(label)
            if title.cell_len > width:
                self._paragraph(title, _INDENT)
            first = len(self._lines)
            for _, words in rows:
                self._paragraph(_text(words), indent)
            if 0 < title.cell_len <= width:
                self._lines[first] = Text(" " * _INDENT) + title + self._lines[first][_INDENT + title.cell_len :]

    def _map_rows(self, layer_map: LayerMap) -> Iterator[tuple[Words, Words]]:
        """One mark a layer, in tens, each row headed by the number of its first layer."""
        layers = list(layer_map.kinds)
        most_tens = (self._width - 7) // 11
        row_count = ceil_div(len(layers), 10 * most_tens)
        length = 10 * ceil_div(len(layers), 10 * row_count)
        for start in range(0, len(layers), length):
            marks: list[str | Span] = []
            for at, layer in enumerate(layers[start : start + length]):
                if at and at % 10 == 0:
                    marks.append(" ")
                marks.append(_LAYER_MARKS[layer_map.kinds[layer]])
            yield quiet(str(layers[start])), tuple(marks)

    def _table(self, table: Table) -> None:
        """The widest columns wrap until all fit."""
        columns = self._columns(table)
        widths = {at: min(_width(column), self._width) for at, column in columns.items()}
        room = self._width - _INDENT - _GAP * (len(columns) - 1)
        while sum(widths.values()) > room and max(widths.values()) > _NARROWEST_COLUMN:
            widths[max(widths, key=widths.__getitem__)] -= 1
        for row in zip(*columns.values(), strict=True):
            wrapped = [self._wrapped(cell, width) for cell, width in zip(row, widths.values(), strict=True)]
            for number in range(max(map(len, wrapped))):
                pieces = [lines[number] if number < len(lines) else Text() for lines in wrapped]
                for at, piece in zip(columns, pieces, strict=True):
                    pad = piece.pad_left if at in table.right else piece.pad_right
                    pad(widths[at] - piece.cell_len)
                self._lines.append(Text(" " * _INDENT) + Text(" " * _GAP).join(pieces))

    def _columns(self, table: Table) -> dict[int, list[Text]]:
        """Each column under its title. Bars and sparklines share the room that the words leave."""
        columns: dict[int, list[Text]] = {}
        drawn: dict[int, list[Cell]] = {}
        for at in table.filled_columns:
            cells = [row[at] for row in table.rows]
            columns[at] = [_aside(table.titles[at])] if table.titles else []
            if any(isinstance(cell, Bar | Sparkline) for cell in cells):
                drawn[at] = cells
            else:
                columns[at] += map(_cell, cells)
        spare = self._width - sum(_GAP + _width(column) for at, column in columns.items() if at not in drawn)
        for at, cells in drawn.items():
            room = max(0, spare // len(drawn) - _GAP)
            longest_bar = max(cell.longest if isinstance(cell, Bar) else 0 for cell in cells)
            most_marks = max(len(cell.values) if isinstance(cell, Sparkline) else 0 for cell in cells)
            bar_width, step = min(longest_bar, self._width // 4, room), 1
            if table.titles and longest_bar and columns[at][0].cell_len > bar_width:
                columns[at] = [Text()]
            if table.titles and most_marks > room:  # without a title to say so, a sparkline wraps instead
                step = ceil_div(most_marks, max(room, _NARROWEST_COLUMN))
                columns[at][0] += _aside(f", {step} to a mark")
            drawings = [_cell(cell, bar_width, step) for cell in cells]
            columns[at] += drawings
            if not any(drawings):
                del columns[at]
        return columns

    def _wrapped(self, words: Text, width: int) -> list[Text]:
        if words.cell_len <= width and "\n" not in words.plain:
            return [words.copy()]
        is_name = words.plain.isascii() and not re.search(r"\s", words.plain)
        if is_name and width > 1:  # best broken after a hyphen or slash
            pieces = re.findall(rf".{{1,{width}}}$|.{{1,{width - 1}}}[-/]|.{{{width}}}", words.plain)
            return list(words.divide(accumulate(map(len, pieces[:-1]))))
        lines = list(words.wrap(self._console, width, overflow="fold"))
        for line in lines:
            line.rstrip()
        return lines
