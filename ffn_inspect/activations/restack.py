"""Experts that llm-compressor or mlx-lm saved under names of its own, as the stacks that transformers loads."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from msgspec import Struct

from ffn_inspect.activations.watch import counterpart, ffns_in_memory
from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import SPLIT_EXPERT
from ffn_inspect.forms.fusion import fused_rows


class Stack(Struct, frozen=True):
    """One parameter of the model, which is put together when it is indexed."""

    checkpoint: Checkpoint
    stored: LayerFfn
    in_memory: LayerFfn
    role: str
    advance: Callable[[], None]

    @property
    def name(self) -> str:
        return self.in_memory.projections[self.role].weight.name

    def __getitem__(self, index: Any) -> torch.Tensor:
        self.advance()
        projection, fused = self.in_memory.projections[self.role], self.in_memory.fused
        rows = {self.role: range(projection.outputs)}
        if self.role == "up" and fused:
            rows = fused_rows(fused, projection.outputs // 2)
        stack = torch.empty(self.stored.experts or 0, projection.outputs, projection.inputs)
        for expert, target in enumerate(stack):
            matrices = self.stored.matrices(self.checkpoint, expert)
            for part, own in rows.items():
                target[own.start : own.stop : own.step] = torch.tensor(matrices[part].values())
        return (stack.mT.contiguous() if projection.transposed else stack)[index]


def renamed_experts(inspection: Inspection) -> list[LayerFfn]:
    """The catalog knows the names that transformers loads."""
    routed = [ffn for ffn in inspection.layer_ffns if ffn.mixture and ffn.gate and not ffn.biases]
    return [ffn for ffn in routed if ffn.site is None and SPLIT_EXPERT.fullmatch(ffn.down.weight.name)]


def stacks_for(
    renamed: Iterable[LayerFfn], checkpoint: Checkpoint, hollow_model: Any, advance: Callable[[], None]
) -> Iterator[Stack]:
    in_memory = ffns_in_memory(hollow_model, checkpoint)
    for ffn in renamed:
        target = counterpart(ffn, in_memory)
        if target and target.experts == ffn.experts and len(target.down.weight.shape) == 3:
            yield from (Stack(checkpoint, ffn, target, role, advance) for role in target.projections)
