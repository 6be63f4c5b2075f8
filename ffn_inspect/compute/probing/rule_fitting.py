"""Put together, step by step, a rule that gives the weights which a black box gave its experts."""

from collections.abc import Iterator
from itertools import product
from typing import get_args

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.routing import margins, route, scores_of
from ffn_inspect.detect.routing.rule import Routing, Score, Weighting

_SCORES: tuple[Score, ...] = ("softmax", "sigmoid", "relu", "softplus", "sqrt_softplus", "tanh", "linear")
_GUARDS = (0.0, 1e-6, 1e-5, 1e-4)
_TIE = 1e-4
_SHARE_EXPLAINED = 0.9  # a weight near zero has a large relative error; the rule is verified afterwards


def with_usual_weights(rule: Routing) -> Routing:
    return replace(rule, top_p=None, threshold=None, keeps_best=False, weighting="score", guard=0.0, fixed_experts=0)


def fit_rule(like: Routing, logits: Tensor, bias: Tensor | None, observed: Tensor, tolerance: float) -> Routing | None:
    """`observed` is [tokens, logits], with 0 for an expert that is not chosen. `like` is preferred where it fits."""
    if observed.shape != logits.shape or not logits.isfinite().all():
        return None
    for scoring in _scorings(like, logits, observed):
        for chooser in _choosers(scoring, like, logits, bias is not None, observed != 0):
            clear = margins(chooser, logits, bias) > _TIE
            ours = _weights(chooser, logits, bias)
            if 2 * clear.sum() < len(clear) or not torch.equal(ours[clear] != 0, observed[clear] != 0):
                continue
            if rule := _with_weights_fitted(chooser, like, logits[clear], bias, observed[clear], tolerance):
                return rule.simplified()
    return None


def _weights(rule: Routing, logits: Tensor, bias: Tensor | None) -> Tensor:
    choice = route(rule, logits, bias)
    return torch.zeros_like(logits).scatter_add(-1, choice.experts, choice.weights)


def _scorings(like: Routing, logits: Tensor, observed: Tensor) -> Iterator[Routing]:
    start = replace(with_usual_weights(like), renormalize=False, scale=1.0, jitter=0.0, top_k=1)
    for logit_scale, score in product(dict.fromkeys((like.logit_scale, 1.0)), _SCORES):
        yield replace(start, score=score, logit_scale=logit_scale)
    # A temperature shows in the ratio of two softmax weights, and in a sigmoid weight itself.
    weights, experts = observed.double().topk(min(2, observed.shape[-1]))
    own = logits.double().gather(-1, experts)
    ratios: dict[Score, Tensor] = {
        "softmax": (weights[:, 0] / weights[:, -1]).log() / (own[:, 0] - own[:, -1]),
        "sigmoid": weights[:, 0].logit() / own[:, 0],
    }
    for score, each in ratios.items():
        if (factor := float(each[each.isfinite()].median())) > 0:
            for digits in (4, 7):
                yield replace(start, score=score, logit_scale=float(f"{factor:.{digits}g}"))


def _choosers(rule: Routing, like: Routing, logits: Tensor, has_bias: bool, is_chosen: Tensor) -> Iterator[Routing]:
    counts, choices = is_chosen.sum(-1), logits.shape[-1]
    most = int(counts.max())
    if not most:
        return
    unbiased = replace(rule, selection_bias=False, groups=1).simplified()
    if counts.min() < most and not rule.spare_logits:
        yield from _by_limits(unbiased, like, scores_of(rule, logits), counts)
    for biased in (True, False) if has_bias else (False,):
        yield replace(rule, top_k=most, selection_bias=biased).simplified()
    yield replace(unbiased, top_k=most)
    fixed = int(is_chosen.all(0).flip(0).cumprod(0).sum())
    if 0 < fixed < min(most, choices):
        yield replace(unbiased, top_k=most, fixed_experts=fixed)


def _by_limits(rule: Routing, like: Routing, scores: Tensor, counts: Tensor) -> Iterator[Routing]:
    """The observed numbers of experts leave a range for the top-p, and one for the threshold."""
    for top_k in dict.fromkeys((None, int(counts.max()))):
        ranked = scores.topk(top_k or scores.shape[-1]).values
        has_won = torch.arange(ranked.shape[-1], device=scores.device) < counts[:, None]
        limited = replace(rule, top_k=top_k)
        for first in (0, 1):
            won, own = has_won[:, first:], ranked[:, first:]
            if (threshold := _between(own[~won], own[won], like.threshold)) is not None:
                yield replace(limited, threshold=threshold, keeps_best=first == 1)
        won, before = has_won[:, 1:], ranked.cumsum(-1)[:, :-1]
        if (top_p := _between(before[won], before[~won], like.top_p)) is not None:
            yield replace(limited, top_p=top_p)


def _between(lower: Tensor, upper: Tensor, preferred: float | None) -> float | None:
    """The number with the fewest digits that parts them."""
    if not lower.numel() or not upper.numel():
        return None
    low, high = float(lower.max()), float(upper.min())
    rounded = [round((low + high) / 2, digits) + 0.0 for digits in range(7)]
    return next((value for value in (preferred, *rounded) if value is not None and low <= value < high), None)


def _with_weights_fitted(
    chooser: Routing, like: Routing, logits: Tensor, bias: Tensor | None, observed: Tensor, tolerance: float
) -> Routing | None:
    is_routed = observed.any(-1)
    logits, observed = logits[is_routed], observed[is_routed]
    weightings: tuple[Weighting, ...] = get_args(Weighting)
    for weighting, renormalize in product(weightings, (False, True)):
        divides = renormalize or weighting == "rms_norm"
        for guard in dict.fromkeys((like.guard, *_GUARDS)) if divides else (0.0,):
            rule = replace(chooser, weighting=weighting, renormalize=renormalize, guard=guard)
            ours = _weights(rule, logits, bias)
            fitted = float((observed.norm(dim=-1) / ours.norm(dim=-1)).median())
            for scale in (like.scale, 1.0, float(f"{fitted:.6g}")):
                errors = (ours * scale - observed).norm(dim=-1) / observed.norm(dim=-1)
                if (errors <= tolerance / 2).float().mean() >= _SHARE_EXPLAINED:
                    return replace(rule, scale=scale)
    return None
