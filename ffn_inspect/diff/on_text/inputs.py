"""The input that each side would give its FFN for the same residual stream.

AWQ and SmoothQuant move scales between a norm and the matrices after it, so B's FFN must be fed by B's norm.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.detect.config import all_scopes, is_number, model_type_of, part_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import sounds_like_norm
from ffn_inspect.diff.on_text.block import read_values
from ffn_inspect.errors import InspectError

_EMBEDDING = re.compile(r"(embed\w*|wte|shared|token_embd)\.weight\Z")
_EPSILON = re.compile(r"(norm|rms|ln)\w*_eps")
_EMBEDDING_ROWS = 64
_SAME_BASIS = 0.5  # above the error of a 2-bit embedding; a rotated one has 1.4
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

    def __call__(self, call: NormCall) -> Tensor:
        residual, *others = call.args
        output = self._module(residual.float(), *others, **call.kwargs)
        normed: Tensor = output[0] if isinstance(output, tuple) else output
        return normed.flatten(0, -2)


class Norms(Struct, frozen=True):
    path: str  # of the module in the model
    a: Norm
    b: Norm


def require_same_stream(a: Checkpoint, b: Checkpoint) -> None:
    """The embeddings write into the residual stream, so whatever is done to its basis shows in them."""
    ours, theirs = _embeddings(a), _embeddings(b)
    if not ours or not theirs:
        raise InspectError("without the embeddings of both sides, it is not known that they share a residual stream")
    if not any(_have_one_basis(a, one, b, other) for one in ours for other in theirs):
        raise InspectError("B's embeddings are not A's, so its residual stream is rotated or another model's")
    epsilons_a, epsilons_b = set(_epsilons(a)), set(_epsilons(b))
    if epsilons_a and epsilons_b and epsilons_a.isdisjoint(epsilons_b):
        raise InspectError("B's norms have another epsilon than A's")


def _embeddings(checkpoint: Checkpoint) -> list[Weight]:
    """Those with the most rows, which are of tokens and not of positions."""
    tables = [weight for weight in checkpoint.weights if len(weight.shape) == 2 and _EMBEDDING.search(weight.name)]
    most = max((table.shape[0] for table in tables), default=0)
    return [table for table in tables if table.shape[0] == most][:4]


def _have_one_basis(a: Checkpoint, one: Weight, b: Checkpoint, other: Weight) -> bool:
    if one.shape[1] != other.shape[1]:
        return False
    start = min(one.shape[0], other.shape[0]) // 4  # past the reserved tokens, which may be untrained
    rows = slice(start, min(start + _EMBEDDING_ROWS, one.shape[0], other.shape[0]))
    ours, theirs = torch.tensor(open_weight(a, one).values(rows)), torch.tensor(open_weight(b, other).values(rows))
    return _is_within(ours, theirs, _SAME_BASIS)


def _epsilons(checkpoint: Checkpoint) -> Iterator[str]:
    """As text, since GGUF rounds them to float32."""
    for scope in all_scopes(checkpoint.config):
        for key, value in part_of(checkpoint.config, scope).items():
            if _EPSILON.search(key) and is_number(value) and abs(value) < 1:
                yield f"{value:.3g}"


def _is_within(ours: Tensor, theirs: Tensor, error: float) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= error * ours.norm())


def norms_of(
    model: nn.Module, in_memory: LayerFfn, a: Checkpoint, ffn_a: LayerFfn, b: Checkpoint, ffn_b: LayerFfn
) -> Norms | None:
    """`None` if both sides give their FFN the same input."""
    if not (in_memory.input_norm and ffn_a.input_norm and ffn_b.input_norm):
        _require_same_norms(a, ffn_a, b, ffn_b)
        return None
    ours = [read_values(a, weight).flatten() for weight in ffn_a.input_norm]
    theirs = [read_values(b, weight).flatten() for weight in ffn_b.input_norm]
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        raise InspectError("the norms before the two FFNs are of different kinds or sizes")
    path = in_memory.input_norm[0].name.rpartition(".")[0]
    names = [weight.name.rpartition(".")[2] for weight in in_memory.input_norm]
    module = model.get_submodule(path)
    is_same_code = b.format != "gguf" and model_type_of(a.config) == model_type_of(b.config)
    is_mlx = b.quantization is not None and b.quantization.method == "mlx"
    adds_one = (is_mlx or not is_same_code) and _adds_one(module, names, len(ours[0]))
    if adds_one and b.format == "gguf":
        theirs[0] = theirs[0] - 1  # llama.cpp's converter adds it to the weights
    is_equal = all(map(torch.equal, ours, theirs))
    if is_equal and (is_same_code or b.format == "gguf" or not adds_one):
        return None
    if b.format != "gguf" and (adds_one or not is_same_code):
        raise InspectError("it is not known whether B's norm multiplies by its weight or by 1 + weight")
    if len(names) != len(ours):
        raise InspectError("the model's norm has other weights than the checkpoint's")
    return Norms(
        path, Norm(module, dict(zip(names, ours, strict=True))), Norm(module, dict(zip(names, theirs, strict=True)))
    )


def _adds_one(module: nn.Module, names: list[str], size: int) -> bool:
    """Whether it multiplies by 1 + weight, as Gemma's does."""
    zeroed = Norm(module, {name: torch.zeros(size) for name in names})
    ramp = torch.arange(size, device=module.get_parameter(names[0]).device)
    return bool(zeroed(NormCall("", (ramp[None, None],), {})).any())


def _require_same_norms(a: Checkpoint, ffn_a: LayerFfn, b: Checkpoint, ffn_b: LayerFfn) -> None:
    """Where no norm is known to feed the FFN, any of its layer might."""
    ours, theirs = _layer_norms(a, ffn_a), _layer_norms(b, ffn_b)
    is_each_known = all(any(_is_within(one, other, _SAME_NORM) for one in ours) for other in theirs)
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
