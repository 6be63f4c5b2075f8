"""Whether a cast or a quantization accounts for the difference between two matrices."""

import math

import torch
from torch import Tensor

from ffn_inspect.checkpoint import Weight
from ffn_inspect.compute.dequantize import TORCH_DTYPES
from ffn_inspect.diff.matrix import Matrix
from ffn_inspect.diff.values import Distance, largest, values
from ffn_inspect.layouts import rounding_of

_SCALE_NOISE = 2**-8  # the scales, and the other side, may be in bfloat16
_FLOAT32_NOISE = 1e-6

_MARGIN, _CALIBRATED_MARGIN, _LINE_MARGIN = 1.5, 3.0, 4.0
_RUINED = 0.8  # the error of a row that is reported whatever the method
_MOST_ERROR = 0.7
_TOO_MUCH = "more than quantization explains"


def is_quantized(weight: Weight) -> bool:
    """FP8 without scales is a plain cast."""
    return weight.layout is not None and weight.block is not None


def is_cast(a: Matrix, b: Matrix, found: Distance) -> bool:
    """Whether each value of the one is the other's, rounded. A single value that is not makes it no cast."""
    one, other = (TORCH_DTYPES.get(matrix.weight.values.dtype, torch.uint8) for matrix in (a, b))
    if not (one.is_floating_point and other.is_floating_point):
        return False
    if one == other == torch.float32 and _is_arithmetic_noise(found):
        return True
    # A source in a wider type differs from its rounding nearly everywhere. A few such rows were changed afterwards.
    is_local = other.itemsize > one.itemsize and found.delta.count_nonzero() <= found.a.count_nonzero() / 2
    if one != other and not is_local:
        (coarse, coarse_type), (fine, fine_type) = sorted(((a, one), (b, other)), key=lambda m: -torch.finfo(m[1]).eps)
        if all(_rounds_to(values(fine, s), fine_type, values(coarse, s), coarse_type) for s in a.slabs()):
            return True
    # B may have passed through a narrower type than the one that it is stored in.
    return any(
        all(torch.equal(values(a, s).to(through).to(other).float(), values(b, s)) for s in a.slabs())
        for through in (torch.bfloat16, torch.float16)
    )


def _is_arithmetic_noise(found: Distance) -> bool:
    """A few roundings in float32 touch the last bits of most rows. An edit touches few rows, or more bits."""
    is_everywhere = found.delta.count_nonzero() > found.a.count_nonzero() / 2
    return bool(is_everywhere and (found.delta <= _FLOAT32_NOISE**2 * found.a).all())


def _rounds_to(fine: Tensor, fine_type: torch.dtype, coarse: Tensor, coarse_type: torch.dtype) -> bool:
    """True for rounding to the nearest, for cutting bits off, and for two roundings of one source."""
    if torch.equal(fine.to(coarse_type).float(), coarse):
        return True
    step, gap = _step(coarse, coarse_type), (fine - coarse).abs()
    is_cut_off = (fine.abs() > coarse.abs()) & (gap < step)
    # Callers have seen to values that are not finite.
    return bool((is_cut_off | (2 * gap <= step + _step(fine, fine_type)) | ~fine.isfinite()).all())


def _step(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance to the next larger magnitude that the type can hold."""
    limits = torch.finfo(dtype)
    return x.abs().clamp(min=limits.tiny).frexp().exponent.sub(1).float().exp2() * limits.eps


def beyond_quantization(a: Matrix, b: Matrix, found: Distance) -> str | None:
    """What differs by more than the two formats explain, if anything does.

    Rows and columns are judged too, as one that is ruined hardly shows in the error of a large matrix.
    """
    rows, columns = _SCALE_NOISE**2 * found.a, _SCALE_NOISE**2 * found.a_columns
    quantized = [(matrix, peaks) for matrix, peaks in zip((a, b), found.peaks, strict=True) if peaks is not None]
    for matrix, peaks in quantized:
        share = rounding_of(matrix.weight).of_value
        by_row, by_column = _peak_noise(matrix, peaks)
        rows, columns = rows + share**2 * found.a + by_row, columns + share**2 * found.a_columns + by_column
    is_calibrated = any(rounding_of(matrix.weight).may_be_calibrated for matrix, _ in quantized)
    noise, count = float(rows.sum()), math.prod(a.shape)
    excess = math.sqrt(found.delta.sum() / noise) if noise else math.inf
    if found.error > _MOST_ERROR or excess > (_CALIBRATED_MARGIN if is_calibrated else _MARGIN):
        return _TOO_MUCH
    # Rounding errors cancel out. Those of a wrong scale or zero point do not.
    bound = max(0.5, 5 / math.sqrt(count))
    if abs(found.shift) > bound * math.sqrt(noise * count):
        return "shifted, as by a wrong zero point"
    relative = noise / float(found.a.sum())
    if abs(found.factor - 1) > max(bound * math.sqrt(relative), 2 * relative):
        return f"scaled by about {found.factor:.3g}"
    lines = {"row": (found.delta, _LINE_MARGIN**2 * rows), "column": (found.delta_columns, _LINE_MARGIN**2 * columns)}
    if is_calibrated and _shows_calibration(found.delta_columns / columns):
        lines = {"row": (found.delta, (_LINE_MARGIN**2 * rows).maximum(_RUINED**2 * found.a))}
    for name, (delta, allowed) in lines.items():
        if len(beyond := (delta > allowed).nonzero()):
            more = f" and {len(beyond) - 1:,} more" if len(beyond) > 1 else ""
            return f"{name} {int(beyond[0])}{more}: {_TOO_MUCH}"
    return None


def _shows_calibration(ratios: Tensor) -> bool:
    """It moves many columns somewhat, and a few by more than their own size. Damage moves only the few.

    `ratios` has each column's squared error, in multiples of what rounding gives.
    """
    return bool(((ratios > 1.7) & (ratios < _LINE_MARGIN**2)).double().mean() > 0.02)


def _peak_noise(matrix: Matrix, peaks: Tensor) -> tuple[Tensor, Tensor]:
    """The squared error, by row and by column, that follows from the largest value under each scale."""
    weight, (height, width) = matrix.weight, matrix.shape
    tall, wide = (min(pair) for pair in zip(weight.block or matrix.shape, matrix.shape, strict=True))
    peaks = largest(peaks.T, tall).T.nan_to_num(0, 0, 0).double()
    variance = (peaks * rounding_of(weight).of_peak).square()
    return (
        (variance.mean(1) * width).repeat_interleave(tall)[:height],
        (variance.mean(0) * height).repeat_interleave(wide)[:width],
    )
