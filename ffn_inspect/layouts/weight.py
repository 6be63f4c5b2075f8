"""A weight as the unquantized model has it, and the bytes that were read for it."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.formats.tensors import EXPERT, RawTensor, Stored
from ffn_inspect.layouts.scheme import Quantization

UNKNOWN = "unknown"


class Transform(Struct, frozen=True, kw_only=True):
    """A linear map that a scheme applies at run time to a matrix's inputs, or to its outputs with their bias.

    `multiply` and `divide` have one number for each input. `matrix` multiplies each block of values, as a row, by a
    square matrix. `hadamard` does too, and divides by the root of its size.
    """

    side: Literal["input", "output"]
    operation: Literal["multiply", "divide", "matrix", "hadamard"]
    text: str  # what it does, as a sentence about the weight: `its inputs are divided by …`
    tensor: Stored  # a companion of this weight or, if several share it, of one of them
    permutation: Stored | None = None  # of the matrix's rows and columns alike
    transposed: bool = False

    @property
    def stored(self) -> tuple[Stored, ...]:
        return (self.tensor, self.permutation) if self.permutation else (self.tensor,)


class Factor(Struct, frozen=True):
    """A stored weight as one factor of a matrix. With one axis it is a diagonal, and with three a diagonal's blocks."""

    weight: "Weight"
    transposed: bool = False  # it, or each block, is stored [inputs, outputs]
    bias: "Weight | None" = None  # the whole matrix's, with its last factor
    is_assumed: bool = False  # only shapes show it to be one, so the code may do more than multiply

    @property
    def inputs(self) -> int:
        return self._side(-2 if self.transposed else -1)

    @property
    def outputs(self) -> int:
        return self._side(-1 if self.transposed else -2)

    def _side(self, axis: int) -> int:
        shape = self.weight.shape
        return shape[0] if len(shape) == 1 else math.prod(shape[:-2]) * shape[axis]


class Weight(Struct, frozen=True):
    """A tensor as the unquantized model would store it, with the expert number folded out of its name.

    Experts of one layer that differ in shape or dtype are several weights of one name.
    """

    name: str
    shape: tuple[int, ...]  # logical, of one member
    values: Stored  # the numbers themselves, packed or not
    layout: str | None = None  # how it is quantized, if it is; with `unknown`, `shape` is the stored one
    companions: tuple[Stored, ...] = ()  # its scales, zero points and other bookkeeping
    roles: tuple[str, ...] = ()  # of each companion: `scale`, `global_scale`, `zero`, `input_scale` and so on
    bits: int | None = None  # of one quantized value
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale
    fault: str | None = None  # what is wrong with its scales or packing, to follow its name in a sentence
    lacks: str | None = None  # the role of a companion that some or all of its members do not have
    divisors: tuple[str, ...] = ()  # the roles of the scales that its values are divided by, not multiplied
    packing: str | None = None  # with the layout `unknown`, its name if that is known: `ParoQuant`, `llm-awq`
    transforms: tuple[Transform, ...] = ()  # on each side, in the order in which they are applied
    unexplained: str | None = None  # a transform or companion that cannot be applied, to follow its name in a sentence
    # If it is their product, in the order in which the input meets them. It is then not among the checkpoint's
    # weights, and its `values` are the first factor's.
    factors: tuple[Factor, ...] = ()

    @property
    def parts(self) -> tuple["Weight", ...]:
        """The checkpoint's own weights that it stands for."""
        return tuple(factor.weight for factor in self.factors) or (self,)

    def with_companion(self, stored: Stored, role: str) -> "Weight":
        return replace(self, companions=(*self.companions, stored), roles=(*self.roles, role))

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

    @property
    def has_unknown_packing(self) -> bool:
        """Such a weight cannot be read, which is no fault of the checkpoint, and its `shape` says nothing."""
        return self.layout == UNKNOWN

    @property
    def is_stored_transposed(self) -> bool:
        """gpt-oss stores its experts in blocks of `[outputs, inputs]`, and transformers has them the other way."""
        return self.values.name == f"{self.name}_blocks"


class RawTransform(Struct, frozen=True):
    transform: Transform
    tensor: RawTensor
    permutation: RawTensor | None = None


class RawWeight(Struct, frozen=True):
    """The bytes of one weight, or of one expert's share of it."""

    weight: Weight
    shape: tuple[int, ...]  # logical, of what was read
    values: RawTensor
    companions: dict[str, RawTensor] = {}  # by role
    rows: tuple[int, int] | None = None  # the expert's part of the first axis, if it could not be read alone
    quantization: Quantization | None = None
    transforms: tuple[RawTransform, ...] = ()

    def tensor(self, role: str) -> RawTensor:
        """A companion, or the `values`."""
        return self.values if role == "values" else self.companions[role]

    @property
    def wanted_shape(self) -> tuple[int, ...]:
        """Logical, of what was asked for. It differs from `shape` where an expert could not be read alone."""
        return (self.rows[1] - self.rows[0], *self.shape[1:]) if self.rows else self.shape
