"""Probes for a mixture: many for the router, which is cheap, and a few that all go to the same experts.

They are made on the CPU from parts on the CPU, as another device's rounding would pick other tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ffn_inspect.compute.mixture import Parts, choose, hashed_experts, logits_of, router_input
from ffn_inspect.compute.probing.probes import TOKENS, Ruler, castable, gain_of, noise
from ffn_inspect.compute.probing.summing import logit_error
from ffn_inspect.compute.routing import margins, margins_of_count, route, winners_of
from ffn_inspect.detect.routing.rule import Mixture

ROUTER_TOKENS = 256
_CANDIDATES = 1024
_LOGIT_SCALES = (0.5, 2.0)  # standard deviations; beyond these, scores either tie or saturate
_SHAKES = 8
_CLEAR_OF_A_LIMIT = 2e-4


class Tokens(NamedTuple):
    x: Tensor  # [tokens, hidden]
    ids: Tensor | None = None  # [tokens], where a hash table picks the experts

    def only(self, kept: Tensor) -> "Tokens":
        return Tokens(self.x[kept], None if self.ids is None else self.ids[kept])

    def to(self, device: torch.device | str) -> "Tokens":
        return Tokens(self.x.to(device), None if self.ids is None else self.ids.to(device))


def router_probes(mixture: Mixture, parts: Parts, width: int) -> Tokens:
    """Tokens that go all over the experts, and are as far from a tie as chance allows."""
    sizes = torch.linspace(*_LOGIT_SCALES, ROUTER_TOKENS) / gain_of(_router(parts, width))
    x = castable(noise(_CANDIDATES, width, seed=1) * sizes.repeat(_CANDIDATES // ROUTER_TOKENS)[:, None])
    # The best of each size, or the largest would win.
    best = _margins(mixture, parts, x).reshape(-1, ROUTER_TOKENS).argmax(0)
    if mixture.routing.is_variable:  # only tokens close to a limit show where it lies
        gaps = margins_of_count(mixture.routing, logits_of(mixture, parts, x))
        best[::2] = gaps.masked_fill(gaps < _CLEAR_OF_A_LIMIT, torch.inf).reshape(-1, ROUTER_TOKENS).argmin(0)[::2]
    x = x[best * ROUTER_TOKENS + torch.arange(ROUTER_TOKENS)]
    if not mixture.routing.hashed:
        return Tokens(x)
    return Tokens(x, torch.linspace(0, len(parts["hash_table"]) - 1, ROUTER_TOKENS).long())


def steadiest(mixture: Mixture, parts: Parts, tokens: Tokens) -> Tokens:
    """The one token, of those with moderate logits, that is furthest from a tie."""
    x = tokens.x[: len(tokens.x) // 2]
    gaps = _margins(mixture, parts, x)
    if mixture.routing.spare_choices:  # it should reach a stored expert, and if possible a zero expert too
        is_spare = choose(mixture, parts, x).experts >= mixture.experts
        gaps = gaps.clamp(max=0.5) + 2 * ~is_spare.all(-1) + is_spare.any(-1)
    elif mixture.routing.is_variable:  # it should reach two experts, as the sum of fewer shows little
        gaps = gaps.clamp(max=0.5) + (choose(mixture, parts, x).weights != 0).sum(-1).clamp(max=2)
    return tokens.only(gaps.argmax()[None])


def probes_routed_like(mixture: Mixture, parts: Parts, seed: Tokens, ruler: Ruler) -> Tokens:
    """Tokens at every scale that go to the experts of `seed`, so that few experts have to be read.

    They differ from it almost only in directions to which the router is blind.
    """
    width = seed.x.shape[1]
    router = _router(parts, width)
    # An engine may round the router's weights. Large probes must not make much of that.
    residues = [router - router.to(dtype).float() for dtype in (torch.bfloat16, torch.float16)]
    rows = torch.cat([router, *(residue for residue in residues if residue.any())])
    seen = torch.linalg.qr((rows if len(rows) < width else router)[: width - 1].T.nan_to_num()).Q
    free = noise(TOKENS, width, seed=2)
    free = ruler.spread(free - free @ seen @ seen.T)
    jitter = 1 + 0.02 * noise(TOKENS, 1, seed=3)
    x = castable(free + jitter * (seed.x @ seen @ seen.T))
    return Tokens(x, None if seed.ids is None else seed.ids.repeat(TOKENS))


def decisive(mixture: Mixture, parts: Parts, x: Tensor, rounding: float) -> Tensor:
    """[tokens]: whether the choice of experts survives this much relative error in the logits, and any summing."""
    routing, logits, bias = mixture.routing, logits_of(mixture, parts, x), parts.get("selection_bias")
    holds = logits.isfinite().all(-1) & (margins(routing, logits, bias) > 1e-5)
    if routing.hashed:
        return holds
    chosen = winners_of(routing, route(routing, logits, bias))
    is_winner = (chosen[..., None] == torch.arange(logits.shape[-1], device=logits.device)).any(1)
    against_the_winners = torch.where(is_winner, -1.0, 1.0)
    doubt = rounding * (1 + logits.abs()) + _summing_doubt(mixture, parts, x, logits)
    for signs in (against_the_winners, *_random_signs(logits)):
        shaken = logits + signs * doubt
        holds &= (winners_of(routing, route(routing, shaken, bias)) == chosen).all(-1)
    return holds


def weight_errors(mixture: Mixture, parts: Parts, tokens: Tokens, dtype: torch.dtype) -> Tensor:
    """[tokens]: the relative error of the experts' weights if the router and its logits are rounded to `dtype`.

    Each expert has its own place among the weights, so that choosing another one is an error too.
    """
    hashed = hashed_experts(parts, tokens.ids)

    def weights(logits: Tensor) -> Tensor:
        choice = route(mixture.routing, logits, parts.get("selection_bias"), hashed)
        return torch.zeros_like(logits).scatter_add(-1, choice.experts, choice.weights)

    exact = weights(logits_of(mixture, parts, tokens.x))
    coarse = logits_of(mixture, {**parts, "router": parts["router"].to(dtype).float()}, tokens.x)
    errors = [(weights(logits) - exact).norm(dim=-1) for logits in (coarse, coarse.to(dtype).float())]
    return torch.div(torch.maximum(*errors), exact.norm(dim=-1))


def routing_errors(mixture: Mixture, parts: Parts, tokens: Tokens) -> list[float]:
    """For each token, the relative error of the experts' weights that the order of summing the logits may cause."""
    logits, hashed = logits_of(mixture, parts, tokens.x), hashed_experts(parts, tokens.ids)

    def weights(logits: Tensor) -> Tensor:
        return route(mixture.routing, logits, parts.get("selection_bias"), hashed).by_expert().weights

    exact, doubt = weights(logits), _summing_doubt(mixture, parts, tokens.x, logits)
    errors = [(weights(logits + signs * doubt) - exact).norm(dim=-1) for signs in _random_signs(logits)]
    return torch.div(torch.stack(errors).amax(0), exact.norm(dim=-1)).nan_to_num().tolist()


