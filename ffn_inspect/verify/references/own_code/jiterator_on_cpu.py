"""Run a repository's jiterator kernels on the CPU, as the torch operations that their C++ spells out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.cuda.jiterator import _JittedFunction

from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.detect.from_code.jiterator import as_python


class Translator:
    def __init__(self) -> None:
        self.kernels: dict[str, None] = {}  # the names of those that ran

    @contextmanager
    def applied(self) -> Iterator[None]:
        def run(kernel: Any, /, *tensors: Tensor, **scalars: object) -> Any:
            text = as_python(kernel.code_string)
            if text is None or scalars or kernel.kwargs_dict:
                raise RuntimeError(f"the kernel {kernel.kernel_name} needs --device cuda")
            self.kernels[kernel.kernel_name] = None
            return eval(text, {"torch": torch})(*tensors)

        with replaced(_JittedFunction, "__call__", run):
            yield
