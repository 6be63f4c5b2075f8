"""Let code that was written for a GPU run on the CPU, where that changes no value."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ffn_inspect.compute.model_code.process import replaced

_BOOKKEEPING = {
    torch.cuda: ("set_device", "synchronize", "empty_cache"),
    torch.cuda.nvtx: ("range_push", "range_pop", "mark"),
}


@contextmanager
def without_cuda_bookkeeping() -> Iterator[None]:
    """Calls that only manage devices or mark a profile do nothing."""
    select_device = torch.cuda.device.__init__

    def select_none(context: torch.cuda.device, device: object) -> None:
        select_device(context, -1)  # torch's own way to select nothing

    with ExitStack() as patches:
        for owner, names in _BOOKKEEPING.items():
            for name in names:
                patches.enter_context(replaced(owner, name, lambda *_, **__: None))
        patches.enter_context(replaced(torch.cuda.device, "__init__", select_none))
        yield


def cpu_equivalent(operation: Callable[..., Any]) -> Callable[..., Any]:
    """The operation, for all the dtypes that it takes on CUDA."""
    return _histogram if operation in (torch.histc, Tensor.histc) else operation


def _histogram(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only CUDA counts integers. float64 holds the numbers of experts, and their counts, exactly."""
    if input.is_floating_point():
        return torch.histc(input, *args, **kwargs)
    return torch.histc(input.double(), *args, **kwargs).to(input.dtype)
