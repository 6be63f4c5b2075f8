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
from ffn_inspect.diff.results import Relation, Verdict
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.dtypes import Floats

FAR = 0.5  # a rearranged matrix has an error of about √2, and no quantization that is in use has this much
_SAMPLES = 1024
_FINGERPRINT = 2048
_DECODED = 1 << 15  # values on which each misreading is tried
_LEAST_MOVED = 0.1  # losing one shard of 32 gives an error of 0.18
_MOST_LEFT = 0.7  # of the error; undoing zero points that are off by one leaves 0.3 to 0.5 of it
_MOST_ASTRAY = 0.02  # of the large values
_MOST_FACTOR = 0.1  # the share by which clipping may shrink all values
_NEXT_TO_NOTHING = 0.03
_RELATIONS: dict[Kind, Relation] = {
    "fusion": "swapped",
    "sharding": "missharded",
    "transpose": "transposed",
    "packing": "misread",
    "transform": "misread",
}


class _Trial(Struct, frozen=True):
    """Values that are equal but for rounding if the mistake was made, and the error without it on the same sample."""

    entry: Rearrangement
    expected: Floats
    found: Floats
    error_as_stored: float


def find_rearrangement(part: str, a: Mapping[str, Matrix], b: Matrix) -> Verdict | None:
    """`a` has the part's counterpart, or both gate and up."""
    # Within one quantized format nothing is rounded again, so the true mistake leaves next to nothing.
    is_one_format = b.weight.layout and (a[part].weight.layout, a[part].weight.bits) == (b.weight.layout, b.weight.bits)
    best, least = None, FAR
    with np.errstate(all="ignore"):
        for trial in (*_misreadings(a[part], b), *_likeliest_move(part, a, b)):
            error = _error(trial.found, trial.expected)
            if is_one_format and isinstance(trial.entry, Misreading) and error > _NEXT_TO_NOTHING:
                continue
            if error < min(least, _MOST_LEFT * trial.error_as_stored) and _leaves_only_noise(trial):
                best, least = trial.entry, error
    for matrix in (*a.values(), b):
        matrix.stored.release()
    return Verdict(_RELATIONS[best.kind], least, best.text) if best else None


def _error(found: Floats, expected: Floats) -> float:
    wide = expected.astype(np.float64)
    error = float(np.linalg.norm(found - wide) / np.linalg.norm(wide))
    return math.inf if math.isnan(error) else error


def _leaves_only_noise(trial: _Trial) -> bool:
    """Unlike rounding, a mistake that is only like the true one leaves a factor, or some large values wholly wrong."""
    if isinstance(trial.entry, Misreading):
        expected = trial.expected.astype(np.float64)
        if not abs(np.vdot(trial.found, expected) / np.vdot(expected, expected) - 1) < _MOST_FACTOR:
            return False
    sizes = np.maximum(np.abs(trial.expected), np.abs(trial.found))
    is_large = sizes > 1.5 * sizes.mean()
    is_astray = is_large & (np.abs(trial.found - trial.expected) > 0.75 * sizes)
    return bool(is_astray.sum() <= _MOST_ASTRAY * is_large.sum())


def _misreadings(a: Matrix, b: Matrix) -> Iterator[_Trial]:
    """B may have been written with the mistake, or made by reading A with it."""
    of_a, of_b = misreadings(a.weight), misreadings(b.weight)
    if not (of_a or of_b):
        return
    # From the middle, as a transposed grid of scales leaves its corner in place.
    count = max(_DECODED // b.shape[1], 1)
    start = max(b.shape[0] - count, 0) // 2
    a, b = (replace(matrix, rows=matrix.rows[start : start + count]) for matrix in (a, b))
    ours, theirs = a.values(), b.values()
    as_stored = _error(theirs, ours)
    for entry in of_b:
        if entry.undone:
            with suppress(InspectError):  # its tensors leave no room for this mistake
                yield _Trial(entry, ours, read_with(entry.undone, b), as_stored)
    for entry in of_a:
        with suppress(InspectError):
            yield _Trial(entry, read_with(entry.made, a), theirs, as_stored)


class _Rivals(Struct, frozen=True):
    """Positions count through A's matrices, one after the other."""

    entries: list[Move]
    samples: Positions  # in B, ascending
    sources: Positions  # each position of A that any of them needs, ascending
    wanted: Positions  # `[entries, samples]`: which of those, if the mistake was made


def _likeliest_move(part: str, a: Mapping[str, Matrix], b: Matrix) -> Iterator[_Trial]:
    rivals = _rivals(part, tuple(a), b.shape)
    seen = _values_at(b, rivals.samples)
    as_stored = _error(seen, _values_at(a[part], rivals.samples))
    if as_stored < _LEAST_MOVED or not rivals.entries:
        return
    size = math.prod(b.shape)
    values = np.sum([_values_at(matrix, rivals.sources - at * size) for at, matrix in enumerate(a.values())], axis=0)
    expected = values[rivals.wanted]
    best = np.nan_to_num(np.linalg.norm(seen - expected, axis=1), nan=np.inf).argmin()
    yield _Trial(rivals.entries[best], expected[best], seen, as_stored)


@lru_cache(8)
def _rivals(part: str, parts: tuple[str, ...], shape: Shape) -> _Rivals:
    size = math.prod(shape)
    samples = np.sort(np.random.default_rng(0).integers(size, size=_SAMPLES))
    entries, sources = [], []
    width = shape[1] if part == "down" else shape[0]
    for entry in (*moves(width, is_gated=len(parts) == 2), *unpackings()):
        if not isinstance(entry, Reshape) or entry.fits(part, shape):
            found = entry.sources(samples, part, shape)
            first = 0 if entry.is_joint else parts.index(part) * size
            entries.append(entry)
            sources.append(np.where(found == LOST, LOST, first + found))
    needed, wanted = np.unique(sources, return_inverse=True)
    return _Rivals(entries, samples, needed, wanted.reshape(len(entries), _SAMPLES))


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
