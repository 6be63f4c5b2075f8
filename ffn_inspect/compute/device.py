"""Where to compute, and how to make float32 mean float32 there."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from ffn_inspect.compute.model_code.process import TURN
from ffn_inspect.errors import InspectError
from ffn_inspect.wording import counted


def choose_device(asked: str | None = None) -> torch.device:
    """The device that was asked for; by default CUDA if there is one, else the CPU."""
    name = asked.strip().lower() if asked is not None else "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (cuda := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise InspectError(f"there is no device {asked!r}", "use cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        reason = "no GPU is visible" if torch.backends.cuda.is_built() else "this torch was built without CUDA"
        raise InspectError(f"cannot use {name}: {reason}", "use --device cpu")
    index, count = int(cuda[1] or torch.cuda.current_device()), torch.cuda.device_count()
    if index >= count:
        raise InspectError(f"cannot use {name}: this machine has {counted(count, 'GPU')}", "they count from cuda:0")
    return torch.device("cuda", index)


def device_title(device: torch.device) -> str:
    """`cpu`, or `cuda:0 (NVIDIA H100)`."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and neither TF32 nor bfloat16 within float32 products.

    TF32's error, about 3e-4, would hide the difference between the two GELUs. Running out of GPU memory becomes an
    `InspectError`.
    """
    try:
        with TURN, _no_shortcuts(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    except torch.OutOfMemoryError as error:
        raise InspectError(f"{device} ran out of memory", "use --device cpu") from error


@contextmanager
def _no_shortcuts() -> Iterator[None]:
    """torch has an old and a new set of switches. Reading an old one raises while the two sets disagree."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv]
    with ExitStack() as restore:
        for operation in operations:
            restore.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        with suppress(RuntimeError):
            restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield
