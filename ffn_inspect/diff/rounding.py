"""Whether a cast or a quantization accounts for the difference between two matrices."""

import math

import numpy as np

from ffn_inspect.checkpoint import DTYPE_BITS, Weight
from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.distance import Distance, Sums, largest
from ffn_inspect.layouts import rounding_of
from ffn_inspect.layouts.dtypes import Floats, is_float, limits, rounded

_SCALE_NOISE = 2**-8  # the scales, and the other side, may be in bfloat16
_FLOAT32_NOISE = 1e-6
_MARGIN, _CALIBRATED_MARGIN, _LINE_MARGIN = 1.5, 3.0, 4.0
_SHORTEST_LINE = 4  # values; one value of NF4 can be off by more than the margin, and fewer do not average that out
# Under an importance matrix, trained weights reach 1.3 times the error of plain rounding, a row 3 and a column 9.
_WEIGHTED_MARGIN = 2.0
_WEIGHTED_ROW_MARGINS, _WEIGHTED_COLUMN_MARGINS = (2.0, 20.0), (6.0, 1000.0)
_RUINED = 0.8  # the error of a row that is reported whatever the method
_MOST_ERROR = 0.7
_TOO_MUCH = "more than quantization explains"


def is_quantized(weight: Weight) -> bool:
    """FP8 without scales is a plain cast."""
    return weight.layout is not None and weight.block is not None


def is_cast(a: Matrix, b: Matrix, found: Distance) -> bool:
    """Whether each value of the one is the other's, rounded. A single value that is not makes it no cast."""
    dtype_a, dtype_b = a.weight.values.dtype, b.weight.values.dtype
    if not (is_float(dtype_a) and is_float(dtype_b)):
        return False
    if a.stored.is_transformed or b.stored.is_transformed:  # the rounding happened in another basis
        return found.error <= limits(dtype_a).eps + limits(dtype_b).eps + _FLOAT32_NOISE
    is_everywhere = np.count_nonzero(found.delta) > np.count_nonzero(found.a) / 2
    # A few roundings in float32 touch the last bits of most rows. An edit touches few rows, or more bits.
    if dtype_a == dtype_b == "F32" and is_everywhere and (found.delta <= _FLOAT32_NOISE**2 * found.a).all():
        return True
    # A source in a wider type differs from its rounding nearly everywhere. A few such rows were changed afterwards.
    is_local_edit = DTYPE_BITS[dtype_b] > DTYPE_BITS[dtype_a] and not is_everywhere
    if dtype_a != dtype_b and not is_local_edit:
        fine, coarse = sorted((a, b), key=lambda matrix: limits(matrix.weight.values.dtype).eps)
        if all(_rounds_to(fine, coarse, slab) for slab in a.slabs()):
            return True
    # B may have passed through a narrower type than the one that it is stored in.
    return any(
        all(np.array_equal(rounded(rounded(a.values(slab), through), dtype_b), b.values(slab)) for slab in a.slabs())
        for through in ("BF16", "F16")
    )


def _rounds_to(finer: Matrix, coarser: Matrix, slab: slice) -> bool:
    """True for rounding to the nearest, for cutting bits off, and for two roundings of one source."""
    fine, fine_dtype = finer.values(slab), finer.weight.values.dtype
    coarse, coarse_dtype = coarser.values(slab), coarser.weight.values.dtype
    if np.array_equal(rounded(fine, coarse_dtype), coarse):
        return True
    step, gap = _step(coarse, coarse_dtype), np.abs(fine - coarse)
    is_cut_off = (np.abs(fine) > np.abs(coarse)) & (gap < step)
    is_rounded_twice = 2 * gap <= step + _step(fine, fine_dtype)
    # Callers have seen to values that are not finite.
    return bool((is_cut_off | is_rounded_twice | ~np.isfinite(fine)).all())


def _step(x: Floats, dtype: str) -> Floats:
    """The distance to the next larger magnitude that the type can hold."""
    _, exponent = np.frexp(np.maximum(np.abs(x), limits(dtype).tiny))
    step: Floats = np.ldexp(np.float32(limits(dtype).eps), exponent - 1)
    return step


