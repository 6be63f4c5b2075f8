"""The input that each side would give its FFN for the same residual stream.

AWQ and SmoothQuant move scales between a norm and the matrices after it, so B's FFN must be fed by B's norm.
"""

import math
from copy import deepcopy
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.config import model_type_of
from ffn_inspect.detect.input_norm import norm_kind
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import sounds_like_norm
from ffn_inspect.diff.on_text.block import read_values
from ffn_inspect.diff.pairing import Counterparts
from ffn_inspect.errors import InspectError

_SAME_NORM = 0.01  # above the error of a cast to bfloat16


class NormCall(Struct, frozen=True):
    """The arguments of a norm, of which the first is the residual stream."""

    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Norm:
    """The model's own norm, in float32 and with the weights of one side."""

    def __init__(self, module: nn.Module, values: dict[str, Tensor]) -> None:
        self._module = deepcopy(module).float()
        for name, tensor in values.items():
            parameter = self._module.get_parameter(name)
            parameter.data = tensor.reshape(parameter.shape).to(parameter.device)

    def __call__(self, call: NormCall, rotation: Tensor | None = None) -> Tensor:
        residual, *others = call.args
        stream = residual.float() if rotation is None else residual.float() @ rotation
        output = self._module(stream, *others, **call.kwargs)
        normed: Tensor = output[0] if isinstance(output, tuple) else output
        return normed.flatten(0, -2)


class Norms(Struct, frozen=True):
    path: str  # of the module in the model
    a: Norm
    b: Norm


def is_within(ours: Tensor, theirs: Tensor, error: float) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= error * ours.norm())


def norms_of(
    model: nn.Module, in_memory: LayerFfn, pair: Counterparts, a: Checkpoint, b: Checkpoint, is_rotated: bool
) -> Norms | None:
    """`None` if both sides give their FFN the same input."""
    if not (in_memory.input_norm and pair.a.input_norm and pair.b.input_norm):
        if is_rotated:
            raise InspectError("B's residual stream is rotated, and it is not known which norm feeds the FFN")
        _require_same_norms(a, pair.a, b, pair.b)
        return None
    ours = [read_values(a, weight).flatten() for weight in pair.a.input_norm]
    theirs = [read_values(b, weight).flatten() for weight in pair.b.input_norm]
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        raise InspectError("the norms before the two FFNs differ in size, or only one has a bias")
    theirs[0] = theirs[0] + _offset(pair, a, b, is_equal=torch.equal(ours[0], theirs[0]))
    if all(map(torch.equal, ours, theirs)) and not is_rotated:
        return None
    path = in_memory.input_norm[0].name.rpartition(".")[0]
    names = [weight.name.rpartition(".")[2] for weight in in_memory.input_norm]
    if len(names) != len(ours):
        raise InspectError("the model's norm has other weights than the checkpoint's")
    module = model.get_submodule(path)
    return Norms(path, *(Norm(module, dict(zip(names, side, strict=True))) for side in (ours, theirs)))


def _offset(pair: Counterparts, a: Checkpoint, b: Checkpoint, is_equal: bool) -> int:
    """What makes B's weight mean the same to A's code. Gemma multiplies by 1 + weight, and its GGUF stores that sum."""
    ours, theirs = norm_kind(a, pair.a), norm_kind(b, pair.b)
    if ours.eps and theirs.eps and not math.isclose(ours.eps, theirs.eps, rel_tol=1e-3):
        raise InspectError("B's norm has another epsilon than A's")
    if {ours.centres, theirs.centres} == {True, False}:
        raise InspectError("one side's norm subtracts the mean, and the other's does not")
    if ours.adds_one is not None and theirs.adds_one is not None:
        return theirs.adds_one - ours.adds_one
    if is_equal or (b.format != "gguf" and model_type_of(a.config) == model_type_of(b.config)):
        return 0
    raise InspectError("it is not known whether the norms multiply by their weight or by 1 + weight")


def _require_same_norms(a: Checkpoint, ffn_a: LayerFfn, b: Checkpoint, ffn_b: LayerFfn) -> None:
    """Where no norm is known to feed the FFN, any of its layer might."""
    ours, theirs = _layer_norms(a, ffn_a), _layer_norms(b, ffn_b)
    is_each_known = all(any(is_within(one, other, _SAME_NORM) for one in ours) for other in theirs)
    if len(ours) != len(theirs) or not is_each_known:
        raise InspectError("the layer's norms differ, and it is not known which of them feeds the FFN")


def _layer_norms(checkpoint: Checkpoint, ffn: LayerFfn) -> list[Tensor]:
    layer = f"{ffn.stack}.{ffn.layer}."
    vectors = [weight for weight in checkpoint.weights if weight.shape == (ffn.hidden_size,)]
    return [
        read_values(checkpoint, weight)
        for weight in vectors
        if weight.name.startswith(layer) and sounds_like_norm(weight.name.removeprefix(layer))
    ]
