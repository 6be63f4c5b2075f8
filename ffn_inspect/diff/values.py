"""The numbers in a matrix, and how far those of two matrices lie apart."""

import math

import torch
from msgspec import Struct
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from ffn_inspect.compute.dequantize import TORCH_DTYPES
from ffn_inspect.diff.matrix import Matrix, Sheet
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.values import dequantized

BAND = 1 << 21  # values that are dequantized at a time


class UndecodableError(InspectError):
    """The bytes were read, but what they stand for is not known."""


def values(matrix: Matrix, slab: slice = slice(None)) -> Tensor:
    """Some rows in float32. They may share memory with what the matrix keeps."""
    sheet, dtype = matrix.sheet, TORCH_DTYPES.get(matrix.weight.values.dtype)
    if sheet.item_size and dtype:
        return torch.from_numpy(matrix.codes(slab)).view(dtype).float()
    rows = matrix.rows[slab]
    first, last = (rows[0], rows[-1]) if isinstance(rows, range) else (min(rows), max(rows))
    if sheet.decoded is None or first not in sheet.decoded[0] or last not in sheet.decoded[0]:
        sheet.decoded = _decode(sheet, first, last + 1)
    held, decoded = sheet.decoded
    selected: Tensor = decoded[first - held.start : last + 1 - held.start]
    return selected[:: rows.step] if isinstance(rows, range) else selected[[row - first for row in rows]]


def _decode(sheet: Sheet, start: int, stop: int) -> tuple[range, Tensor]:
    """At least these rows, and which they are."""
    raw, held = sheet.raw, range(sheet.outputs)
    is_banded = not sheet.transposed and raw.shape[-1:] == (sheet.inputs,)
    if is_banded:
        held = held[start : max(stop, start + BAND // sheet.inputs)]
    try:
        flat = torch.from_numpy(dequantized(raw, held.start, held.stop) if is_banded else dequantized(raw))
    except InspectError as error:
        raise UndecodableError(error.message) from error
    return held, flat.reshape(sheet.inputs, -1).T if sheet.transposed else flat.reshape(len(held), sheet.inputs)


def values_at(matrix: Matrix, rows: Tensor, columns: Tensor) -> Tensor:
    """The values at scattered positions. Those in rows that the matrix does not have are 0."""
    found = torch.zeros(rows.shape)
    for slab in matrix.slabs():
        within = (rows >= slab.start) & (rows < slab.stop)
        found[within] = values(matrix, slab)[rows[within] - slab.start, columns[within]]
    matrix.sheet.release()
    return found


def largest(magnitudes: Tensor, size: int) -> Tensor:
    """Of each run of `size` columns. The last run can be ragged."""
    if ragged := -magnitudes.shape[1] % size:
        magnitudes = pad(magnitudes, (0, ragged))
    return magnitudes.reshape(len(magnitudes), -1, size).amax(2)


class Distance(Struct, frozen=True):
    """Sums of squares, in float64, over the values that are finite on both sides."""

    a: Tensor  # by row
    b: Tensor
    delta: Tensor
    a_columns: Tensor  # by column, if asked for
    delta_columns: Tensor
    shift: float  # the plain sum of the differences, if columns were asked for
    peaks: tuple[Tensor | None, ...]  # then also each quantized side's largest magnitudes, by row and group of columns
    products: tuple[Tensor, Tensor] | None  # each side's inputs times its matrix, if inputs were given
    non_finite: tuple[int, int]  # how many NaNs and infinities each side has
    non_finite_differ: bool

    @property
    def error(self) -> float:
        delta, a = float(self.delta.sum()), float(self.a.sum())
        return math.sqrt(delta / a) if a else math.inf if delta else 0.0

    @property
    def factor(self) -> float:
        """The multiple of A that is nearest to B."""
        return self.cosine * math.sqrt(self.b.sum() / self.a.sum()) if self.cosine else 0.0

    @property
    def cosine(self) -> float:
        a, b, delta = (float(sums.sum()) for sums in (self.a, self.b, self.delta))
        return (a + b - delta) / (2 * math.sqrt(a * b)) if a and b else 0.0


def distance(a: Matrix, b: Matrix, inputs: tuple[Tensor, Tensor] | None = None, by_column: bool = False) -> Distance:
    """One pass over both matrices, which also multiplies each by its `[tokens, inputs]`."""
    height, width = a.shape
    by_row = torch.zeros(3, height, dtype=torch.float64)
    columns = torch.zeros(2, width, dtype=torch.float64)
    products = torch.zeros(2, height, len(inputs[0]) if inputs else 0)
    non_finite, differ, shift = [0, 0], False, 0.0
    peaks: tuple[list[Tensor], ...] = [], []
    for slab in a.slabs():
        one, other = values(a, slab), values(b, slab)
        if inputs:
            products[0, slab], products[1, slab] = one @ inputs[0].T, other @ inputs[1].T
        delta = other - one
        norms = torch.stack([vector_norm(each, dim=1) for each in (one, other, delta)])
        # In float32 a square can overflow, or vanish and so hide a difference.
        if not norms.isfinite().all() or (norms[2].min() < 1e-15 and delta[norms[2] < 1e-15].any()):
            finite = one.isfinite(), other.isfinite()
            non_finite = [count + int((~mask).sum()) for count, mask in zip(non_finite, finite, strict=True)]
            both = finite[0] & finite[1]
            differ |= not torch.allclose(one[~both], other[~both], rtol=0, atol=0, equal_nan=True)
            one, other = one.double().where(both, 0), other.double().where(both, 0)
            delta = other - one
            norms = torch.stack([vector_norm(each, dim=1) for each in (one, other, delta)])
        by_row[:, slab] = norms.double().square()
        if by_column:
            columns += torch.stack([one.square().sum(0), delta.square().sum(0)])
            shift += float(delta.sum())
            for found, matrix, each in zip(peaks, (a, b), (one, other), strict=True):
                if block := matrix.weight.block:
                    found.append(largest(each.abs(), min(block[1], width)))
    both_products = (products[0].T, products[1].T) if inputs else None
    joined = tuple(torch.cat(found) if found else None for found in peaks)
    counts = non_finite[0], non_finite[1]
    return Distance(
        by_row[0], by_row[1], by_row[2], columns[0], columns[1], shift, joined, both_products, counts, differ
    )
