"""Follow observed matrices to the tensors that `save_pretrained` writes, by numbering every element."""

import math
from collections.abc import Container
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ffn_inspect.detect.catalog import Fused
from ffn_inspect.detect.names import matrix_name
from ffn_inspect.formats.folding import fold
from tools.census.observe import Observed


@dataclass(frozen=True)
class Placed:
    name: str
    shape: tuple[int, ...]
    transposed: bool
    first_output: int  # where along the output axis the matrix begins
    step: int  # 2 if it is interleaved with another


@dataclass(frozen=True)
class Layout:
    """One FFN as it is stored. Names are as detection has them, with the expert number folded."""

    path: str
    gate: str | None
    up: str
    down: str
    fused: Fused | None
    transposed: tuple[str, ...]
    end_to_end: bool


class Disk:
    def __init__(self, model: nn.Module, resaved: bool = False, stored: Container[str] | None = None) -> None:
        """Of tied tensors, `stored` says which were written."""
        self.first_number: dict[int, int] = {}
        numbered, count = {}, 0
        for name, tensor in model.state_dict().items():
            storage = tensor.untyped_storage().data_ptr()
            if storage not in self.first_number:
                self.first_number[storage] = count
                count += tensor.numel()
            first = self.first_number[storage]
            numbered[name] = torch.arange(first, first + tensor.numel(), dtype=torch.float64).reshape(tensor.shape)
        saved: dict[str, Any] = numbered if resaved else revert_weight_conversion(model, numbered)
        names = sorted(saved, key=lambda name: stored is not None and fold(name) not in stored)
        self.tensors = {name: (t, float(t.min()), float(t.max())) for name in names if (t := saved[name]).numel()}

    def layout(self, seen: Observed) -> Layout:
        gate, up, down = (None if matrix is None else self._place(matrix) for matrix in (seen.gate, seen.up, seen.down))
        assert up and down
        fused: Fused | None = None
        if gate and gate.name == up.name:
            fused = "interleaved" if up.step == 2 else "gate_first" if gate.first_output == 0 else "up_first"
            gate = None
        names = [matrix_name(fold(placed.name)) for placed in (gate, up, down) if placed]
        path = ".".join(commonprefix([name.split(".")[:-1] for name in names]))  # noqa: RUF071 - of words, not letters
        *gate_name, up_name, down_name = (name[len(path) + 1 :] for name in names)
        transposed = ("up",) * up.transposed + ("down",) * down.transposed
        end_to_end = len(down.shape) == 2 and math.prod(down.shape) > seen.down.numel()
        return Layout(path, next(iter(gate_name), None), up_name, down_name, fused, transposed, end_to_end)

    def _place(self, matrix: Tensor) -> Placed:
        """Where a view `[outputs, inputs]` of a parameter is stored."""
        corner = self._number(matrix)
        name, tensor, origin = self._find(corner)
        next_output = (tensor == corner + matrix.stride(0)).nonzero()[0] - origin
        next_input = (tensor == corner + matrix.stride(1)).nonzero()[0] - origin
        output_axis, input_axis = int(next_output.argmax()), int(next_input.argmax())
        return Placed(
            name, tuple(tensor.shape), output_axis > input_axis, int(origin[output_axis]), int(next_output.max())
        )

    def _number(self, view: Tensor) -> int:
        return self.first_number[view.untyped_storage().data_ptr()] + int(view.storage_offset())

    def _find(self, number: int) -> tuple[str, Tensor, Tensor]:
        for name, (tensor, low, high) in self.tensors.items():
            if low <= number <= high and len(found := (tensor == number).nonzero()):
                return name, tensor, found[0]
        raise LookupError("a parameter is not saved")
