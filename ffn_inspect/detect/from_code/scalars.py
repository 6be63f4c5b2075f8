"""torch's elementwise functions and our activations, on one number. numpy takes too long to import for `show`."""

import math
import operator
from collections.abc import Callable

from ffn_inspect.forms import Form


def _sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def _softplus(x: float, beta: float = 1, threshold: float = 20) -> float:
    return x if x * beta > threshold else math.log1p(math.exp(x * beta)) / beta


def _normal_cdf(x: float) -> float:
    return (1 + math.erf(x / math.sqrt(2))) / 2


def _clamp(x: float, min: float | None = None, max: float | None = None) -> float:
    if min is not None and x < min:
        x = min
    return max if max is not None and x > max else x


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _where(condition: float, x: float, other: float) -> float:
    if not isinstance(condition, bool):  # the method takes its arguments in another order
        raise TypeError
    return x if condition else other


ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: max(x, 0),
    "relu2": lambda x: max(x, 0) ** 2,
    "sigmoid": _sigmoid,
    "linear": lambda x: x,
    "tanh": math.tanh,
    "mish": lambda x: x * math.tanh(_softplus(x)),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "relu6": lambda x: _clamp(x, 0, 6),
    "leaky_relu": lambda x: max(x, 0.01 * x),
    "elu": lambda x: x if x > 0 else math.expm1(x),
    "gelu_10": lambda x: _clamp(x * _normal_cdf(x), -10, 10),
    "laplace": lambda x: _normal_cdf((x - 0.707107) / 0.282095),
    "sqrtsoftplus": lambda x: math.sqrt(_softplus(x)),
}


def _with_inplace(name: str) -> Callable[..., float]:
    return lambda x, inplace=False: ACTIVATIONS[name](x)


FUNCTIONS: dict[str, Callable[..., float]] = {
    **{name: _with_inplace(name) for name in ("silu", "relu", "relu6", "mish", "hardswish", "sigmoid", "tanh")},
    **{name: getattr(operator, name) for name in ("mul", "neg", "abs", "gt", "ge", "lt", "le")},
    "activation": lambda x, name, key: ACTIVATIONS[name](x),
    "gelu": lambda x, approximate="none": ACTIVATIONS[{"none": "gelu", "tanh": "gelu_tanh"}[approximate]](x),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: x if x > 0 else negative_slope * x,
    "elu": lambda x, alpha=1.0, inplace=False: x if x > 0 else alpha * math.expm1(x),
    "threshold": lambda x, threshold, value, inplace=False: x if x > threshold else value,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0, inplace=False: _clamp(x, min_val, max_val),
    "softplus": _softplus,
    "add": lambda x, other, alpha=1: x + alpha * other,
    "sub": lambda x, other, alpha=1: x - alpha * other,
    "multiply": operator.mul,
    "div": operator.truediv,
    "pow": lambda x, exponent: math.pow(x, exponent),
    "square": lambda x: x * x,
    "sqrt": math.sqrt,
    "exp": _exp,
    "expm1": lambda x: _exp(x) - 1,
    "log1p": math.log1p,
    "reciprocal": lambda x: 1 / x,
    "erf": math.erf,
    "expit": _sigmoid,
    "ndtr": _normal_cdf,
    "hardsigmoid": lambda x, inplace=False: _clamp(x + 3, 0, 6) / 6,
    "isinf": math.isinf,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "maximum": max,
    "minimum": min,
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "zeros_like": lambda x, **where: 0.0,
    "ones_like": lambda x, **where: 1.0,
    "clone": lambda x: x,
    "tensor": lambda x, **where: x,
}


def _activated(form: Form, x: float) -> float:
    if form.threshold is not None and x < form.threshold:
        return 0.0
    return ACTIVATIONS[str(form.activation)](x)


def hidden(form: Form, gate: float, up: float) -> float:
    """What the down projection receives, as `forms.formulas.hidden` has it for arrays."""
    if not form.gated:
        return _activated(form, up)
    if form.limit is not None:
        up = _clamp(up, -form.limit, form.limit)
    gate = _clamp(gate, max=form.limit if form.clamp == "before" else None)
    if form.beta is not None:
        gate = form.beta * math.tanh(gate / form.beta) * _sigmoid(gate)
    elif form.alpha is not None:
        gate *= _sigmoid(form.alpha * gate)
    else:
        gate = _activated(form, gate)
    if form.linear_beta is not None:
        up = form.linear_beta * math.tanh(up / form.linear_beta)
    return _clamp(gate, max=form.limit if form.clamp == "after" else None) * (up + (form.up_offset or 0))
