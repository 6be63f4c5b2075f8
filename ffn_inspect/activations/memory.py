"""Whether a model fits, from its headers alone."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.errors import InspectError
from ffn_inspect.wording import short_bytes, short_count

# Never float16: the peaks that would overflow it are among the things to be measured.
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_HEADROOM = 1.2  # for activations, and for tensors that transformers rearranges as it loads them
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int(Path(file).read_text()) - psutil.Process().memory_info().rss)
    return free


def choose_dtype(checkpoint: Checkpoint, device: torch.device, asked: str | None) -> str:
    """The widest dtype in which the model fits both the device and main memory, through which it is loaded."""
    if asked not in (None, *DTYPES):
        raise InspectError(f"there is no dtype {asked!r} to run in", f"use {' or '.join(DTYPES)}")
    values = sum(weight.elements for weight in checkpoint.weights)
    free, place = min((free_memory(place), str(place)) for place in (device, torch.device("cpu")))
    for dtype in [asked] if asked else DTYPES:
        if (needed := values * DTYPES[dtype].itemsize * _HEADROOM) <= free:
            return dtype
    if place != "cpu":  # `on_device` turns to the CPU, or gives the error
        raise torch.OutOfMemoryError(
            f"the model needs {short_bytes(needed)} in {dtype}, and {place} has {short_bytes(free)} free"
        )
    raise InspectError(
        f"{checkpoint.name} is too big to run here: its {short_count(values)} weights need {short_bytes(needed)} "
        f"in {dtype}, and main memory has {short_bytes(free)} free",
        "try --dtype bfloat16" if asked == "float32" else "show, check and verify work on a model of any size",
    )
