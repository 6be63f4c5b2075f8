"""Run one module of a model that was built on the meta device, with few of its weights or none."""

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_PRODUCTS = ("linear", "conv1d", "conv2d", "conv3d")

Multiply = Callable[[Tensor], Tensor]
Watch = Callable[[str, Tensor, Multiply], Tensor]
"""Gives the outputs of a product, from its matrix's name, its inputs, and the operation that the module asked for."""


class Hollow(TorchFunctionMode):
    """A weight that was not loaded counts as `fill`, and so do the outputs of a product with one."""

    def __init__(self, module: nn.Module, watch: Watch, fill: float, device: torch.device) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in module.named_parameters()}
        self._watch, self._fill, self._device = watch, fill, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _PRODUCTS and len(args) > 1:
            multiply = partial(self._multiply, func, args[1:], kwargs)
            name = self._names.get(id(args[1]))
            inputs = self._filled(args[0])
            return multiply(inputs) if name is None else self._watch(name, inputs, multiply)
        is_hollow = {leaf.is_meta for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        if is_hollow == {True, False}:
            args, kwargs = tree_map_only(Tensor, self._filled, (args, kwargs))
        return func(*args, **kwargs)

    def _multiply(self, func: Any, operands: tuple[Any, ...], kwargs: dict[str, Any], inputs: Tensor) -> Tensor:
        weight = operands[0]
        if not weight.is_meta:
            operands, kwargs = tree_map_only(Tensor, self._filled, (operands, kwargs))
            return func(inputs, *operands, **kwargs)  # type: ignore[no-any-return]
        if func.__name__ == "linear" and inputs.shape[-1] == weight.shape[1]:
            shape = (*inputs.shape[:-1], len(weight))
        else:
            shape = func(inputs.to("meta"), *operands, **kwargs).shape
        return torch.full(shape, self._fill, device=self._device)

    def _filled(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        value = self._fill if tensor.is_floating_point() else 0
        return torch.full((), value, dtype=tensor.dtype, device=self._device).expand(tensor.shape)


def as_rows(values: Tensor, axis: int) -> Tensor:
    """[tokens, channels], from a tensor that has its channels along `axis`."""
    return values.movedim(axis, -1).reshape(-1, values.shape[axis])


def channel_axis(matrix: Tensor) -> int:
    """Of the inputs and outputs of a product with it."""
    return -1 if matrix.ndim == 2 else 1


def calls(module: nn.Module, states: Tensor) -> Iterator[Callable[[], object]]:
    """The ways in which a block may be called. `states` is [tokens, hidden], with a square number of tokens."""
    side = math.isqrt(len(states))
    image = states.reshape(1, side, side, -1)
    layouts = [states[None], image, image[None]]
    channels_first = [image.movedim(-1, 1), states.T[None], image[None].movedim(-1, 1)]
    if any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules()):
        layouts = [channels_first[0], *layouts, *channels_first[1:]]
    _, *others = inspect.signature(module.forward).parameters.values()
    named = [p for p in others if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    conditions = [p.name for p in named if p.default is None and p.name in ("temb", "encoder_hidden_states")]
    for names in dict.fromkeys([tuple(required), (*required, *conditions)]):
        arguments = {name: _argument(name, states) for name in names}
        for shaped in layouts:
            yield partial(module, shaped.clone(), **arguments)
        if "temb" in names:  # Chroma's holds a shift, a scale and a gate
            yield partial(module, states[None].clone(), **arguments | {"temb": states[None, :3].clone()})


def _argument(name: str, states: Tensor) -> Any:
    side = math.isqrt(len(states))
    if name in ("H", "W", "height", "width"):
        return side
    if name == "HW":  # of a video
        return 1, side, side
    if name.endswith(("size", "shape")):
        return side, side
    if name == "rotary_emb":  # a cosine and a sine for one pair of channels
        return states.new_ones(len(states), 2), states.new_zeros(len(states), 2)
    if "mask" in name or "rotary" in name or "rope" in name:
        return None
    return states[:1].clone() if "temb" in name else states[None].flip(-1)
