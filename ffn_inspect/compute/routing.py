"""From a router's logits to the chosen experts and their weights."""

import math
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import normalize, pad, softplus

from ffn_inspect.detect.routing.rule import Routing
from ffn_inspect.errors import InspectError
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS


class Choice(NamedTuple):
    experts: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k]; where the number of experts varies, a slot that is not taken has 0

    def by_expert(self) -> "Choice":
        """In the order of the experts' numbers, as routers return them in any order."""
        experts, order = self.experts.long().sort(-1)
        return Choice(experts, self.weights.gather(-1, order))


def route(
    routing: Routing, logits: Tensor, selection_bias: Tensor | None = None, hashed_experts: Tensor | None = None
) -> Choice:
    """`logits` are [tokens, experts]. `hashed_experts` are the hash table's rows for the tokens' ids."""
    if routing.fixed_experts:
        return _with_fixed_experts(routing, logits)
    if not routing.hashed:
        merits = _eligible(routing, _merits(routing, logits, selection_bias))
        experts = merits.topk(_slots(routing, logits)).indices
    elif hashed_experts is None:
        raise InspectError("a hash-routed layer needs the experts of each token id")
    else:
        experts = hashed_experts.long()
    if routing.score == "sparsemixer":
        return _sparsemixer(routing, logits, experts)
    if routing.weighs_bias:
        return weigh(routing, _merits(routing, logits, selection_bias), experts)
    return weigh(routing, scores_of(routing, logits), experts)


def winners_of(routing: Routing, choice: Choice) -> Tensor:
    """[tokens, k]: the chosen experts in rising order, after a -1 for each slot that is not taken."""
    experts = choice.experts.masked_fill(choice.weights == 0, -1) if routing.is_variable else choice.experts
    return experts.sort().values


def scores_of(routing: Routing, logits: Tensor) -> Tensor:
    if routing.score is None:
        raise InspectError("the router's rule is not known")
    logits = _adjusted(routing, logits)
    if routing.score in ("softmax", "sparsemixer"):
        return logits.softmax(-1)
    if routing.score == "softplus":
        return softplus(logits)
    return FIXED_ACTIVATIONS[routing.score.replace("_", "")](logits)


def weigh(routing: Routing, scores: Tensor, experts: Tensor) -> Choice:
    weights = _weighted(routing, scores, experts)
    weights = weights * _factors(routing, scores, weights)
    if routing.skips:
        weights = weights.masked_fill(experts >= scores.shape[-1] - routing.skips, 0)
    return Choice(experts, weights)


def shared_weights(routing: Routing, logits: Tensor, experts: Tensor) -> Tensor:
    """[tokens, shared experts], for a rule that scores those too. `experts` are the winners."""
    scores = scores_of(routing, logits)
    return scores[:, -routing.scored_shared :] * _factors(routing, scores, scores.gather(-1, experts))


def _weighted(routing: Routing, scores: Tensor, experts: Tensor) -> Tensor:
    """The winners' weights before they are renormalised and scaled."""
    weights = scores.gather(-1, experts)
    is_idle = (_leeway(routing, weights) <= 0).any(-1)
    if routing.weighting == "softmax":
        weights = weights.masked_fill(is_idle, -math.inf).softmax(-1)
    elif routing.weighting == "equal":
        weights = torch.ones_like(weights)
    weights = weights.masked_fill(is_idle, 0)
    if routing.weighting == "rms_norm":
        mean_square = weights.square().sum(-1, keepdim=True) / scores.shape[-1]
        return weights * (mean_square + routing.guard + 1e-30).rsqrt()
    return normalize(weights, dim=-1) if routing.weighting == "l2_norm" else weights


def _leeway(routing: Routing, ranked: Tensor) -> Tensor:
    """[tokens, k, 2]: how far each of these scores, the best first, lies within the top-p and the threshold."""
    by_sum, by_size = torch.full_like(ranked, math.inf), torch.full_like(ranked, math.inf)
    if routing.top_p is not None:
        by_sum[:, 1:] = routing.top_p - ranked.cumsum(-1)[:, :-1]
    if routing.threshold is not None:
        first = int(routing.keeps_best)
        by_size[:, first:] = ranked[:, first:] - routing.threshold
    return torch.stack([by_sum, by_size], -1)


def _with_fixed_experts(routing: Routing, logits: Tensor) -> Choice:
    count = routing.fixed_experts
    others = route(_without_fixed_experts(routing), logits[:, :-count])
    fixed = torch.arange(logits.shape[-1] - count, logits.shape[-1], device=logits.device).expand(len(logits), count)
    weights = routing.scale * scores_of(routing, logits[:, -count:])
    return Choice(torch.cat([others.experts, fixed], -1), torch.cat([others.weights, weights], -1))


def _without_fixed_experts(routing: Routing) -> Routing:
    return replace(routing, top_k=routing.top_k and routing.top_k - routing.fixed_experts, fixed_experts=0)


