"""A whole MoE layer from its parts: `combined(routed_output(choose(x)), shared_output(x))`.

`x` is [tokens, hidden]. `parts` has the numbers of `Mixture.weights`, by the same roles.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ffn_inspect.compute.extras import Norm
from ffn_inspect.compute.routing import Choice, route
from ffn_inspect.detect.routing.rule import Mixture

Parts = Mapping[str, Tensor]


def logits_of(mixture: Mixture, parts: Parts, x: Tensor) -> Tensor:
    if "router_scale" in parts:
        x = _norm(mixture, parts["router_scale"])(x) / math.sqrt(x.shape[-1])
    router = parts["router"]
    return linear(x, router if router.shape[1] == x.shape[-1] else router.T, parts.get("router_bias"))


def choose(mixture: Mixture, parts: Parts, x: Tensor, token_ids: Tensor | None = None) -> Choice:
    hashed = hashed_experts(parts, token_ids)
    choice = route(mixture.routing, logits_of(mixture, parts, x), parts.get("selection_bias"), hashed)
    return with_expert_scale(parts, choice)


def hashed_experts(parts: Parts, token_ids: Tensor | None) -> Tensor | None:
    return parts["hash_table"][token_ids] if "hash_table" in parts and token_ids is not None else None


def with_expert_scale(parts: Parts, choice: Choice) -> Choice:
    if "expert_scale" not in parts:
        return choice
    return Choice(choice.experts, choice.weights * parts["expert_scale"][choice.experts])


class Groups(NamedTuple):
    """A row for each choice of an expert by a token, sorted by expert."""

    counts: dict[int, int]  # of each chosen expert's rows
    tokens: Tensor  # [rows]
    inputs: Tensor  # [rows, hidden]


def routed_output(
    mixture: Mixture, parts: Parts, x: Tensor, choice: Choice, expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """`expert(number, inputs)` is called once for each chosen expert, in order, with the tokens that go to it."""

    def one_by_one(groups: Groups) -> Tensor:
        return torch.cat(list(map(expert, groups.counts, groups.inputs.split(list(groups.counts.values())))))

    return routed_in_groups(mixture, parts, x, choice, one_by_one)


def routed_in_groups(
    mixture: Mixture, parts: Parts, x: Tensor, choice: Choice, experts: Callable[[Groups], Tensor]
) -> Tensor:
    """`experts` gives the output of each row."""
    if "latent_down" in parts:
        x = linear(x, parts["latent_down"], parts.get("latent_down_bias"))
    # Sorted by expert once, so that a GPU is waited for once and not for each expert.
    numbers, order = choice.experts.flatten().sort(stable=True)
    counts = Counter(numbers.tolist())
    tokens, weights = order // choice.experts.shape[1], choice.weights.flatten()[order, None].to(x.dtype)
    inputs = weights * x[tokens] if mixture.routing.weighs_input else x[tokens]
    outputs = experts(Groups(counts, tokens, inputs))
    y = torch.zeros_like(x).index_add_(0, tokens, outputs if mixture.routing.weighs_input else weights * outputs)
    if "latent_norm" in parts:
        y = _norm(mixture, parts["latent_norm"])(y)
    return linear(y, parts["latent_up"], parts.get("latent_up_bias")) if "latent_up" in parts else y


def shared_output(mixture: Mixture, parts: Parts, x: Tensor, y: Tensor) -> Tensor:
    """`y` is what the shared experts make of `x`."""
    return torch.sigmoid(linear(x, parts["shared_gate"])) * y if "shared_gate" in parts else y


def combined(mixture: Mixture, parts: Parts, routed: Tensor, shared: Tensor | None) -> Tensor:
    y = routed if shared is None else (routed + shared) * mixture.output_scale
    if "output_bias" in parts:
        y = y + parts["output_bias"]
    return _norm(mixture, parts["output_norm"])(y) if "output_norm" in parts else y


def _norm(mixture: Mixture, weight: Tensor) -> Norm:
    return Norm("rms", mixture.norm_eps, weight)
