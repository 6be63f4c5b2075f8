"""Read a few rows and columns of a matrix, without the bytes of the rest wherever its layout allows."""

import math
import mmap
from functools import cached_property
from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint.matrices import StoredMatrix
from ffn_inspect.formats.tensors import RawTensor, Tensor
from ffn_inspect.layouts.dtypes import NUMPY_DTYPES
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.registry import layout_of
from ffn_inspect.layouts.values import dequantized
from ffn_inspect.layouts.weight import RawWeight


class Excerpts:
    """The matrix as it lies in the file, which is `[inputs, outputs]` if `is_turned`."""

    def __init__(self, stored: StoredMatrix) -> None:
        weight = stored.weight
        self.is_turned = stored.transposed and not weight.is_stored_transposed and not stored.is_transformed
        if self.is_turned:
            stored = StoredMatrix(
                stored.checkpoint, weight, outputs=stored.inputs, expert=stored.expert, slices=stored.slices
            )
        self.stored = stored
        self.height, self.width = stored.outputs, stored.inputs

    def values(self, rows: range, columns: range) -> np.ndarray[Any, Any]:
        """Whole rows, in any floating-point dtype. Only those columns need be right."""
        stored = self.stored
        dtype = NUMPY_DTYPES.get(stored.weight.values.dtype)
        if stored.item_size and dtype is not None:
            return stored.codes(rows.start, rows.stop, read_ahead=False).view(dtype)
        if not self._can_be_cut:
            return stored.values(rows.start, rows.stop)
        return dequantized(self.raw(rows, columns), rows.start, rows.stop)

    @cached_property
    def has_own_rows(self) -> bool:
        """Whether the rows of `raw` are the rows here."""
        return self._can_be_cut or (not self.stored.transposed and self.stored.weight.shape[-1:] == (self.width,))

    def raw(self, rows: range, columns: range) -> RawWeight:
        """A quantized weight with all its companions. Its codes are right in those rows and columns."""
        if not self._can_be_cut:
            return self.stored.raw()
        checkpoint, tensor = self.stored.checkpoint, self._tensors["values"]
        # Layouts with transposed scales have a run of bytes for each input, and the others one for each output.
        if layout_of(self.stored.weight).has_transposed_scales:
            wanted, length, runs = columns, self.width, tensor.shape[0]
        else:
            wanted, length, runs = rows, self.height, tensor.nbytes
        unit = tensor.nbytes // runs
        start, stop = wanted.start * runs // length * unit, ceil_div(wanted.stop * runs, length) * unit
        codes = mmap.mmap(-1, tensor.nbytes)  # only the pages that are written take memory
        checkpoint.read_into(tensor, memoryview(codes)[start:stop], start)
        return replace(self._without_codes, values=RawTensor(tensor.dtype, tensor.shape, cast(bytearray, codes)))

    @cached_property
    def _can_be_cut(self) -> bool:
        stored, weight = self.stored, self.stored.weight
        layout, shape = layout_of(weight), weight.shape
        if (
            not weight.layout
            or weight.fault
            or layout.has_planes
            or stored.is_transformed
            or stored.transposed != weight.is_stored_transposed
        ):
            return False
        sides = shape[-2:][::-1] if weight.is_stored_transposed else shape[-2:]
        if sides != (self.height, self.width) or math.prod(shape[:-2]) != stored.slices:
            return False
        tensor = self._tensors["values"]
        if not stored.checkpoint.store.holds(tensor, tensor.nbytes):
            return False
        if layout.is_flat or layout.has_transposed_scales:
            return len(shape) == 2
        return weight.values.shape[: len(shape) - 1] == (*shape[:-2], self.height)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        stored = self.stored
        members = stored.checkpoint.members(stored.weight, stored.expert)
        if stored.slices == 1:
            return members
        return {role: tensor.of_expert(stored.expert or 0, stored.slices) for role, tensor in members.items()}

    @cached_property
    def _without_codes(self) -> RawWeight:
        checkpoint, weight = self.stored.checkpoint, self.stored.weight
        companions = {
            role: RawTensor(tensor.dtype, tensor.shape, checkpoint.read(tensor))
            for role, tensor in self._tensors.items()
            if role != "values"
        }
        # Under the name of its own codes, a weight that is stored in blocks is decoded as it lies.
        weight = replace(weight, name=weight.values.name) if weight.is_stored_transposed else weight
        nothing = RawTensor(weight.values.dtype, (0,), bytearray())
        return RawWeight(weight, (self.height, self.width), nothing, companions, quantization=checkpoint.quantization)
