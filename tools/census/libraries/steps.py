"""Tell what a small module between an FFN's projections computes, by running it with random weights."""

import inspect
from contextlib import suppress
from copy import deepcopy
from itertools import product
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ffn_inspect.compute.model_code.hollow import as_rows
from ffn_inspect.compute.steps import step_function
from ffn_inspect.detect.catalog.libraries import Step, StepType
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, relative_error

_SIDE = 5
_TOLERANCE = 1e-5
_WITH_EPS = ("batch_norm", "layer_norm", "rms_norm", "grn")


def is_step(module: nn.Module) -> bool:
    """A norm, a depthwise convolution or the like: it keeps the shape of its one input, and mixes no channels."""
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return module.groups == module.in_channels == module.out_channels and max(module.stride) == 1
    own = list(module.parameters(recurse=False))
    is_norm = "Norm" in type(module).__name__ and not any(module.children())
    has_only_vectors = all(weight.numel() == max(weight.shape, default=1) for weight in own)
    is_leaf = len(own) == len(list(module.parameters())) and not isinstance(module, nn.Linear)
    return (
        bool(own or is_norm) and is_leaf and has_only_vectors and len(inspect.signature(module.forward).parameters) == 1
    )


def identify_step(owner: nn.Module, name: str, on: Any, channels: int) -> tuple[Step, str | None]:
    """The step, and the activation that the module applies before it, if any."""
    module = _with_random_weights(owner.get_submodule(name))
    weights = module.state_dict()
    holder = name if weights else None
    for x, outputs in _runs(module, channels):
        for kind, activation in product(get_args(StepType), (None, "relu2")):
            eps = _eps(module) if kind in _WITH_EPS else None
            function = step_function(kind, weights, eps or 0.0, "linear")
            with suppress(RuntimeError):  # the weights do not have this kind's shapes
                if (
                    function
                    and relative_error(function(FIXED_ACTIVATIONS[activation or "linear"](x)), outputs) < _TOLERANCE
                ):
                    return Step(on, kind, holder, eps), activation
    return Step(on, "other", holder), None


def _eps(module: nn.Module) -> float:
    return getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-6)


def _with_random_weights(hollow: nn.Module) -> nn.Module:
    module = deepcopy(hollow).to_empty(device="cpu")
    for weight in module.state_dict().values():
        weight.copy_(torch.rand(weight.shape) + 0.5)
    if hasattr(module, "act"):
        module.act = nn.Identity()
    return module


def _runs(module: nn.Module, channels: int) -> list[tuple[Tensor, Tensor]]:
    """Inputs and outputs in each layout that the module accepts. Some tokens are small enough for eps to matter."""
    x = torch.randn(_SIDE**2, channels) * torch.logspace(-3, 0, _SIDE**2)[:, None]
    image = x.reshape(1, _SIDE, _SIDE, channels)
    runs = []
    for shaped, axis in ((image.movedim(-1, 1), 1), (image, -1), (x, -1)):
        with suppress(RuntimeError, ValueError, IndexError, AssertionError), torch.no_grad():
            runs.append((x, as_rows(module(shaped.clone()), axis)))
    return runs
