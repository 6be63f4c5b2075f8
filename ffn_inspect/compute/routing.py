"""From a router's logits to the chosen experts and their weights."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ffn_inspect.detect.mixture import Routing
from ffn_inspect.errors import InspectError

_SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


class Choice(NamedTuple):
    experts: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]


def route(
    routing: Routing, logits: Tensor, selection_bias: Tensor | None = None, hashed_experts: Tensor | None = None
) -> Choice:
    """`logits` are [tokens, experts]. `hashed_experts` are the hash table's rows for the tokens' ids."""
    scores = scores_of(routing, logits)
    if not routing.hashed:
        experts = _eligible(routing, _merits(routing, logits, selection_bias)).topk(routing.top_k or 0).indices
    elif hashed_experts is None:
        raise InspectError("a hash-routed layer needs the experts of each token id")
    else:
        experts = hashed_experts.long()
    weights = scores.gather(-1, experts)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return Choice(experts, weights * routing.scale)


def margins(routing: Routing, logits: Tensor, selection_bias: Tensor | None = None) -> Tensor:
    """[tokens]: the gap between the last winner and the first loser, expert or group, relative to their size.

    Where it is within rounding error, two right implementations may choose differently.
    """
    if routing.hashed:
        return torch.full_like(logits[:, 0], math.inf)
    merits = _merits(routing, logits, selection_bias)
    of_experts = _gap(_eligible(routing, merits), routing.top_k or 0)
    return of_experts.minimum(_gap(_group_merits(routing, merits), routing.groups_kept))


def scores_of(routing: Routing, logits: Tensor) -> Tensor:
    if routing.score is None or routing.top_k is None:
        raise InspectError("the router's rule is not known")
    return _SCORES[routing.score](logits)


def _merits(routing: Routing, logits: Tensor, selection_bias: Tensor | None) -> Tensor:
    """What the experts are ranked by."""
    scores = scores_of(routing, logits)
    return scores + selection_bias.flatten() if routing.selection_bias and selection_bias is not None else scores


def _group_merits(routing: Routing, merits: Tensor) -> Tensor:  # [tokens, groups]
    best = 2 if routing.group_score == "top2_sum" else 1
    return merits.unflatten(-1, (routing.groups, -1)).topk(best).values.sum(-1)


def _eligible(routing: Routing, merits: Tensor) -> Tensor:
    if routing.groups_kept >= routing.groups:
        return merits
    kept = _group_merits(routing, merits).topk(routing.groups_kept).indices
    group = torch.arange(merits.shape[-1], device=merits.device) // (merits.shape[-1] // routing.groups)
    return merits.masked_fill(~(group[:, None] == kept[:, None]).any(-1), -math.inf)


def _gap(merits: Tensor, winners: int) -> Tensor:
    if winners >= merits.shape[-1]:
        return torch.full_like(merits[:, 0], math.inf)
    last, first_loser = merits.topk(winners + 1).values[:, -2:].unbind(-1)
    return ((last - first_loser) / last.abs()).nan_to_num(0, math.inf)
