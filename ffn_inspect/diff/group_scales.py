"""Find the groups of values whose scale is wrong, in the rows that a comparison has at hand.

Calibration moves the values of a group every which way. A wrong scale multiplies all of them alike.
"""

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.mapped import Order
from ffn_inspect.layouts.dtypes import Floats, array

_SMALLEST_GROUP = 8  # fewer values can share a factor by chance
_LEAST_OFF = 0.3  # of a factor, from 1
_SUSPECTS = 16  # groups of one slab that are looked at value by value
_LEAST_EXPLAINED = 0.75  # the share of a group's squared error that its factor has to make up
_SIGMAS = 10  # standard errors between its factor and 1, which asks more of a small group


class WrongScale(Struct, frozen=True):
    row: int
    factor: float
    mean_square: float  # of the error that the factor gives each value of the group


class Groups(Struct, frozen=True):
    size: int
    columns: Order | None = None  # under activation order, the columns group by group


def groups_of(a: Matrix, b: Matrix) -> Groups | None:
    """The values of a row that share a scale. Where those are too few to tell, the row stands in."""
    block, width = b.weight.block or a.weight.block, a.shape[1]
    if width < _SMALLEST_GROUP:
        return None
    if not block or not _SMALLEST_GROUP <= block[1] < width:
        return Groups(width)
    if "group_index" in b.weight.roles:
        stored = b.stored.raw().companions["group_index"]
        index = array(stored, stored.dtype).reshape(-1)
        if len(index) == width and (np.diff(index) < 0).any():
            return Groups(block[1], np.argsort(index, kind="stable"))
    return Groups(block[1])


def wrong_scales(ours: Floats, delta: Floats, groups: Groups, first_row: int) -> list[WrongScale]:
    """The worst few in some rows of A, to which B adds `delta`."""
    size = groups.size
    ours, delta = _grouped(ours, groups), _grouped(delta, groups)
    groups_per_row = ours.shape[1]
    ours, delta = ours.reshape(-1, size), delta.reshape(-1, size)
    squares, overlaps = np.vecdot(ours, ours), np.abs(np.vecdot(ours, delta))
    suspects = np.flatnonzero((overlaps > _LEAST_OFF * squares) & (squares > 0))
    if not len(suspects):
        return []
    suspects = suspects[np.argsort(-(overlaps[suspects] ** 2) / squares[suspects])[:_SUSPECTS]]
    # Where a format adds an offset to the scaled codes, a wrong scale also shifts the group.
    ours, delta = (_centred(values[suspects]) for values in (ours, delta))
    squares = np.vecdot(ours, ours)
    excess = np.vecdot(ours, delta) / squares
    explained = excess**2 * squares
    least_explained = max(_LEAST_EXPLAINED, _SIGMAS**2 / (_SIGMAS**2 + size - 2))
    is_wrong = (np.abs(excess) > _LEAST_OFF) & (explained > least_explained * np.vecdot(delta, delta))
    return [
        WrongScale(first_row + int(suspects[at]) // groups_per_row, 1 + float(excess[at]), float(explained[at]) / size)
        for at in np.flatnonzero(is_wrong)
        if _is_shared(ours[at], delta[at], excess[at]) and not _is_clipped(ours[at] + delta[at], 1 + excess[at])
    ]


def _grouped(values: Floats, groups: Groups) -> Floats:
    """Zeros fill up a ragged last group."""
    if groups.columns is not None:
        values = values.take(groups.columns, axis=1)
    if ragged := values.shape[1] % groups.size:
        values = np.pad(values, ((0, 0), (0, groups.size - ragged)))
    return values.reshape(len(values), -1, groups.size)


def _centred(groups: Floats) -> Floats:
    centred: Floats = groups - groups.mean(axis=-1, keepdims=True)
    return centred


def _is_clipped(theirs: Floats, factor: float) -> bool:
    """AutoRound may narrow the range of a group so far that it shrinks, with many values at either end."""
    near = np.ptp(theirs) / 1000
    at_the_ends = np.count_nonzero((theirs < theirs.min() + near) | (theirs > theirs.max() - near))
    return bool(0.1 < factor < 1 and at_the_ends > 3 + len(theirs) / 8)


def _is_shared(ours: Floats, delta: Floats, excess: float) -> bool:
    """A clipped outlier gives its group a factor too, but the values between the extremes do not share it."""
    eighth = len(ours) // 8
    inner = np.argsort(ours)[eighth:-eighth]
    ours, delta = _centred(ours[inner]), _centred(delta[inner])
    own = ours @ delta / (ours @ ours)
    uncertainty = np.linalg.norm(delta - own * ours) / np.sqrt(len(inner) * (ours @ ours))
    return bool(abs(own - excess) < 0.4 * abs(excess) and abs(own) > 6 * uncertainty)
