"""Where to compute, what to do if a GPU fails, and how to make float32 mean float32 there."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import torch

from ffn_inspect.compute.model_code.process import TURN, ThreadFlag
from ffn_inspect.errors import InspectError
from ffn_inspect.wording import counted

Result = TypeVar("Result")

# CUDA's libraries, its driver and a missing kernel reach Python as a `RuntimeError`, known only by torch's words.
_GPU_FAULT = re.compile(
    r"CUDA (driver |unknown )?error|CUDA driver initialization|CUDA out of memory|NVIDIA driver|cudaGetDeviceCount"
    r"|No CUDA GPUs|re-initialize CUDA|CUBLAS_STATUS_|CUDNN_STATUS_|CUSOLVER_STATUS_|unable to find an engine"
    r"|nvrtc: error|_cuda\w*\" not implemented for|arguments from the 'CUDA' backend"
)
_IS_ON_GPU = ThreadFlag()


def on_device(asked: str | None, work: Callable[[torch.device], Result]) -> tuple[Result, tuple[str, ...]]:
    """What `work` returns on the device that was asked for, and notes for the user.

    If a GPU that nobody asked for fails, `work` is called again, on the CPU, so it must be able to start over.
    """
    if (asked is None and not torch.cuda.is_available()) or (asked or "").strip().lower() == "cpu":
        return work(torch.device("cpu")), ()
    with _IS_ON_GPU.raised():
        try:
            device = choose_device(asked)
            _try_out(device)
            return work(device), ()
        except Exception as error:
            if not is_gpu_fault(error):
                raise
            reason = _gist(error)
            if asked is not None:
                raise InspectError(f"the GPU cannot do this job: {reason}", "use --device cpu") from error
    # Past the `except`, whose traceback holds all that the first attempt had loaded.
    return work(torch.device("cpu")), (f"this ran on the CPU, as the GPU could not do the job: {reason}",)


def is_gpu_fault(error: BaseException) -> bool:
    """Whether the GPU of `on_device` failed. Whoever catches any error must let such a one pass."""
    if not _IS_ON_GPU:  # a model's code that reaches for CUDA while we compute on the CPU has itself to blame
        return False
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError | torch.cuda.DeferredCudaCallError):
        return True
    return isinstance(error, RuntimeError) and bool(_GPU_FAULT.search(str(error)))


def reraise_gpu_faults(tracebacks: Iterable[str]) -> None:
    """For errors that a library has caught and kept as text."""
    for text in tracebacks:
        for message in re.findall(r"^[\w.]+Error: (.*)", text, re.MULTILINE):
            error = RuntimeError(message)
            if is_gpu_fault(error):
                raise error


def _try_out(device: torch.device) -> None:
    """A GPU that cannot multiply at all shows it here, before a model is loaded."""
    ones = torch.ones(2, 2, device=device)
    (ones @ ones).cpu()


def _gist(error: Exception) -> str:
    """torch follows the cause with paragraphs of advice for programmers."""
    first_line = str(error).strip().partition("\n")[0]
    return ". ".join(first_line.split(". ")[:2])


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


class Defaults(NamedTuple):
    """What torch makes new tensors with. Inference code often sets these to bfloat16 and CUDA for the whole process."""

    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def current() -> "Defaults":
        with TURN:
            return Defaults(torch.get_default_dtype(), torch.get_default_device())

    @contextmanager
    def in_force(self) -> Iterator[None]:
        before = Defaults.current()
        torch.set_default_dtype(self.dtype)
        try:
            # A device as a context slows every call of torch.
            with nullcontext() if self.device == before.device else self.device:
                yield
        finally:
            torch.set_default_dtype(before.dtype)
            if torch.get_default_device() != before.device:  # it was set within
                torch.set_default_device(None)


PLAIN_DEFAULTS = Defaults(torch.float32, torch.device("cpu"))


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and neither TF32 nor bfloat16 within float32 products.

    TF32's error, about 3e-4, would hide the difference between the two GELUs.
    """
    with TURN, _no_shortcuts(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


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
