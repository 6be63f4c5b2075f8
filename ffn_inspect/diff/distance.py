"""How far the values of two matrices lie apart, measured in one pass over both."""

import math
from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.group_scales import WrongScale, groups_of, wrong_scales
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.layouts.dtypes import Floats

Sums = NDArray[np.float64]

_FIRST_ROWS = 64
_SMALLEST_SAFE_SUM = 1e-30  # of squares; below it, float32 may have lost some of them


class Lines(Struct, dict=True):
    """The sums of squares of each row, or of each column: of A, of B and of their difference."""

    a: Sums
    b: Sums
    delta: Sums
    length: int

    @cached_property
    def factors(self) -> Sums:
        """The multiple of each line of A that is nearest to B's."""
        return np.divide(self._products, self.a, out=np.ones_like(self.a), where=self.a > 0)

    @cached_property
    def explained(self) -> Sums:
        """The part of each line's `delta` that is due to its factor."""
        return self.a * np.square(self.factors - 1)

    @cached_property
    def cosines(self) -> Sums:
        sizes = np.sqrt(self.a * self.b)
        return np.divide(self._products, sizes, out=np.zeros_like(self.a), where=sizes > 0)

    @cached_property
    def uncertainties(self) -> Sums:
        """The standard error of each factor."""
        unexplained = np.maximum(self.delta - self.explained, 0)
        return np.sqrt(np.divide(unexplained, self.a * self.length, out=np.ones_like(self.a), where=self.a > 0))

    @cached_property
    def _products(self) -> Sums:
        return (self.a + self.b - self.delta) / 2


class Distance(Struct, dict=True):
    """Over the values that are finite on both sides."""

    rows: Lines
    columns: Lines
    shift: float  # the plain sum of the differences, if the rounding was asked for
    peaks: tuple[Floats | None, ...]  # then also each quantized side's largest magnitudes, by row and group of columns
    wrong_scales: list[WrongScale]  # and then also the groups that seem to have one
    products: tuple[Floats, ...]  # each side's inputs times its matrix, if inputs were given
    non_finite: tuple[int, int]  # how many NaNs and infinities each side has
    non_finite_differ: bool

    @cached_property
    def error(self) -> float:
        delta, a = float(self.rows.delta.sum()), float(self.rows.a.sum())
        if not a:
            return math.inf if delta else 0.0
        return math.sqrt(delta / a)

    @cached_property
    def factor(self) -> float:
        """The multiple of A that is nearest to B."""
        return self.cosine * math.sqrt(self.rows.b.sum() / self.rows.a.sum()) if self.cosine else 0.0

    @cached_property
    def cosine(self) -> float:
        a, b, delta = (float(sums.sum()) for sums in (self.rows.a, self.rows.b, self.rows.delta))
        return (a + b - delta) / (2 * math.sqrt(a * b)) if a and b else 0.0


def distance(a: Matrix, b: Matrix, inputs: tuple[Floats, ...] = (), with_rounding: bool = False) -> Distance:
    """The same pass multiplies each matrix by its `inputs`, which are `[tokens, inputs]`."""
    height, width = a.shape
    by_row, columns = np.zeros((3, height)), np.zeros((3, width))
    products = [np.zeros((height, len(x)), np.float32) for x in inputs]
    input_columns = [np.ascontiguousarray(x.T, np.float32) for x in inputs]
    non_finite, non_finite_differ, shift = np.zeros(2, int), False, 0.0
    peaks: tuple[list[Floats], ...] = [], []
    groups = groups_of(a, b) if with_rounding else None
    suspects: list[WrongScale] = []
    for slab in a.slabs():
        one, other = a.values(slab), b.values(slab)
        for product, values, x in zip(products, (one, other), input_columns, strict=False):
            np.matmul(values, x, out=product[slab])
        delta = other - one
        by_row[:, slab] = _row_squares(one, other, delta)
        if not _is_exact(by_row[:, slab], delta):
            is_finite = np.isfinite(one), np.isfinite(other)
            both = is_finite[0] & is_finite[1]
            non_finite += [np.count_nonzero(~mask) for mask in is_finite]
            non_finite_differ |= not np.array_equal(one[~both], other[~both], equal_nan=True)
            one, other = np.where(both, one, 0).astype(np.float64), np.where(both, other, 0).astype(np.float64)
            delta = other - one
            by_row[:, slab] = _row_squares(one, other, delta)
        columns += [np.einsum("ij,ij->j", values, values) for values in (one, other, delta)]
        if with_rounding:
            shift += float(np.einsum("ij->", delta))
            if groups:
                suspects += wrong_scales(one, delta, groups, slab.start)
            for found, matrix, values in zip(peaks, (a, b), (one, other), strict=True):
                if matrix.weight.block:
                    rounded = (
                        matrix.scaling[0].values(slab) if isinstance(matrix, Mapped) and matrix.scaling else values
                    )
                    found.append(largest(np.abs(rounded), min(matrix.weight.block[1], width)))
    return Distance(
        rows=Lines(by_row[0], by_row[1], by_row[2], length=width),
        columns=Lines(columns[0], columns[1], columns[2], length=height),
        shift=shift,
        peaks=tuple(np.concatenate(found) if found else None for found in peaks),
        wrong_scales=suspects,
        products=tuple(product.T for product in products),
        non_finite=(int(non_finite[0]), int(non_finite[1])),
        non_finite_differ=non_finite_differ,
    )


def _row_squares(*slabs: Floats) -> list[Floats]:
    return [np.vecdot(slab, slab) for slab in slabs]


def _is_exact(squares: Sums, delta: Floats) -> bool:
    """In float32 a square can overflow, or vanish and so hide a difference."""
    if not np.isfinite(squares).all():
        return False
    is_tiny = squares[2] < _SMALLEST_SAFE_SUM
    return not (is_tiny.any() and delta[is_tiny].any())


def largest(magnitudes: Floats, size: int) -> Floats:
    """Of each run of `size` columns. The last run can be ragged."""
    starts = np.arange(0, magnitudes.shape[1], size)
    if magnitudes.dtype != np.float32:
        return np.maximum.reduceat(magnitudes, starts, axis=1).astype(np.float32)
    # Magnitudes are ordered as their bits are, and numpy compares integers several times as fast.
    return np.maximum.reduceat(magnitudes.view(np.int32), starts, axis=1).view(np.float32)


def unit_rows(values: Floats) -> Floats:
    """Those that are zero or not finite become zero."""
    sizes = np.sqrt(np.vecdot(values, values))
    is_usable = np.isfinite(sizes) & (sizes > 0)
    units: Floats = np.divide(values, np.where(is_usable, sizes, 1)[:, None])
    units[~is_usable] = 0
    return units


def agreement(a: Matrix, b: Matrix) -> float:
    """The mean cosine of the first rows, which a scale on each row leaves alone."""
    slab = slice(0, min(a.shape[0], _FIRST_ROWS))
    cosines = np.abs(np.vecdot(unit_rows(a.values(slab)), unit_rows(b.values(slab))))
    return float(cosines.sum(dtype=np.float64) / max(1, np.count_nonzero(cosines)))


def relative_error(found: Floats, expected: Floats) -> float:
    """Infinite where it means nothing: non-finite values, or an expected output of zero."""
    wide = expected.astype(np.float64)
    error = float(np.linalg.norm(found - wide) / np.linalg.norm(wide))
    return error if math.isfinite(error) else math.inf
