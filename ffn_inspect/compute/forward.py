"""An FFN's output from its matrices, its form and its extras.

The three steps are apart so that several forms can share one pair of widening products.
"""

from collections.abc import Callable, Mapping

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import linear

from ffn_inspect.checkpoint.matrices import Matrix, StoredMatrix, stored_of
from ffn_inspect.compute.extras import NO_EXTRAS, Extras
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import hidden
from ffn_inspect.layouts.dtypes import Floats

_ROWS_AT_ONCE = 256


class Matrices(Struct, frozen=True):
    """One FFN or expert on a device. Each matrix is `[outputs, inputs]`, and may be a strided view."""

    gate: Tensor | None
    up: Tensor
    down: Tensor
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def to_device(
    parts: Mapping[str, Matrix],
    device: torch.device | str = "cpu",
    values_of: Callable[[StoredMatrix], Floats] = StoredMatrix.whole,
) -> tuple[Matrices, dict[str, Tensor]]:
    """The matrices, and by name the float32 tensors of which they are views, shaped as they are stored."""
    tensors = {stored.name: torch.from_numpy(values_of(stored)).to(device) for stored in stored_of(parts.values())}
    views = {part: matrix.view_of(tensors[matrix.stored.name]) for part, matrix in parts.items()}
    biases = {part: view.flatten() for part, view in views.items() if part.endswith("_bias")}
    return Matrices(gate=views.get("gate"), up=views["up"], down=views["down"], **biases), tensors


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
    if x.dtype == matrix.dtype:
        return linear(x, matrix, bias)
    # A float64 copy of a whole matrix can take gigabytes.
    y = torch.cat([linear(x, rows.to(x.dtype)) for rows in matrix.split(_ROWS_AT_ONCE)], -1)
    return y if bias is None else y + bias
