"""A document as one self-contained page. The templates escape every string that they or matplotlib did not make."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from ffn_inspect import __version__
from ffn_inspect.views.document import (
    Block,
    Breakdown,
    Curves,
    Diagram,
    Document,
    ExpertMap,
    Labelled,
    LayerMap,
    LayerPlot,
    Picture,
    Pictures,
    Section,
    Words,
    spans,
)
from ffn_inspect.views.render.curves import activation_curves
from ffn_inspect.views.render.plots import Plot, expert_map, layer_plot
from ffn_inspect.wording import printable, short_count

_Drawn = Plot | Diagram | LayerMap | Breakdown


def as_html(document: Document) -> str:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "kind": lambda value: type(value).__name__,
        "spans": spans,
        "printable": printable,
        "short_count": short_count,
        "by_label": _by_label,
    }
    sections = [document.header] if document.header else []
    sections += [*document.conclusion, *document.body]
    if not sections or not sections[0].title:
        sections.insert(0, Section(document.subject))
    drawn = [(section, list(_blocks(section))) for section in sections]
    return templates.get_template("page.html").render(document=document, sections=drawn, version=__version__)


def _blocks(section: Section) -> Iterator[Block | _Drawn | list[_Drawn]]:
    """The blocks with their pictures drawn. A list is a gallery of neighbouring plots and diagrams."""
    for block in section.blocks:
        if not isinstance(block, Pictures):
            yield block
            continue
        for is_gallery, run in groupby(_drawn(block.make()), lambda picture: isinstance(picture, Plot | Diagram)):
            if is_gallery:
                yield list(run)
            else:
                yield from run


def _drawn(pictures: Iterable[Picture]) -> Iterator[_Drawn]:
    for picture in pictures:
        match picture:
            case LayerPlot():
                yield layer_plot(picture)
            case ExpertMap():
                yield expert_map(picture)
            case Curves():
                yield from activation_curves(picture.forms)
            case _:
                yield picture  # the templates draw these


def _by_label(block: Labelled) -> list[tuple[str, list[Words]]]:
    return [(label, [words for _, words in rows]) for label, rows in groupby(block.rows, lambda row: row[0])]
