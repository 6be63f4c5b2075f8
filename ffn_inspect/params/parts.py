"""Which part of a model a weight serves, and in which tower and layer it lies."""

import re
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal, get_args

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.config import tower_of
from ffn_inspect.detect.inspection import Inspection, Stack
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import NUMBER, pattern_of, sounds_like_mtp, sounds_like_norm, tower_named

Part = Literal[
    "embeddings", "attention", "dense", "routed_experts", "shared_experts", "latent", "routers", "norms", "other"
]
PARTS: tuple[Part, ...] = get_args(Part)
FFN_PARTS: tuple[Part, ...] = ("dense", "routed_experts", "shared_experts", "latent", "routers")

_ATTENTION = re.compile(r"att(n|ention)|[._]att[._]|\.(w?qkv|[qkvo]_proj)\.|#\.wo\.")
_EMBEDDING = re.compile(r"emb(ed|$|[._])|(^|\.)(wte|wpe|shared|lm_head|proj_out)\.|^(head|output)\.|predictions\.dec")
_BRIDGE = re.compile(r"projector|aligner|connector")


class Placed(Struct, frozen=True):
    weight: Weight
    size: int
    pattern: str
    part: Part
    tower: str
    stack: str | None  # what comes before its layer number, if it has one
    layer: int | None
    mtp: bool
    ffn: LayerFfn | None  # the one that it computes


class _Pattern(Struct, frozen=True):
    """What all weights of one pattern share."""

    part: Part
    tower: str
    mtp: bool
    numbers: tuple[int, ...]  # which of its words are numbers


def placed_weights(inspection: Inspection) -> Iterator[Placed]:
    # Experts of one name can differ in shape, and then belong to different records or to none.
    owners = {(weight.name, weight.shape): ffn for ffn in inspection.layer_ffns for weight in ffn.weights}
    serving: dict[str, Part] = {
        weight.name: "latent" if role.startswith("latent") else "routers"
        for mixture in inspection.mixtures
        for role, weight in mixture.weights.items()
    }
    serving |= {weight.name: "routers" for mixture in inspection.mixtures for weight in mixture.strays}
    stacks = {stack.name: stack for stack in inspection.stacks}
    towers = _Towers(inspection)
    patterns: dict[str, _Pattern] = {}
    for weight in inspection.checkpoint.weights:
        pattern = pattern_of(weight.name)
        if pattern not in patterns:
            patterns[pattern] = _read_pattern(weight, pattern, towers.of(pattern))
        usual = patterns[pattern]
        stack_name, layer = _layer(weight.name, usual.numbers, stacks)
        stack = stacks.get(stack_name or "")
        ffn = owners.get((weight.name, weight.shape))
        yield Placed(
            weight=weight,
            size=weight.elements,
            pattern=pattern,
            part=ffn.role if ffn else serving.get(weight.name, usual.part),
            tower=stack.tower if stack else usual.tower,
            stack=stack_name,
            layer=layer,
            mtp=usual.mtp or (stack is not None and layer in stack.mtp_layers),
            ffn=ffn,
        )


def _read_pattern(weight: Weight, pattern: str, tower: str) -> _Pattern:
    numbers = tuple(at for at, word in enumerate(pattern.split(".")) if word == NUMBER)
    return _Pattern(_part_named(pattern.lower(), weight), tower, sounds_like_mtp(pattern), numbers)


def _part_named(pattern: str, weight: Weight) -> Part:
    if len(weight.shape) < 2 and sounds_like_norm(pattern):
        return "norms"
    if weight.per_expert:
        return "routed_experts"
    # Hyper-connections (`hc_attn_fn`) and residual weights are named for the sublayer that they surround.
    if NUMBER in pattern and _ATTENTION.search(pattern) and not any(w in pattern for w in ("hc_", "_hc", "_res_")):
        return "attention"
    return "embeddings" if _EMBEDDING.search(pattern) else "other"


class _Towers:
    """Tells the tower of a weight that lies outside the stacks."""

    def __init__(self, inspection: Inspection) -> None:
        self._present = {stack.tower for stack in inspection.stacks}
        self._main = inspection.stacks[0].tower if self._present else tower_of(inspection.checkpoint.config, (), "")
        self._by_prefix = {p: stack.tower for stack in reversed(inspection.stacks) for p in _prefixes(stack.name)}

    def of(self, pattern: str) -> str:
        """The tower that it names, or that of the stack whose name begins most like its own."""
        if len(self._present) > 1 and _BRIDGE.search(pattern):
            return "other"
        named = tower_named(pattern)
        if named and (named in self._present or not self._present):
            return named
        nearest = [self._by_prefix[prefix] for prefix in _prefixes(pattern) if prefix in self._by_prefix]
        return nearest[-1] if nearest else self._main


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(f"{word}." for word in name.split("."))


def _layer(name: str, numbers: tuple[int, ...], stacks: dict[str, Stack]) -> tuple[str | None, int | None]:
    """The innermost stack that holds the name. Layers without any FFN are known by their first number."""
    if not numbers:
        return None, None
    words = name.split(".")
    for at in reversed(numbers):
        prefix = ".".join(words[:at])
        if prefix in stacks:
            break
    return (None, None) if words[at] == NUMBER else (prefix, int(words[at]))
