"""Rounding on each call, as BitNet does to the inputs and the weights of a projection."""

from typing import Literal

from msgspec import Struct


class Rounding(Struct, frozen=True, kw_only=True):
    """`clamp(round(x · s), low, high) / s`, where `s = top / size`. The size is taken of the magnitudes of `x`."""

    size: Literal["max", "mean"]
    by_row: bool  # each token or stored row has a size of its own; else the whole tensor has one
    top: float
    low: float
    high: float
    floor: float = 0.0  # the least that the size can be
    eps: float = 0.0  # added to the size

    @property
    def text(self) -> str:
        low, high = (
            (max(self.low, -self.top), min(self.high, self.top)) if self.size == "max" else (self.low, self.high)
        )
        size = "largest" if self.size == "max" else "mean"
        return f"rounded to {low:g}…{high:g} by the {size} magnitude" + (" of each row" if self.by_row else "")