def _summing_doubt(mixture: Mixture, parts: Parts, x: Tensor, logits: Tensor) -> Tensor:
    """[tokens, experts]. A large probe's logits are small only because large terms cancel, so the terms count too."""
    width = x.shape[1]
    sizes = router_input(mixture, parts, x).square().mean(-1, keepdim=True).sqrt()
    if "router_scale" in parts:  # its input is normalised
        sizes = torch.full_like(sizes, width**-0.5)
    # On their way, partial sums are about half as large as the terms' norm or the result.
    doubt = logit_error(width) * torch.hypot(logits, gain_of(_router(parts, width)) * sizes) / 2
    if not mixture.routing.network:
        return doubt
    # Later steps may magnify the error, which a run in float64 shows.
    exact = logits_of(mixture, {role: values.double() for role, values in parts.items()}, x.double())
    return doubt.maximum(2 * (logits - exact).abs().amax(-1, keepdim=True).to(doubt.dtype))


def _random_signs(logits: Tensor) -> list[Tensor]:
    return [noise(len(logits), logits.shape[1], seed).sign().to(logits.device) for seed in range(_SHAKES)]


def _router(parts: Parts, width: int) -> Tensor:
    router = parts["router"] if parts["router"].shape[1] == width else parts["router"].T
    return router * parts["router_scale"] if "router_scale" in parts else router


def _margins(mixture: Mixture, parts: Parts, x: Tensor) -> Tensor:
    return margins(mixture.routing, logits_of(mixture, parts, x), parts.get("selection_bias"))
