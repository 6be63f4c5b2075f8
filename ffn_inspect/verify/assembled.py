"""FFNs whose stored tensors are not yet the matrices that they multiply by."""

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.forward import Matrices
from ffn_inspect.detect.layer_ffn import Extra, LayerFfn
from ffn_inspect.forms.formulas import split_fused
from ffn_inspect.verify.results import UnconfirmedError


def is_in_matrices(extra: Extra) -> bool:
    """Whether `assembled` accounts for it."""
    return "groups" in extra.values or "rank" in extra.values


def as_one_ffn(ffn: LayerFfn) -> LayerFfn:
    """What to read, where a tensor is not one plain matrix. A stack of shared experts is read as one tall matrix."""
    if any("kernel" in extra.values or "groups" in extra.values for extra in ffn.extras):
        return ffn
    projections = ffn.projections.values()
    is_plain = not any(p.transposed or p.bias or p.weight.per_expert for p in projections)
    if not (ffn.experts and is_plain and ffn.fused in (None, "interleaved")):
        why = ffn.extras[0].text if ffn.extras else "it is a stack of several experts"
        raise UnconfirmedError(f"this FFN cannot be recomputed: {why}")
    tall = {role: replace(p, outputs=p.outputs * ffn.experts) for role, p in ffn.projections.items()}
    return replace(ffn, projections=tall, experts=None)


def assembled(ffn: LayerFfn, matrices: Matrices, tensors: dict[str, Tensor]) -> Matrices:
    """`tensors` are the weights of its extras, by name."""
    if ffn.experts:  # their sum is one wide FFN
        matrices = replace(matrices, down=torch.cat(matrices.down.chunk(ffn.experts), 1))
    for extra in filter(is_in_matrices, ffn.extras):
        if "rank" in extra.values:
            matrices = _with_adapter(ffn, matrices, *(tensors[extra.weights[side].name] for side in "ab"))
        else:
            groups = int(extra.values["groups"])
            matrices = replace(matrices, up=_ungrouped(matrices.up, groups), down=_ungrouped(matrices.down, groups))
    return matrices


def _ungrouped(matrix: Tensor, groups: int) -> Tensor:
    return torch.block_diag(*matrix.chunk(groups))  # type: ignore[no-any-return]


def _with_adapter(ffn: LayerFfn, matrices: Matrices, a: Tensor, b: Tensor) -> Matrices:
    if matrices.gate is None or ffn.fused is None:
        raise UnconfirmedError("its adapter needs gate and up in one matrix")
    of_gate, of_up = split_fused(b, ffn.fused, 0)
    return replace(matrices, gate=matrices.gate + of_gate @ a, up=matrices.up + of_up @ a)
