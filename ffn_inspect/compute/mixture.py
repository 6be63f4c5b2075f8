"""A whole MoE layer from its parts: `combined(routed_output(choose(x)), shared_output(x))`.

`x` is [tokens, hidden]. `parts` has the numbers of `Mixture.weights`, by the same roles, as `prepared` gives them.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import linear, normalize, pad

from ffn_inspect.compute.extras import Extras, Norm
from ffn_inspect.compute.routing import Choice, route, shared_weights, winners_of
from ffn_inspect.detect.routing.rule import MATRIX_STEPS, NORM_STEPS, Mixture
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS

Parts = Mapping[str, Tensor]

_IDLE = 2**31  # for a slot that is not taken, so that it sorts after all experts
_WITH_STORED_VALUES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "plus": torch.add,
    "times": torch.mul,
    "times_exp": lambda x, stored: x * stored.exp(),
    "over": torch.div,
}
_ACROSS_CHANNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda x: x.softmax(-1),
    "l2_norm": lambda x: normalize(x, dim=-1),
    "over_sum": lambda x: x / x.sum(-1, keepdim=True),
    "over_std": lambda x: x / x.std(-1, keepdim=True),
}


def prepared(mixture: Mixture, stored: Parts) -> dict[str, Tensor]:
    """`router` becomes the `[outputs, hidden]` matrix that reads the input, and `selection_bias` has a value a logit.

    A router that takes a state from the layer before gets a fixed one, as `carried_state`.
    """
    parts, routing = dict(stored), mixture.routing
    for role in parts.keys() & mixture.turned:
        parts[role] = parts[role].T
    for role in parts.keys() & mixture.bounds:
        parts[role] = parts[role].clamp(*mixture.bounds[role])
    if routing.matrix_roles[0] in parts:
        parts["router"] = parts.pop(routing.matrix_roles[0])
    if mixture.modality and "image_router" in parts:
        is_image = mixture.modality == "image"
        if is_image:
            parts["router"] = parts["image_router"]
        if "selection_bias" in parts:
            parts["selection_bias"] = parts["selection_bias"].flatten().chunk(2)[int(is_image)]
    if mixture.is_router_turned:
        parts["router"] = parts["router"].T
    if routing.scored_shared and "selection_bias" in parts:
        parts["selection_bias"] = pad(parts["selection_bias"].flatten(), (0, routing.scored_shared))
    for position, step in enumerate(routing.network):
        if step == "carried" and (scale := parts.get(f"router_{position}")) is not None:
            parts["carried_state"] = torch.arange(scale.numel(), device=scale.device).sin() / 4
    return parts


def logits_of(mixture: Mixture, parts: Parts, x: Tensor) -> Tensor:
    if mixture.routing.network:
        return _by_network(mixture, parts, x)
    if "router_scale" in parts:
        x = _norm(mixture, parts["router_scale"])(x) / math.sqrt(x.shape[-1])
    router = parts["router"]
    return linear(x, router if router.shape[1] == x.shape[-1] else router.T, parts.get("router_bias"))


def router_input(mixture: Mixture, parts: Parts, x: Tensor) -> Tensor:
    """What the first matrix of a network reads."""
    for position, step in enumerate(mixture.routing.network):
        if step in MATRIX_STEPS:
            break
        x = _after_step(mixture, parts, position, x)
    return x


def _by_network(mixture: Mixture, parts: Parts, x: Tensor) -> Tensor:
    for position in range(len(mixture.routing.network)):
        x = _after_step(mixture, parts, position, x)
    return x + parts["router_bias"] if "router_bias" in parts else x


def _after_step(mixture: Mixture, parts: Parts, position: int, x: Tensor) -> Tensor:
    step, role = mixture.routing.network[position], f"router_{position}"
    bias = parts.get(f"{role}_bias")
    if step in MATRIX_STEPS:
        matrix = parts["router" if role == mixture.routing.matrix_roles[0] else role]
        return linear(x, normalize(matrix, dim=-1) if step == "cosine" else matrix, bias)
    if step in NORM_STEPS:
        normed: Tensor = Norm(step.removesuffix("_norm"), mixture.norm_eps, parts.get(role), bias)(x)
        return normed
    if step == "carried":  # the first layer has no state to carry
        return x + parts[role] * parts["carried_state"] if role in parts else x
    if step in _WITH_STORED_VALUES:
        return _WITH_STORED_VALUES[step](x, parts[role].flatten())
    return _ACROSS_CHANNELS[step](x) if step in _ACROSS_CHANNELS else FIXED_ACTIVATIONS[step](x)


def choose(mixture: Mixture, parts: Parts, x: Tensor, token_ids: Tensor | None = None) -> Choice:
    hashed = hashed_experts(parts, token_ids)
    choice = route(mixture.routing, logits_of(mixture, parts, x), parts.get("selection_bias"), hashed)
    return with_expert_scale(parts, choice)


def hashed_experts(parts: Parts, token_ids: Tensor | None) -> Tensor | None:
    return parts["hash_table"][token_ids] if "hash_table" in parts and token_ids is not None else None


def with_expert_scale(parts: Parts, choice: Choice) -> Choice:
    weights = choice.weights * parts["weight_scale"] if "weight_scale" in parts else choice.weights
    if "expert_scale" in parts:
        weights = weights * parts["expert_scale"][choice.experts]
    return Choice(choice.experts, weights)


def is_stored(mixture: Mixture, number: int) -> bool:
    """Whether this choice of the router is an expert with weights."""
    return 0 <= number < (mixture.experts if mixture.routing.spare_choices else _IDLE)


def experts_to_run(mixture: Mixture, choice: Choice) -> list[int]:
    return [number for number in winners_of(mixture.routing, choice).unique().tolist() if is_stored(mixture, number)]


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
    if "latent_input_norm" in parts:
        x = _norm(mixture, 1 + parts["latent_input_norm"])(x)
    # Sorted by expert once, so that a GPU is waited for once and not for each expert.
    slots = choice.experts.masked_fill(choice.weights == 0, _IDLE) if mixture.routing.is_variable else choice.experts
    numbers, order = slots.flatten().sort(stable=True)
    counts = Counter(number for number in numbers.tolist() if is_stored(mixture, number))
    tokens, weights = order // choice.experts.shape[1], choice.weights.flatten()[order, None].to(x.dtype)
    inputs = weights * x[tokens] if mixture.routing.weighs_input else x[tokens]
    stored = counts.total()
    outputs = experts(Groups(counts, tokens[:stored], inputs[:stored])) if stored else inputs[:0]
    if stored < len(inputs):  # a zero expert returns its input, and a skip or an idle slot has a weight of 0
        outputs = torch.cat([outputs, inputs[stored:]])
    y = torch.zeros_like(x).index_add_(0, tokens, outputs if mixture.routing.weighs_input else weights * outputs)
    if "latent_norm" in parts:
        y = _norm(mixture, parts["latent_norm"])(y)
    return linear(y, parts["latent_up"], parts.get("latent_up_bias")) if "latent_up" in parts else y


def with_shared_weights(mixture: Mixture, parts: Parts, x: Tensor, extras: Extras) -> Extras:
    """The extras of the shared experts for these tokens. As one wide FFN, each has its weight on its part of `h`."""
    if not mixture.routing.scored_shared:
        return extras
    logits = logits_of(mixture, parts, x)
    winners = route(mixture.routing, logits, parts.get("selection_bias")).experts
    weights = shared_weights(mixture.routing, logits, winners) * parts.get("weight_scale", 1.0)

    def weighed(h: Tensor) -> Tensor:
        return h * weights.repeat_interleave(h.shape[-1] // weights.shape[-1], -1)

    return replace(extras, steps=extras.steps | {"hidden": [*extras.steps.get("hidden", ()), weighed]})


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
