"""Running totals for one FFN. They stay on the device, and their size does not depend on the text."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ffn_inspect.activations.results import FP8_MAX, NEAR_ZERO, Layer, Peaks
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.forms import LEARNED_ACTIVATIONS, Form
from ffn_inspect.forms.formulas import activate, hidden

_SATURATED = 0.99
# The floor and ceiling that a bounded activation levels off at. A rectifier's zero is sparsity, not saturation.
_BOUNDS = {"sigmoid": (0, 1), "laplace": (0, 1), "tanh": (-1, 1), "relu6": (None, 6), "gelu_10": (None, 10)}
_WITHOUT_OFF_SIDE = (None, "linear", "tanh")
_AGREEMENT = 0.03  # well above bfloat16's rounding, and far below what a misread gate would give


class Tally:
    def __init__(self, ffn: LayerFfn, limit: float | None, device: torch.device) -> None:
        self.ffn, self.limit = ffn, limit
        self.expert_tokens = [0] * (ffn.experts or 1)
        self.fired = torch.zeros(len(self.expert_tokens), ffn.down.inputs, dtype=torch.bool, device=device)
        self.counts: dict[str, Tensor] = {}
        self.peaks: dict[str, Tensor] = {}
        self.sees_inputs: bool | None = None  # whether `g` and `u` are what the activation receives

    def add(self, expert: int, x: Tensor, g: Tensor | None, u: Tensor, h: Tensor, y: Tensor) -> None:
        """Count some tokens: the FFN's input `x`, its gate and up, `h`, and its output `y`."""
        if self.sees_inputs is None:
            self.sees_inputs = self._explains(g, u, h)
        self.expert_tokens[expert] += len(h)
        size = h.abs()
        self._count("zero", h == 0)
        self._count("near_zero", size <= NEAR_ZERO * size.amax(-1, keepdim=True))
        self._count("over_fp8", size > FP8_MAX)
        for name, values in (("hidden", h), ("output", y)):
            self._count("non_finite", ~values.isfinite())
            self._peak(name, values)
        self._peak("input", x)
        activated = u if g is None else g
        firing = activated > 0 if self._fires_by_sign else size > 0
        self._count("firing", firing)
        self.fired[expert] |= firing.any(0)
        if self.sees_inputs:
            self._add_inputs(g, u)

    def _add_inputs(self, g: Tensor | None, u: Tensor) -> None:
        form = self.ffn.form
        self._peak("up", u)
        if g is not None:
            self._peak("gate", g)
        saturated = _saturated(form, u if g is None else g, u)
        if saturated is not None:
            self._count("saturated", saturated)
        if form.limit is not None:
            self._count("clamped", _clamped(form, g, u, form.limit))
        if self.limit is not None:
            self._count("over_limit", _clamped(form, g, u, self.limit))

    def _explains(self, g: Tensor | None, u: Tensor, h: Tensor) -> bool:
        """Whether the form leads from `g` and `u` to the model's own `h`, up to a factor such as a routing weight."""
        form, kinds = self.ffn.form, {extra.kind for extra in self.ffn.extras}
        if form.activation is None or u.shape != h.shape or kinds & {"convolution", "adapter"}:
            return False
        if kinds & {"norm", "sparsity"} or form.activation in LEARNED_ACTIVATIONS:
            return self.ffn.basis == "catalog"
        expected = normalize(hidden(form, g, u), eps=1e-30)
        errors = (expected - normalize(h, eps=1e-30)).norm(dim=-1)
        return not bool((errors > _AGREEMENT).any())

    @property
    def _fires_by_sign(self) -> bool:
        has_cut_off = self.ffn.extra("sparsity") is not None
        return bool(self.sees_inputs) and self.ffn.form.activation not in _WITHOUT_OFF_SIDE and not has_cut_off

    def _count(self, name: str, found: Tensor) -> None:
        self.counts[name] = found.count_nonzero() + self.counts.get(name, 0)

    def _peak(self, name: str, values: Tensor) -> None:
        peak = values.abs().nan_to_num_(0, 0).amax()
        self.peaks[name] = torch.maximum(peak, self.peaks.get(name, peak))

    def result(self, has_load: bool) -> Layer:
        tokens, width = sum(self.expert_tokens), self.fired.shape[1]
        share = {name: int(count) / (tokens * width) for name, count in self.counts.items()}
        peak = {name: float(value) for name, value in self.peaks.items()}
        channels = width * sum(count > 0 for count in self.expert_tokens)
        return Layer(
            layer=self.ffn.layer,
            path=self.ffn.path,
            tokens=tokens,
            zero=share["zero"],
            near_zero=share["near_zero"],
            firing=share["firing"],
            firing_means="positive" if self._fires_by_sign else "nonzero",
            channels=channels,
            never_fired=channels - int(self.fired.sum()),
            saturated=share.get("saturated"),
            clamped=share.get("clamped"),
            over_limit=share.get("over_limit"),
            over_fp8=share["over_fp8"],
            non_finite=int(self.counts["non_finite"]),
            peaks=Peaks(peak["input"], peak.get("gate"), peak.get("up"), peak["hidden"], peak["output"]),
            expert_tokens=tuple(self.expert_tokens) if has_load else None,
        )


def _saturated(form: Form, before: Tensor, u: Tensor) -> Tensor | None:
    """Where a bounded activation, or one of SiTU's soft caps, is within 1% of its bound."""
    if form.beta is not None:
        reach = math.atanh(_SATURATED)
        return (before > reach * form.beta) | (u.abs() > reach * (form.linear_beta or math.inf))
    if form.activation not in _BOUNDS:
        return None
    floor, ceiling = _BOUNDS[form.activation]
    values, margin = activate(form, before), (1 - _SATURATED) * ceiling
    return (values > ceiling - margin) | (values < (-math.inf if floor is None else floor + margin))


def _clamped(form: Form, g: Tensor | None, u: Tensor, limit: float) -> Tensor:
    """Where a clamp at `limit` changes the gate or the up projection."""
    if g is None:
        return u > limit
    return ((activate(form, g) if form.clamp == "after" else g) > limit) | (u.abs() > limit)
