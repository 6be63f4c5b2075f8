"""How the inputs and outputs of B's FFN follow from A's: through other gains in the norm, or a rotation."""

from collections.abc import Callable
from functools import cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.mapped import mapped, products, scaled_columns
from ffn_inspect.layouts.dtypes import Floats

_ROTATED = "with the residual stream"


class Basis(Struct, frozen=True):
    """With no fields set, both sides have the same."""

    gains: tuple[Floats, Floats] | None = None  # of A's norm and of B's, if they differ or there is a rotation
    slack: Floats | float = 0.0  # the relative error of their ratio
    is_followed: bool = True  # false if the norm changed alone, so that its readers are compared as they are
    rotation: Floats | None = None  # B's residual stream is A's times this
    rotation_error: float = 0.0
    shift: Floats | None = None  # the part of the bias of A's norm that B has in the biases of its readers

    @classmethod
    def of_rotation(cls, rotation: Floats, error: float) -> "Basis":
        """For an FFN that reads no norm with a weight."""
        ones = np.ones(len(rotation), np.float32)
        return cls((ones, ones), rotation=rotation, rotation_error=error)

    @property
    def is_same(self) -> bool:
        return self.gains is None and self.shift is None

    def reader(self, matrix: Matrix) -> Matrix:
        """A matrix of A that reads the norm, as B should have it."""
        if self.gains is None or not self.is_followed or matrix.shape[1] != len(self.gains[0]):
            return matrix
        (ours, theirs), rotation = self.gains, self.rotation
        if rotation is None:
            return replace(scaled_columns(matrix, ratio(ours, theirs), "with the norm before it"), slack=self.slack)

        def read(slab: slice) -> Floats:
            return (matrix.values(slab) * ours) @ rotation * ratio(np.ones_like(theirs), theirs)

        return self._rotated(matrix, read)

    def writer(self, matrix: Matrix) -> Matrix:
        """Likewise a matrix or bias that adds to the residual stream."""
        rotation = self.rotation
        if rotation is None or matrix.shape[0] != len(rotation):
            return matrix
        whole = cache(matrix.values)
        return self._rotated(matrix, lambda slab: rotation[:, slab].T @ whole())

    def _rotated(self, matrix: Matrix, read: Callable[[slice], Floats]) -> Matrix:
        rotated = mapped(matrix, read, relation="rotated", step=_ROTATED, arithmetic="sums")
        return replace(rotated, slack=self.rotation_error)

    def bias(self, bias: Matrix, of: Matrix) -> Matrix:
        """Likewise the bias of a matrix that reads the norm."""
        if self.shift is None or bias.shape != (of.shape[0], 1):
            return bias
        values = bias.values() + products(of, self.shift[None]).T
        return mapped(bias, values.__getitem__, relation="rescaled", step="with the norm's bias", arithmetic="sums")

    def inputs(self, x: Floats) -> tuple[Floats, Floats]:
        """What `reader(a)` and B's matrix are given for the probes `x`."""
        if self.gains is None or x.shape[1] != len(self.gains[0]):
            return x, x
        ours, theirs = self.gains
        if self.rotation is None:
            carried = x * ratio(theirs, ours)
        else:
            # A rotation spreads each input over all others, so an input that the norm keeps small has to stay so.
            carried = x @ self.rotation * theirs / np.sqrt(np.mean(ours**2))
        return carried if self.is_followed else x, carried


def ratio(above: Floats, below: Floats) -> Floats:
    """It is 1 where the divisor is 0: a channel that a norm silences has no scale."""
    quotient: Floats = np.divide(above, below, out=np.ones_like(above), where=below != 0)
    return quotient
