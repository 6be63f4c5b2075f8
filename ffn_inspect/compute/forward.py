"""An FFN's output from its matrices, its form and its extras.

The three steps are apart so that several forms can share one pair of widening products.
"""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import astuple
from torch import Tensor

from ffn_inspect.checkpoint.matrices import Matrix, stored_of
from ffn_inspect.compute.extras import NO_EXTRAS, Extras
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import hidden

_ROWS_AT_ONCE = 256


class Matrices(Struct, frozen=True):
    """One FFN or expert on a device. Each matrix is `[outputs, inputs]`, and may be a strided view.

    For a batch of experts, each tensor has a first axis for them, as do the inputs and outputs.
    """

    gate: Tensor | None
    up: Tensor
    down: Tensor
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def of_expert(self, index: int) -> "Matrices":
        """One of a batch."""
        tensors: list[Any] = [None if tensor is None else tensor[index] for tensor in astuple(self)]
        return Matrices(*tensors)


def to_device(parts: Mapping[str, Matrix], device: torch.device | str = "cpu") -> tuple[Matrices, dict[str, Tensor]]:
    """The matrices, and by name the float32 tensors of which they are views, shaped as they are stored."""
    tensors = {stored.name: torch.from_numpy(stored.whole()).to(device) for stored in stored_of(parts.values())}
    return matrices_in(parts, tensors), tensors


def matrices_in(parts: Mapping[str, Matrix], tensors: Mapping[str, Tensor]) -> Matrices:
    return matrices_of({part: matrix.view_of(tensors[matrix.stored.name]) for part, matrix in parts.items()})


def with_factors(parts: Mapping[str, Matrix], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as a model's code has them: in the place of a product, its factors."""
    found = dict(tensors)
    for stored in stored_of(parts.values()):
        if stored.factors:
            device = found.pop(stored.name).device
            found |= {factor.name: torch.from_numpy(factor.whole()).to(device) for factor in stored.factors}
    return found


def matrices_of(views: Mapping[str, Tensor]) -> Matrices:
    """A bias comes as one column."""
    biases = {part: view.flatten(-2) for part, view in views.items() if part.endswith("_bias")}
    return Matrices(gate=views.get("gate"), up=views["up"], down=views["down"], **biases)


def forward(matrices: Matrices, form: Form, x: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
    """`x` and the result are [tokens, hidden]. The precision is that of `x`."""
    gate, up = widen(matrices, x, extras)
    return narrow(matrices, hidden(form, gate, up, extras.learned), extras)


def widen(matrices: Matrices, x: Tensor, extras: Extras = NO_EXTRAS) -> tuple[Tensor | None, Tensor]:
    """`g` and `u`, as the form receives them."""
    up = _projected("up", x, matrices.up, matrices.up_bias, extras)
    if matrices.gate is None:
        return None, up
    return _projected("gate", x, matrices.gate, matrices.gate_bias, extras), up


def narrow(matrices: Matrices, h: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
    return _projected("down", h, matrices.down, matrices.down_bias, extras)


def _projected(role: str, x: Tensor, matrix: Tensor, bias: Tensor | None, extras: Extras) -> Tensor:
    projected: Tensor = extras.after(role, _product(extras.before(role, x), matrix, bias))
    return projected


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype != matrix.dtype:  # a float64 copy of a whole matrix can take gigabytes
        y = torch.cat([x @ rows.to(x.dtype).mT for rows in matrix.split(_ROWS_AT_ONCE, -2)], -1)
    else:
        y = x @ matrix.mT
    return y if bias is None else y + bias[..., None, :]
