"""Tensors as they are stored, and the weights that they stand for."""

import math

from msgspec import Struct

EXPERT = "*"  # stands for the expert number in a folded name: `model.layers.3.mlp.experts.*.up_proj.weight`


class Tensor(Struct, frozen=True):
    """One entry of a safetensors header. `start` and `stop` count from the beginning of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: str
    start: int
    stop: int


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
    layout: str | None = None  # how it is quantized, if it is
    companions: tuple[Stored, ...] = ()  # its scales, zero points and other bookkeeping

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
