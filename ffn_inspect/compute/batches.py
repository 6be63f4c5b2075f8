"""Several experts at a time: one copy to the device and one product for each matrix, however many they are."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from ffn_inspect.checkpoint.matrices import Matrix, StoredMatrix, stored_of
from ffn_inspect.compute.forward import Matrices, matrices_of
from ffn_inspect.layouts.dtypes import Floats

# Of a batch's weights and what passes through them. The CPU gains only while they stay in its cache.
BATCH_BYTES = {"cpu": 8 << 20, "cuda": 512 << 20}

Expert = tuple[int, Mapping[str, Matrix]]  # its number, and its matrices by role


class Stacked(Struct, frozen=True):
    """Alike experts in main memory. There is an array of `[experts, ...]` for each tensor that one is stored in."""

    experts: list[Expert]
    arrays: list[Floats]

    def to(self, device: torch.device) -> tuple[Matrices, list[Tensor]]:
        """The matrices, as `[experts, outputs, inputs]`, and the arrays of which they are views."""
        tensors = [torch.from_numpy(array).to(device) for array in self.arrays]
        _, parts = self.experts[0]
        by_stored = dict(zip(stored_of(parts.values()), tensors, strict=True))
        views = {part: torch.vmap(matrix.view_of)(by_stored[matrix.stored]) for part, matrix in parts.items()}
        return matrices_of(views), tensors


def in_batches(experts: Iterable[Expert], device: torch.device, tokens: int) -> Iterator[list[Expert]]:
    """In their order. `tokens` is the most that one expert will be given. An expert too large to share is alone."""
    for _, alike in groupby(experts, _geometry):
        for first in alike:
            count = BATCH_BYTES[device.type] // _bytes_for(first, tokens)
            yield [first, *islice(alike, max(count - 1, 0))]  # noqa: B031  (it goes on where `first` left off)


def _geometry(expert: Expert) -> list[object]:
    _, parts = expert
    return [(part, each.weight.shape, each.stored.transposed, each.rows, each.columns) for part, each in parts.items()]


def _bytes_for(expert: Expert, tokens: int) -> int:
    _, parts = expert
    shapes = [matrix.shape for matrix in parts.values()]
    return 4 * sum(outputs * inputs + tokens * (outputs + inputs) for outputs, inputs in shapes)


def stacked(experts: list[Expert]) -> Stacked:
    by_expert = [stored_of(parts.values()) for _, parts in experts]
    return Stacked(experts, [_stack(alike) for alike in zip(*by_expert, strict=True)])


def _stack(alike: tuple[StoredMatrix, ...]) -> Floats:
    first = _values_of(alike[0])
    if len(alike) == 1:
        return first[None]
    stack = np.empty((len(alike), *first.shape), np.float32)
    stack[0] = first
    for index, stored in enumerate(alike[1:], 1):
        stack[index] = _values_of(stored)
    return stack


def _values_of(stored: StoredMatrix) -> Floats:
    values = stored.whole()
    stored.forget_values()
    return values


def padded_rows(starts: list[int], counts: list[int], device: torch.device) -> Tensor:
    """[experts, tokens]: each expert's run of rows, filled up to the longest with repeats of its last."""
    steps = torch.arange(max(counts)).minimum(torch.tensor(counts)[:, None] - 1)
    return (torch.tensor(starts)[:, None] + steps).to(device)
