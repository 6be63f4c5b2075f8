"""Tell from a black box's choices and weights which rule it follows, and how that departs from the right one."""

from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.routing import Choice, margins, route, scores_of, weigh
from ffn_inspect.detect.routing.rule import Routing, Score

_SCORES: tuple[Score, ...] = ("softmax", "sigmoid", "sqrt_softplus")
_MOST_GROUPS = 16
_TIE = 1e-5  # a smaller margin is within float32's rounding of the logits

SCALED_TWICE, UNSCALED = "routed scale applied twice", "routed scale left out"


def agrees(expected: Choice, observed: Choice, decisive: Tensor, tolerance: float) -> bool:
    """Whether the `decisive` tokens, of which there must be some, have the same experts and weights."""
    ours, theirs = (Choice(c.experts[decisive], c.weights[decisive]).by_expert() for c in (expected, observed))
    if not decisive.any() or not ours.experts.equal(theirs.experts):
        return False
    errors = (ours.weights - theirs.weights).norm(dim=-1)
    return bool((errors <= tolerance * ours.weights.norm(dim=-1)).all())


def identify_routing(
    like: Routing, logits: Tensor, selection_bias: Tensor | None, observed: Choice, tolerance: float = 1e-5
) -> Routing | None:
    """The rule that makes these choices, if `Routing` has one. Where the tokens fit several, `like` is preferred.

    What is done to the logits is not searched for: it is taken from `like`, as is hashing.
    """
    for chooser in _choosers(like, logits.shape[-1], selection_bias is not None, observed.experts):
        experts = route(chooser, logits, selection_bias, observed.experts).experts
        is_same = (experts.sort().values == observed.experts.sort().values).all(-1)
        if 2 * is_same.sum() < len(is_same):
            continue
        decisive = margins(chooser, logits, selection_bias) > _TIE
        if 2 * decisive.sum() < len(decisive) or not is_same[decisive].all():
            continue
        for renormalize in (like.renormalize, not like.renormalize):
            unscaled = replace(chooser, renormalize=renormalize, scale=1.0)
            weights = route(unscaled, logits, selection_bias, observed.experts).weights
            fitted = float((observed.weights.sum(-1) / weights.sum(-1))[decisive].median())
            for scale in (like.scale, 1.0, float(f"{fitted:.6g}")):
                if agrees(Choice(experts, weights * scale), observed, decisive, tolerance):
                    return replace(unscaled, scale=scale).simplified()
    return None


def _choosers(like: Routing, experts: int, has_bias: bool, chosen: Tensor) -> Iterator[Routing]:
    """Each way to choose that could have made `chosen`, the simpler ones first."""
    like = replace(like, top_k=chosen.shape[-1])
    if like.score:
        yield like
    groupings = [(1, 1)]
    for groups in range(2, min(experts // 2, _MOST_GROUPS) + 1):
        if experts % groups == 0:
            # Experts of dropped groups can win if they rank as 0, so the widest token is only an upper bound.
            touched = 1 + (chosen.sort().values // (experts // groups)).diff().ne(0).sum(-1)
            groupings += [(groups, kept) for kept in range(int(touched.median()), min(int(touched.max()) + 1, groups))]
    biases = [(False, False), (True, False), (True, True)] if has_bias else [(False, False)]
    seen = set()
    for zeroes, (groups, kept), (biased, on_logits), score, group_score in product(
        (False, True), groupings, biases, _SCORES, ("max", "top2_sum")
    ):
        rule = replace(like, score=score, selection_bias=biased, biases_logits=on_logits, zeroes_dropped=zeroes)
        rule = replace(rule, groups=groups, groups_kept=kept, group_score=group_score, jitter=0.0).simplified()
        if rule not in seen:
            seen.add(rule)
            yield rule


def routing_mistakes(
    routing: Routing, logits: Tensor, selection_bias: Tensor | None = None, hashed_experts: Tensor | None = None
) -> dict[str, Choice]:
    """By name, what each mistake that engines have made would give. One that this rule leaves no room for is absent."""
    mistakes = {
        name: route(rule, logits, selection_bias, hashed_experts)
        for name, rule in _mistaken_rules(routing, logits.shape[-1]).items()
    }
    experts = route(routing, logits, selection_bias, hashed_experts).experts
    mistakes["raw logits used as weights"] = weigh(replace(routing, renormalize=False), logits, experts)
    if routing.selection_bias and selection_bias is not None:
        biased = scores_of(routing, logits) + selection_bias.flatten()
        if not routing.weighs_bias:
            mistakes["selection bias used in the weights"] = weigh(routing, biased, experts)
        rounded = selection_bias.bfloat16().to(selection_bias.dtype)
        if not rounded.equal(selection_bias):
            mistakes["selection bias rounded to bfloat16"] = route(routing, logits, rounded)
    return mistakes


def _mistaken_rules(rule: Routing, experts: int) -> dict[str, Routing]:
    changes: dict[str, dict[str, object]] = {
        SCALED_TWICE: {"scale": rule.scale**2},
        UNSCALED: {"scale": 1.0},
        "selection bias ignored": {"selection_bias": False},
        "selection bias added to the logits": {"biases_logits": True},
        "selection bias added to the scores": {"biases_logits": False},
        "selection bias left out of the weights": {"weighs_bias": False},
        "expert groups ignored": {"groups": 1},
        "groups ranked by their best score": {"group_score": "max"},
        "hash table ignored": {"hashed": False},
        "logits not scaled": {"logit_scale": 1.0},
        "logits not capped": {"logit_cap": 0.0},
        "the winners' scores used as they are": {"weighting": "score"},
        "the last experts ranked with the others": {"fixed_experts": 0},
        "the best expert held to the threshold too": {"keeps_best": False},
    }
    if rule.is_variable:
        fixed = {"top_p": None, "threshold": None, "keeps_best": False, "top_k": rule.top_k or experts}
        changes["top-p ignored" if rule.top_p else "threshold ignored"] = dict(fixed)
    if experts >= 2 * rule.groups:
        changes["groups ranked by their two best scores"] = {"group_score": "top2_sum"}
    if rule.score != "sparsemixer":
        changes["weights not renormalised"] = {"renormalize": False}
        changes["weights renormalised"] = {"renormalize": True}
    for score in _SCORES:
        changes[f"{score} scores instead of {rule.score}".replace("_", "-")] = {"score": score}
    rules = {name: replace(rule, **change).simplified() for name, change in changes.items()}
    return {name: other for name, other in rules.items() if other != rule.simplified()}
