"""Lists that are named for experts and hold whole networks, whose tensors therefore keep their numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ffn_inspect.formats.tensors import EXPERT

_IN_ATTENTION = re.compile(r"[._](attn|attention)\.[^.]+\.")
_IN_A_LAYER = re.compile(r"(.*?)\.\d+\.(.+)\.[^.]+")

_Matrix = tuple[str, tuple[int, ...]]  # a name and a shape


def networks_among(tensors: Iterable[_Matrix]) -> frozenset[str]:
    """What the names of their members begin with, such as `experts.`. The tensors' names are folded."""
    members: dict[str, list[_Matrix]] = defaultdict(list)
    for name, shape in tensors:
        if len(shape) > 1 and EXPERT in name:
            before, _, within = name.partition(EXPERT)
            members[before].append((within, shape))
    return frozenset(before for before, matrices in members.items() if _is_network(matrices))


def _is_network(matrices: list[_Matrix]) -> bool:
    in_attention = {_IN_ATTENTION.search(name) is not None for name, _ in matrices}
    return in_attention == {True, False} or _repeats_a_layer(matrices)


def _repeats_a_layer(matrices: list[_Matrix]) -> bool:
    """The numbered parts of an FFN in a `Sequential` differ from one another, or have one matrix each."""
    layers: dict[tuple[str, str], set[_Matrix]] = defaultdict(set)
    for name, shape in matrices:
        if place := _IN_A_LAYER.fullmatch(name):
            layers[place[1], name[: place.start(2)]].add((place[2], shape))
    kinds = [(stack, frozenset(held)) for (stack, _), held in layers.items() if len(dict(held)) > 1]
    return len(set(kinds)) < len(kinds)
