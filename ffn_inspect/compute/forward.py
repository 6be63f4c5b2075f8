"""A block's output from its matrices, its form and its extras.

The three steps are apart so that several forms can share one pair of widening products.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.functional import conv2d, linear

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.compute.dequantize import dequantize
from ffn_inspect.compute.formulas import Activation, hidden, learned_activation
from ffn_inspect.compute.matrices import Matrices
from ffn_inspect.detect.blocks import Block, Extra
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form

_ROWS_AT_ONCE = 256
_LEARNED_WEIGHTS = {"prelu": {"weight"}, "xielu": {"alpha_p", "alpha_n", "beta", "eps"}}


class Norm(Struct, frozen=True):
    type: str  # rms, layer or l2
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.type == "layer":
            x = x - x.mean(-1, keepdim=True)
        squares = x.square().sum(-1, keepdim=True) if self.type == "l2" else x.square().mean(-1, keepdim=True)
        x = x * torch.rsqrt(squares + self.eps)
        x = x if self.weight is None else x * self.weight
        return x if self.bias is None else x + self.bias


class Extras(Struct, frozen=True):
    """A block's `Extra`s as numbers."""

    factors: dict[str, Tensor | float] = {}  # on the outputs of `gate`, `up` and `down`
    bounds: dict[str, Tensor] = {}  # such as `up.input_min` and `down.output_max`
    sparsity: float | None = None
    learned: Activation | None = None
    norm: Norm | None = None
    convolution: tuple[Tensor, Tensor] | None = None  # a depthwise kernel and its bias, over a square of tokens


NO_EXTRAS = Extras()


def forward(matrices: Matrices, form: Form, x: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
    """`x` and the result are [tokens, hidden]. The precision is that of `x`."""
    gate, up = widen(matrices, x, extras)
    return narrow(matrices, hidden(form, gate, up, extras.learned), extras)


def widen(matrices: Matrices, x: Tensor, extras: Extras = NO_EXTRAS) -> tuple[Tensor | None, Tensor]:
    """`g` and `u`, as the form receives them."""
    up = _projected("up", x, matrices.up, matrices.up_bias, extras)
    if extras.convolution:
        image = up.T.unflatten(1, (math.isqrt(len(up)), -1))
        kernel, bias = (tensor.to(up.dtype) for tensor in extras.convolution)
        up = conv2d(image, kernel, bias, padding="same", groups=len(image)).flatten(1).T
    if matrices.gate is None:
        return None, up
    gate = _projected("gate", x, matrices.gate, matrices.gate_bias, extras)
    if extras.sparsity:
        std, mean = torch.std_mean(gate, -1, correction=0, keepdim=True)
        gate = (gate - (mean + std * NormalDist().inv_cdf(extras.sparsity))).clamp(min=0)
    return gate, up


def narrow(matrices: Matrices, h: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
    return _projected("down", extras.norm(h) if extras.norm else h, matrices.down, matrices.down_bias, extras)


def _projected(role: str, x: Tensor, matrix: Tensor, bias: Tensor | None, extras: Extras) -> Tensor:
    def clipped(values: Tensor, side: str) -> Tensor:
        low, high = (extras.bounds.get(f"{role}.{side}_{end}") for end in ("min", "max"))
        return values if low is None and high is None else values.clamp(low, high)

    y = clipped(_product(clipped(x, "input"), matrix, bias), "output")
    return y * extras.factors[role] if role in extras.factors else y


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype == matrix.dtype:
        return linear(x, matrix, bias)
    # A float64 copy of a whole matrix can take gigabytes.
    y = torch.cat([linear(x, rows.to(x.dtype)) for rows in matrix.split(_ROWS_AT_ONCE)], -1)
    return y if bias is None else y + bias


def load_extras(checkpoint: Checkpoint, block: Block, device: torch.device | str = "cpu") -> Extras:
    """What follows the down projection (`after_down`) is left out. Any other extra that cannot be computed raises."""
    if mixing := [extra for extra in block.extras if extra.kind == "convolution"]:
        raise _unsupported(mixing[0])
    return extras_of(block, lambda weight: dequantize(checkpoint.read_weight(weight), device))


def extras_of(block: Block, values_of: Callable[[Weight], Tensor]) -> Extras:
    """Like `load_extras`, for a caller whose tokens can pass for a square image."""
    fields: dict[str, Any] = {}
    for extra in block.extras:
        if extra.kind == "after_down":
            continue
        if any(weight.per_expert for weight in extra.weights.values()):
            raise _unsupported(extra)
        fields |= _fields(extra, {name: values_of(weight) for name, weight in extra.weights.items()})
    return Extras(**fields)


def _fields(extra: Extra, weights: dict[str, Tensor]) -> dict[str, Any]:
    values: dict[str, Any] = extra.values
    if extra.kind == "multiplier":
        return {"factors": {name: factor * weights.get(name, 1.0) for name, factor in values.items()}}
    if extra.kind == "clipping":
        return {"bounds": weights}
    if extra.kind == "sparsity":
        return {"sparsity": values["share"]}
    if extra.kind == "norm" and values.get("type") in ("rms", "layer", "l2") and "eps" in values:
        return {"norm": Norm(values["type"], values["eps"], weights.get("weight"), weights.get("bias"))}
    if extra.kind == "convolution" and sorted(weight.ndim for weight in weights.values()) == [1, 4]:
        return {"convolution": tuple(sorted(weights.values(), key=Tensor.dim, reverse=True))}
    for name, needed in _LEARNED_WEIGHTS.items():
        if extra.kind == "learned_activation" and needed <= weights.keys():
            return {"learned": learned_activation(name, weights)}
    raise _unsupported(extra)


def _unsupported(extra: Extra) -> InspectError:
    return InspectError(f"this part of the FFN cannot be recomputed: {extra.text}")
