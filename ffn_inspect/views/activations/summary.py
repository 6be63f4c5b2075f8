"""What the measurements come to, in sentences."""

from collections.abc import Callable, Iterator

from ffn_inspect.activations.results import FP8_MAX, FP16_MAX, Activations, Layer
from ffn_inspect.groups import by_key
from ffn_inspect.views.activations.figures import magnitude, percent
from ffn_inspect.views.activations.input_scales import scale_findings
from ffn_inspect.views.document import Span, Tone, Words
from ffn_inspect.wording import counted, ranges


def findings(result: Activations) -> Iterator[tuple[str, Words]]:
    layers = [layer for ffn in result.ffns for layer in ffn.layers]
    not_finite = _where(result, lambda layer: layer.non_finite > 0)
    if not_finite:
        yield "not finite", Span(f"NaN or infinity in {not_finite}; the figures there and after it mean little", "bad")
    peak = max(layer.peaks.largest for layer in layers)
    yield "peak", f"{magnitude(peak)}, in {_where(result, lambda layer: layer.peaks.largest == peak)}"
    yield "FP8", _range(result, FP8_MAX, "doubt")
    yield "FP16", _range(result, FP16_MAX, "bad")
    if result.input_scales:
        yield from scale_findings(result.input_scales)
    never = sum(layer.never_fired for layer in layers)
    channels = counted(sum(layer.channels for layer in layers), "channel")
    caution = "; more text may wake them" if never else ""
    yield "never fired", f"{never:,} of {channels} in {counted(result.tokens, 'token')}{caution}"
    if result.limit and any(layer.over_limit is not None for layer in layers):
        yield f"limit {result.limit:g}", _limit(result, layers)
    routed = [layer for layer in layers if layer.expert_tokens]
    if routed:
        idle = sum(layer.idle_experts for layer in routed)
        experts = sum(len(layer.expert_tokens or ()) for layer in routed)
        busiest = max(layer.imbalance or 0 for layer in routed)
        yield "experts", f"{idle:,} of {experts:,} got no token; the busiest has {busiest:.1f}× the mean load"


def _range(result: Activations, most: float, tone_if_exceeded: Tone) -> Span:
    where = _where(result, lambda layer: layer.peaks.largest > most or layer.non_finite > 0)
    if where:
        return Span(f"{most:,.0f} is exceeded in {where}", tone_if_exceeded)
    return Span(f"all values seen are within {most:,.0f}", "good")


def _limit(result: Activations, layers: list[Layer]) -> Words:
    where = _where(result, lambda layer: bool(layer.over_limit))
    caution = "; not measured in every layer" if any(layer.over_limit is None for layer in layers) else ""
    if not where:
        return f"would change nothing{caution}"
    most = percent(max(layer.over_limit or 0 for layer in layers))
    return Span(f"would change up to {most} of a layer's values, in {where}{caution}", "doubt")


def _where(result: Activations, holds: Callable[[Layer], bool]) -> str:
    stacks = by_key(result.ffns, lambda ffn: ffn.stack)
    places = []
    for stack, ffns in stacks.items():
        numbers = {layer.layer for ffn in ffns for layer in ffn.layers if holds(layer)}
        if numbers:
            noun = "layers" if len(numbers) > 1 else "layer"
            places.append(f"{stack if len(stacks) > 1 else noun} {ranges(numbers)}")
    return "; ".join(places)
