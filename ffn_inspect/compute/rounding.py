"""Rounding on each call, and how near a value comes to being rounded the other way."""

from torch import Tensor

from ffn_inspect.forms.rounding import Rounding

_NEAR_A_TIE = 1e-5  # relative to the value: many times what float32 makes of two spellings of one formula


def rounded(x: Tensor, rounding: Rounding) -> Tensor:
    scale = _scale(x, rounding)
    return (x * scale).round().clamp(rounding.low, rounding.high) / scale


def margins(x: Tensor, rounding: Rounding) -> Tensor:
    """For each row, the least distance of a value from a tie, in steps."""
    return _distances(x * _scale(x, rounding)).amin(-1)


def without_ties(weights: Tensor, rounding: Rounding) -> Tensor:
    """The few weights that the last bit of the scale would decide are moved a little away from zero."""
    steps = weights * _scale(weights, rounding)
    is_clear = _distances(steps) > _NEAR_A_TIE * steps.abs()
    return weights.where(is_clear, weights * (1 + 4 * _NEAR_A_TIE))


def _scale(x: Tensor, rounding: Rounding) -> Tensor:
    axes = -1 if rounding.by_row else tuple(range(x.ndim))
    size = x.abs().amax(axes, keepdim=True) if rounding.size == "max" else x.abs().mean(axes, keepdim=True)
    return rounding.top / (size.clamp(min=rounding.floor) + rounding.eps)


def _distances(steps: Tensor) -> Tensor:
    return (steps - steps.floor() - 0.5).abs()
