"""What a run of text through a model shows. Nothing here needs torch."""

from typing import Literal

from msgspec import Struct

from ffn_inspect.activations.input_scales.results import InputScales
from ffn_inspect.activations.rivals.results import Rivals
from ffn_inspect.detect.layer_ffn import Role
from ffn_inspect.forms import Form
from ffn_inspect.wording import counted

FP8_MAX, FP16_MAX = 448.0, 65504.0
NEAR_ZERO = 0.01  # of the largest |h| of the same token


class Peaks(Struct, frozen=True):
    """The largest finite magnitudes. `gate` and `up` are `None` where there is none, or it could not be seen."""

    input: float
    gate: float | None
    up: float | None
    hidden: float
    output: float

    @property
    def largest(self) -> float:
        return max(self.input, self.gate or 0, self.up or 0, self.hidden, self.output)


class Layer(Struct, frozen=True, kw_only=True):
    """One FFN, or one layer's experts together. Shares are of all values of `h`; `None` is "does not apply"."""

    layer: int
    path: str  # of the module, as transformers names it in memory
    tokens: int  # a token counts once for each expert that it passes through
    zero: float
    near_zero: float
    firing: float
    firing_means: Literal["positive", "nonzero"]  # the activation's input is positive, or `h` is not zero
    channels: int  # of the experts that received a token
    never_fired: int
    saturated: float | None
    clamped: float | None
    over_limit: float | None
    over_fp8: float
    non_finite: int  # values of `h` and of the output
    peaks: Peaks
    expert_tokens: tuple[int, ...] | None

    @property
    def idle_experts(self) -> int:
        return (self.expert_tokens or ()).count(0)

    @property
    def imbalance(self) -> float | None:
        """The busiest expert's load over the mean load."""
        return max(load) * len(load) / sum(load) if (load := self.expert_tokens) else None


class FfnActivity(Struct, frozen=True, kw_only=True):
    stack: str
    module: str
    role: Role
    form: Form
    hidden_size: int | None
    intermediate_size: int | None
    experts: int | None
    layers: tuple[Layer, ...]


class Unexamined(Struct, frozen=True):
    stack: str
    module: str
    layers: tuple[int, ...]
    role: Role
    reason: str


class Coverage(Struct, frozen=True):
    """What the findings are about."""

    layers: int
    total_layers: int  # that have an FFN, in all stacks

    @property
    def text(self) -> str:
        return f"the FFNs of {self.layers:,} of {counted(self.total_layers, 'layer')}; nothing else was measured"


class Activations(Struct, frozen=True, kw_only=True):
    model: str
    revision: str | None
    model_type: str | None
    device: str
    dtype: str
    text: str | None  # the file, or `None` for the built-in sample
    tokens: int
    context: int
    limit: float | None
    ffns: tuple[FfnActivity, ...]
    unexamined: tuple[Unexamined, ...]
    notes: tuple[str, ...]
    rivals: Rivals | None = None  # if they were asked for
    input_scales: InputScales | None = None  # if the FFNs have static ones

    @property
    def coverage(self) -> Coverage:
        """A layer counts only if none of its FFNs was left out."""
        measured = {(ffn.stack, layer.layer) for ffn in self.ffns for layer in ffn.layers}
        left = {(part.stack, layer) for part in self.unexamined for layer in part.layers}
        return Coverage(len(measured - left), len(measured | left))
