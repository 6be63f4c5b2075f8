"""Recognise values that are all there, but in other places: halves swapped, axes exchanged, experts reordered."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import torch
from torch import Tensor

from ffn_inspect.diff.matrix import FUSIONS, Matrix
from ffn_inspect.diff.results import Relation, Verdict
from ffn_inspect.diff.values import values, values_at

FAR = 0.5  # a rearranged matrix has an error of about √2, and no quantization that is in use has this much
_SAMPLES = 1024
_FINGERPRINT = 2048

Rival = tuple[Relation, str, Tensor]  # with the flat position in A from which each sample of B would have come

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
    seen = values_at(b, samples // width, samples % width).double()
    sources = torch.stack([positions for _, _, positions in rivals])
    expected = torch.zeros(sources.shape, dtype=torch.float64)
    for at, matrix in enumerate(a.values()):
        expected += values_at(matrix, sources // width - at * height, sources % width)
    errors = ((seen - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf)
    relation, detail, _ = rivals[int(errors.argmin())]
    return Verdict(relation, float(errors.min()), detail) if errors.min() < FAR else None


@lru_cache(16)
def _rivals(part: str, parts: tuple[str, ...], height: int, width: int) -> tuple[Tensor, list[Rival]]:
    """Positions count through the matrices of `parts`, one after the other."""
    samples = torch.randint(height * width, (_SAMPLES,), generator=torch.Generator().manual_seed(0))
    own = parts.index(part) * height * width
    rivals: list[Rival] = [("transposed", text, own + moved) for text, moved in _turns(samples, height, width)]
    if len(parts) == 2:
        for (stored, read), text in _REFUSIONS.items():
            fused = _fused(samples, part, read, height, width)
            rivals.append(("swapped", text, _unfused(fused, stored, height, width)))
        for order in FUSIONS:
            for text, moved in _turns(_fused(samples, part, order, height, width), 2 * height, width):
                rivals.append(("transposed", f"{text}, while fused", _unfused(moved, order, height, width)))
    return samples, rivals


def _turns(flat: Tensor, height: int, width: int) -> Iterator[tuple[str, Tensor]]:
    """Where values come from if the axes were exchanged, and the shape then put right without moving them."""
    if height == width > 1:
        yield "equals the transpose", flat % height * width + flat // height
    elif min(height, width) > 1:
        yield "the transpose was reshaped", flat % height * width + flat // height
        yield "reshaped where it should have been transposed", flat % width * height + flat // width


def _fused(flat: Tensor, half: str, order: str, height: int, width: int) -> Tensor:
    first, step = FUSIONS[order](height)[half]
    fused: Tensor = (first + flat // width * step) * width + flat % width
    return fused


def _unfused(flat: Tensor, order: str, height: int, width: int) -> Tensor:
    row_of = torch.empty(2 * height, dtype=torch.long)
    for at, (first, step) in enumerate(FUSIONS[order](height).values()):
        row_of[first : first + height * step : step] = at * height + torch.arange(height)
    return row_of[flat // width] * width + flat % width


def fingerprint(matrix: Matrix) -> Tensor:
    """Some values of the first rows: enough to tell experts apart, through any quantization."""
    flat = values(matrix, next(matrix.slabs())).flatten()
    matrix.sheet.release()
    return flat[:: len(flat) // _FINGERPRINT | 1][:_FINGERPRINT].nan_to_num(0, 0, 0).clone()


def nearest(a: Mapping[int, Tensor], b: Mapping[int, Tensor]) -> dict[int, int]:
    """For those of B that are clearly nearer to another of A than to their namesake, that other."""
    if not a or not b:
        return {}
    numbers, ours = list(a), torch.stack(list(a.values())).double()
    distances = torch.cdist(torch.stack(list(b.values())).double(), ours)
    sources = {}
    for (number, theirs), at in zip(b.items(), distances.argmin(1).tolist(), strict=True):
        gap = (theirs - ours[at]).norm()
        if gap < FAR * ours[at].norm() and (number not in a or gap < FAR * (theirs - a[number]).norm()):
            sources[number] = numbers[at]
    return sources
