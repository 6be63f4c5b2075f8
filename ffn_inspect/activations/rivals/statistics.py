"""The mean of paired differences along a text, and how far to trust it."""

import math

import numpy
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.layouts.dtypes import Floats

FEWEST_TOKENS = 256  # which give eight batches
_FALSE_ALARMS = 0.01  # the chance that any true difference lies above its interval


class Estimate(Struct, frozen=True):
    mean: float
    standard_error: float
    uncertainty: float
    # Of the batches' means, if there are too many for chance to put all on one side. One batch that is far worse than
    # the others widens the uncertainty without end, but leaves this range on its side.
    lowest: float = -math.inf
    highest: float = math.inf

    def is_below(self, level: float) -> bool:
        return min(self.mean + self.uncertainty, self.highest) < level

    def is_above(self, level: float) -> bool:
        return max(self.mean - self.uncertainty, self.lowest) > level


class Estimator:
    """Neighbouring tokens share a topic, so their differences are correlated. Means of long batches are much less so.

    Both the batches' number and their length grow with the text. Bonferroni's rule allows for the `comparisons`.
    """

    def __init__(self, text_tokens: int, comparisons: int) -> None:
        self.batches = math.isqrt(text_tokens) // 2
        risk = _FALSE_ALARMS / comparisons
        self.factor = student_quantile(risk, self.batches - 1)
        self.can_be_unanimous = 0.5**self.batches < risk / 10  # so that this second test adds little to the risk

    def difference(self, values: Floats, others: Floats) -> Estimate:
        """Both hold a value for each predicted token, in the order of the text."""
        if not numpy.isfinite(values).all():
            return Estimate(math.inf, 0, 0)
        differences = values.astype(numpy.float64) - others
        means = [batch.mean() for batch in numpy.array_split(differences, self.batches)]
        error = float(numpy.std(means, ddof=1)) / math.sqrt(self.batches)
        estimate = Estimate(float(differences.mean()), error, self.factor * error)
        if self.can_be_unanimous:
            return replace(estimate, lowest=float(min(means)), highest=float(max(means)))
        return estimate


def student_quantile(tail: float, freedom: int) -> float:
    """What Student's t exceeds with the chance `tail`. Odd degrees of freedom are rounded down, which is cautious."""
    freedom -= freedom % 2
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        if _tail(angle, freedom) > tail:
            low = angle
        else:
            high = angle
    return math.sqrt(freedom) * math.tan(high)


def _tail(angle: float, freedom: int) -> float:
    """The chance that t exceeds √freedom·tan(angle), by the finite series that even degrees of freedom have."""
    term = total = 1.0
    for step in range(2, freedom, 2):
        term *= math.cos(angle) ** 2 * (step - 1) / step
        total += term
    return (1 - math.sin(angle) * total) / 2