def beyond_quantization(a: Matrix, b: Matrix, found: Distance) -> str | None:
    """What differs by more than the two formats explain, if anything does.

    Rows and columns are judged too, as one that is ruined hardly shows in the error of a large matrix.
    """
    rows, columns = _SCALE_NOISE**2 * found.a, _SCALE_NOISE**2 * found.a_columns
    is_calibrated = False
    for matrix, peaks in zip((a, b), found.peaks, strict=True):
        if peaks is not None:
            rounding = rounding_of(matrix.weight)
            by_row, by_column = _peak_noise(matrix, peaks)
            rows = rows + rounding.of_value**2 * found.a + by_row
            columns = columns + rounding.of_value**2 * found.a_columns + by_column
            is_calibrated |= rounding.may_be_calibrated
    noise, count = float(rows.sum()), math.prod(a.shape)
    floor = max(rounding_of(matrix.weight).floor for matrix in (a, b))
    if max(found.a.sum(), found.b.sum()) < floor**2 * count:  # a dead matrix rounds to zero
        return None
    excess = math.sqrt(found.delta.sum() / noise) if noise else math.inf
    is_weighted = any(rounding_of(matrix.weight).may_be_weighted for matrix in (a, b))
    margin = _WEIGHTED_MARGIN if is_weighted else _MARGIN
    if found.error > _MOST_ERROR or excess > (_CALIBRATED_MARGIN if is_calibrated else margin):
        return _TOO_MUCH
    # Rounding errors cancel out. Those of a wrong scale or zero point do not.
    bound = max(0.5, 5 / math.sqrt(count))
    if abs(found.shift) > bound * math.sqrt(noise * count):
        return "shifted, as by a wrong zero point"
    relative = noise / float(found.a.sum())
    if abs(found.factor - 1) > max(bound * math.sqrt(relative), 2 * relative):
        return f"scaled by about {found.factor:.3g}"
    height, width = a.shape
    allowed_rows = _LINE_MARGIN**2 * max(1, _SHORTEST_LINE / width) * rows
    allowed_columns = _LINE_MARGIN**2 * max(1, _SHORTEST_LINE / height) * columns
    # A transform moves the error of one row or column into others.
    is_spread = a.stored.is_transformed or b.stored.is_transformed
    if is_spread or (is_calibrated and _shows_calibration(found.delta_columns / columns)):
        return _lines_beyond("row", found.delta, np.maximum(allowed_rows, _RUINED**2 * found.a))
    if is_weighted:
        allowed_rows = _short_of_ruin(found.a, rows, _WEIGHTED_ROW_MARGINS)
        allowed_columns = _short_of_ruin(found.a_columns, columns, _WEIGHTED_COLUMN_MARGINS)
    beyond_rows = _lines_beyond("row", found.delta, allowed_rows)
    return beyond_rows or _lines_beyond("column", found.delta_columns, allowed_columns)


def _short_of_ruin(squares: Sums, noise: Sums, margins: tuple[float, float]) -> Sums:
    """The squared error at which a line counts as ruined, held between two multiples of its rounding."""
    least, most = margins
    return np.clip(_RUINED**2 * squares, least**2 * noise, most**2 * noise)


def _lines_beyond(noun: str, delta: Sums, allowed: Sums) -> str | None:
    beyond = np.flatnonzero(delta > allowed)
    if not len(beyond):
        return None
    more = f" and {len(beyond) - 1:,} more" if len(beyond) > 1 else ""
    return f"{noun} {beyond[0]}{more}: {_TOO_MUCH}"


def _shows_calibration(ratios: Sums) -> bool:
    """It moves many columns somewhat, and a few by more than their own size. Damage moves only the few.

    `ratios` has each column's squared error, in multiples of what rounding gives.
    """
    return bool(((ratios > 1.7) & (ratios < _LINE_MARGIN**2)).mean() > 0.02)


def _peak_noise(matrix: Matrix, peaks: Floats) -> tuple[Sums, Sums]:
    """The squared error, by row and by column, that follows from the largest value under each scale."""
    height, width = matrix.shape
    block = matrix.weight.block or matrix.shape
    tall, wide = min(block[0], height), min(block[1], width)
    if tall > 1:
        peaks = largest(np.ascontiguousarray(peaks.T), tall).T
    rounding = rounding_of(matrix.weight)
    errors = np.nan_to_num(peaks, nan=0, posinf=0).astype(np.float64) * rounding.of_peak
    variance = np.square(np.maximum(errors, rounding.floor))
    by_row = np.repeat(variance.mean(1) * width, tall)[:height]
    by_column = np.repeat(variance.mean(0) * height, wide)[:width]
    return by_row, by_column
