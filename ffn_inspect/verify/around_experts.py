"""The tensors that a mixture's module holds beside its FFNs, whether or not their roles are known."""

import torch
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.formats.tensors import EXPERT
from ffn_inspect.verify.plan import Case
from ffn_inspect.verify.results import UnconfirmedError, or_unconfirmed

_MOST_WEIGHTS = 200_000_000


def weights_around_experts(checkpoint: Checkpoint, case: Case, mixture: Mixture) -> list[Weight]:
    """The router goes first, if it is known. It raises unless all that is unexplained is among them."""
    named = [mixture.weights[role] for role in mixture.routing.matrix_roles if role in mixture.weights]
    named += mixture.weights.values()
    for item in case.unexplained:
        if item.kind != "tensor" or item.weight is None or _is_within_an_ffn(checkpoint, case, item.weight):
            raise UnconfirmedError(item.text)
        named.append(item.weight)
    of_ffns = {weight.name for ffn in case.ffns for weight in (*ffn.weights, *ffn.zero_biases, *ffn.input_norm)}
    layer, words = f"{case.ffn.stack}.{case.ffn.layer}.", case.ffn.module.split(".")
    others = [weight for weight in checkpoint.weights if weight.name.startswith(layer) and weight.name not in of_ffns]
    # The innermost module that holds them. The layer itself holds attention too, so it adds nothing.
    for length in range(len(words), 0, -1):
        inside = [weight for weight in others if weight.name.startswith(f"{layer}{'.'.join(words[:length])}.")]
        if inside and all(weight in inside for weight in named):
            named += inside
            break
    weights = list(dict.fromkeys(named))
    if not weights or sum(weight.elements for weight in weights) > _MOST_WEIGHTS:
        raise UnconfirmedError("what lies beside the experts is no router")
    return sorted(weights, key=lambda weight: weight.per_expert)


def _is_within_an_ffn(checkpoint: Checkpoint, case: Case, weight: Weight) -> bool:
    """A list of experts may have further members that are no FFNs, such as constant experts."""
    if weight.per_expert:
        return not set(checkpoint.expert_ids(weight)).isdisjoint(case.ffn.down.expert_numbers(checkpoint))
    return any(weight.name.startswith(f"{ffn.path}.") for ffn in case.ffns if not case.ffn.path.startswith(ffn.path))


def tensors_of(checkpoint: Checkpoint, weights: list[Weight], device: torch.device) -> dict[str, Tensor]:
    """Under their stored names."""
    tensors = {}
    with or_unconfirmed():
        for weight in weights:
            for expert in checkpoint.expert_ids(weight) if weight.per_expert else [None]:
                values = open_weight(checkpoint, weight, expert=expert).stored.whole()
                tensors[weight.name.replace(EXPERT, str(expert))] = torch.from_numpy(values).to(device)
    return tensors
