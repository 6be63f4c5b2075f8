"""Tell a broken input scale from one that was calibrated on another text.

A few tokens can have values a thousand times those of the rest, and either text may lack them. So a peak alone, on
either side of the range, is no evidence of a fault.
"""

import math
from collections.abc import Sequence
from statistics import covariance, median

from msgspec.structs import replace

from ffn_inspect.activations.input_scales.meter import Reading
from ffn_inspect.activations.input_scales.results import Cause, InputScale, InputScales, Verdict
from ffn_inspect.groups import by_key
from ffn_inspect.trained.results import UnreadScale

_FEWEST_TOKENS = 16
_OVERSIZED = 64  # times the peak
_OVERSIZED_FOR_INTEGERS = 8  # whose steps do not shrink with the values: INT8 is left with the precision of INT4
_BEYOND_ANY_OUTLIER = 1e5
_CAUSE_FITS_WITHIN = 3  # times the peak, either way
_LARGEST_BLOCK_SCALE = 448  # of NVFP4
_MISTAKES: tuple[Cause, ...] = ("inverted", "divided_twice", "not_divided")


def judge_scales(readings: Sequence[Reading], unread: Sequence[UnreadScale]) -> InputScales | None:
    if not readings and not unread:
        return None
    spares = _spares([reading.figures for reading in readings])
    is_uncalibrated = len(readings) > 1 and all(reading.figures.value == 1 for reading in readings)
    is_general = is_uncalibrated or _is_mostly([spare > _most_spare(scale) for scale, spare in spares.items()])
    mostly_oversized = {
        projection
        for projection, scales in by_key(spares, lambda scale: scale.projection).items()
        if is_general or _is_mostly([spares[scale] > _OVERSIZED for scale in scales])
    }
    judged = []
    for reading in readings:
        scale = reading.figures
        verdict = _verdict(reading, spares.get(scale), is_widespread=scale.projection in mostly_oversized)
        judged.append(Reading(reading.stored, replace(scale, verdict=verdict)))
    faulty = [reading for reading in judged if reading.figures.verdict in ("too_small", "too_large")]
    cause = "uncalibrated" if faulty and is_uncalibrated else _cause(faulty)
    return InputScales(tuple(reading.figures for reading in judged), cause, tuple(unread))


def _spares(scales: list[InputScale]) -> dict[InputScale, float]:
    """How many times each range exceeds the peak of its whole layer, as libraries give experts a common scale."""
    spares: dict[InputScale, float] = {}
    for alike in by_key(scales, lambda scale: (scale.stack, scale.layer, scale.module, scale.projection)).values():
        peak = max(scale.peak or 0 for scale in alike)
        if peak:
            spares |= {scale: scale.reach / peak for scale in alike if scale.tokens >= _FEWEST_TOKENS}
    return spares


def _is_integer(scale: InputScale) -> bool:
    return scale.format.startswith("int")


def _most_spare(scale: InputScale) -> int:
    return _OVERSIZED_FOR_INTEGERS if _is_integer(scale) else _OVERSIZED


def _is_mostly(flags: list[bool]) -> bool:
    """One alone is no pattern."""
    return sum(flags) > max(len(flags) / 2, 1)


def _verdict(reading: Reading, spare: float | None, is_widespread: bool) -> Verdict:
    stored, scale = reading.stored, reading.figures
    if not stored.is_valid:
        return "invalid"
    if spare is None:
        return "unknown"
    if (scale.far_tokens or 0) > 0.5:
        return "too_small"
    if spare <= _most_spare(scale):
        return "clips" if scale.clipped else "fits"
    # A floating-point format works without a scale, and libraries write 1 where they have none.
    if scale.value == 1 and not _is_integer(scale):
        return "unused_range"
    # A norm bounds its outputs, so no rare token can have called for this range.
    if stored.follows_norm and spare > _OVERSIZED:
        return "too_large"
    if is_widespread or spare > _BEYOND_ANY_OUTLIER:
        return "too_large"
    return "unused_range"


def _cause(faulty: list[Reading]) -> Cause | None:
    """The mistake that, undone, brings the faulty ranges nearest to their peaks."""
    if not faulty:
        return None
    typical = {cause: median(_misfit(reading, cause) for reading in faulty) for cause in _MISTAKES}
    fitting = [cause for cause, misfit in typical.items() if misfit < math.log(_CAUSE_FITS_WITHIN)]
    # The reciprocals of scales that are off by any common factor may fit on average, by chance.
    if "inverted" in fitting and _grow_with_their_peaks(faulty):
        fitting.remove("inverted")
    return min(fitting, key=typical.__getitem__, default=None)


def _grow_with_their_peaks(faulty: list[Reading]) -> bool:
    scales = [reading.figures for reading in faulty]
    points = [(math.log(scale.reach), math.log(scale.peak)) for scale in scales if scale.peak]
    if len(points) < 2:
        return False
    reaches, peaks = zip(*points, strict=True)
    return covariance(reaches, peaks) > 0


def _misfit(reading: Reading, cause: Cause) -> float:
    """The logarithm of the factor between the peak and the range that there would be without this mistake."""
    stored, scale = reading.stored, reading.figures
    if not scale.peak:
        return math.inf
    divisors = [stored.codes.highest]
    if scale.format == "nvfp4":
        divisors.append(_LARGEST_BLOCK_SCALE)
    if cause == "inverted":
        reaches = [max(map(abs, stored.bounds(1 / stored.value)))]
    elif cause == "divided_twice":
        reaches = [scale.reach * divisor for divisor in divisors]
    else:
        reaches = [scale.reach / divisor for divisor in divisors]
    return min(abs(math.log(reach / scale.peak)) for reach in reaches)
