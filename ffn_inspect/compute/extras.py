"""What an FFN does around its projections, as arithmetic on numpy arrays or torch tensors."""

import re
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import Any

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.compute.steps import PER_CHANNEL, convolved, step_function, unit_rms
from ffn_inspect.detect.layer_ffn import Extra
from ffn_inspect.errors import InspectError
from ffn_inspect.forms.formulas import Activation, learned_activation, split_fused

Array = Any  # of either library

_LEARNED_WEIGHTS = {"prelu": {"weight"}, "xielu": {"alpha_p", "alpha_n", "beta", "eps"}}
_AROUND_THE_FFN = ("latent", "modality", "resizing")


class Norm(Struct, frozen=True):
    type: str  # rms, layer or l2
    eps: float
    weight: Array | None = None
    bias: Array | None = None

    def __call__(self, x: Array) -> Array:
        if self.type == "layer":
            x = x - x.mean(-1)[..., None]
        squares = (x * x).sum(-1) if self.type == "l2" else (x * x).mean(-1)
        x = x * (squares[..., None] + self.eps) ** -0.5
        if self.weight is not None:
            x = x * self.weight
        return x if self.bias is None else x + self.bias


class Extras(Struct, frozen=True):
    """An FFN's `Extra`s as numbers. A projection is `after(role, before(role, x) @ matrix.T + bias)`."""

    factors: dict[str, Array | float] = {}  # on the outputs of `gate`, `up` and `down`
    bounds: dict[str, Array] = {}  # such as `up.input_min` and `down.output_max`
    sparsity: float | None = None
    learned: Activation | None = None
    norm: Norm | None = None
    convolution: tuple[Array, Array] | None = None  # a depthwise kernel and its bias, over a square of tokens
    kernel: int = 1  # how many neighbouring tokens each projection reads
    steps: dict[str, list[Callable[[Array], Array]]] = {}  # on `gate`, `up`, `hidden` and `down`, in their order
    input_norms: dict[str, Norm] = {}  # within the projections' own modules
    roundings: dict[str, Callable[[Array], Array]] = {}  # of each projection's inputs

    def before(self, role: str, x: Array) -> Array:
        if role == "down" and self.norm:
            x = self.norm(x)
        for step in self.steps.get("hidden", ()) if role == "down" else ():
            x = step(x)
        if role in self.input_norms:
            x = self.input_norms[role](x)
        if role in self.roundings:
            x = self.roundings[role](x)
        x = self._clipped(x, f"{role}.input")
        return x if self.kernel == 1 else _with_neighbours(x, self.kernel)

    def after(self, role: str, y: Array) -> Array:
        y = self._clipped(y, f"{role}.output")
        for step in self.steps.get(role, ()):
            y = step(y)
        if role in self.factors:
            y = y * self.factors[role]
        if role == "up" and self.convolution:
            kernel, bias = self.convolution
            y = convolved(y, kernel) + bias
        if role == "gate" and self.sparsity:
            y = _sparsified(y, self.sparsity)
        return y

    def _clipped(self, values: Array, place: str) -> Array:
        low, high = self.bounds.get(f"{place}_min"), self.bounds.get(f"{place}_max")
        return values if low is None and high is None else values.clip(low, high)


NO_EXTRAS = Extras()


def _with_neighbours(x: Array, kernel: int) -> Array:
    """[tokens, channels · kernel]: what a convolution over one sequence multiplies by its flattened matrix."""
    from torch.nn.functional import pad

    return pad(x, (0, 0, (kernel - 1) // 2, kernel // 2)).unfold(0, kernel, 1).flatten(1)


def _sparsified(gate: Array, share: float) -> Array:
    centred = gate - gate.mean(-1)[..., None]
    deviation = (centred * centred).mean(-1)[..., None] ** 0.5
    return (centred - deviation * NormalDist().inv_cdf(share)).clip(min=0)


def is_optional_adapter(extra: Extra) -> bool:
    """One that each call may ask for: a parametrization as in jina-embeddings-v3, or PEFT's under several names."""
    if extra.kind != "adapter":
        return False
    names = [weight.name for weight in extra.weights.values()]
    of_peft = [re.search(r"\.lora_[AB]\.(\w+)\.weight$", name) for name in names]
    is_a_choice = all(of_peft) and len({match[1] for match in of_peft if match}) > 1
    return is_a_choice or all(".parametrizations." in name for name in names)


def load_extras(extras: Iterable[Extra], values_of: Callable[[Weight], Array], *, after_down: bool = False) -> Extras:
    """Any extra within the FFN that cannot be computed raises. With `after_down`, known steps on the output count."""
    fields: dict[str, Any] = {}
    steps: dict[str, list[Callable[[Array], Array]]] = {}
    input_norms: dict[str, Norm] = {}
    for extra in extras:
        if extra.kind in _AROUND_THE_FFN or extra.is_left_out or (extra.kind == "after_down" and not after_down):
            continue
        if extra.is_of_storage:  # the matrix reader has seen to it
            continue
        if any(weight.per_expert for weight in extra.weights.values()):
            raise _unsupported(extra)
        weights = {name: values_of(weight) for name, weight in extra.weights.items()}
        if extra.kind == "norm" and extra.projections:
            input_norms |= {role: _input_norm(role, extra, weights) for role in extra.projections}
        elif "step" not in extra.values:
            fields |= _fields(extra, weights)
        else:
            for operand, step in _steps(extra, weights).items():
                steps.setdefault(operand, []).append(step)
    return Extras(steps=steps, input_norms=input_norms, **fields)


def _input_norm(role: str, extra: Extra, weights: dict[str, Array]) -> Norm:
    kind, eps = str(extra.values["type"]), float(extra.values["eps"])
    return Norm(kind, eps, weights.get(f"{role}.weight"), weights.get(f"{role}.bias"))


def _steps(extra: Extra, weights: dict[str, Array]) -> dict[str, Callable[[Array], Array]]:
    """By what they act on. A step on a fused matrix's outputs that treats each channel alone is one on each half."""
    values: dict[str, Any] = extra.values
    own = {name.rpartition(".")[2]: weight for name, weight in weights.items() if weight.ndim}
    if values["step"] == "prescaled_rms_norm":
        return {values["on"]: lambda x: unit_rms(x * (1 + own["weight"]), values["eps"])}
    by_operand = {values["on"]: own}
    if "fused" in values:
        if values["step"] not in PER_CHANNEL:
            raise _unsupported(extra)
        halves = {name: split_fused(weight, values["fused"], 0) for name, weight in own.items()}
        by_operand = {on: {name: both[at] for name, both in halves.items()} for at, on in enumerate(("gate", "up"))}
    steps = {}
    for operand, its_weights in by_operand.items():
        step = step_function(values["step"], its_weights, values.get("eps", 0.0), values.get("activation", "linear"))
        if step is None:
            raise _unsupported(extra)
        steps[operand] = step
    return steps


def _fields(extra: Extra, weights: dict[str, Array]) -> dict[str, Any]:
    values: dict[str, Any] = extra.values
    if extra.kind == "multiplier":
        return {"factors": {name: factor * weights.get(name, 1.0) for name, factor in values.items()}}
    if "kernel" in values:
        return {"kernel": values["kernel"]}
    if extra.kind == "clipping":
        return {"bounds": weights}
    if extra.kind == "sparsity":
        return {"sparsity": values["share"]}
    if extra.kind == "norm" and values.get("type") in ("rms", "layer", "l2") and "eps" in values:
        return {"norm": Norm(values["type"], values["eps"], weights.get("weight"), weights.get("bias"))}
    by_axes = {weight.ndim: weight for weight in weights.values()}
    if extra.kind == "convolution" and len(weights) == 2 and by_axes.keys() == {1, 4}:
        return {"convolution": (by_axes[4], by_axes[1])}
    for name, needed in _LEARNED_WEIGHTS.items():
        if extra.kind == "learned_activation" and needed <= weights.keys():
            return {"learned": learned_activation(name, weights)}
    raise _unsupported(extra)


def _unsupported(extra: Extra) -> InspectError:
    return InspectError(f"this part of the FFN cannot be recomputed: {extra.text}")
