"""The mistakes that an engine is suspected of, each with the way of computing that it leads to."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.rivals import rivals_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.verify.engines.choices import goes_elsewhere
from ffn_inspect.verify.engines.factors import left_out
from ffn_inspect.verify.engines.misread import Flaws
from ffn_inspect.verify.engines.mistaken import Flaw, Mistaken, Way, Weighing, usual_weighing
from ffn_inspect.verify.loaded_case import LoadedCase

Ways = dict[Mistake, Way]

_WEIGHINGS = {
    "routing weight applied to the experts' input": Weighing(input=1, output=0, down_bias=0),
    "routing weight applied to the experts' output": Weighing(input=0, output=1, down_bias=1),
    "routing weight applied to both the experts' input and their output": Weighing(input=1, output=1, down_bias=1),
    "routing weight applied twice": Weighing(input=0, output=2, down_bias=2),
    "routing weight left out": Weighing(input=0, output=0, down_bias=0),
}


def rivals(block: Mistaken) -> Ways:
    """Those that a passing engine may hide, so that every run tries them. They need no further reading."""
    loaded = block.loaded

    def flaws_of(ffn: LayerFfn) -> dict[Mistake, Flaw]:
        variants = rivals_of(ffn, loaded.form(ffn))
        return {mistake: Flaw(variant) for mistake, variant in variants.items()}

    ways = _on_each_branch(block, flaws_of) | left_out(block)
    if not loaded.case.is_routed:
        return ways
    if "shared_gate" in loaded.parts and block.field != "routed":
        ways[Mistake(Kind.MIXTURE, "shared experts' gate ignored")] = Way(has_shared_gate=False)
    if block.field == "shared":
        return ways
    for mistake, choice in block.other_choices.items():
        if not goes_elsewhere(choice, block.choice).any():
            ways[mistake] = Way(routing=mistake)
    return ways | dict(_weighings(loaded))


def in_the_weights(block: Mistaken, flaws_of: Callable[[LoadedCase, LayerFfn], Flaws]) -> Ways:
    """These are many or costly, and too gross to go unnoticed, so only a mismatch tries them."""
    return _on_each_branch(block, lambda ffn: dict(flaws_of(block.loaded, ffn)))


def other_experts(block: Mistaken) -> Ways:
    """These cost reading, so they are tried last."""
    if not block.loaded.case.is_routed or block.field == "shared":
        return {}
    elsewhere = [key for key, choice in block.other_choices.items() if goes_elsewhere(choice, block.choice).any()]
    return {replace(mistake, kind=Kind.MISCHOSEN): Way(routing=mistake) for mistake in elsewhere}


def _on_each_branch(block: Mistaken, flaws_of: Callable[[LayerFfn], dict[Mistake, Flaw]]) -> Ways:
    """Each flaw in all the FFNs behind the output and, where those are of two kinds, in either kind alone."""
    ffn = block.loaded.case.ffn
    if not block.loaded.case.is_routed or not ffn.shared or block.field == "routed":
        return {mistake: Way(routed=flaw) for mistake, flaw in flaws_of(ffn).items()}
    shared = flaws_of(ffn.shared[0])
    if block.field == "shared":
        return {mistake: Way(shared=flaw) for mistake, flaw in shared.items()}
    routed, ways = flaws_of(ffn), {}
    for mistake in routed | shared:
        if mistake in routed and mistake in shared:
            ways[mistake] = Way(routed=routed[mistake], shared=shared[mistake])
        if mistake in routed:
            ways[replace(mistake, branch="routed")] = Way(routed=routed[mistake])
        if mistake in shared:
            ways[replace(mistake, branch="shared")] = Way(shared=shared[mistake])
    return ways


def _weighings(loaded: LoadedCase) -> Iterator[tuple[Mistake, Way]]:
    usual = usual_weighing(loaded.whole().routing.weighs_input)
    weighings = dict(_WEIGHINGS)
    if loaded.case.ffn.down.bias and usual.down_bias:
        weighings["down bias added without its routing weight"] = replace(usual, down_bias=0)
    for text, weighing in weighings.items():
        if weighing != usual:
            yield Mistake(Kind.MIXTURE, text), Way(weighing=weighing)
