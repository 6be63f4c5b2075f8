"""The three shapes that a mistake takes: it moves whole channels, moves single values, or decodes bytes wrongly."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint import RawWeight, Weight
from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.checkpoint.rearrangements.positions import Positions
from ffn_inspect.layouts.dtypes import Floats

Kind = Literal["fusion", "sharding", "transpose", "packing", "transform"]
Shape = tuple[int, int]
Reader = Callable[[RawWeight, int, int | None], Floats]
"""Like `layouts.values.effective`."""

LOST = -1  # as a source: the value is zero
HALVES = ("gate", "up")


class Rearrangement(Struct, frozen=True, kw_only=True):
    kind: Kind
    text: str  # a clause that names no matrix, and holds for a checkpoint and for an engine alike
    is_joint: bool = False  # it mixes gate and up, and its positions count through gate and then through up

    def choices(self, matrices: Mapping[str, Matrix]) -> list[tuple[str, ...]]:
        """The sets of matrices in which it is likely to be made together, the largest first."""
        if self.is_joint:
            return [HALVES]
        roles = tuple(role for role in (*HALVES, "down") if role in matrices and self.suits(matrices[role]))
        inputs = tuple(role for role in roles if role != "down")
        return [choice for choice in dict.fromkeys([roles, inputs, *((role,) for role in roles)]) if choice]

    def suits(self, matrix: Matrix) -> bool:
        return True

    def apply(self, matrices: Mapping[str, Matrix], role: str) -> Floats:
        """One matrix as the mistake would give it, `[outputs, inputs]`."""
        raise NotImplementedError


class Move(Rearrangement, frozen=True, kw_only=True):
    """The right values in the wrong places."""

    def sources(self, flat: Positions, role: str, shape: Shape) -> Positions:
        """For positions in the wrong matrix, where the right one has their values, or `LOST`."""
        raise NotImplementedError

    def apply(self, matrices: Mapping[str, Matrix], role: str) -> Floats:
        """The role may be `gate_bias` or `up_bias` too, which go with their rows."""
        name = role.removesuffix("_bias")
        parts = [half + role.removeprefix(name) for half in HALVES] if self.is_joint else [role]
        right = np.concatenate([matrices[part].values() for part in parts])
        return self._moved(right, name, matrices[role].shape)

    def _moved(self, right: Floats, role: str, shape: Shape) -> Floats:
        return right.reshape(-1)[self.sources(np.arange(shape[0] * shape[1]), role, shape)].reshape(shape)


class Shuffle(Move, frozen=True, kw_only=True):
    """Whole channels move: rows of gate and up, or columns of down. So the same map serves for their activations."""

    channel_sources: Callable[[Positions], Positions]

    def channels(self, role: str, channels: Positions, width: int) -> Positions:
        """For channels of the wrong matrix, those of the right one that they hold, or `LOST`."""
        return self.channel_sources(channels + width if self.is_joint and role == "up" else channels)

    def sources(self, flat: Positions, role: str, shape: Shape) -> Positions:
        rows, columns = np.divmod(flat, shape[1])
        if role == "down":
            moved = columns = self.channels(role, columns, shape[1])
        else:
            moved = rows = self.channels(role, rows, shape[0])
        return np.where(moved == LOST, LOST, rows * shape[1] + columns)

    def _moved(self, right: Floats, role: str, shape: Shape) -> Floats:
        axis = 1 if role == "down" else 0
        channels = self.channels(role, np.arange(shape[axis]), shape[axis])
        wrong = right.take(channels, axis)
        wrong.swapaxes(0, axis)[channels == LOST] = 0
        return wrong


class Reshape(Move, frozen=True, kw_only=True):
    """Values move between rows and columns."""

    value_sources: Callable[[Positions, str, Shape], Positions | None]  # `None` where the shape rules it out

    def fits(self, role: str, shape: Shape) -> bool:
        return self.value_sources(np.arange(0), role, shape) is not None

    def choices(self, matrices: Mapping[str, Matrix]) -> list[tuple[str, ...]]:
        choices = super().choices(matrices)
        return [roles for roles in choices if all(self.fits(role, matrices[role].shape) for role in roles)]

    def sources(self, flat: Positions, role: str, shape: Shape) -> Positions:
        found = self.value_sources(flat, role, shape)
        if found is None:
            raise ValueError(f"a matrix of {shape} rules out that {self.text}")
        return found


class Misreading(Rearrangement, frozen=True, kw_only=True):
    """Codes, scales, zero points or transforms are taken to mean something else."""

    can_befall: Callable[[Weight], bool]
    made: Reader  # the wrong values, from a sound weight
    undone: Reader | None = None  # the right values, from a weight that was written with the mistake
    alters_codes: bool = False  # so that trying it costs a pass over all of them, and it leaves no value near its own

    def suits(self, matrix: Matrix) -> bool:
        return self.can_befall(matrix.weight)

    def apply(self, matrices: Mapping[str, Matrix], role: str) -> Floats:
        return read_with(self.made, matrices[role])


def read_with(reader: Reader, matrix: Matrix) -> Floats:
    """Only the run of rows that the matrix has is decoded, where the storage allows."""
    stored = matrix.stored
    if stored.transposed or stored.weight.shape[-1:] != (stored.inputs,):
        return matrix.view_of(reader(stored.raw(), 0, None))
    first, last = min(matrix.rows), max(matrix.rows)
    rows: Floats = reader(stored.raw(), first, last + 1)[np.asarray(matrix.rows) - first]
    return matrix.own_columns(rows)
