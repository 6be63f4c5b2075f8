"""A dense FFN or a whole mixture as a function, read from its checkpoint one FFN or expert at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.compute.device import is_gpu_fault
from ffn_inspect.compute.extras import load_extras
from ffn_inspect.compute.forward import forward, to_device
from ffn_inspect.compute.mixture import choose, combined, prepared, routed_output, shared_output
from ffn_inspect.compute.routing import Choice, winners_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.neighbours import transformed_by_bias
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.errors import InspectError


class Output(NamedTuple):
    y: Tensor  # [tokens, hidden]
    routed: Tensor | None = None  # the part of it that the routed experts give
    experts: Tensor | None = None  # [tokens, top_k], in rising order


def require_computable(ffn: LayerFfn) -> None:
    for part in (ffn, *ffn.shared):
        for item in part.unexplained:
            raise InspectError(item.text)
        if not part.is_stored or not part.form.is_known:
            raise InspectError("the form is not known" if part.is_stored else "the weights are not there")
        for extra in part.extras:
            if extra.kind in ("after_down", "convolution"):
                raise InspectError(f"it has {extra.text}")
    if ffn.role != "routed_experts":
        return
    mixture = ffn.mixture
    if mixture and mixture.obstacle:
        raise InspectError(mixture.obstacle)
    if mixture and (mixture.routing.network or mixture.routing.by_modality or mixture.routing.scored_shared):
        raise InspectError(f"its routing rule is not supported on text: {mixture.routing.text}")
    if not (mixture and "router" in mixture.weights and mixture.routing.is_known):
        raise InspectError("the router or its rule is not known")


def block_output(checkpoint: Checkpoint, ffn: LayerFfn, x: Tensor, token_ids: Tensor) -> Output:
    try:
        if ffn.mixture:
            return _mixture_output(checkpoint, ffn, ffn.mixture, x, token_ids)
        return Output(_ffn_output(checkpoint, ffn, None, x))
    except RuntimeError as error:
        if is_gpu_fault(error):
            raise
        raise InspectError("the shapes of its weights do not fit together, or do not fit the inputs") from error


def read_values(checkpoint: Checkpoint, weight: Weight, bias_of: Weight | None = None) -> Tensor:
    return torch.from_numpy(open_weight(checkpoint, weight, bias_of=bias_of).stored.whole())


def _ffn_output(checkpoint: Checkpoint, ffn: LayerFfn, expert: int | None, x: Tensor) -> Tensor:
    if doubt := ffn.doubt_about_zero_biases(checkpoint, expert):
        raise InspectError(doubt)
    matrices, _ = to_device(ffn.matrices(checkpoint, expert), x.device)
    extras = load_extras(ffn.extras, lambda weight: read_values(checkpoint, weight).to(x.device))
    return forward(matrices, ffn.form, x, extras)


def _mixture_output(checkpoint: Checkpoint, ffn: LayerFfn, mixture: Mixture, x: Tensor, token_ids: Tensor) -> Output:
    transformed = transformed_by_bias(list(mixture.weights.values()))
    parts = {}
    for role, weight in mixture.weights.items():
        values = read_values(checkpoint, weight, transformed.get(weight.name))
        parts[role] = values.long() if role == "hash_table" else values
    parts = prepared(mixture, parts)
    # On the CPU, as an index that a broken checkpoint puts out of range would abort CUDA for good.
    try:
        choice = choose(mixture, parts, x.cpu(), token_ids.cpu())
    except IndexError as error:
        raise InspectError("the router's weights do not fit its rule") from error
    choice = Choice(choice.experts.to(x.device), choice.weights.to(x.device))
    parts = {role: values.to(x.device) for role, values in parts.items()}
    routed = routed_output(mixture, parts, x, choice, lambda expert, rows: _ffn_output(checkpoint, ffn, expert, rows))
    shared = None
    if ffn.shared:
        outputs = torch.stack([_ffn_output(checkpoint, each, None, x) for each in ffn.shared])
        shared = shared_output(mixture, parts, x, outputs.sum(0))
    return Output(combined(mixture, parts, routed, shared), routed, winners_of(mixture.routing, choice))
