"""The layers of a comparison, ranked by their output error on a text."""

import math
from collections.abc import Iterator

from ffn_inspect.diff.on_text.results import TextError, TextErrors
from ffn_inspect.groups import by_key
from ffn_inspect.views.diff.places import Namer, layers
from ffn_inspect.views.diff.summary import percent
from ffn_inspect.views.document import (
    Bar,
    Block,
    Cell,
    LayerPlot,
    Paragraph,
    Picture,
    Pictures,
    Section,
    Series,
    Span,
    Sparkline,
    Table,
    quiet,
)
from ffn_inspect.wording import counted

_MOST_RANKED, _MOST_REASONS, _MOST_LINES = 5, 6, 9


def text_sections(text: TextErrors, namer: Namer) -> Iterator[Section]:
    blocks: list[Block] = []
    if text.mean_error is not None:
        blocks += _ranking(text, namer)
        blocks.append(Paragraph(f"mean of {counted(len(text.errors), 'block')}: {percent(text.mean_error)}"))
    by_reason = by_key(text.not_measured, lambda gap: gap.reason)
    for reason, gaps in list(by_reason.items())[:_MOST_REASONS]:
        where = namer.places(gap.place for gap in gaps if gap.place)
        blocks.append(
            Paragraph((Span("not measured: ", "doubt"), reason, quiet(f" (layers: {where})" if where else "")))
        )
    if len(by_reason) > _MOST_REASONS:
        blocks.append(Paragraph(quiet(f"and {len(by_reason) - _MOST_REASONS:,} more; --json has all")))
    blocks += [Paragraph(quiet(note)) for note in text.notes]
    scope = f"on {counted(text.tokens, 'token')} of {text.file}, the worst layers first"
    yield Section("Output error", blocks, asides=[scope if text.errors else f"on {text.file}"])


def _ranking(text: TextErrors, namer: Namer) -> list[Block]:
    ranked = [found for found in text.errors if found.error]
    if not ranked:
        return []
    peak = max((found.error for found in ranked if math.isfinite(found.error)), default=1)
    worst: list[list[Cell]] = []
    for found in ranked[:_MOST_RANKED]:
        bar = Bar(min(found.error / peak, 1), "doubt")
        rerouted = quiet(f"{percent(found.rerouted)} of tokens rerouted") if found.rerouted else ""
        worst.append([namer.kind(found.place), f"layer {found.place.layer}", percent(found.error), bar, rerouted])
    in_order = sorted(text.errors, key=lambda found: found.place.layer or 0)
    by_kind = by_key(in_order, lambda found: namer.kind(found.place))
    courses = []
    for kind, alike in by_kind.items():
        if len(alike) > 1 and len(ranked) > _MOST_RANKED:
            label = f"{kind} layers {layers(found.place for found in alike)}".strip()
            courses.append((quiet(label), Sparkline([min(found.error, peak) for found in alike], "doubt")))
    return [Pictures(lambda: _plot(by_kind)), Table(worst, right=(2,)), Table(courses)]


def _plot(by_kind: dict[str, list[TextError]]) -> Iterator[Picture]:
    lines = []
    for colour, (kind, alike) in enumerate(list(by_kind.items())[:_MOST_LINES]):
        points = {found.place.layer or 0: found.error for found in alike if math.isfinite(found.error)}
        if points:
            lines.append(Series(kind or "dense", points, colour))
    if lines:
        yield LayerPlot("error on the text", "the mean over tokens", lines, scale="percent")
