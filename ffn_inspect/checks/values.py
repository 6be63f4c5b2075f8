"""Rules about the numbers themselves. They run with `--weights`."""

from collections.abc import Callable, Iterable

from ffn_inspect.checks.findings import Finding
from ffn_inspect.checks.places import experts_named, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.checks.scan import Kind
from ffn_inspect.checks.subject import Subject
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted

_FROM_SOURCE = "save or convert the model again from a sound source, into a new folder"
_FEWEST_BIASES, _MOST_BIASES = 8, 2**20


def _oddities(subject: Subject, kind: Kind, say: Callable[[list[float]], str], hint: str) -> Outcomes:
    if not (found := subject.scan.oddities.get(kind)):
        return
    by_experts = by_key(found, lambda name: frozenset(found[name].experts))
    places = (where(names, 3) + (f" ({experts_named(ids)})" if ids else "") for ids, names in by_experts.items())
    what = say([oddity.amount for oddity in found.values()])
    experts = tuple(sorted(frozenset().union(*by_experts)))
    yield Finding(f"{what} in {some(places, 4, '; ')}", hint, None, tuple(found), experts, found=what)


@rule("FFN501", "error", "values")
def nan_values(subject: Subject) -> Outcomes:
    """A floating-point tensor, in an FFN or elsewhere, holds NaN."""
    return _oddities(subject, "nan", lambda counts: counted(int(sum(counts)), "NaN value"), _FROM_SOURCE)


@rule("FFN502", "error", "values")
def infinite_values(subject: Subject) -> Outcomes:
    """A floating-point tensor, in an FFN or elsewhere, holds an infinity, as a cast to float16 leaves beyond 65,504.
    Masks and clip bounds may hold infinities, and logarithms and biases of logits may hold negative ones."""
    hint = "a cast may have overflowed; convert the model again in a wider dtype"
    return _oddities(subject, "infinity", lambda counts: counted(int(sum(counts)), "Inf value"), hint)


@rule("FFN503", "error", "values", "ffns")
def all_zero(subject: Subject) -> Outcomes:
    """An FFN's matrix or scale, or one expert's slice of it, is all zero. Biases and norms may be."""
    return _oddities(subject, "zero", lambda _: "all zeros", _FROM_SOURCE)


@rule("FFN504", "warning", "values", "ffns")
def partly_zero(subject: Subject) -> Outcomes:
    """A quarter or more of an FFN's matrix is long runs of zeros, as an interrupted write or an unfilled half of a
    fused matrix leaves. Scattered zeros, as from pruning, do not count."""
    hint = f"unless this is padding, {_FROM_SOURCE}"
    return _oddities(subject, "partly_zero", lambda shares: f"runs of zeros (up to {max(shares):.0%})", hint)


@rule("FFN505", "error", "values", "ffns")
def absurd_magnitude(subject: Subject) -> Outcomes:
    """An FFN's weight or weight scale exceeds 30,000, as stray memory or a saturated cast does."""
    return _oddities(subject, "absurd", lambda peaks: f"absurd magnitudes (up to {max(peaks):.3g})", _FROM_SOURCE)


@rule("FFN506", "warning", "values", "ffns")
def vanishing_magnitude(subject: Subject) -> Outcomes:
    """All of an FFN's matrix or scale lies below 1e-12. Sound releases have such dead experts, but some kernels turn
    them into NaN."""
    hint = "these are dead; check that your kernels stay finite on them"
    return _oddities(subject, "vanishing", lambda peaks: f"vanishing magnitudes (at most {max(peaks):.3g})", hint)


@rule("FFN507", "warning", "values", "ffns")
def unequal_global_scales(subject: Subject) -> Outcomes:
    """Gate and up have different NVFP4 global scales. That is valid, but engines that fuse the two keep only one."""
    scales = subject.scan.global_scales
    ratios: dict[tuple[str, int | None], float] = {}
    for block in (pair for pair in subject.all_pairs):
        if block.gate:
            gates, ups = scales.get(block.gate.weight.name, {}), scales.get(block.up.weight.name, {})
            ratios |= {(block.path, e): max(gates[e], ups[e]) / min(gates[e], ups[e]) for e in gates if e in ups}
    if unequal := {place: ratio for place, ratio in ratios.items() if ratio > 1.001}:
        places, worst = tuple(dict.fromkeys(path for path, _ in unequal)), f"{max(unequal.values()):.3g}"
        message = f"gate and up have different global scales in {len(unequal):,} of {counted(len(ratios), 'pair')}"
        message += f", by up to {worst} times, in {where(places)}"
        experts = tuple(sorted({expert for _, expert in unequal if expert is not None}))
        yield Finding(message, "quantize gate and up with one global scale", None, places, experts, found=worst)


@rule("FFN508", "warning", "values", "ffns")
def fragile_selection_bias(subject: Subject) -> Outcomes:
    """Rounding a float32 selection bias to bfloat16 would leave at most a quarter of its distinct values. The
    checkpoint is sound, but an engine or an export that casts it routes tokens to other experts."""
    fragile = {
        name: counts for name, counts in _distinct_biases(subject) if counts[0] >= max(_FEWEST_BIASES, 4 * counts[1])
    }
    if fragile:
        before, after = max(fragile.values(), key=lambda counts: counts[0] / counts[1])
        message = f"{where(fragile)}: bfloat16 would collapse {before} distinct values into {after}"
        yield Finding(message, "keep it in float32 in every engine and export", None, tuple(fragile))


def _distinct_biases(subject: Subject) -> Iterable[tuple[str, tuple[int, int]]]:
    import numpy as np

    checkpoint, scan = subject.checkpoint, subject.scan
    names = {weight.name for weight in scan.weights} - scan.unread
    biases = [w for m in subject.inspection.mixtures if (w := m.weights.get("selection_bias")) and w.name in names]
    tensors = [
        t
        for w in biases
        if w.values.dtype == "F32" and 0 < w.elements <= _MOST_BIASES
        for t in checkpoint.tensors(w.values)
    ]
    for tensor, data in zip(tensors, checkpoint.source.map(checkpoint.read, tensors), strict=True):
        bits = np.frombuffer(data, "<u4").astype(np.uint64)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and ties to even
        yield tensor.name, (len(np.unique(bits)), len(np.unique(rounded)))
