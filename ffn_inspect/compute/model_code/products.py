"""Watch, and tamper with, the products of a model's weight matrices, however its code spells them."""

from collections.abc import Callable, Container
from typing import Any

from msgspec import Struct
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CHANNELS_FIRST = {"conv1d", "conv2d", "conv3d"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", *_CHANNELS_FIRST}


class Product(Struct, frozen=True):
    parameter: str
    matrix: Tensor  # a view of the parameter: [outputs, inputs] of the first expert that the product involves
    inputs: Tensor  # [tokens, inputs]
    outputs: Tensor  # [tokens, outputs]
    batched: int  # how many experts it multiplies at once; each has an equal run of the tokens
    biased: bool  # whether a bias was added in the same operation


class Products(TorchFunctionMode):
    """Calls `watch` on each product with a parameter. What it returns, if anything, replaces the product's outputs."""

    def __init__(
        self, model: nn.Module, watch: Callable[[Product], Tensor | None], only: Container[str] | None = None
    ) -> None:
        super().__init__()
        self.names = {
            parameter.untyped_storage().data_ptr(): name
            for name, parameter in model.named_parameters()
            if parameter.ndim > 1 and (only is None or name in only)
        }
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        kind = getattr(func, "__name__", "")
        if kind not in _PRODUCTS:
            return result
        operands = (*args[1:3], args[0]) if kind == "addmm" else (*args, *(kwargs or {}).values())
        inputs, weight, *rest = operands
        name = self.names.get(weight.untyped_storage().data_ptr())
        if name is None:
            return result
        axis = 1 if kind in _CHANNELS_FIRST else -1
        if axis == 1:
            matrix = weight[(..., *[0] * (weight.ndim - 2))]
        else:
            matrix = weight if kind == "linear" else (weight[0] if weight.ndim == 3 else weight).T
        inputs, outputs = inputs.movedim(axis, -1), result.movedim(axis, -1)
        batched = len(weight) if axis == -1 and weight.ndim == 3 else 1
        biased = bool(rest) and isinstance(rest[0], Tensor)
        replacement = self.watch(Product(name, matrix, _rows(inputs), _rows(outputs), batched, biased))
        return result if replacement is None else replacement.reshape(outputs.shape).movedim(-1, axis)


def _rows(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).clone()
