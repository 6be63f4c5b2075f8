"""Build modules without allocating weights, while the small tensors that constructors compute with stay real."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_MOST_REAL_ELEMENTS = 1 << 16
_SIZED = {torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_MOVES = {"to", "cuda", "cpu"}


class Weightless(TorchFunctionMode):
    """On the meta device alone, a constructor could not call `.item()`, and a constant of an FFN would be lost."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func is torch.empty or func in _SIZED:
            shape = func(*args, **kwargs | {"device": "meta"}).shape
            kwargs["device"] = "meta" if func is torch.empty or math.prod(shape) > _MOST_REAL_ELEMENTS else "cpu"
        elif kwargs.get("device") is not None and name not in _MOVES and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        subject = args[0] if args else kwargs.get("tensor")
        if isinstance(subject, Tensor):
            is_in_place = name.endswith("_") and not name.endswith("__")
            is_filling = is_in_place and name not in ("squeeze_", "unsqueeze_", "t_", "transpose_", "resize_")
            if func == Tensor.data.__set__ and subject.is_meta and args[1].shape == subject.shape:  # type: ignore[attr-defined]
                return None  # `weight.data = values` is one more way to fill it
            if name == "cuda" or (subject.is_meta and (is_filling or name in _MOVES)):
                return subject
        return func(*args, **kwargs)


def hollow_out(model: nn.Module, device: torch.device) -> None:
    """All that a checkpoint stores becomes float32 without values, so that its use shows unless it was loaded."""
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight is not None:
                module._parameters[name] = nn.Parameter(_without_values(weight), requires_grad=False)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                is_constant = name in module._non_persistent_buffers_set and not buffer.is_meta
                module._buffers[name] = buffer.to(device) if is_constant else _without_values(buffer)
        module.training = False


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")
