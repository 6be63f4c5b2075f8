"""Run code that chooses its own precision, device or process group in float32, on our device and by itself."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.overrides import TorchFunctionMode

from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.verify.references.own_code.jiterator_on_cpu import Translator

_HALVES = (torch.float16, torch.bfloat16)


class Placement(TorchFunctionMode):
    """Rounding to half precision is no part of a form, and would hide near misses."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.kept_float32 = False  # where the code asked for less
        self.translator = Translator()

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as patches:
            patches.enter_context(as_the_only_process())
            for name in ("__enter__", "__exit__"):
                patches.enter_context(replaced(torch.autocast, name, lambda *_: None))
            if self._device.type == "cpu":
                patches.enter_context(replaced(torch.cuda, "current_device", lambda: "cpu"))
                patches.enter_context(self.translator.applied())
            if self._device.type == "cpu" and "triton" in sys.modules:  # it is no dependency of ours
                from ffn_inspect.verify.references.own_code.triton_on_cpu import interpreted

                patches.enter_context(interpreted())
            with self:
                yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (Tensor.half, Tensor.bfloat16):
            self.kept_float32 = True
            return args[0].float()
        if func is Tensor.cuda:
            return args[0].to(self._device)
        if func is Tensor.view:  # with a dtype, it reads the same bytes in another way
            return func(*args, **kwargs)
        return func(*map(self._ours, args), **{name: self._ours(value) for name, value in kwargs.items()})

    def _ours(self, argument: object) -> object:
        if isinstance(argument, torch.dtype) and argument in _HALVES:
            self.kept_float32 = True
            return torch.float32
        # An expert that is not loaded lies on `meta`, and the code may send its tokens there.
        if isinstance(argument, str | torch.device) and str(argument).partition(":")[0] in ("cuda", "meta"):
            return self._device
        return argument


@contextmanager
def as_the_only_process() -> Iterator[None]:
    """What `torch.distributed` does in a group of one."""
    answers = {"get_world_size": 1, "get_rank": 0, "all_reduce": None, "barrier": None}
    with ExitStack() as patches:
        for name, answer in answers.items() if distributed.is_available() else ():
            patches.enter_context(replaced(distributed, name, lambda *_, answer=answer, **__: answer))
        yield
