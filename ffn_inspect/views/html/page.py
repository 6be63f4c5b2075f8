"""A `Page` that becomes HTML. Every string is escaped by the templates, unless they or matplotlib made it."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from msgspec import Struct

from ffn_inspect import __version__
from ffn_inspect.views.page import Cell, Page, styled
from ffn_inspect.views.terminal import bar_length
from ffn_inspect.wording import printable


class Section(Struct, frozen=True):
    title: Cell
    asides: Sequence[Cell]
    blocks: list[Markup]
    key: Hashable = None


class HtmlPage(Page):
    """The first section is the page's header."""

    def __init__(self) -> None:
        super().__init__()
        self.width = 160  # so that no view holds anything back for want of room
        self.sections: list[Section] = []

    def heading(self, title: Cell, *asides: Cell, key: Hashable = None) -> None:
        self.sections.append(Section(title, [aside for aside in asides if aside], [], key))

    def add(self, block: Markup) -> None:
        if not self.sections:
            self.heading("")
        self.sections[-1].blocks.append(block)

    def paragraph(self, words: Cell, indent: int = 0) -> None:
        self.add(part("paragraph", words))

    def columns(self, rows: Sequence[Sequence[Cell]], titles: Sequence[str] = (), right: Collection[int] = ()) -> None:
        if shown := [at for at, column in enumerate(zip(*rows, strict=True)) if any(column)]:
            self.add(part("table", rows, titles, shown, right))

    def labelled(self, rows: Sequence[tuple[str, Cell]]) -> None:
        groups = [(label, [cell for _, cell in run]) for label, run in groupby(rows, lambda row: row[0])]
        self.add(part("labelled", groups))

    def section(self, key: Hashable) -> Section | None:
        return next((found for found in self.sections if found.key == key), None)

    def html(self, command: str, subject: str) -> str:
        return (
            _templates()
            .get_template("page.html")
            .render(command=command, subject=subject, sections=self.sections, version=__version__)
        )


def part(name: str, *arguments: Any) -> Markup:
    """One of the macros in parts.html."""
    return Markup(getattr(_templates().get_template("parts.html").module, name)(*arguments))


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"runs": _runs, "printable": printable, "bar_length": lambda c: bar_length(styled(c).plain)}
    return templates


def _runs(cell: Cell) -> Iterator[tuple[str, str]]:
    """The cell in pieces of one style each. The words of a terminal style, such as `bold cyan`, are CSS classes."""
    words = styled(cell)
    styles = [str(words.style)] * len(words)
    for start, end, style in words.spans:
        styles[start:end] = [f"{outer} {style}" for outer in styles[start:end]]
    for style, run in groupby(zip(styles, words.plain, strict=True), lambda pair: pair[0]):
        yield style.strip(), "".join(character for _, character in run)
