"""Whether a cast, or the arithmetic of a harmless change, accounts for the difference between two matrices."""

import numpy as np

from ffn_inspect.checkpoint import DTYPE_BITS, Weight
from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.distance import Distance
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.layouts import rounding_of
from ffn_inspect.layouts.dtypes import Floats, is_float, limits, rounded

_FLOAT32_NOISE = 1e-6
_MOST_STEPS = 3  # a scale on the rows and one on the columns each round a value again, and the scales are rounded too


def is_quantized(weight: Weight) -> bool:
    """FP8 without scales is a plain cast."""
    return weight.layout is not None and weight.block is not None


def is_requantized(a: Matrix, b: Matrix) -> bool:
    """Whether values were quantized anew. Within one format, only a harmless change or a merge does that."""
    is_new = isinstance(a, Mapped) or _format(a.weight) != _format(b.weight)
    is_new |= bool(a.stored.update) != bool(b.stored.update)
    return is_new and (is_quantized(a.weight) or is_quantized(b.weight))


def _format(weight: Weight) -> object:
    return weight.layout, weight.bits, weight.block, rounding_of(weight)


def precision(matrix: Matrix) -> float:
    """The relative step of its dtype, or what a few operations in float32 leave if that is more."""
    dtypes = (part.values.dtype for part in matrix.weight.parts)
    return max(max(limits(dtype).eps, _FLOAT32_NOISE) if is_float(dtype) else 0.0 for dtype in dtypes)


def is_cast(a: Matrix, b: Matrix, found: Distance) -> bool:
    """Whether each value of the one is the other's, rounded. A single value that is not makes it no cast."""
    dtype_a, dtype_b = a.weight.values.dtype, b.weight.values.dtype
    if not (is_float(dtype_a) and is_float(dtype_b)):
        return False
    if len(a.weight.factors) > 1 or len(b.weight.factors) > 1:
        return _are_sums_within(precision(a) + precision(b), found)
    if _is_in_another_basis(a) or _is_in_another_basis(b):
        return found.error <= limits(dtype_a).eps + limits(dtype_b).eps + _FLOAT32_NOISE
    if isinstance(a, Mapped) and a.arithmetic != "none":
        return _is_computed_from(a, b, found)
    is_everywhere = np.count_nonzero(found.rows.delta) > np.count_nonzero(found.rows.a) / 2
    # A few roundings in float32 touch the last bits of most rows. An edit touches few rows, or more bits.
    if dtype_a == dtype_b == "F32" and is_everywhere and (found.rows.delta <= _FLOAT32_NOISE**2 * found.rows.a).all():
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


def _is_in_another_basis(matrix: Matrix) -> bool:
    """Than the one in which it was rounded. The blocks of a diagonal are only put in their places."""
    return any(stored.is_transformed for stored in matrix.stored.factors or [matrix.stored])


def _are_sums_within(allowed: float, found: Distance) -> bool:
    """Each row is judged too, as the error of the whole would hide an edit."""
    rows = found.rows
    typical = np.maximum(rows.a, np.median(rows.a))
    return found.error <= allowed and bool((rows.delta <= (_MOST_STEPS * allowed) ** 2 * typical).all())


def _is_computed_from(a: Mapped, b: Matrix, found: Distance) -> bool:
    """A product is as precise as its factors. A sum is not, so it is judged by rows, and a vector as a whole."""
    allowed = precision(a) + precision(b) + float(np.median(a.slack))
    if a.arithmetic == "sums":
        return _are_sums_within(allowed, found)
    coarser = max((a, b), key=precision).weight.values.dtype
    for slab in a.slabs():
        expected = a.values(slab)
        room = _MOST_STEPS * _step(expected, coarser) + np.abs(expected) * (a.slack + _MOST_STEPS * _FLOAT32_NOISE)
        if (np.abs(b.values(slab) - expected) > room).any():
            return False
    return found.error <= allowed / 2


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
