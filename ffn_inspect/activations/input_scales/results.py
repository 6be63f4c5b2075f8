"""How static input scales suit a text. Nothing here needs torch."""

from typing import Literal

from msgspec import Struct

from ffn_inspect.detect.layer_ffn import Role
from ffn_inspect.trained.results import UnreadScale

Verdict = Literal["fits", "clips", "unused_range", "too_small", "too_large", "invalid", "unknown"]
Cause = Literal["inverted", "divided_twice", "not_divided", "uncalibrated"]

FAULTS = ("invalid", "too_small", "too_large")
FAR_BEYOND = 8  # times the range: a token whose peak is this far out has lost most of its largest value


class InputScale(Struct, frozen=True, kw_only=True):
    """The scale of one projection of one FFN or expert."""

    stack: str
    module: str
    role: Role
    layer: int
    expert: int | None  # `None` also where all experts share the scale
    projection: str  # `gate`, `up` or `down`; a fused matrix is `up`
    tensor: str
    format: str  # of the quantized inputs: `fp8`, `int8`, `nvfp4` and so on
    value: float  # as it is stored
    low: float  # the range of inputs that it covers
    high: float
    tokens: int
    peak: float | None  # the largest finite magnitude, if a token came
    clipped: float | None  # the share of values outside the range
    far_tokens: float | None  # the share of tokens whose peak is over `FAR_BEYOND` times the range
    verdict: Verdict = "unknown"

    @property
    def reach(self) -> float:
        return max(abs(self.low), abs(self.high))


class InputScales(Struct, frozen=True):
    scales: tuple[InputScale, ...]
    cause: Cause | None  # the mistake that would explain the faulty ones
    unread: tuple[UnreadScale, ...]

    @property
    def faulty(self) -> list[InputScale]:
        return [scale for scale in self.scales if scale.verdict in FAULTS]
