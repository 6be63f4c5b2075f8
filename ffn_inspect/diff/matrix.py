"""A matrix as `[outputs, inputs]`, read a few rows at a time wherever its storage allows. Nothing here needs torch."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint import DTYPE_BITS, EXPERT, Checkpoint, RawWeight, Weight
from ffn_inspect.detect.blocks import Block
from ffn_inspect.diff.pairing import Expert, Side
from ffn_inspect.errors import InspectError

SLAB = 1 << 18  # values at a time: few enough to stay in the processor's cache
HUB_WINDOW = 64 << 20  # bytes a request, as the Hub limits the number of requests
_KEPT = 1 << 25  # values

# Where gate and up lie among the rows of a fused matrix: the first row, given the width, and the step.
FUSIONS: dict[str, Callable[[int], dict[str, tuple[int, int]]]] = {
    "gate_first": lambda width: {"gate": (0, 1), "up": (width, 1)},
    "up_first": lambda width: {"gate": (width, 1), "up": (0, 1)},
    "interleaved": lambda width: {"gate": (0, 2), "up": (1, 2)},
    "interleaved_up_first": lambda width: {"gate": (1, 2), "up": (0, 2)},
}

Codes = np.ndarray[Any, Any]


class Sheet:
    """One stored weight, or one expert's share of it. It keeps what it last read."""

    def __init__(
        self, checkpoint: Checkpoint, weight: Weight, expert: Expert, slices: int, outputs: int, transposed: bool
    ) -> None:
        """`slices` is the number of experts that the tensor holds."""
        self.checkpoint = checkpoint
        self.weight = weight
        self.slices = slices
        self.outputs = outputs
        self.inputs = math.prod(weight.shape) // slices // outputs if outputs else 0
        self.transposed = transposed
        self.expert = expert if slices > 1 or weight.per_expert else None
        if weight.per_expert and expert is None:
            self.expert = min(checkpoint.expert_ids(weight))
        bits = DTYPE_BITS.get(weight.values.dtype, 0)
        self.item_size = 0 if weight.layout or weight.fault else bits // 8  # 0 if values do not lie one by one
        self.decoded: Any = None  # the rows that were last dequantized, and their values
        self._window = range(0), np.empty(0)

    @cached_property
    def raw(self) -> RawWeight:
        return self.checkpoint.read_weight(self.weight, self.expert, self.slices)

    def release(self) -> None:
        """Forget a large matrix, so that only one at a time is in memory."""
        if self.outputs * self.inputs > _KEPT:
            self.decoded, self._window = None, (range(0), np.empty(0))
            self.__dict__.pop("raw", None)

    def prefetch(self) -> None:
        if self.outputs * self.inputs <= _KEPT:
            _ = self.codes(0, 1) if self.item_size else self.raw

    def codes(self, start: int, stop: int) -> Codes:
        """Rows of an unquantized weight, with the bits of each value as an integer."""
        held, rows = self._window
        if start < held.start or stop > held.stop:
            held, rows = self._window = self._read(start, stop)
        return rows[start - held.start : stop - held.start]

    def _read(self, start: int, stop: int) -> tuple[range, Codes]:
        row_size, dtype = self.inputs * self.item_size, f"<i{self.item_size}"
        if self.transposed:
            data = np.frombuffer(self.raw.values.data, dtype)
            return range(self.outputs), data.reshape(self.inputs, self.outputs).T
        if self.checkpoint.source.repo_id:
            stop = min(max(stop, start + HUB_WINDOW // max(row_size, 1)), self.outputs)
        tensor = self.checkpoint.tensor(self.weight.name.replace(EXPERT, str(self.expert)))
        if tensor is None or tensor.nbytes != self.slices * self.outputs * row_size:
            raise InspectError(f"{self.weight.name} does not have the size that its shape needs")
        skipped = (self.expert or 0) * self.outputs if self.slices > 1 else 0
        content = self.checkpoint.read(tensor, (skipped + start) * row_size, (skipped + stop) * row_size)
        return range(start, stop), np.frombuffer(content, dtype).reshape(stop - start, self.inputs)


class Matrix(Struct, frozen=True):
    """Some rows of a sheet: all, the half that is the gate, or all in another order. A vector is one column."""

    sheet: Sheet
    rows: Sequence[int]

    @property
    def weight(self) -> Weight:
        return self.sheet.weight

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.sheet.inputs

    def slabs(self) -> Iterator[slice]:
        height, width = self.shape
        step = max(1, SLAB // max(width, 1))
        return (slice(start, min(start + step, height)) for start in range(0, height if width else 0, step))

    def codes(self, slab: slice) -> Codes:
        rows = self.rows[slab]
        if isinstance(rows, range):
            return self.sheet.codes(rows[0], rows[-1] + 1)[:: rows.step]
        return self.sheet.codes(0, self.sheet.outputs)[list(rows)]


def encoding(matrix: Matrix) -> Hashable:
    """Equal for two matrices whose bytes can be set against each other."""
    sheet, weight = matrix.sheet, matrix.weight
    if sheet.item_size:
        return weight.values.dtype, matrix.shape
    scheme = sheet.checkpoint.quantization
    # The last word of a name can change the meaning: two kinds of global scale are each other's reciprocal.
    tensors = tuple((stored.name.rpartition(".")[2], stored.dtype) for stored in (weight.values, *weight.companions))
    layout = weight.layout, weight.bits, weight.block, weight.fault, scheme and (scheme.method, scheme.format)
    return layout, tensors, sheet.transposed, sheet.inputs, matrix.rows


def same_bytes(a: Matrix, b: Matrix) -> bool:
    if encoding(a) != encoding(b):
        return False
    if a.sheet.item_size:
        is_same = all(np.array_equal(a.codes(slab), b.codes(slab)) for slab in a.slabs())
    else:
        one, other = a.sheet.raw, b.sheet.raw
        is_same = (one.values, one.companions, one.rows) == (other.values, other.companions, other.rows)
    if is_same:
        a.sheet.release()
        b.sheet.release()
    return is_same


def whole(checkpoint: Checkpoint, weight: Weight, expert: Expert, transposed: bool, squeeze: bool) -> Matrix:
    """A weight that is no projection, with its first axis (or, if `transposed`, its last) as the rows."""
    sides = [side for side in weight.shape if side != 1 or not squeeze] or [1]
    outputs = sides[-1 if transposed else 0]
    return Matrix(Sheet(checkpoint, weight, expert, 1, outputs, transposed), range(outputs))


def parts_of(side: Side, block: Block, expert: Expert) -> dict[str, Matrix]:
    """`gate`, `up` and `down` of one FFN or expert, and `gate_bias` and so on, as far as it has them."""
    parts = {}
    stacked = 1 if block.down.weight.per_expert else side.ffn.experts or 1
    for role, projection in block.projections.items():
        projection = projection.of_expert(side.checkpoint, expert)
        sheets = {
            "": Sheet(side.checkpoint, projection.weight, expert, stacked, projection.outputs, projection.transposed)
        }
        if bias := projection.bias:
            length = math.prod(bias.shape)
            slices = stacked if length == stacked * projection.outputs else 1  # or all experts share it
            sheets["_bias"] = Sheet(side.checkpoint, bias, expert, slices, length // slices, False)
        for suffix, sheet in sheets.items():
            if role == "up" and side.ffn.fused:
                width = sheet.outputs // 2
                for half, (first, step) in FUSIONS[side.ffn.fused](width).items():
                    parts[half + suffix] = Matrix(sheet, range(first, first + width * step, step))
            else:
                parts[role + suffix] = Matrix(sheet, range(sheet.outputs))
    return dict(sorted(parts.items(), key=lambda item: item[0].endswith("_bias")))
