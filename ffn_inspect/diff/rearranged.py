"""Name the mistake that made one matrix of another, by trying the catalogue's on a sample of the values."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.checkpoint.rearrangements import Kind, Misreading, Rearrangement, Reshape, misreadings, moves
from ffn_inspect.checkpoint.rearrangements.entries import LOST, Move, Shape, read_with
from ffn_inspect.checkpoint.rearrangements.moves import unpackings
from ffn_inspect.checkpoint.rearrangements.positions import Positions
from ffn_inspect.diff.distance import relative_error
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.diff.results import Relation, Verdict
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.dtypes import Floats

FAR = 0.5  # a rearranged matrix has an error of about √2, and no quantization that is in use has this much
_CHANNELS, _ACROSS = 128, 16  # the sides of the grid on which each move is tried
_FINGERPRINT = 2048
_DECODED_ROWS = 16  # on which each misreading is tried
_LEAST_MOVED = 0.1  # losing one shard of 32 gives an error of 0.18
_MOST_LEFT = 0.7  # of the error; undoing zero points that are off by one leaves 0.3 to 0.5 of it
_MOST_ASTRAY = 0.02  # of the large values
_MOST_FACTOR = 0.1  # the share by which clipping may shrink all values
_NEXT_TO_NOTHING = 0.03
_LEVELLED_NOISE = 0.3  # of the mean magnitude; rounding to 4 bits is mostly within it, and a whole step is not
_RELATIONS: dict[Kind, Relation] = {
    "fusion": "swapped",
    "sharding": "missharded",
    "transpose": "transposed",
    "packing": "misread",
    "transform": "misread",
}


class _Trial(Struct, frozen=True):
    """A grid of values from each side. They are equal but for rounding if the mistake was made."""

    entry: Rearrangement
    expected: Floats
    found: Floats


class _Sample(Struct, frozen=True):
    """One grid of A and B as they are stored, and the trials on it."""

    ours: Floats
    theirs: Floats
    trials: list[_Trial]


def find_rearrangement(part: str, a: Mapping[str, Matrix], b: Matrix) -> Verdict | None:
    """`a` has the part's counterpart, or both gate and up."""
    # Within one quantized format nothing is rounded again, so the true misreading leaves next to nothing.
    is_one_format = b.weight.layout and (a[part].weight.layout, a[part].weight.bits) == (b.weight.layout, b.weight.bits)
    most_of_misreading = _NEXT_TO_NOTHING if is_one_format else FAR
    with np.errstate(all="ignore"):
        samples = [*_misreadings(a[part], b), *_likeliest_moves(part, a, b)]
        verdict = _best(samples, most_of_misreading) or _best(list(_rescaled(samples)), most_of_misreading)
    for matrix in (*a.values(), b):
        matrix.stored.release()
    return verdict


def _best(samples: list[_Sample], most_of_misreading: float) -> Verdict | None:
    best, least = None, FAR
    for sample in samples:
        most = _MOST_LEFT * relative_error(sample.theirs, sample.ours)
        for trial in sample.trials:
            error = relative_error(trial.found, trial.expected)
            is_misread = isinstance(trial.entry, Misreading)
            if is_misread and (error > most_of_misreading or _leaves_a_factor(trial)):
                continue
            if error < min(least, most) and not _leaves_values_astray(trial):
                best, least = trial.entry, error
    return Verdict(_RELATIONS[best.kind], least, best.text) if best else None


def _leaves_a_factor(trial: _Trial) -> bool:
    expected = trial.expected.astype(np.float64)
    return not abs(np.vdot(trial.found, expected) / np.vdot(expected, expected) - 1) < _MOST_FACTOR


def _leaves_values_astray(trial: _Trial) -> bool:
    """A mistake that is only like the true one leaves some large values wholly wrong, which rounding never does."""
    sizes = np.maximum(np.abs(trial.expected), np.abs(trial.found))
    is_large = sizes > 1.5 * sizes.mean()
    is_astray = is_large & (np.abs(trial.found - trial.expected) > 0.75 * sizes)
    return bool(is_astray.sum() > _MOST_ASTRAY * is_large.sum())


def _rescaled(samples: list[_Sample]) -> Iterator[_Sample]:
    """AWQ and SmoothQuant scale rows and columns, which would hide a mistake. Here all have the same size."""
    for sample in samples:
        if min(sample.ours.shape) < _ACROSS:
            continue
        ours, theirs = _levelled(sample.ours), _levelled(sample.theirs)
        # This magnifies the rounding of the smallest rows and columns, so a fault has to show in many values.
        if np.mean(np.abs(theirs - ours) > _LEVELLED_NOISE) > 0.25:
            trials = [_Trial(trial.entry, _levelled(trial.expected), _levelled(trial.found)) for trial in sample.trials]
            yield _Sample(ours, theirs, trials)


def _levelled(grid: Floats) -> Floats:
    for axis in (0, 1, 0, 1):
        sizes = np.abs(grid).mean(axis=axis, keepdims=True)
        grid = np.divide(grid, sizes, out=np.zeros_like(grid), where=sizes > 0)
    return grid


