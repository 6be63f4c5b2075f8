"""How far a right float32 result may lie from another that was summed in a different order.

Each addition rounds its partial sum by at most 2**-24 of it, evenly and independently, which is 2**-24 / sqrt(3) as a
standard deviation. The worst order has one accumulator, whose partial sums are as large as the result all along; its
`n` roundings add up to sqrt(n) times that. Any tree or blocking rounds fewer large sums.
"""

import math

_ONE_ROUNDING = 2**-24 / math.sqrt(3)
_BOTH_SIDES = 2  # ours may be summed as badly as theirs
_STEEPEST = 2  # ReLU² doubles the relative error of its input, and the other activations do about that or less
_DEVIATIONS = 4  # an FFN's error is a mean over thousands of outputs, but a router's is the largest of single ones


def sum_error(terms: int) -> float:
    """The standard deviation of one sum's error, relative to the sum."""
    return _ONE_ROUNDING * math.sqrt(terms)


def ffn_error(inputs: int, intermediate: int) -> float:
    """The relative error of an FFN's output, from those of gate, up and down."""
    gate, up, down = _STEEPEST * sum_error(inputs), sum_error(inputs), sum_error(intermediate)
    return math.sqrt(_BOTH_SIDES) * math.hypot(gate, up, down)


def logit_error(inputs: int) -> float:
    """The most that a router's logit errs by, relative to its size."""
    return _DEVIATIONS * sum_error(inputs)
