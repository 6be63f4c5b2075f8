"""Recognise values that are all there, but in other places: halves swapped, axes exchanged, experts reordered."""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.checkpoint.rearrangements import Positions, turns
from ffn_inspect.diff.results import Relation, Verdict
from ffn_inspect.forms.fusion import fused_rows
from ffn_inspect.layouts.dtypes import Floats

FAR = 0.5  # a rearranged matrix has an error of about √2, and no quantization that is in use has this much
_SAMPLES = 1024
_FINGERPRINT = 2048

Rival = tuple[Relation, str, Positions]  # with the flat position in A from which each sample of B would have come

_ORDERS = ("gate_first", "up_first", "interleaved", "interleaved_up_first")
_REFUSIONS = {
    ("gate_first", "up_first"): "gate and up swapped",
    ("interleaved", "gate_first"): "interleaved rows were read as two halves",
    ("interleaved", "up_first"): "interleaved rows were read as two halves, and swapped",
    ("interleaved_up_first", "gate_first"): "interleaved rows (up first) were read as two halves",
    ("interleaved_up_first", "up_first"): "interleaved rows (up first) were read as two halves, and swapped",
    ("gate_first", "interleaved"): "two halves were read as interleaved rows",
    ("up_first", "interleaved"): "two halves (up first) were read as interleaved rows",
    ("gate_first", "interleaved_up_first"): "two halves were read as interleaved rows, and swapped",
    ("up_first", "interleaved_up_first"): "two halves (up first) were read as interleaved rows, and swapped",
}


def find_rearrangement(part: str, a: Mapping[str, Matrix], b: Matrix) -> Verdict | None:
    """Try each rival on a sample of B's values. `a` has the part's counterpart, or both gate and up."""
    height, width = b.shape
    samples, rivals = _rivals(part, tuple(a), height, width)
    if not rivals:
        return None
    seen = _values_at(b, samples // width, samples % width)
    sources = np.stack([positions for _, _, positions in rivals])
    expected = np.zeros(sources.shape)
    for at, matrix in enumerate(a.values()):
        expected += _values_at(matrix, sources // width - at * height, sources % width)
    errors = np.linalg.norm(seen - expected, axis=1) / np.linalg.norm(expected, axis=1)
    errors[np.isnan(errors)] = np.inf
    relation, detail, _ = rivals[errors.argmin()]
    return Verdict(relation, float(errors.min()), detail) if errors.min() < FAR else None


def _values_at(matrix: Matrix, rows: Positions, columns: Positions) -> Floats:
    """The values at scattered positions. Those in rows that the matrix does not have are 0."""
    found = np.zeros(rows.shape, np.float32)
    for slab in matrix.slabs():
        within = (rows >= slab.start) & (rows < slab.stop)
        found[within] = matrix.values(slab)[rows[within] - slab.start, columns[within]]
    matrix.stored.release()
    return found


@lru_cache(16)
def _rivals(part: str, parts: tuple[str, ...], height: int, width: int) -> tuple[Positions, list[Rival]]:
    """Positions count through the matrices of `parts`, one after the other."""
    samples = np.random.default_rng(0).integers(height * width, size=_SAMPLES)
    own = parts.index(part) * height * width
    rivals: list[Rival] = [("transposed", text, own + moved) for text, moved in turns(samples, height, width)]
    if len(parts) == 2:
        for (stored, read), text in _REFUSIONS.items():
            fused = _fused(samples, part, read, height, width)
            rivals.append(("swapped", text, _unfused(fused, stored, height, width)))
        for order in _ORDERS:
            for text, moved in turns(_fused(samples, part, order, height, width), 2 * height, width):
                rivals.append(("transposed", f"{text}, while fused", _unfused(moved, order, height, width)))
    return samples, rivals


def _fused(flat: Positions, half: str, order: str, height: int, width: int) -> Positions:
    rows = fused_rows(order, height)[half]
    return (rows.start + flat // width * rows.step) * width + flat % width


def _unfused(flat: Positions, order: str, height: int, width: int) -> Positions:
    halves = fused_rows(order, height)
    row_of = np.argsort([*halves["gate"], *halves["up"]])
    return row_of[flat // width] * width + flat % width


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