def _misreadings(a: Matrix, b: Matrix) -> Iterator[_Sample]:
    """B may have been written with the mistake, or made by reading A with it."""
    of_a = [] if isinstance(a, Mapped) else misreadings(a.weight)
    of_b = misreadings(b.weight)
    if not (of_a or of_b):
        return
    # From the middle, as a transposed grid of scales leaves its corner in place.
    start = max(b.shape[0] - _DECODED_ROWS, 0) // 2
    middle = slice(start, start + _DECODED_ROWS)
    ours, theirs, trials = a.values(middle), b.values(middle), []
    a, b = (replace(matrix, rows=matrix.rows[middle]) for matrix in (a, b))
    if relative_error(theirs, ours) < FAR:  # which spares going through all the codes
        of_a, of_b = ([entry for entry in entries if not entry.alters_codes] for entries in (of_a, of_b))
    for entry in of_b:
        if entry.undone:
            with suppress(InspectError):  # its tensors leave no room for this mistake
                trials.append(_Trial(entry, ours, read_with(entry.undone, b)))
    for entry in of_a:
        with suppress(InspectError):
            trials.append(_Trial(entry, read_with(entry.made, a), theirs))
    yield _Sample(ours, theirs, trials)


class _Rivals(Struct, frozen=True):
    """Positions count through A's matrices, one after the other."""

    entries: list[Move]
    grid: Positions  # in B, ascending
    sources: Positions  # each position of A that any of them needs, ascending
    wanted: Positions  # for each entry and each position of the grid, which of those it holds if the mistake was made


def _likeliest_moves(part: str, a: Mapping[str, Matrix], b: Matrix) -> Iterator[_Sample]:
    """The nearest by value, and the nearest by sign, which no scale affects."""
    rivals = _rivals(part, tuple(a), b.shape)
    ours, theirs = (_values_at(matrix, rivals.grid.reshape(-1)).reshape(rivals.grid.shape) for matrix in (a[part], b))
    if relative_error(theirs, ours) < _LEAST_MOVED or not rivals.entries:
        return
    size = math.prod(b.shape)
    values = np.sum([_values_at(matrix, rivals.sources - at * size) for at, matrix in enumerate(a.values())], axis=0)
    expected = values[rivals.wanted]
    by_value = np.nan_to_num(np.square(theirs - expected).sum(axis=(1, 2)), nan=np.inf).argmin()
    by_sign = np.count_nonzero(theirs * expected > 0, axis=(1, 2)).argmax()
    trials = [_Trial(rivals.entries[at], expected[at], theirs) for at in dict.fromkeys([by_value, by_sign])]
    yield _Sample(ours, theirs, trials)


@lru_cache(8)
def _rivals(part: str, parts: tuple[str, ...], shape: Shape) -> _Rivals:
    height, width = shape
    if part == "down":
        grid = _spread(height, _ACROSS)[:, None] * width + _spread(width, _CHANNELS)
    else:
        grid = _spread(height, _CHANNELS)[:, None] * width + _spread(width, _ACROSS)
    entries, sources = [], []
    for entry in (*moves(width if part == "down" else height, is_gated=len(parts) == 2), *unpackings()):
        if not isinstance(entry, Reshape) or entry.fits(part, shape):
            found = entry.sources(grid, part, shape)
            first = 0 if entry.is_joint else parts.index(part) * height * width
            entries.append(entry)
            sources.append(np.where(found == LOST, LOST, first + found))
    needed, wanted = np.unique(sources, return_inverse=True)
    return _Rivals(entries, grid, needed, wanted.reshape(len(entries), *grid.shape))


def _spread(length: int, count: int) -> Positions:
    """One at random from each of `count` equal runs, so that no shard is passed over."""
    bounds = np.unique(np.arange(count + 1) * length // count)
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def _values_at(matrix: Matrix, flat: Positions) -> Floats:
    """The values at ascending positions. Those that the matrix does not have are 0."""
    found = np.zeros(len(flat), np.float32)
    width = matrix.shape[1]
    for slab in matrix.slabs():
        start, stop = flat.searchsorted([slab.start * width, slab.stop * width])
        if start < stop:
            found[start:stop] = matrix.values(slab)[np.divmod(flat[start:stop] - slab.start * width, width)]
    matrix.stored.release()
    return found


def fingerprint(matrix: Matrix) -> Floats:
    """Some values of the first rows: enough to tell experts apart, through any quantization."""
    flat = matrix.values(next(matrix.slabs())).reshape(-1)
    matrix.stored.release()
    odd_step = len(flat) // _FINGERPRINT | 1  # so that it does not keep to a few columns
    return np.nan_to_num(flat[::odd_step][:_FINGERPRINT], nan=0, posinf=0, neginf=0)


def nearest(a: Mapping[int, Floats], b: Mapping[int, Floats]) -> dict[int, int]:
    """For those of B that are clearly nearer to another of A than to their namesake, that other."""
    if not a or not b:
        return {}
    numbers = list(a)
    ours, theirs = np.array(list(a.values()), np.float64), np.array(list(b.values()), np.float64)
    # The squared distance, less the term that is the same for every candidate.
    closest = (np.vecdot(ours, ours) - 2 * theirs @ ours.T).argmin(1)
    sources = {}
    for number, values, at in zip(b, theirs, closest, strict=True):
        gap = np.linalg.norm(values - ours[at])
        is_nearer_than_namesake = number not in a or gap < FAR * np.linalg.norm(values - a[number])
        if gap < FAR * np.linalg.norm(ours[at]) and is_nearer_than_namesake:
            sources[number] = numbers[at]
    return sources
