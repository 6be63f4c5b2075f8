"""Whether a cast or a quantization accounts for the difference between two matrices."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.grids import grid
from ffn_inspect.compute.dequantize_bits import TORCH_DTYPES
from ffn_inspect.diff.matrix import Matrix
from ffn_inspect.diff.values import Distance, values

# The root mean square error of rounding to the nearest value, as a share of the value itself...
_FP8_NOISE = {"F8_E5M2": 0.053, "F8_E5M2FNUZ": 0.053}
_E4M3_NOISE = 0.0265
# ...or of the largest value that shares its scale. The 8-bit floats have this part only from their smallest step.
_PEAK_NOISE = {"mxfp4": 0.055, "nvfp4": 0.046, "bnb_fp4": 0.047, "bnb_nf4": 0.035, "fp8": 3e-6, "mxfp8": 3e-6}
_SCALE_NOISE = 2**-8  # the scales, and the other side, may be in bfloat16

# Methods that correct a layer's output, such as GPTQ, move weights further than rounding does.
_MATRIX_MARGIN = {False: 1.5, True: 2.0}
_LINE_MARGIN = 4.0
_MOST_ERROR = 0.7


def is_quantized(weight: Weight) -> bool:
    """FP8 without scales is a plain cast."""
    return weight.layout is not None and weight.block is not None


def is_cast(a: Matrix, b: Matrix) -> bool:
    """Whether each value of the one is the other's, rounded. A single value that is not makes it no cast."""
    one, other = (TORCH_DTYPES.get(matrix.weight.values.dtype, torch.uint8) for matrix in (a, b))
    if not (one.is_floating_point and other.is_floating_point):
        return False
    if one != other:
        (coarse, coarse_type), (fine, fine_type) = sorted(((a, one), (b, other)), key=lambda m: -torch.finfo(m[1]).eps)
        if all(_rounds_to(values(fine, s), fine_type, values(coarse, s), coarse_type) for s in a.slabs()):
            return True
    # One side may have passed through a narrower type than the one that it is stored in.
    return any(
        all(torch.equal(values(source, s).to(through).to(dtype).float(), values(copy, s)) for s in a.slabs())
        for source, copy, dtype in ((a, b, other), (b, a, one))
        for through in (torch.bfloat16, torch.float16)
    )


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
    quantized = [matrix for matrix in (a, b) if is_quantized(matrix.weight)]
    for matrix in quantized:
        share = 0.0
        if matrix.weight.layout in ("fp8", "mxfp8"):
            share = _FP8_NOISE.get(matrix.weight.values.dtype, _E4M3_NOISE)
        by_row, by_column = _peak_noise(matrix)
        rows, columns = rows + share**2 * found.a + by_row, columns + share**2 * found.a_columns + by_column
    margin = _MATRIX_MARGIN[any((matrix.weight.bits or 8) < 8 for matrix in quantized)]
    if found.error > _MOST_ERROR or found.delta.sum() > margin**2 * rows.sum():
        return "more than quantization explains"
    for name, delta, noise in (("row", found.delta, rows), ("column", found.delta_columns, columns)):
        if len(beyond := (delta > _LINE_MARGIN**2 * noise).nonzero()):
            more = f" and {len(beyond) - 1:,} more" if len(beyond) > 1 else ""
            return f"{name} {int(beyond[0])}{more}: more than quantization explains"
    return None


def _peak_noise(matrix: Matrix) -> tuple[Tensor, Tensor]:
    """The squared error, by row and by column, that follows from the largest value under each scale."""
    weight, (height, width) = matrix.weight, matrix.shape
    tall, wide = (min(pair) for pair in zip(weight.block or matrix.shape, matrix.shape, strict=True))
    down, across = grid(matrix.shape, (tall, wide))
    peaks = torch.cat([_peaks(values(matrix, slab).abs(), wide, across) for slab in matrix.slabs()])
    peaks = _peaks(peaks.T, tall, down).T.nan_to_num(0, 0, 0).double()
    integer_noise = 2 / max(2 ** (weight.bits or 8) - 2, 1) / 12**0.5
    variance = (peaks * _PEAK_NOISE.get(str(weight.layout), integer_noise)).square()
    return (
        (variance.mean(1) * width).repeat_interleave(tall)[:height],
        (variance.mean(0) * height).repeat_interleave(wide)[:width],
    )


def _peaks(magnitudes: Tensor, size: int, count: int) -> Tensor:
    return pad(magnitudes, (0, size * count - magnitudes.shape[1])).reshape(-1, count, size).amax(2)
