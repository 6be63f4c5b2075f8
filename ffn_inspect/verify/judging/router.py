"""Set a router's choices and weights against ours."""

import math
from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.mixture import Parts, choose, experts_to_run, hashed_experts, logits_of, with_expert_scale
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.mixture_probes import Tokens, decisive, routing_errors
from ffn_inspect.compute.probing.routing_mistakes import identify_routing, routing_mistakes
from ffn_inspect.compute.probing.rule_fitting import fit_rule, with_usual_weights
from ffn_inspect.compute.probing.summing import logit_error
from ffn_inspect.compute.routing import Choice
from ffn_inspect.detect.routing.rule import UNUSED, Mixture, Routing
from ffn_inspect.verify.judging.outputs import MOST_EXCUSED, weigh_rivals
from ffn_inspect.verify.results import TOLERANCES, Precision, Verdict, unconfirmed

# How far each precision may move a logit, relative to its size.
ROUNDING: dict[Precision, float] = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
ALL_TIED = "the router's scores tie, or are not finite, for every token"
_ORDINARY_LOGIT = 3.0
_SHARE_EXPLAINED = 0.9  # a mistaken rule has ties of its own, so it need not explain every token


def judge_router(
    mixture: Mixture, parts: Parts, tokens: Tokens, observed: Tensor, precision: Precision = "float32"
) -> Verdict:
    """`observed` is [tokens, experts]: each expert's weight, 0 unless it was chosen."""
    kept = decisive(mixture, parts, tokens.x, ROUNDING[precision])
    if not kept.any():
        return unconfirmed(ALL_TIED)
    tokens, observed = tokens.only(kept), observed[kept]
    tolerance = max(TOLERANCES[precision], _ORDINARY_LOGIT * logit_error(tokens.x.shape[1]))
    ours = choose(mixture, parts, *tokens)
    if not ours.weights.isfinite().all():
        return unconfirmed("the recomputed weights are not finite")
    # A logit's absolute error, which grows with its size, becomes a weight's relative error.
    slack = (logits_of(mixture, parts, tokens.x).abs().amax(-1) / _ORDINARY_LOGIT).clamp(min=1)
    rule = mixture.routing
    if rule.network or rule.logit_scale != 1 or not rule.has_usual_weights:  # these can magnify it further
        unavoidable = torch.tensor(routing_errors(mixture, parts, tokens), device=slack.device)
        slack = slack.maximum(unavoidable.clamp(max=MOST_EXCUSED) / tolerance)
    errors = _errors(ours, observed, slack)
    distances = {}
    for mistake, choice in mistaken_choices(mixture, parts, tokens).items():
        found = _errors(choice, observed, slack)
        if errors.max() <= tolerance:
            distances[mistake] = float(found.max())
        elif found[errors > tolerance].median() <= tolerance:  # where few tokens are wrong, it must explain those too
            distances[mistake] = float(found.quantile(_SHARE_EXPLAINED, interpolation="higher"))
    verdict = Verdict(
        status="verified",
        tolerance=tolerance,
        errors={1.0: float(errors.max())},
        experts=tuple(experts_to_run(mixture, ours)),
        notes=tuple(untried(mixture, ours)),
    )
    verdict = weigh_rivals(verdict, float(errors.max()), distances)
    if verdict.status == "unconfirmed" and any(rival.refuted for rival in verdict.rivals):
        return replace(verdict, status="verified", reason=None)  # many mistakes need a part that this router lacks
    if verdict.status != "mismatch":
        return verdict
    elsewhere = int(((spread(ours, observed.shape[1]) != 0) != (observed != 0)).any(-1).sum())
    reason = f"{elsewhere} of {len(errors)} tokens go to other experts" if elsewhere else "the weights differ"
    cause = verdict.cause
    if not cause and (other := rule_behind(mixture, parts, tokens, observed, tolerance)):
        cause = Mistake(Kind.OTHER_RULE, other.text)
    if elsewhere and not cause:
        cause = Mistake(Kind.OTHER_EXPERTS)
    return replace(verdict, reason=reason, cause=cause)


def untried(mixture: Mixture, choice: Choice) -> Iterator[str]:
    if mixture.routing.spare_choices and not (choice.experts >= mixture.experts).any():
        yield f"not covered: {'skipping' if mixture.routing.skips else 'the zero experts'}, which no probe chose"
    if unused := [role.removeprefix(UNUSED) for role in mixture.weights if role.startswith(UNUSED)]:
        yield f"the code computes the mixture's output without {', '.join(unused)}"


def mistaken_choices(mixture: Mixture, parts: Parts, tokens: Tokens) -> dict[Mistake, Choice]:
    hashed = hashed_experts(parts, tokens.ids)
    logits = logits_of(mixture, parts, tokens.x)
    mistakes = routing_mistakes(mixture.routing, logits, parts.get("selection_bias"), hashed)
    return {Mistake(Kind.MIXTURE, name): with_expert_scale(parts, choice) for name, choice in mistakes.items()}


def spread(choice: Choice, experts: int) -> Tensor:
    """[tokens, experts]"""
    weights = choice.weights.float()
    return weights.new_zeros(len(weights), experts).scatter_add(-1, choice.experts.long(), weights)


def _errors(choice: Choice, observed: Tensor, slack: Tensor) -> Tensor:
    """[tokens]: relative error of the weights. Another expert counts as at least 1, however little it weighs."""
    expected = spread(choice, observed.shape[1])
    errors = ((observed - expected).norm(dim=-1) / expected.norm(dim=-1) / slack).nan_to_num(math.inf, math.inf)
    errors = errors.masked_fill((observed == expected).all(-1), 0)  # both may skip the token
    return torch.where(((expected != 0) != (observed != 0)).any(-1), errors.clamp(min=1), errors)


def rule_behind(mixture: Mixture, parts: Parts, tokens: Tokens, observed: Tensor, tolerance: float) -> Routing | None:
    """Another rule than the mixture's that gives these weights."""
    top_k = int((observed != 0).sum(-1).max())
    if not top_k or not observed.isfinite().all():
        return None
    experts = observed.abs().topk(top_k).indices
    logits, choice = logits_of(mixture, parts, tokens.x), Choice(experts, observed.gather(-1, experts))
    bias = parts.get("selection_bias")
    is_fixed = bool(((observed != 0).sum(-1) == top_k).float().mean() > 0.5)
    like = with_usual_weights(mixture.routing)
    rule = identify_routing(like, logits, bias, choice, tolerance) if is_fixed else None
    if rule is None and not mixture.routing.hashed:
        rule = fit_rule(mixture.routing, logits, bias, observed / parts.get("expert_scale", 1.0), tolerance)
    return None if rule == mixture.routing.simplified() else rule
