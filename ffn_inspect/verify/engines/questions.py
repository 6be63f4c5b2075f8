"""The tokens that a function is asked about. It shows only a block's output, so they have to test the router too."""

import torch
from torch import Tensor

from ffn_inspect.compute.mixture import choose, logits_of
from ffn_inspect.compute.probing.mixture_probes import Tokens, decisive
from ffn_inspect.compute.probing.probes import castable
from ffn_inspect.verify.engines.choices import goes_elsewhere, other_choices
from ffn_inspect.verify.judging.router import ROUNDING
from ffn_inspect.verify.loaded_case import LoadedCase

_AIMED_AT_EACH_EXPERT = 4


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
    tests = [(right.experts != right.experts[0]).any(-1)]
    tests += [goes_elsewhere(choice, right) for choice in other_choices(mixture, parts, pool).values()]
    if all_experts:
        tests += [(right.experts == number).any(-1) for number in loaded.expert_numbers]
    # A token counts only in the precisions in which its routing does not hang on rounding.
    steadiness = torch.stack([decisive(mixture, parts, pool.x, rounding) for rounding in ROUNDING.values()]).sum(0)
    asked = torch.arange(len(pool.x)) < len(probes.x)
    for merits in (torch.stack(tests) * steadiness).cpu():
        if merits[asked].max() < merits.max():
            asked[merits.argmax()] = True
    return pool.only(asked.to(loaded.device))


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
