"""A run of rows of one weight, with the steps that layouts decode them by. Each costs in proportion to the rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ffn_inspect.layouts.dtypes import Bytes, Floats, array, look_up, widened
from ffn_inspect.layouts.grids import ceil_div, grid
from ffn_inspect.layouts.registry import held_dtype, layout_of
from ffn_inspect.layouts.weight import RawWeight

Words = NDArray[np.uint32]

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BYTES = np.arange(256)
_LOW_FIRST = np.stack([_BYTES & 15, _BYTES >> 4], axis=1)


class Rows:
    """The matrices of a stack count as lying one below the other."""

    def __init__(self, raw: RawWeight, start: int, stop: int) -> None:
        self.raw = raw
        self.weight = raw.weight
        self.start = start
        self.stop = stop
        self.bits = raw.weight.bits or 8
        self.height, self.width = (1, 1, *raw.shape)[-2:]
        self.matrices = math.prod(raw.shape[:-2])
        self.block = raw.weight.block or (self.height, self.width)
        if layout_of(raw.weight).has_inputs_first:
            self.block = self.block[1], self.block[0]
        self.grid = grid((self.height, self.width), self.block)

    def has(self, role: str) -> bool:
        return role in self.raw.companions

    # Whole tensors, as views of what was read.

    def flat_bytes(self, role: str) -> Bytes:
        return array(self.raw.tensor(role), "U8")

    def words(self, role: str) -> Words:
        tensor = self.raw.tensor(role)
        return array(tensor, "U32").reshape(tensor.shape)

    def _held(self, role: str) -> NDArray[Any]:
        tensor = self.raw.tensor(role)
        return array(tensor, held_dtype(self.weight, role, tensor.dtype))

    # The values of these rows, before they are scaled.

    def codes(self) -> Bytes:
        return self._own_rows(self.flat_bytes("values"))

    def floats(self) -> Floats:
        return widened(self._own_rows(self._held("values")))

    def _own_rows(self, flat: NDArray[Any]) -> NDArray[Any]:
        return flat.reshape(self.matrices * self.height, -1)[self.start : self.stop]

    def fp4(self) -> Floats:
        return self.look_up_nibbles(self.codes(), _E2M1)

    def fp4_down(self) -> Floats:
        """From bytes that each hold one column of two rows, the first in the low nibble."""
        first = self.start // 2
        codes = self.flat_bytes("values").reshape(-1, self.width)[first : ceil_div(self.stop, 2)]
        nibbles = np.stack([codes & 15, codes >> 4], axis=1).reshape(-1, self.width)
        return look_up(_E2M1[:, None], nibbles[self.start - 2 * first : self.stop - 2 * first])[..., 0]

    def look_up_nibbles(self, codes: Bytes, values: Floats, high_first: bool = False) -> Floats:
        """Each byte as two of 16 values."""
        table = values[_LOW_FIRST[:, ::-1] if high_first else _LOW_FIRST]
        return look_up(np.ascontiguousarray(table), codes).reshape(*codes.shape[:-1], -1)

    def integers(self, packed: NDArray[Any], minus: int = 0) -> Floats:
        """The unsigned fields of each row, least significant first and running on across bytes."""
        fields = _fields(np.ascontiguousarray(packed).view(np.uint8), self.bits)[:, : self.width]
        if minus:
            return (fields - np.uint8(minus)).view(np.int8).astype(np.float32)
        return fields.astype(np.float32)

    def nibbles_down(self, words: Words, order: Sequence[int]) -> Floats:
        """From words that each hold one column of eight rows. `order` says which nibble each row has."""
        first = self.start // 8
        held = np.ascontiguousarray(words[first : ceil_div(self.stop, 8)])
        nibbles = np.empty((len(held), 8, held.shape[1]), np.uint8)
        for row, place in enumerate(order):
            np.right_shift(held, 4 * place, out=nibbles[:, row], casting="unsafe")
        nibbles &= 15
        return nibbles.reshape(-1, held.shape[1])[self.start - 8 * first : self.stop - 8 * first].astype(np.float32)

    # Planes: the weight is reshaped to the width of its codes, and each code holds one column of rows that lie far
    # apart. The first field of all codes gives the first rows, the second field the next, and so on.

    def planes(self, shifts: Sequence[int], bits: int) -> tuple[Floats, range]:
        """The reshaped rows that hold these rows, and which they are. `shifts` says where each field lies."""
        codes = array(self.raw.values)
        height, width = codes.shape
        held = range(self.start * self.width // width, ceil_div(self.stop * self.width, width))
        values = np.empty((len(held), width), np.float32)
        for plane, shift in enumerate(shifts):
            first, last = max(held.start, plane * height), min(held.stop, (plane + 1) * height)
            if first < last:
                fields = codes[first - plane * height : last - plane * height] >> shift
                values[first - held.start : last - held.start] = fields & (2**bits - 1)
        return values, held

    def beside_planes(self, role: str, held: range) -> Floats:
        """A companion with one number for each reshaped row, each column or all, to broadcast over those rows."""
        numbers = np.atleast_2d(array(self.raw.tensor(role)))
        return widened(numbers if len(numbers) == 1 else numbers[held.start : held.stop])

    def cut_from_planes(self, values: Floats, held: range) -> Floats:
        skipped = self.start * self.width - held.start * values.shape[1]
        return values.reshape(-1)[skipped : skipped + (self.stop - self.start) * self.width].reshape(-1, self.width)

    # Scales and zero points.

    def flat_numbers(self, role: str, start: int = 0, stop: int | None = None) -> Floats:
        return widened(self._held(role)[start:stop])

    def per_block(self, role: str) -> Floats:
        """A companion with one number for each block, as `[rows, groups]`."""
        down, across = self.grid
        numbers = self._held(role)
        if layout_of(self.weight).has_transposed_scales:
            numbers = numbers.reshape(across, down).T
        matrix, block = self._places()
        if numbers.size == down * across:  # all the matrices of a stack can share one scale
            return self._factors(role, numbers.reshape(down, across)[block])
        return self._factors(role, numbers.reshape(self.matrices * down, across)[matrix * down + block])

    def per_matrix(self, role: str) -> Floats:
        """A companion with one number for each matrix, or one for all, as `[rows, 1]`."""
        numbers = np.broadcast_to(self._held(role), self.matrices)
        return self._factors(role, numbers[self._places()[0], None])

    def _factors(self, role: str, stored: NDArray[Any]) -> Floats:
        numbers = widened(stored)
        return np.reciprocal(numbers) if role in self.weight.divisors else numbers

    def packed_per_block(self, words: Words, plus: int = 0) -> Floats:
        """One integer for each block, as `[rows, groups]`, from words `[words, groups]` that are packed downwards.

        `plus` is added to each word before it is taken apart.
        """
        matrix, block = self._places()
        word, shift = np.divmod(block * self.bits, 32)
        word += matrix * ceil_div(self.grid[0] * self.bits, 32)
        fields = (words[word] + np.uint32(plus)) >> shift.astype(np.uint32)[:, None]
        straddles = shift + self.bits > 32
        fields[straddles] |= words[word[straddles] + 1] << (32 - shift[straddles]).astype(np.uint32)[:, None]
        return widened(fields & (2**self.bits - 1))

    def _places(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Each row's matrix, and which row of blocks it has there."""
        matrix, row = np.divmod(np.arange(self.start, self.stop), self.height)
        return matrix, row // self.block[0]

    # Applying them, in place.

    def multiply(self, values: Floats, per_block: Floats) -> Floats:
        return self._apply(np.multiply, values, per_block)

    def add(self, values: Floats, per_block: Floats) -> Floats:
        return self._apply(np.add, values, per_block)

    def multiply_runs(self, flat: Floats, per_run: Floats, size: int) -> None:
        _apply_to_runs(np.multiply, flat[None], per_run[None], size)

    def _apply(self, operation: np.ufunc, values: Floats, per_block: Floats) -> Floats:
        group_of_column = self._scattered_groups()
        if group_of_column is None:
            _apply_to_runs(operation, values, per_block, self.block[1])
        else:
            operation(values, per_block.take(group_of_column, axis=1, mode="wrap"), out=values)
        return values

    def _scattered_groups(self) -> NDArray[np.intp] | None:
        """Each column's group, unless the groups are runs of columns."""
        if not self.has("group_index"):
            return None
        index = self._held("group_index").astype(np.intp)
        if index.max() < 0:  # compressed-tensors marks an unused index with -1
            return None
        if index.min() < 0 or index.max() >= self.grid[1]:
            raise ValueError(f"its group index is not within 0 to {self.grid[1] - 1}")
        return None if np.array_equal(index, np.arange(self.width) // self.block[1]) else index


def _apply_to_runs(operation: np.ufunc, values: Floats, numbers: Floats, size: int) -> None:
    """One number to each run of `size` columns. The last run can be ragged."""
    height, width = values.shape
    if numbers.shape != (height, ceil_div(width, size)):
        raise ValueError(f"{numbers.shape[1]:,} scales cannot cover {width:,} values in runs of {size}")
    whole = width // size
    runs = values[:, : whole * size].reshape(height, whole, size)
    operation(runs, numbers[:, :whole, None], out=runs)
    if width % size:
        rest = values[:, whole * size :]
        operation(rest, numbers[:, whole:], out=rest)


def _fields(codes: Bytes, bits: int) -> Bytes:
    if bits == 8:
        return codes
    if 8 % bits == 0:
        # Each step halves the fields and gives each half a byte of its own.
        for width in (4, 2, 1):
            if width >= bits:
                spread = codes.astype(np.uint16)
                spread |= spread << (8 - width)
                spread &= (2**width - 1) * 0x0101
                codes = spread.view(np.uint8)
        return codes
    # Eight fields fill `bits` bytes, and each lies within two of them.
    groups = np.pad(codes, ((0, 0), (0, -codes.shape[1] % bits))).reshape(len(codes), -1, bits)
    planes = np.ascontiguousarray(groups.transpose(2, 0, 1))
    fields = np.empty((*groups.shape[:2], 8), np.uint8)
    for field in range(8):
        byte, shift = divmod(field * bits, 8)
        value = planes[byte] >> shift
        if shift + bits > 8:
            value |= planes[byte + 1] << (8 - shift)
        fields[..., field] = value
    fields &= 2**bits - 1
    return fields.reshape(len(codes), -1)
