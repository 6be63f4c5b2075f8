"""Tell a broken input scale from one that was calibrated on another text.

A few tokens can have values a thousand times those of the rest, and either text may lack them. So a peak alone, on
either side of the range, is no evidence of a fault.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from msgspec.structs import replace

from ffn_inspect.activations.input_scales.meter import Reading
from ffn_inspect.activations.input_scales.results import Cause, InputScale, InputScales, UnreadScale, Verdict
from ffn_inspect.groups import by_key

_FEWEST_TOKENS = 16
_OVERSIZED = 64  # times the peak
_BEYOND_ANY_OUTLIER = 1e5
_CAUSE_FITS_WITHIN = 3  # times the peak, either way


def judge_scales(readings: Sequence[Reading], unread: Sequence[UnreadScale]) -> InputScales | None:
    if not readings and not unread:
        return None
    spares = _spares([reading.figures for reading in readings])
    is_general = _are_mostly_oversized(spares, list(spares))
    by_projection = by_key(spares, lambda scale: scale.projection)
    mostly_oversized = {
        projection
        for projection, scales in by_projection.items()
        if is_general or _are_mostly_oversized(spares, scales)
    }
    judged = []
    for reading in readings:
        scale = reading.figures
        verdict = _verdict(reading, spares.get(scale), is_widespread=scale.projection in mostly_oversized)
        judged.append(Reading(reading.stored, replace(scale, verdict=verdict)))
    return InputScales(tuple(reading.figures for reading in judged), _cause(judged), tuple(unread))


def _spares(scales: list[InputScale]) -> dict[InputScale, float]:
    """How many times each range exceeds the peak of its whole layer, as libraries give experts a common scale."""
    spares: dict[InputScale, float] = {}
    for alike in by_key(scales, lambda scale: (scale.stack, scale.layer, scale.module, scale.projection)).values():
        peak = max(scale.peak or 0 for scale in alike)
        if peak:
            spares |= {scale: scale.reach / peak for scale in alike if scale.tokens >= _FEWEST_TOKENS}
    return spares


def _are_mostly_oversized(spares: dict[InputScale, float], scales: list[InputScale]) -> bool:
    return sum(spares[scale] > _OVERSIZED for scale in scales) > max(len(scales) / 2, 1)


def _verdict(reading: Reading, spare: float | None, is_widespread: bool) -> Verdict:
    stored, scale = reading.stored, reading.figures
    if not stored.is_valid:
        return "invalid"
    if spare is None:
        return "unknown"
    if (scale.far_tokens or 0) > 0.5:
        return "too_small"
    if spare <= _OVERSIZED:
        return "clips" if scale.clipped else "fits"
    # A floating-point format works without a scale, and libraries write 1 where they have none.
    if scale.value == 1 and not scale.format.startswith("int"):
        return "unused_range"
    # A norm bounds its outputs, so no rare token can have called for this range.
    if stored.follows_norm or is_widespread or spare > _BEYOND_ANY_OUTLIER:
        return "too_large"
    return "unused_range"


def _cause(readings: list[Reading]) -> Cause | None:
    """The mistake that, undone, brings the faulty ranges nearest to their peaks."""
    faulty = [reading for reading in readings if reading.figures.verdict in ("too_small", "too_large")]
    misfits = by_key((misfit for reading in faulty for misfit in _misfits(reading)), lambda misfit: misfit[0])
    typical = {cause: median(misfit for _, misfit in alike) for cause, alike in misfits.items()}
    fitting = [cause for cause, misfit in typical.items() if misfit < math.log(_CAUSE_FITS_WITHIN)]
    return min(fitting, key=typical.__getitem__, default=None)


def _misfits(reading: Reading) -> Iterator[tuple[Cause, float]]:
    stored, scale = reading.stored, reading.figures
    reaches: dict[Cause, float] = {
        "inverted": max(map(abs, stored.bounds(1 / stored.value))),
        "divided_twice": scale.reach * stored.codes.highest,
        "not_divided": scale.reach / stored.codes.highest,
    }
    for cause, reach in reaches.items():
        yield cause, abs(math.log(reach / scale.peak)) if scale.peak else math.inf
