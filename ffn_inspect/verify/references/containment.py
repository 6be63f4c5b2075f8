"""Run code that we did not write: quietly, offline, on loaded weights only, and with its failures as reasons."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ffn_inspect.compute.model_code.classes import sealed
from ffn_inspect.errors import InspectError
from ffn_inspect.verify.references.without_cuda import cpu_equivalent, without_cuda_bookkeeping
from ffn_inspect.verify.results import UnconfirmedError


@contextmanager
def contained(doing: str, trust_remote_code: bool = False) -> Iterator[None]:
    """Any failure within becomes an `UnconfirmedError`, except one of the GPU, which says nothing of a block."""
    try:
        with sealed(f"{doing} failed", trust_remote_code=trust_remote_code):
            yield
    except UnconfirmedError:
        raise  # as its own cause, it would keep the frames above it, with their weights, until a garbage collection
    except InspectError as error:
        raise UnconfirmedError(error.message) from error


class Guard(TorchFunctionMode):
    """Refuses operations that would spoil a comparison: on a weight that was not loaded, or in half precision.

    torch does not always complain of the first. Until `is_strict`, such a weight counts as ones.
    """

    def __init__(self, module: nn.Module, device: torch.device, is_strict: bool = True) -> None:
        super().__init__()
        self.module, self.device, self.is_strict = module, device, is_strict
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        if self.device.type == "cpu":
            self._patches.enter_context(without_cuda_bookkeeping())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *failure: object) -> None:
        with self._patches:
            super().__exit__(*failure)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") == "__get__":  # a shape or a dtype
            return func(*args, **kwargs)
        tensors = _tensors_in((*args, *kwargs.values()))
        unloaded = [tensor for tensor in tensors if tensor.is_meta]
        if unloaded:
            if self.is_strict:
                raise not_loaded(self.module, unloaded[0])
            args, kwargs = tree_map_only(Tensor, self._filled, (args, kwargs))
        if self.is_strict and any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
            raise UnconfirmedError(f"{type(self.module).__name__} insists on half precision, which hides near misses")
        if self.device.type == "cpu":
            func = cpu_equivalent(func)
        return func(*args, **kwargs)

    def _filled(self, tensor: Tensor) -> Tensor:
        return torch.ones((), dtype=tensor.dtype, device=self.device).expand(tensor.shape) if tensor.is_meta else tensor


def _tensors_in(arguments: Iterable[object]) -> list[Tensor]:
    """torch's operations nest them only in lists and tuples. Its own `tree_leaves` takes longer than most of them."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, Tensor):
            tensors.append(argument)
        elif isinstance(argument, list | tuple):
            tensors += _tensors_in(argument)
    return tensors


def not_loaded(module: nn.Module, tensor: Tensor) -> UnconfirmedError:
    named = (*module.named_parameters(), *module.named_buffers())
    name = next((name for name, own in named if own is tensor), "a weight")
    return UnconfirmedError(f"{type(module).__name__} also uses {name}, which the recomputation does not")
