"""The figures that are shown for each layer."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ffn_inspect.activations.results import FP8_MAX, FP16_MAX, NEAR_ZERO, Layer
from ffn_inspect.views.document import Span, Tone, Words


class Figure(Struct, frozen=True):
    title: str
    meaning: str
    of: Callable[[Layer], float | None]
    kind: Literal["share", "count", "peak"] = "share"

    def cell(self, layer: Layer) -> Words:
        value = self.of(layer)
        if value is None:
            return "-"
        if self.kind == "peak":
            return Span(magnitude(value), peak_tone(value))
        return percent(value) if self.kind == "share" else magnitude(value)


def figures_of(layers: list[Layer], limit: float | None) -> list[Figure]:
    """Those that say something about these layers."""
    by_sign = all(layer.firing_means == "positive" for layer in layers)
    firing = "the activation's input is positive" if by_sign else "h is not zero"
    figures = [Figure("firing", firing, lambda layer: layer.firing)]
    if any(layer.zero >= 0.001 for layer in layers):
        figures.append(Figure("zero", "h is exactly zero", lambda layer: layer.zero))
    figures += [
        Figure("near 0", f"|h| is at most {NEAR_ZERO:.0%} of the token's largest", lambda layer: layer.near_zero),
        Figure("never", "channels that did not fire once", lambda layer: layer.never_fired, kind="count"),
        Figure("saturated", "within 1% of the activation's bound", lambda layer: layer.saturated),
        Figure("clamped", "the model's clamp changes g or u", lambda layer: layer.clamped),
    ]
    if limit:
        meaning = f"a clamp at {limit:g} would change g or u"
        figures.append(Figure(f"over {limit:g}", meaning, lambda layer: layer.over_limit))
    figures.append(Figure("peak h", "the largest |h|", lambda layer: layer.peaks.hidden, kind="peak"))
    figures.append(Figure("peak out", "the largest output", lambda layer: layer.peaks.output, kind="peak"))
    return [figure for figure in figures if any(figure.of(layer) is not None for layer in layers)]


def percent(share: float) -> str:
    """Only none is `0` and only all is `100%`."""
    if share in (0, 1):
        return "100%" if share else "0"
    if share < 1e-5:
        return "<.001%"
    return f"{share:.3%}" if share < 1e-3 else f"{min(share, 0.999):.1%}"


def magnitude(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def peak_tone(value: float, in_range: Tone = "plain") -> Tone:
    if value > FP16_MAX:
        return "bad"
    return "doubt" if value > FP8_MAX else in_range