def _factors(routing: Routing, scores: Tensor, weights: Tensor) -> Tensor | float:
    """What each token's scores are multiplied by."""
    if not routing.renormalize:
        return routing.scale
    total = weights.sum(-1, keepdim=True)
    if routing.scored_shared:
        total = total + scores[:, -routing.scored_shared :].sum(-1, keepdim=True)
    return routing.scale / (total + routing.guard + 1e-20)


def margins(routing: Routing, logits: Tensor, selection_bias: Tensor | None = None) -> Tensor:
    """[tokens]: the gap between the last winner and the first loser, expert or group, relative to their size.

    Where it is within rounding error, two right implementations may choose differently.
    """
    if routing.hashed:
        return torch.full_like(logits[:, 0], math.inf)
    if routing.fixed_experts:
        return margins(_without_fixed_experts(routing), logits[:, : -routing.fixed_experts])
    merits = _merits(routing, logits, selection_bias)
    gaps = _gap(_eligible(routing, merits), _slots(routing, logits))
    gaps = gaps.minimum(margins_of_count(routing, logits))
    if routing.score == "sparsemixer":  # an expert at the edge of a winner's window changes its weight
        beyond = _beyond_window(routing, logits, logits.topk(_slots(routing, logits)).indices)
        gaps = gaps.minimum(beyond.abs().flatten(1).amin(-1)) if routing.jitter else gaps
    return gaps.minimum(_gap(_group_merits(routing, merits), routing.groups_kept))


def margins_of_count(routing: Routing, logits: Tensor) -> Tensor:
    """[tokens]: how far the scores are from letting one expert more or one less pass the top-p or the threshold."""
    if not routing.is_variable:
        return torch.full_like(logits[:, 0], math.inf)
    # ReLU gives all losers the score 0, which hides how far they are from winning.
    is_cut_at_zero = routing.score == "relu" and routing.threshold == 0
    scores = _adjusted(routing, logits) if is_cut_at_zero else scores_of(routing, logits)
    return _leeway(routing, scores.topk(_slots(routing, logits)).values).abs().flatten(1).amin(-1)


def _slots(routing: Routing, logits: Tensor) -> int:
    if routing.top_k is None and routing.is_variable:
        return logits.shape[-1]
    if routing.top_k is None:
        raise InspectError("the number of experts per token is not known")
    return routing.top_k


def _adjusted(routing: Routing, logits: Tensor) -> Tensor:
    logits = logits * routing.logit_scale
    return routing.logit_cap * torch.tanh(logits / routing.logit_cap) if routing.logit_cap > 0 else logits


def _merits(routing: Routing, logits: Tensor, selection_bias: Tensor | None) -> Tensor:
    """What the experts are ranked by."""
    merits = _adjusted(routing, logits) if routing.biases_logits else scores_of(routing, logits)
    if routing.selection_bias and selection_bias is not None:
        merits = merits + selection_bias.flatten()
    if routing.scored_shared:  # they do not compete
        merits = pad(merits[:, : -routing.scored_shared], (0, routing.scored_shared), value=-math.inf)
    return merits


def _group_merits(routing: Routing, merits: Tensor) -> Tensor:  # [tokens, groups]
    best = 2 if routing.group_score == "top2_sum" else 1
    return merits.reshape(len(merits), routing.groups, -1).topk(best).values.sum(-1)


def _eligible(routing: Routing, merits: Tensor) -> Tensor:
    if routing.groups_kept >= routing.groups:
        return merits
    kept = _group_merits(routing, merits).topk(routing.groups_kept).indices
    group = torch.arange(merits.shape[-1], device=merits.device) // (merits.shape[-1] // routing.groups)
    is_kept = (group[:, None] == kept[:, None]).any(-1)
    return merits.masked_fill(~is_kept, 0 if routing.zeroes_dropped else -math.inf)


def _gap(merits: Tensor, winners: int) -> Tensor:
    if winners >= merits.shape[-1]:
        return torch.full_like(merits[:, 0], math.inf)
    last, first_loser = merits.topk(winners + 1).values[:, -2:].unbind(-1)
    return ((last - first_loser) / last.abs()).nan_to_num(0, math.inf)


def _sparsemixer(routing: Routing, logits: Tensor, experts: Tensor) -> Choice:
    """Each winner in turn gets its share of a softmax over itself and the remaining logits that are close to it."""
    winners = logits.gather(-1, experts)[..., None]
    is_rival = (logits[:, None] <= winners) & (_beyond_window(routing, logits, experts) <= 0)
    return Choice(experts, routing.scale / (logits[:, None] - winners).exp().masked_fill(~is_rival, 0).sum(-1))


def _beyond_window(routing: Routing, logits: Tensor, experts: Tensor) -> Tensor:  # [tokens, k, experts]
    winners = logits.gather(-1, experts)[..., None]
    return (winners - logits[:, None]) / logits[:, None].abs().maximum(winners) - 2 * routing.jitter
