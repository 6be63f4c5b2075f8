"""What the views of measured activations share: the figures to show, and the findings in words."""

from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from ffn_inspect.activations.results import FP8_MAX, FP16_MAX, NEAR_ZERO, Activations, FfnActivity, Layer
from ffn_inspect.views.show_facts import ROLE_WORDS, grouped, span
from ffn_inspect.wording import counted, ranges

Tone = Literal["good", "doubt", "bad", ""]


class Figure(Struct, frozen=True):
    title: str
    meaning: str
    of: Callable[[Layer], float | None]
    is_share: bool = True

    @property
    def is_peak(self) -> bool:
        return self.title.startswith("peak")

    def text(self, layer: Layer) -> str:
        value = self.of(layer)
        return "-" if value is None else percent(value) if self.is_share else magnitude(value)


class Group(Struct, frozen=True):
    """The layers of one stack and role, with the figures that say something about them."""

    title: str
    aside: str
    layers: list[Layer]
    figures: list[Figure]


def percent(share: float) -> str:
    """Only none is `0` and only all is `100%`."""
    if share in (0, 1):
        return "100%" if share else "0"
    return "<.001%" if share < 1e-5 else f"{share:.3%}" if share < 1e-3 else f"{min(share, 0.999):.1%}"


def magnitude(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def peak_tone(value: float) -> Tone:
    return "bad" if value > FP16_MAX else "doubt" if value > FP8_MAX else ""


def groups(result: Activations) -> list[Group]:
    alike = grouped(result.ffns, lambda ffn: (ffn.stack, ffn.module, ffn.role))
    return [_group(ffns, result.limit) for ffns in alike]


def _group(group: list[FfnActivity], limit: float | None) -> Group:
    first = group[0]
    layers = sorted((layer for ffn in group for layer in ffn.layers), key=lambda layer: layer.layer)
    forms = ", ".join(dict.fromkeys(ffn.form.title for ffn in group))
    facts = [
        f"{first.stack}.N.{first.module}".rstrip("."),
        forms,
        f"width {span(ffn.intermediate_size for ffn in group)}",
    ]
    if first.experts:
        facts.append(f"{span(ffn.experts for ffn in group)} experts")
    shown = [figure for figure in _figures(layers, limit) if any(figure.of(layer) is not None for layer in layers)]
    return Group(ROLE_WORDS[first.role].capitalize(), " · ".join(facts), layers, shown)


def _figures(layers: list[Layer], limit: float | None) -> Iterator[Figure]:
    by_sign = all(layer.firing_means == "positive" for layer in layers)
    yield Figure("firing", "the activation's input is positive" if by_sign else "h is not zero", lambda n: n.firing)
    if any(layer.zero >= 0.001 for layer in layers):
        yield Figure("zero", "h is exactly zero", lambda n: n.zero)
    yield Figure("near 0", f"|h| is at most {NEAR_ZERO:.0%} of the token's largest", lambda n: n.near_zero)
    yield Figure("never", "channels that did not fire once", lambda n: n.never_fired, is_share=False)
    yield Figure("saturated", "within 1% of the activation's bound", lambda n: n.saturated)
    yield Figure("clamped", "the model's clamp changes g or u", lambda n: n.clamped)
    if limit:
        yield Figure(f"over {limit:g}", f"a clamp at {limit:g} would change g or u", lambda n: n.over_limit)
    yield Figure("peak h", "the largest |h|", lambda n: n.peaks.hidden, is_share=False)
    yield Figure("peak out", "the largest output", lambda n: n.peaks.output, is_share=False)


def run_text(result: Activations) -> str:
    return f"{counted(result.tokens, 'token')} of {result.text or 'the built-in sample'}"


def findings(result: Activations) -> Iterator[tuple[str, str, Tone]]:
    """A label, a sentence, and how much it matters."""
    layers = [layer for ffn in result.ffns for layer in ffn.layers]
    if where := _where(result, lambda layer: layer.non_finite > 0):
        yield "not finite", f"NaN or infinity in {where}; the figures there and after it mean little", "bad"
    peak = max(layer.peaks.largest for layer in layers)
    yield "peak", f"{magnitude(peak)}, in {_where(result, lambda layer: layer.peaks.largest == peak)}", ""
    yield _range_finding(result, "FP8", FP8_MAX, "doubt")
    yield _range_finding(result, "FP16", FP16_MAX, "bad")
    never, channels = sum(layer.never_fired for layer in layers), sum(layer.channels for layer in layers)
    caution = "; more text may wake them" * bool(never)
    yield (
        "never fired",
        f"{never:,} of {counted(channels, 'channel')} in {counted(result.tokens, 'token')}{caution}",
        "",
    )
    if result.limit and any(layer.over_limit is not None for layer in layers):
        where = _where(result, lambda layer: bool(layer.over_limit))
        most = percent(max(layer.over_limit or 0 for layer in layers))
        words = f"would change up to {most} of a layer's values, in {where}" if where else "would change nothing"
        words += "; not measured in every layer" * any(layer.over_limit is None for layer in layers)
        yield f"limit {result.limit:g}", words, "doubt" if where else ""
    if routed := [layer for layer in layers if layer.expert_tokens]:
        idle, experts = sum(n.idle_experts for n in routed), sum(len(n.expert_tokens or ()) for n in routed)
        busiest = max(layer.imbalance or 0 for layer in routed)
        yield "experts", f"{idle:,} of {experts:,} got no token; the busiest has {busiest:.1f}× the mean load", ""


def _range_finding(result: Activations, name: str, most: float, tone: Tone) -> tuple[str, str, Tone]:
    if where := _where(result, lambda layer: layer.peaks.largest > most or layer.non_finite > 0):
        return name, f"{most:,.0f} is exceeded in {where}", tone
    return name, f"all values seen are within {most:,.0f}", "good"


def _where(result: Activations, holds: Callable[[Layer], bool]) -> str:
    stacks = grouped(result.ffns, lambda ffn: ffn.stack)
    places = []
    for group in stacks:
        if numbers := {layer.layer for ffn in group for layer in ffn.layers if holds(layer)}:
            name = group[0].stack if len(stacks) > 1 else "layers" if len(numbers) > 1 else "layer"
            places.append(f"{name} {ranges(numbers)}")
    return "; ".join(places)


def unexamined_texts(result: Activations) -> list[str]:
    return [
        f"{part.stack} {ranges(part.layers)} {part.module}".strip() + f": {part.reason}" for part in result.unexamined
    ]
