"""Stacks of layers that are themselves the experts of a mixture. Their FFNs are dense, and a token meets only some."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ffn_inspect.checkpoint import EXPERT, Weight
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import NUMBER, names_layers, outer_paths, pattern_of, sounds_like_ffn
from ffn_inspect.formats.folding import fold, numbered_members
from ffn_inspect.wording import printable

_ROUTER = re.compile(r"(^|[._])(router|gate|gating)[._]")


def expert_networks(ffns: Iterable[LayerFfn], weights: Sequence[Weight]) -> list[str]:
    """The patterns of the lists that hold them."""
    dense = [ffn for ffn in ffns if ffn.role == "dense"]
    paths = (ffn.path.replace(".expert_", ".") for ffn in dense if "experts" in ffn.path)
    named = [path for path in _lists_around(paths) if fold(f"{path}.0").endswith(EXPERT)]
    return sorted(set(map(pattern_of, (*named, *_lists_beside_a_router({ffn.stack for ffn in dense}, weights)))))


def _lists_around(paths: Iterable[str]) -> dict[str, int]:
    """Those with several members, and how many."""
    members = {(around, member[0]) for path in paths for around, member in numbered_members(path)}
    return {around: count for around, count in Counter(around for around, _ in members).items() if count > 1}


def _lists_beside_a_router(stacks: set[str], weights: Sequence[Weight]) -> Iterator[str]:
    """A router has a row for each member. The stages of a vision model are lists of stacks too, and have none."""
    lists = _lists_around(stacks)
    routers = [weight for weight in weights if len(weight.shape) == 2 and _ROUTER.search(weight.name)] if lists else []
    for path, members in lists.items():
        owner = path[: path.rfind(".") + 1]
        fitting = (router.name for router in routers if router.shape[0] == members)
        if any(name.startswith(owner) and not name.startswith(f"{path}.") for name in fitting):
            yield path


def holders_of_layers(paths: Iterable[str]) -> set[str]:
    """The patterns of the modules within a list, such as stages or networks, that have layers with these FFNs."""
    lists = {pattern.rpartition(NUMBER)[0] for pattern in map(pattern_of, paths)}
    # The members of a `Sequential` that is an FFN's own module are no layers.
    stacks = (path for path in lists if names_layers(path.removesuffix(".").rpartition(".")[2]))
    return {outer for stack in stacks for outer in outer_paths(stack.removesuffix(".")) if NUMBER in outer}


def is_beside_layers(path: str, holders: set[str]) -> bool:
    """Whether it lies in such a module but in none of its layers, as embeddings and heads do, and is called no FFN."""
    if not holders:
        return False
    pattern = f"{pattern_of(path)}."
    holder = max((outer for outer in outer_paths(pattern) if outer in holders), key=len, default=None)
    within = pattern[len(holder or "") :]
    return bool(holder and within) and NUMBER not in within and not sounds_like_ffn(f"{NUMBER}.{within}")


def notes_on_networks(ffns: Iterable[LayerFfn], weights: Sequence[Weight]) -> Iterator[str]:
    for path in expert_networks(ffns, weights):
        yield printable(
            f"the members of {path} are whole networks, so their FFNs are dense; which members run is not described"
        )
