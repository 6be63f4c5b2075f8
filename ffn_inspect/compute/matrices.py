"""The float32 matrices of one FFN or one expert, however they are stored."""

from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint, RawWeight
from ffn_inspect.compute.dequantize import dequantize
from ffn_inspect.compute.formulas import split_fused
from ffn_inspect.detect.blocks import Block, Ffn
from ffn_inspect.detect.reading import RawBlock, read_block
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, no_progress


class Matrices(Struct, frozen=True):
    """Each matrix is `[outputs, inputs]`, and may be a strided view. A plain FFN has no gate."""

    gate: Tensor | None
    up: Tensor
    down: Tensor
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def load_matrices(
    checkpoint: Checkpoint,
    ffn: Ffn,
    block: Block,
    expert: int | None = None,
    device: torch.device | str = "cpu",
    progress: Progress = no_progress,
) -> Matrices:
    return to_matrices(read_block(checkpoint, ffn, block, expert, progress), device)


def to_matrices(raw: RawBlock, device: torch.device | str = "cpu") -> Matrices:
    """The second half of `load_matrices`, for bytes that `read_block` read ahead."""
    return arranged(raw, lambda weight: dequantize(weight, device))


def arranged(raw: RawBlock, values_of: Callable[[RawWeight], Tensor]) -> Matrices:
    """The matrices as views of each weight's values."""
    matrices, biases = {}, {}
    for role, projection in raw.block.projections.items():
        inputs, outputs = projection.inputs, projection.outputs
        values = _shaped(values_of(raw.weights[role]), projection.weight.name, inputs * outputs)
        matrices[role] = values.reshape(inputs, outputs).T if projection.transposed else values.reshape(outputs, inputs)
        if bias := raw.biases.get(role):
            biases[role] = _shaped(values_of(bias), bias.weight.name, outputs).flatten()
    if raw.ffn.fused:
        for parts in (matrices, biases):
            if "up" in parts:
                parts["gate"], parts["up"] = split_fused(parts["up"], raw.ffn.fused, dim=0)
    gate = matrices.get("gate")
    return Matrices(gate, matrices["up"], matrices["down"], biases.get("gate"), biases.get("up"), biases.get("down"))


def _shaped(values: Tensor, name: str, elements: int) -> Tensor:
    if values.numel() != elements:
        raise InspectError(f"{name} is {list(values.shape)}, where {elements:,} values were expected")
    return values
