"""A document as Markdown, for a model card or a comment. It has no pictures and no bars."""

import re
from collections.abc import Iterator
from itertools import groupby

from ffn_inspect.views.document import (
    Bar,
    Block,
    Bullets,
    Cell,
    Document,
    Labelled,
    LayerMap,
    Lines,
    Paragraph,
    Section,
    SideBySide,
    Sparkline,
    Table,
    Words,
    spans,
)
from ffn_inspect.views.render.glyphs import sparkline
from ffn_inspect.wording import printable

# An underscore within a word is never emphasis. A colon, an at sign or `www.` could begin a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_BEFORE_LIST_MARK = re.compile(r"^(?=[-+])|^\d+(?=[.)](?: |$))")


def as_markdown(document: Document) -> str:
    pieces = list(_section(document.header, "##")) if document.header else []
    for section in (*document.conclusion, *document.body):
        if not section.is_only_pictures:
            pieces += _section(section, "###")
    return "\n\n".join(filter(None, pieces))


def _section(section: Section, marker: str) -> Iterator[str]:
    if section.title:
        yield f"{marker} {_plain(section.title)}"
    yield " · ".join(filter(None, map(_line, section.asides)))
    yield from map(_block, section.blocks)


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _line(block.words)
        case Bullets():
            return "\n".join(f"- {_line(item)}" for item in block.items)
        case Labelled():
            return _block(Bullets([(f"{label}: ", *spans(words)) if label else words for label, words in block.rows]))
        case Table():
            return _table(block)
        case SideBySide():
            return _table(block.tables(most_models=len(block.models))[0])
        case LayerMap():
            return _line(f"{block.stack}: {block.caption}")
    return ""


def _table(table: Table) -> str:
    shown = [at for at in table.filled_columns if any(_cell(row[at]) for row in table.rows)]
    if not shown:
        return ""
    titles = [_plain(table.titles[at]) if table.titles else "" for at in shown]
    alignments = ["--:" if at in table.right else ":--" for at in shown]
    rows = [[_cell(row[at]) for at in shown] for row in table.rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, alignments, *rows))


def _cell(cell: Cell) -> str:
    match cell:
        case Lines():
            return "<br>".join(map(_inline, cell.lines))
        case Bar():
            return ""
        case Sparkline():
            return sparkline(cell.values)
    return _inline(cell)


def _line(words: Words) -> str:
    """At the start of a line, spaces would begin code, and a dash or a number a list."""
    return _BEFORE_LIST_MARK.sub(r"\g<0>\\", _inline(words).strip())


def _inline(words: Words) -> str:
    pieces = []
    for is_strong, run in groupby(spans(words), lambda span: span.strong):
        text = _plain(tuple(run))
        core = text.strip()  # asterisks beside a space are no emphasis
        pieces.append(text.replace(core, f"**{core}**") if is_strong and core else text)
    return "".join(pieces)


def _plain(words: Words) -> str:
    text = "".join(span.text for span in spans(words))
    return _MARKUP.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)
