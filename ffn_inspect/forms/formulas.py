"""The forms as arithmetic. They take numpy arrays as well as torch tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy

from ffn_inspect.forms import Form
from ffn_inspect.forms.fusion import fused_rows

if TYPE_CHECKING:
    from torch import Tensor

Activation = Callable[["Tensor"], "Tensor"]

_NUMPY = SimpleNamespace(
    erf=lambda x: numpy.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape),
    expm1=numpy.expm1,
    maximum=numpy.maximum,
    sigmoid=lambda x: 1 / (1 + numpy.exp(-x.clip(min=-80))),  # below that, exp overflows in float32
    softplus=lambda x: numpy.logaddexp(0, x),
    tanh=numpy.tanh,
    where=numpy.where,
)


def _elementwise(name: str) -> Callable[..., Tensor]:
    """The function of that name in whichever library its argument is from."""

    def function(x: Any, *others: Any) -> Any:
        if isinstance(x, numpy.ndarray):
            return getattr(_NUMPY, name)(x, *others)
        import torch

        return getattr(torch.nn.functional if name == "softplus" else torch, name)(x, *others)

    return function


_erf, _expm1, _sigmoid, _softplus, _tanh = map(_elementwise, ("erf", "expm1", "sigmoid", "softplus", "tanh"))
_maximum, _where = map(_elementwise, ("maximum", "where"))


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * (1 + _erf(x / math.sqrt(2)))


def _gelu(x: Tensor) -> Tensor:
    return x * _normal_cdf(x)


def _softcap(x: Tensor, cap: float) -> Tensor:
    return cap * _tanh(x / cap)


# Written out, where a reference calls torch's fused kernels, so that the two sides share as little as can be.
FIXED_ACTIVATIONS: dict[str, Activation] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: x.clip(min=0),
    "relu2": lambda x: x.clip(min=0) ** 2,
    "sigmoid": _sigmoid,
    "linear": lambda x: x,
    "tanh": _tanh,
    "mish": lambda x: x * _tanh(_softplus(x)),
    "hardswish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "relu6": lambda x: x.clip(0, 6),
    "leaky_relu": lambda x: _maximum(x, 0.01 * x),
    "elu": lambda x: _where(x > 0, x, _expm1(x)),
    "gelu_10": lambda x: _gelu(x).clip(-10, 10),
    "laplace": lambda x: _normal_cdf((x - 0.707107) / 0.282095),
    "sqrtsoftplus": lambda x: _softplus(x) ** 0.5,
}


def learned_activation(name: str, weights: dict[str, Tensor]) -> Activation:
    """An activation of `LEARNED_ACTIVATIONS`, given its weights by their last names."""
    if name == "prelu":
        return lambda x: _where(x > 0, x, weights["weight"] * x)
    slope, eps = weights["beta"], weights["eps"]
    positive, negative = _softplus(weights["alpha_p"]), slope + _softplus(weights["alpha_n"])
    return lambda x: slope * x + _where(x > 0, positive * x * x, negative * (_expm1(x.clip(max=eps)) - x))


def activate(form: Form, x: Tensor, learned: Activation | None = None) -> Tensor:
    """The form's activation alone, without any clamp."""
    if form.beta is not None:
        return _softcap(x, form.beta) * _sigmoid(x)
    if form.alpha is not None:
        return x * _sigmoid(form.alpha * x)
    if form.threshold is not None:
        return x * (x >= form.threshold)
    if learned and form.activation not in FIXED_ACTIVATIONS:
        return learned(x)
    return FIXED_ACTIVATIONS[str(form.activation)](x)


def hidden(form: Form, gate: Tensor | None, up: Tensor, learned: Activation | None = None) -> Tensor:
    """What the down projection receives. `gate` and `up` are [tokens, intermediate]; a plain form has no gate."""
    if gate is None:
        return activate(form, up, learned)
    if form.limit is None:
        gate = activate(form, gate, learned)
    else:
        up = up.clip(-form.limit, form.limit)
        if form.clamp == "before":
            gate = activate(form, gate.clip(max=form.limit), learned)
        else:
            gate = activate(form, gate, learned).clip(max=form.limit)
    if form.linear_beta is not None:
        up = _softcap(up, form.linear_beta)
    return gate * (up + form.up_offset if form.up_offset else up)


def split_fused(both: Tensor, order: str, dim: int = -1) -> tuple[Tensor, Tensor]:
    """Gate and up, from a tensor that holds them along `dim`."""
    leading = (slice(None),) * (dim % both.ndim)
    halves = fused_rows(order, both.shape[dim] // 2)
    gate, up = (both[*leading, rows.start : rows.stop : rows.step] for rows in (halves["gate"], halves["up"]))
    return gate, up


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Relative L2 error. Infinite where it means nothing: non-finite values, or an expected output of zero."""
    error = float((found.double() - expected.double()).norm() / expected.double().norm())
    return error if math.isfinite(error) else math.inf
