"""The experts and weights that an engine's mistakes in routing would give."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.checkpoint.rearrangements.positions import expert_orders
from ffn_inspect.compute.mixture import Parts, choose, logits_of
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.probes import noise
from ffn_inspect.compute.probing.routing_mistakes import SCALED_TWICE, UNSCALED
from ffn_inspect.compute.routing import Choice
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.verify.judging.router import mistaken_choices

_IGNORED = {"router_bias": "router's bias ignored", "expert_scale": "experts' own scales ignored"}
_RANKS = (2, 4, 8)
_SHAKES = 16


def other_choices(mixture: Mixture, parts: Parts, tokens: Tokens) -> dict[Mistake, Choice]:
    """A wrong routed scale is not among them: it is a factor on the routed branch, and those are fitted."""
    right, routing = choose(mixture, parts, *tokens), mixture.routing
    count = logits_of(mixture, parts, tokens.x).shape[-1] - routing.scored_shared
    found = {mistake.detail: choice for mistake, choice in mistaken_choices(mixture, parts, tokens).items()}
    for role in _IGNORED.keys() & parts.keys():
        found[_IGNORED[role]] = choose(mixture, {name: parts[name] for name in parts if name != role}, *tokens)
    if routing.top_k and not routing.hashed:
        for top_k in {1, 2, routing.top_k - 1, routing.top_k + 1} - {routing.top_k}:
            if routing.fixed_experts < top_k <= count:
                fewer = replace(mixture, routing=replace(routing, top_k=top_k))
                found[f"top {top_k} instead of top {routing.top_k}"] = choose(fewer, parts, *tokens)
    if routing.score not in ("softmax", "sparsemixer") and not routing.renormalize:
        softmax = replace(mixture, routing=replace(routing, score="softmax", renormalize=True))
        found[f"softmax over the chosen experts instead of {routing.score}"] = choose(softmax, parts, *tokens)
    if right.experts.shape[1] > 1:
        evenly = torch.full_like(right.weights, routing.scale / right.experts.shape[1])
        found["experts averaged, not weighted"] = Choice(right.experts, evenly)
        found["experts sorted by number, but not their weights"] = Choice(right.experts.sort().values, right.weights)
    for text, places in expert_orders(count - routing.spare_choices):
        held = torch.from_numpy(np.r_[np.argsort(places), len(places) : count]).to(right.experts.device)
        found[text] = Choice(held[right.experts], right.weights)
    for ranks in (ranks for ranks in _RANKS if count % ranks == 0 and not routing.spare_choices):
        each, of_ranks = count // ranks, f"of {ranks} expert-parallel ranks"
        found[f"only the first {of_ranks} is summed"] = Choice(right.experts, right.weights * (right.experts < each))
        found[f"each {of_ranks} holds the experts of the first"] = Choice(right.experts % each, right.weights)
    return {
        Mistake(Kind.MIXTURE, text): choice for text, choice in found.items() if text not in (SCALED_TWICE, UNSCALED)
    }


def goes_elsewhere(choice: Choice, right: Choice) -> Tensor:
    """[tokens]: whether the experts are other ones."""
    if choice.experts.shape != right.experts.shape:
        return torch.ones_like(right.experts[:, 0], dtype=torch.bool)
    return (choice.by_expert().experts != right.by_expert().experts).any(-1)


def ties(mixture: Mixture, parts: Parts, tokens: Tokens, rounding: float) -> dict[Mistake, Tensor]:
    """Each mistake has its own: the tokens for which this much error in the logits makes it pick other experts."""
    choices, logits = other_choices(mixture, parts, tokens), logits_of(mixture, parts, tokens.x)
    tied = {mistake: torch.zeros_like(logits[:, 0], dtype=torch.bool) for mistake in choices}
    for seed in range(_SHAKES):
        shake = noise(len(logits), logits.shape[1], seed).sign().to(logits.device) * rounding * (1 + logits.abs())
        shaken = other_choices(mixture, {**parts, "router_bias": shake + parts.get("router_bias", 0.0)}, tokens)
        for mistake, choice in choices.items():
            tied[mistake] |= goes_elsewhere(shaken[mistake], choice)
    return tied
