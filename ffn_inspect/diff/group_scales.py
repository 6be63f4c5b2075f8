"""Find the groups of values whose scale is wrong, in the rows that a comparison has at hand.

Calibration moves the values of a group every which way. A wrong scale multiplies all of them alike.
"""

import numpy as np
from msgspec import Struct

from ffn_inspect.layouts.dtypes import Floats

SMALLEST_GROUP = 8  # fewer values can share a factor by chance
_LEAST_OFF = 0.3  # of a factor, from 1
_SUSPECTS = 16  # groups of one slab that are looked at value by value
_LEAST_EXPLAINED = 0.75  # the share of a group's squared error that its factor has to make up
_SIGMAS = 10  # standard errors between its factor and 1, which asks more of a small group


class WrongScale(Struct, frozen=True):
    row: int
    factor: float
    mean_square: float  # of the error that the factor gives each value of the group


def wrong_scales(ours: Floats, delta: Floats, size: int, first_row: int) -> list[WrongScale]:
    """The worst few among the runs of `size` values in some rows of A, to which B adds `delta`."""
    ours, delta = _groups(ours, size), _groups(delta, size)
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
        if _is_shared(ours[at], delta[at], excess[at])
    ]


def _groups(values: Floats, size: int) -> Floats:
    """Zeros fill up a ragged last group."""
    if ragged := values.shape[1] % size:
        values = np.pad(values, ((0, 0), (0, size - ragged)))
    return values.reshape(len(values), -1, size)


def _centred(groups: Floats) -> Floats:
    centred: Floats = groups - groups.mean(axis=1, keepdims=True)
    return centred


def _is_shared(ours: Floats, delta: Floats, excess: float) -> bool:
    """A clipped outlier gives its group a factor too, but the values between the extremes do not share it."""
    order = np.argsort(ours)
    eighth = len(order) // 8
    lower, upper = np.array_split(order[eighth:-eighth], 2)
    spread = ours[upper].mean() - ours[lower].mean()
    return bool(abs(delta[upper].mean() - delta[lower].mean() - excess * spread) < 0.4 * abs(excess) * spread)
