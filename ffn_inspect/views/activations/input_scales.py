"""Static input scales beside the values that reached them."""

from collections.abc import Iterator, Sequence
from functools import partial

from ffn_inspect.activations.input_scales.results import FAULTS, InputScale, InputScales
from ffn_inspect.groups import by_key
from ffn_inspect.views.activations.figures import magnitude, percent
from ffn_inspect.views.document import (
    Cell,
    LayerPlot,
    Paragraph,
    Picture,
    Pictures,
    Section,
    Series,
    Span,
    Table,
    Words,
    quiet,
)
from ffn_inspect.wording import counted, ranges

_INPUTS = {"x": ("gate", "up"), "h": ("down",)}
_FAULT_WORDS = {"too_small": "far too small", "too_large": "far too large", "invalid": "not a positive number"}
_CAUSES = {
    "inverted": "their reciprocals would fit: the scales are inverted",
    "divided_twice": "they would fit if they had not been divided twice by the format's largest value",
    "not_divided": "they would fit if they were divided by the format's largest value",
    "uncalibrated": "every scale is exactly 1, which a library writes before it has calibrated",
}
_KEY = "range: the largest magnitude that the scale covers; clipped: the values beyond it; x: the input of gate and up"


def scale_sections(found: InputScales) -> Iterator[Section]:
    for (stack, module), scales in by_key(found.scales, lambda scale: (scale.stack, scale.module)).items():
        layers = by_key(sorted(scales, key=lambda scale: scale.layer), lambda scale: scale.layer)
        titles = ("layer", "range x", "peak x", "clipped", "range h", "peak h", "clipped", "")
        rows = [_row(layer, alike) for layer, alike in layers.items()]
        table = Table(rows, titles, right=range(7), folded_as="The scales of each layer")
        facts = [f"{stack}.N.{module}".rstrip("."), ", ".join(dict.fromkeys(scale.format for scale in scales))]
        if any(scale.expert is not None for scale in scales):
            facts.append("each layer's worst expert")
        blocks = Pictures(partial(_plots, layers)), table, Paragraph(quiet(_KEY))
        yield Section("Input scales", list(blocks), asides=[" · ".join(facts)])


def _worst(scales: Sequence[InputScale], projections: Sequence[str] | None = None) -> InputScale | None:
    """A faulty one, or else the one that is fullest."""

    def badness(scale: InputScale) -> tuple[bool, float]:
        fullness = scale.peak / scale.reach if scale.peak and scale.reach > 0 else 0
        return scale.verdict in FAULTS, 1 / fullness if fullness and scale.verdict == "too_large" else fullness

    return max((s for s in scales if projections is None or s.projection in projections), key=badness, default=None)


def _row(layer: int, scales: list[InputScale]) -> list[Cell]:
    row: list[Cell] = [str(layer)]
    for projections in _INPUTS.values():
        scale = _worst(scales, projections)
        if scale is None:
            row += ["-", "-", "-"]
            continue
        row.append(Span(magnitude(scale.reach), "bad" if scale.verdict in FAULTS else "plain"))
        row.append("-" if scale.peak is None else magnitude(scale.peak))
        row.append("-" if scale.clipped is None else percent(scale.clipped))
    faults = dict.fromkeys(scale.verdict.replace("_", " ") for scale in scales if scale.verdict in FAULTS)
    return [*row, Span(", ".join(faults), "bad") if faults else ""]


def _plots(layers: dict[int, list[InputScale]]) -> Iterator[Picture]:
    for name, projections in _INPUTS.items():
        worst = [scale for scales in layers.values() if (scale := _worst(scales, projections))]
        covered = Series("range", {scale.layer: scale.reach for scale in worst if scale.verdict != "invalid"})
        peaks = Series("peak", {scale.layer: scale.peak for scale in worst if scale.peak}, colour=1)
        if covered.points and peaks.points:
            faulty = [scale.layer for scale in worst if scale.verdict in FAULTS]
            caption = "the range that the scale covers, and the peak"
            yield LayerPlot(f"scale of {name}", caption, [covered, peaks], scale="log", marked=faulty)


def scale_findings(found: InputScales) -> Iterator[tuple[str, Words]]:
    return (("input scales", statement) for statement in _statements(found))


def _statements(found: InputScales) -> Iterator[Words]:
    by_verdict = by_key(found.scales, lambda scale: scale.verdict)
    total = len(found.scales)
    for verdict, scales in by_key(found.faulty, lambda scale: scale.verdict).items():
        text = f"{len(scales):,} of {total:,} are {_FAULT_WORDS[verdict]}, in {_layers(scales)}"
        yield Span(f"{text}; {_example(_worst(scales) or scales[0])}", "bad")
    if found.cause:
        yield Span(_CAUSES[found.cause], "bad")
    unknown = by_verdict.get("unknown", [])
    if not found.faulty and total > len(unknown):
        yield Span(f"none of {total - len(unknown):,} is far too small or too large", "good")
        if clipping := by_verdict.get("clips"):
            most = percent(max(scale.clipped or 0 for scale in clipping))
            yield f"{len(clipping):,} clip on this text, at most {most} of their values"
    if unused := by_verdict.get("unused_range"):
        yield f"this text uses little of the range of {len(unused):,}, in {_layers(unused)}"
    if unknown:
        yield Span(f"{len(unknown):,} got too few tokens to be judged", "doubt")
    for reason, unread in by_key(found.unread, lambda scale: scale.reason).items():
        more = f" and {counted(len(unread) - 1, 'other')}" if len(unread) > 1 else ""
        yield Span(f"{unread[0].tensor}{more} not judged: {reason}", "doubt")


def _example(scale: InputScale) -> str:
    if scale.verdict == "invalid":
        return f"{scale.tensor} is {scale.value:g}"
    text = f"{scale.tensor} covers {magnitude(scale.reach)} for a peak of {magnitude(scale.peak or 0)}"
    return f"{text}, and clips {percent(scale.clipped)} of the values" if scale.clipped else text


def _layers(scales: Sequence[InputScale]) -> str:
    numbers = {scale.layer for scale in scales}
    return f"{'layers' if len(numbers) > 1 else 'layer'} {ranges(numbers)}"
