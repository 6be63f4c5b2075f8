"""Tensors as they are stored."""

from msgspec import Struct

EXPERT = "*"  # stands for the expert number in a folded name: `model.layers.3.mlp.experts.*.up_proj.weight`
AXES_LIMIT = 32

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}

Pattern = tuple[str, str, tuple[int, ...], int]
"""A folded name, a dtype, a shape and a size in bytes."""


class Tensor(Struct, frozen=True):
    """One tensor of a file. `start` and `stop` count from the beginning of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def of_expert(self, expert: int, experts: int) -> "Tensor":
        """An expert's part of a stacked tensor. A scale that all experts share stays whole."""
        if not self.shape or self.shape[0] % experts:
            return self
        size = self.nbytes // experts
        start = self.start + expert * size
        shape = (self.shape[0] // experts, *self.shape[1:])
        return Tensor(self.name, self.dtype, shape, self.file, start, start + size)


class Stored(Struct, frozen=True):
    """The tensors that differ only in their expert number. A tensor of no expert stands alone, with `count` 1."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int  # of one member
    count: int

    @property
    def pattern(self) -> Pattern:
        return self.name, self.dtype, self.shape, self.nbytes


class RawTensor(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray
