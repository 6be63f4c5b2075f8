"""What vision and diffusion models put between an FFN's projections, as arithmetic on [tokens, channels]."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS

Array = Any  # of numpy or torch; a convolution needs torch
Weights = Mapping[str, Array]

PER_CHANNEL = ("batch_norm", "depthwise", "depthwise_added", "affine", "activation")
_NEEDED = {"batch_norm": {"running_mean", "running_var"}, "depthwise": {"weight"}, "depthwise_added": {"weight"}}
_KNOWN = {"weight", "bias", "scale", "gamma", "beta", "running_mean", "running_var", "num_batches_tracked"}


def step_function(kind: str, weights: Weights, eps: float, activation: str) -> Callable[[Array], Array] | None:
    """`None` if it is not known. `kind` is the type of a catalog's `Step`; the weights go by their last names."""
    if kind == "other" or not _NEEDED.get(kind, set()) <= weights.keys() <= _KNOWN:
        return None
    vectors = {name: weight.reshape(-1) for name, weight in weights.items()}
    scale = next((vectors[name] for name in ("weight", "scale", "gamma") if name in vectors), 1.0)
    shift = next((vectors[name] for name in ("bias", "beta") if name in vectors), 0.0)
    functions: dict[str, Callable[[Array], Array]] = {
        "batch_norm": lambda x: (x - vectors["running_mean"]) * (vectors["running_var"] + eps) ** -0.5 * scale + shift,
        "layer_norm": lambda x: unit_rms(x - x.mean(-1)[..., None], eps) * scale + shift,
        "rms_norm": lambda x: unit_rms(x, eps) * scale + shift,
        "grn": lambda x: x + x * _relative_response(x, eps) * scale + shift,
        "affine": lambda x: x * scale + shift,
        "depthwise": lambda x: convolved(x, weights["weight"]) + shift,
        "depthwise_added": lambda x: x + convolved(x, weights["weight"]) + shift,
        "activation": FIXED_ACTIVATIONS[activation],
    }
    return functions[kind]


def unit_rms(x: Array, eps: float) -> Array:
    return x * ((x * x).mean(-1)[..., None] + eps) ** -0.5


def _relative_response(x: Array, eps: float) -> Array:
    """Each channel's norm over all tokens, against the mean of those norms."""
    norms = (x * x).sum(0) ** 0.5
    return norms / (norms.mean() + eps)


def convolved(x: Array, kernel: Array) -> Array:
    """Each channel by itself, over the tokens as a square image."""
    from torch.nn.functional import conv2d

    image = x.T.unflatten(1, (math.isqrt(len(x)), -1))
    return conv2d(image, kernel.to(x.dtype), padding="same", groups=len(image)).flatten(1).T
