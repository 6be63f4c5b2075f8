"""What a command has to say, apart from how it looks.

Any string here may hold a name from a checkpoint. Escaping it is the renderer's job.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.forms import Form
from ffn_inspect.layouts.grids import ceil_div

Tone = Literal["plain", "good", "bad", "doubt", "accent", "quiet"]
LayerKind = Literal["dense", "MoE", "MTP", "without an FFN", "identical", "close", "different", "not compared"]


class Span(Struct, frozen=True):
    text: str
    tone: Tone = "plain"
    strong: bool = False


Words = str | Span | tuple[str | Span, ...]


def quiet(text: str) -> Span:
    return Span(text, "quiet")


def strong(text: str, tone: Tone = "plain") -> Span:
    return Span(text, tone, strong=True)


def spans(words: Words) -> list[Span]:
    """Without the empty ones."""
    pieces = words if isinstance(words, tuple) else (words,)
    found = [Span(piece) if isinstance(piece, str) else piece for piece in pieces]
    return [span for span in found if span.text]


class Lines(Struct, frozen=True):
    """Several lines in one cell."""

    lines: Sequence[Words]


class Bar(Struct, frozen=True):
    share: float  # from 0 to 1
    tone: Tone = "accent"
    longest: int = 24  # the characters that a full bar takes, if there is room


class Sparkline(Struct, frozen=True):
    values: Sequence[float]
    tone: Tone = "accent"


Cell = Words | Lines | Bar | Sparkline


def is_empty(cell: Cell) -> bool:
    match cell:
        case Lines():
            return not cell.lines
        case Bar():
            return not cell.share
        case Sparkline():
            return not cell.values
    return not spans(cell)


class Paragraph(Struct, frozen=True):
    words: Words
    depth: int = 1  # 0 belongs to the heading, and 2 to the paragraph before


class Bullets(Struct, frozen=True):
    items: Sequence[Words]


class Labelled(Struct, frozen=True):
    """Neighbouring rows with the same label share it."""

    rows: Sequence[tuple[str, Words]]


class Table(Struct, frozen=True):
    rows: Sequence[Sequence[Cell]]
    titles: Sequence[str | Span] = ()
    right: Collection[int] = ()  # the columns of numbers
    folded_as: str = ""  # where pictures tell the same, the table may be folded away under these words

    @property
    def filled_columns(self) -> list[int]:
        """Only these are shown."""
        return [at for at, column in enumerate(zip(*self.rows, strict=True)) if not all(map(is_empty, column))]


class SideBySide(Struct, frozen=True):
    """A column a model, with its cells by label."""

    names: Sequence[str]
    models: Sequence[Mapping[str, Cell]]
    labels: Sequence[str]
    is_numeric: bool = False

    def tables(self, most_models: int) -> list[Table]:
        """As few as hold all models, evenly filled. A row that none of a table's models fills is left out."""
        length = ceil_div(len(self.models), ceil_div(len(self.models), most_models))
        tables = []
        for start in range(0, len(self.models), length):
            rows: list[list[Cell]] = []
            for label in self.labels:
                cells = [model.get(label, "") for model in self.models[start : start + length]]
                if not all(map(is_empty, cells)):
                    rows.append([quiet(label), *(quiet("-") if is_empty(cell) else cell for cell in cells)])
            titles: list[str | Span] = ["", *map(strong, self.names[start : start + length])]
            tables.append(Table(rows, titles, right=range(1, length + 1) if self.is_numeric else ()))
        return tables


class LayerMap(Struct, frozen=True):
    stack: str
    caption: str
    kinds: Mapping[int, LayerKind]


class Series(Struct, frozen=True):
    label: str
    points: Mapping[float, float] | Mapping[int, float]
    colour: int = 0


class LayerPlot(Struct, frozen=True):
    title: str
    caption: str
    lines: Sequence[Series]
    scale: Literal["linear", "log", "percent"] = "linear"
    levels: Mapping[str, float] = {}  # drawn across the plot, under their names
    marked: Collection[int] = ()  # layers with a fault, which get a band behind the lines


class ExpertMap(Struct, frozen=True):
    tokens: Mapping[int, Sequence[int]]  # by layer and expert


class Curves(Struct, frozen=True):
    """The activations of some forms, beside their rivals."""

    forms: Sequence[Form]


class Diagram(Struct, frozen=True):
    title: str
    caption: str
    ffn: Ffn
    factors: Sequence[str]  # what becomes of g, if there is a gate, and of u
    clamp: str


class Slice(Struct, frozen=True):
    label: str
    count: int
    colour: int


class Breakdown(Struct, frozen=True):
    slices: Sequence[Slice]


Picture = LayerMap | LayerPlot | ExpertMap | Curves | Diagram | Breakdown


class Pictures(Struct, frozen=True):
    """`make` is called only by a renderer that can draw."""

    make: Callable[[], Iterable[Picture]]


Block = Paragraph | Bullets | Labelled | Table | SideBySide | LayerMap | Pictures


class Section(Struct, frozen=True):
    title: str | Span
    blocks: Sequence[Block] = ()
    asides: Sequence[str | Span] = ()

    @property
    def is_only_pictures(self) -> bool:
        return bool(self.blocks) and all(isinstance(block, Pictures) for block in self.blocks)


class Document(Struct, frozen=True, kw_only=True):
    """The conclusion goes where its reader looks first: to the end in a terminal, and under the header on a page."""

    command: str
    subject: str
    header: Section | None = None
    body: Sequence[Section]
    conclusion: Sequence[Section] = ()
