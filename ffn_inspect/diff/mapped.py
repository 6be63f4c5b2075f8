"""A matrix of A as B should hold it after a harmless change: scaled, reordered or rotated as it is read."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.results import Relation
from ffn_inspect.layouts.dtypes import Floats

Order = NDArray[np.intp]
Arithmetic = Literal["none", "products", "sums"]

_ROUGHEST_LAST: tuple[Arithmetic, ...] = ("none", "products", "sums")
_ONE = np.ones(1, np.float32)


class Mapped(Matrix, frozen=True, kw_only=True):
    """Only its `values` mean anything: it has no bytes."""

    size: tuple[int, int]
    read: Callable[[slice], Floats]
    relation: Relation  # that of a matrix of B which agrees with it
    steps: tuple[str, ...]  # what was done, in words
    arithmetic: Arithmetic  # what each value went through, and so how far rounding can take it
    slack: Floats | float = 0.0  # by column, the relative error of factors that were read from rounded numbers
    # If it is only scaled: the matrix whose values were rounded, and the factors on its rows and its columns.
    scaling: tuple[Matrix, Floats, Floats] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def values(self, slab: slice = slice(None)) -> Floats:
        return self.read(slab)


def mapped(
    source: Matrix,
    read: Callable[[slice], Floats],
    *,
    relation: Relation,
    step: str,
    arithmetic: Arithmetic,
    size: tuple[int, int] | None = None,
) -> Mapped:
    """One more step on top of those that `source` has had."""
    steps: tuple[str, ...] = (step,)
    slack = 0.0
    if isinstance(source, Mapped):
        steps = (*source.steps, step)
        arithmetic = max(arithmetic, source.arithmetic, key=_ROUGHEST_LAST.index)
        slack = float(np.max(source.slack))
        if relation == "rescaled":  # the least that can be said
            relation = source.relation
    return Mapped(
        stored=source.stored,
        rows=source.rows,
        size=size or source.shape,
        read=read,
        relation=relation,
        steps=steps,
        arithmetic=arithmetic,
        slack=slack,
    )


def scaled_columns(source: Matrix, factors: Floats, step: str) -> Mapped:
    return _scaled(source, lambda slab: source.values(slab) * factors, _ONE, factors, step)


def scaled_rows(source: Matrix, factors: Floats, step: str) -> Mapped:
    return _scaled(source, lambda slab: source.values(slab) * factors[slab, None], factors, _ONE, step)


def _scaled(source: Matrix, read: Callable[[slice], Floats], rows: Floats, columns: Floats, step: str) -> Mapped:
    scaling = source, rows, columns
    if isinstance(source, Mapped) and source.scaling:
        origin, earlier_rows, earlier_columns = source.scaling
        scaling = origin, earlier_rows * rows, earlier_columns * columns
    return replace(mapped(source, read, relation="rescaled", step=step, arithmetic="products"), scaling=scaling)


def picked_rows(source: Matrix, rows: list[int]) -> Matrix:
    """Of a small matrix, such as a router."""
    if not isinstance(source, Mapped):
        return Matrix(source.stored, [source.rows[row] for row in rows])
    values = source.values()[rows]
    return replace(source, size=values.shape, read=values.__getitem__, scaling=None)


def products(matrix: Matrix, inputs: Floats) -> Floats:
    """`inputs @ matrix.T`, a few rows at a time."""
    return np.concatenate([inputs @ matrix.values(slab).T for slab in matrix.slabs()], axis=1)
