"""Tensors as they are stored, and the weights that they stand for."""

import math
from typing import Literal

from msgspec import Struct

from ffn_inspect.checkpoint.quantization import Quantization

EXPERT = "*"  # stands for the expert number in a folded name: `model.layers.3.mlp.experts.*.up_proj.weight`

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

Layout = Literal[
    "fp8",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int8",
    "packed_int",
    "gptq",
    "awq",
    "bnb_nf4",
    "bnb_fp4",
    "bnb_int8",
    "mlx_affine",
    "unknown",
]


class Tensor(Struct, frozen=True):
    """One entry of a safetensors header. `start` and `stop` count from the beginning of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class Stored(Struct, frozen=True):
    """The tensors that differ only in their expert number. A tensor of no expert stands alone, with `count` 1."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int  # of one member
    count: int


class Weight(Struct, frozen=True):
    """A tensor as the unquantized model would store it, with the expert number folded out of its name.

    Experts of one layer that differ in shape or dtype are several weights of one name.
    """

    name: str
    shape: tuple[int, ...]  # logical, of one member
    values: Stored  # the numbers themselves, packed or not
    layout: Layout | None = None  # how it is quantized, if it is; with `unknown`, `shape` is the stored one
    companions: tuple[Stored, ...] = ()  # its scales, zero points and other bookkeeping
    roles: tuple[str, ...] = ()  # of each companion: `scale`, `global_scale`, `zero`, `input_scale` and so on
    bits: int | None = None  # of one quantized value
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale
    fault: str | None = None  # what is wrong with its scales or packing, to follow its name in a sentence
    lacks: str | None = None  # the role of a companion that some or all of its members do not have

    def companion(self, role: str) -> Stored | None:
        return self.companions[self.roles.index(role)] if role in self.roles else None

    @property
    def count(self) -> int:
        return self.values.count

    @property
    def per_expert(self) -> bool:
        return EXPERT in self.name

    @property
    def elements(self) -> int:
        """Logical elements of all members."""
        return math.prod(self.shape) * self.count


class RawTensor(Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    data: bytearray


class RawWeight(Struct, frozen=True):
    """The bytes of one weight, or of one expert's share of it."""

    weight: Weight
    shape: tuple[int, ...]  # logical, of what was read
    values: RawTensor
    companions: dict[str, RawTensor] = {}  # by role
    rows: tuple[int, int] | None = None  # the expert's part of the first axis, if it could not be read alone
    quantization: Quantization | None = None
