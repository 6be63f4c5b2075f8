"""Rules about the numbers themselves. They run with `--weights`."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding
from ffn_inspect.checks.places import numbered, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

if TYPE_CHECKING:
    from ffn_inspect.checks.values.scan import Kind

_FROM_SOURCE = "save or convert the model again from a sound source, into a new folder"
_FEWEST_BIASES, _MOST_BIASES = 8, 2**20


def _oddities(context: Context, kind: "Kind", say: Callable[[list[float]], str], hint: str) -> Outcomes:
    if not (found := context.scan.oddities.get(kind)):
        return
    by_experts = by_key(found, lambda name: frozenset(found[name].experts))
    places = (where(names, 3) + (f" ({numbered('expert', ids)})" if ids else "") for ids, names in by_experts.items())
    what = say([amount for oddity in found.values() for amount in oddity.amounts])
    experts = tuple(sorted(frozenset().union(*by_experts)))
    yield Finding(f"{what} in {some(places, 4, '; ')}", hint, tensors=tuple(found), experts=experts, found=what)


@rule("FFN501", "error", "values")
def nan_values(context: Context) -> Outcomes:
    """A floating-point tensor, in an FFN or elsewhere, holds NaN."""
    return _oddities(context, "nan", lambda counts: counted(int(sum(counts)), "NaN value"), _FROM_SOURCE)


@rule("FFN502", "error", "values")
def infinite_values(context: Context) -> Outcomes:
    """A floating-point tensor, in an FFN or elsewhere, holds an infinity, as a cast to float16 leaves beyond 65,504.
    Masks and clip bounds may hold infinities, and logarithms and biases of logits may hold negative ones."""
    hint = "a cast may have overflowed; convert the model again in a wider dtype"
    return _oddities(context, "infinity", lambda counts: counted(int(sum(counts)), "Inf value"), hint)


@rule("FFN503", "error", "values", "ffns")
def all_zero(context: Context) -> Outcomes:
    """An FFN's matrix or scale, or one expert's slice of it, is all zero. Biases and norms are allowed to be zero."""
    return _oddities(context, "zero", lambda _: "all zeros", _FROM_SOURCE)


@rule("FFN504", "warning", "values", "ffns")
def partly_zero(context: Context) -> Outcomes:
    """A quarter or more of an FFN's matrix is long runs of zeros, as an interrupted write or an unfilled half of a
    fused matrix leaves. Scattered zeros, as from pruning, do not count."""
    hint = f"unless this is padding, {_FROM_SOURCE}"
    return _oddities(context, "partly_zero", lambda shares: f"runs of zeros (up to {max(shares):.0%})", hint)


@rule("FFN505", "error", "values", "ffns")
def absurd_magnitude(context: Context) -> Outcomes:
    """An FFN's weight or weight scale exceeds 30,000, as stray memory or a saturated cast does."""
    return _oddities(context, "absurd", lambda peaks: f"absurd magnitudes (up to {max(peaks):.3g})", _FROM_SOURCE)


@rule("FFN506", "warning", "values", "ffns")
def vanishing_magnitude(context: Context) -> Outcomes:
    """All of an FFN's matrix or scale lies below 1e-12. Sound releases have such dead experts, but some kernels turn
    them into NaN."""
    hint = "these are dead; check that your kernels stay finite on them"
    return _oddities(context, "vanishing", lambda peaks: f"vanishing magnitudes (at most {max(peaks):.3g})", hint)


@rule("FFN507", "warning", "values", "ffns")
def unequal_global_scales(context: Context) -> Outcomes:
    """Gate and up have different NVFP4 global scales. That is valid, but engines that fuse the two keep only one."""
    scales = context.scan.global_scales
    ratios: dict[tuple[str, int | None], float] = {}
    for ffn in context.stored_ffns:
        if ffn.gate:
            gates, ups = scales.get(ffn.gate.weight.name, {}), scales.get(ffn.up.weight.name, {})
            ratios |= {(ffn.path, e): max(gates[e], ups[e]) / min(gates[e], ups[e]) for e in gates if e in ups}
    if unequal := {place: ratio for place, ratio in ratios.items() if ratio > 1.001}:
        places, worst = tuple(dict.fromkeys(path for path, _ in unequal)), f"{max(unequal.values()):.3g}"
        message = f"gate and up have different global scales in {len(unequal):,} of {counted(len(ratios), 'pair')}"
        message += f", by up to {worst} times, in {where(places)}"
        experts = tuple(sorted({expert for _, expert in unequal if expert is not None}))
        yield Finding(
            message, "quantize gate and up with one global scale", tensors=places, experts=experts, found=worst
        )


@rule("FFN508", "warning", "values", "ffns")
def fragile_selection_bias(context: Context) -> Outcomes:
    """Rounding a float32 selection bias to bfloat16 would leave at most a quarter of its distinct values. The
    checkpoint is sound, but an engine or an export that casts it routes tokens to other experts."""
    fragile = {
        name: counts for name, counts in _distinct_biases(context) if counts[0] >= max(_FEWEST_BIASES, 4 * counts[1])
    }
    if fragile:
        before, after = max(fragile.values(), key=lambda counts: counts[0] / counts[1])
        message = f"{where(fragile)}: bfloat16 would collapse {before} distinct values into {after}"
        yield Finding(message, "keep it in float32 in every engine and export", tensors=tuple(fragile))


def _distinct_biases(context: Context) -> Iterable[tuple[str, tuple[int, int]]]:
    checkpoint, scan = context.checkpoint, context.scan
    names = {weight.name for weight in scan.weights} - scan.unread
    biases = [w for m in context.inspection.mixtures if (w := m.weights.get("selection_bias")) and w.name in names]
    biases = [bias for bias in biases if bias.values.dtype == "F32" and 0 < bias.elements <= _MOST_BIASES]
    tensors = [tensor for bias in biases for tensor in checkpoint.tensors(bias.values)]
    if not tensors:
        return
    import numpy as np

    from ffn_inspect.layouts.dtypes import rounded

    for tensor, data in zip(tensors, checkpoint.source.map(checkpoint.read, tensors), strict=True):
        values = np.frombuffer(data, np.float32)
        yield tensor.name, (len(np.unique(values)), len(np.unique(rounded(values, "BF16"))))


@rule("FFN509", "error", "values", "ffns")
def nonzero_bias(context: Context) -> Outcomes:
    """GPTQ stored a bias where the model has none, and it is not zero. Some loaders add it, and others drop it."""
    hint = "declare the biases in the config, or quantize the model again"
    return _oddities(context, "nonzero_bias", lambda peaks: f"undeclared biases (up to {max(peaks):.3g})", hint)
