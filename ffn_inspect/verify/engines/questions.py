"""The tokens that a function is asked about. It shows only a block's output, so they have to test the router too."""

from collections.abc import Iterator
from itertools import permutations

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.mixture import choose, logits_of
from ffn_inspect.compute.probing.mixture_probes import Tokens, decisive, weight_errors
from ffn_inspect.compute.probing.probes import SCALES, TOKENS, castable
from ffn_inspect.compute.routing import winners_of
from ffn_inspect.verify.engines.choices import goes_elsewhere, other_choices
from ffn_inspect.verify.judging.router import ROUNDING
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.results import TOLERANCES, Precision

_AIMED_AT_EACH_EXPERT = 4
_MOST_UNEVEN = 0.95  # a quantile
_OTHER_LIMITS = (0.9, 0.99, 1.01, 1.1)  # as multiples of the top-p or the threshold


def tokens_to_ask(loaded: LoadedCase, all_experts: bool) -> Tokens:
    """The usual probes and, as they share their experts, a few tokens that go elsewhere.

    Each mistake that can pick other experts does so for one of them. With `all_experts`, each expert gets one too.
    """
    loaded.refuse_test_vectors()
    if not loaded.case.is_routed:
        return loaded.probes
    mixture, parts, probes = loaded.whole(), loaded.parts, loaded.probes
    pool = _joined(probes, loaded.router_probes)
    if all_experts and not mixture.routing.network:  # an MLP has no direction for each expert
        pool = _joined(pool, _aimed(loaded))
    right = choose(mixture, parts, *pool).by_expert()
    winners = winners_of(mixture.routing, right)
    tests = [(winners != winners[0]).any(-1), *_near_a_limit(loaded, pool, winners)]
    tests += [goes_elsewhere(choice, right) for choice in other_choices(mixture, parts, pool).values()]
    # A fault in the routing weights is faint where they are alike.
    unevenness = (right.weights.amax(-1) / right.weights.sum(-1)).nan_to_num()
    tests.append(unevenness >= unevenness.quantile(_MOST_UNEVEN))
    if all_experts:
        tests += [(winners == number).any(-1) for number in loaded.expert_numbers]
    asked = _with_the_steadiest(loaded, pool, len(probes.x), tests)
    with_large = _joined(asked, _more_large_ones(loaded))
    scales = torch.tensor(loaded.mixture_ruler.scales_of(with_large.x), device=loaded.device)
    return _with_the_steadiest(loaded, with_large, len(asked.x), [scales == scales.max()])


def _near_a_limit(loaded: LoadedCase, pool: Tokens, winners: Tensor) -> Iterator[Tensor]:
    """For each slightly other top-p or threshold, the tokens that would meet other experts."""
    mixture = loaded.whole()
    rule = mixture.routing
    for factor in _OTHER_LIMITS if rule.is_variable else ():
        top_p, threshold = (limit and limit * factor for limit in (rule.top_p, rule.threshold))
        other = replace(rule, top_p=top_p, threshold=threshold)
        choice = choose(replace(mixture, routing=other), loaded.parts, *pool)
        yield (winners_of(other, choice) != winners).any(-1)


def _with_the_steadiest(loaded: LoadedCase, pool: Tokens, count: int, tests: list[Tensor]) -> Tokens:
    """The first `count` of the pool and, for each test, a token that meets it in as many precisions as any does."""
    steadiness = torch.stack([is_steady(loaded, pool, precision) for precision in TOLERANCES]).sum(0)
    asked = torch.arange(len(pool.x)) < count
    for merits in (torch.stack(tests) * steadiness).cpu():
        if merits[asked].max() < merits.max():
            asked[merits.argmax()] = True
    return pool.only(asked.to(loaded.device))


def is_steady(loaded: LoadedCase, tokens: Tokens, precision: Precision) -> Tensor:
    """[tokens]: whether rounding leaves a right engine our experts, and nearly our weights."""
    mixture, parts = loaded.whole(), loaded.parts
    errors = weight_errors(mixture, parts, tokens, getattr(torch, precision))
    return decisive(mixture, parts, tokens.x, ROUNDING[precision]) & (errors <= loaded.tolerance(precision) / 2)


def _more_large_ones(loaded: LoadedCase) -> Tokens:
    """Where the router's weights are large, the routing of all the largest probes may hang on rounding.

    The difference of two is as blind to the router as they are, and a small probe leads it to the same experts. If the
    experts are too many for that, an enlarged router probe may do, as its logits lie far apart.
    """
    (x, ids), others = loaded.probes, loaded.router_probes
    largest = x[-(TOKENS // len(SCALES)) :]
    differences = torch.stack([(first - second) / 2**0.5 for first, second in permutations(largest, 2)])
    blind = Tokens(castable(x[0] + differences), None if ids is None else ids[: len(differences)])
    enlarged = others.x * (x[-1].norm() / others.x.norm(dim=-1, keepdim=True))
    return _joined(blind, Tokens(castable(enlarged), others.ids))


def _aimed(loaded: LoadedCase) -> Tokens:
    """For each expert some router probes, changed so as to go to it, as chance misses a trained router's rare ones."""
    mixture, parts, probes = loaded.routable, loaded.parts, loaded.router_probes
    count = len(loaded.expert_numbers)
    targets = torch.arange(count, device=loaded.device).repeat(_AIMED_AT_EACH_EXPERT)
    x = probes.x[torch.arange(len(targets), device=loaded.device) % len(probes.x)]
    if probes.ids is not None:
        table = parts["hash_table"]
        first_ids = torch.stack([(table == number).any(-1).long().argmax() for number in range(count)])
        return Tokens(x, first_ids[targets])
    logits = logits_of(mixture, parts, x)
    lifts = logits.amax(-1) - logits.gather(-1, targets[:, None])[:, 0] + 2
    return Tokens(castable(x + lifts[:, None] * _directions(loaded)[targets]))


def _directions(loaded: LoadedCase) -> Tensor:
    """[experts, hidden]: each raises one expert's logit by 1, and leaves the others as they are."""
    router = loaded.parts["router"].cpu().nan_to_num()
    inverse: Tensor = torch.linalg.pinv(router if router.shape[1] == loaded.width else router.T)
    return inverse.T.to(loaded.device)


def _joined(first: Tokens, second: Tokens) -> Tokens:
    ids = None if first.ids is None or second.ids is None else torch.cat([first.ids, second.ids])
    return Tokens(torch.cat([first.x, second.x]), ids)
