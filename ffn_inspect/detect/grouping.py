"""Gather blocks into the entries and stacks that a reader sees."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.blocks import Ffn, Stack
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.detect.names import is_unnumbered_ffn, pattern_of, sounds_like_ffn
from ffn_inspect.detect.stored import Neighbours
from ffn_inspect.groups import by_key

_TOWER_ORDER = ("text", "vision", "audio", "other")
_ROLE_ORDER = ("dense", "routed_experts", "shared_experts")
# Found within FFN modules, and not a sign that a matrix went unrecognised.
_HARMLESS = re.compile(r"norm|(^|[._])(ln|bn)($|[._\d])|conv|(^|\.)(gate|router|wg)\.|hyper_conn|\.hc_|_hc\.|_mix_")


def merged(ffns: Iterable[Ffn]) -> tuple[Ffn, ...]:
    """One entry for each set of layers that share everything else, in the order in which a token meets them."""
    groups = by_key(ffns, lambda ffn: replace(ffn, layers=(), blocks=()))
    entries = [
        replace(
            common,
            layers=tuple(sorted(layer for ffn in members for layer in ffn.layers)),
            blocks=tuple(sorted((block for ffn in members for block in ffn.blocks), key=lambda block: block.layer)),
        )
        for common, members in groups.items()
    ]
    return tuple(sorted(entries, key=_reading_order))


def _reading_order(ffn: Ffn) -> tuple[object, ...]:
    stack = [word.zfill(9) if word.isdecimal() else word for word in ffn.stack.replace("encoder", "!").split(".")]
    return _TOWER_ORDER.index(ffn.tower), ffn.mtp, stack, ffn.layers[:1], _ROLE_ORDER.index(ffn.role), ffn.module


def with_lone_shared_as_dense(ffns: Sequence[Ffn]) -> list[Ffn]:
    """Granite's hybrids call their FFN `shared_mlp` even where there are no experts to share a layer with."""
    routed = {ffn.stack for ffn in ffns if ffn.role == "routed_experts"}
    return [
        replace(ffn, role="dense") if ffn.module.endswith("shared_mlp") and ffn.stack not in routed else ffn
        for ffn in ffns
    ]


def stacks_of(ffns: Sequence[Ffn], neighbours: Neighbours) -> tuple[Stack, ...]:
    stacks = []
    for name, members in by_key(ffns, lambda ffn: ffn.stack).items():
        words = {weight.name[len(name) + 1 :].partition(".")[0] for weight in neighbours.under(name)}
        layers = {int(word) for word in words if word.isdecimal() and len(word) < 10}
        layers.update(layer for ffn in members for layer in ffn.layers)
        mtp_layers = {layer for ffn in members if ffn.mtp for layer in ffn.layers}
        stacks.append(Stack(name, members[0].tower, tuple(sorted(layers)), tuple(sorted(mtp_layers))))
    return tuple(stacks)


def unrecognised(weights: Sequence[Weight], ffns: Sequence[Ffn], mixtures: Sequence[Mixture]) -> tuple[Weight, ...]:
    """Matrices that are named like part of an FFN, or like a projection of another layer's, but belong to none."""
    blocks = [block for ffn in ffns for block in ffn.blocks]
    claimed = {id(weight) for block in blocks for weight in block.weights}
    claimed |= {id(weight) for mixture in mixtures for weight in mixture.weights.values()}
    siblings = {pattern_of(p.weight.name) for ffn in ffns for b in ffn.blocks[:1] for p in b.projections.values()}
    left = []
    for weight in weights:
        if id(weight) not in claimed and (len(weight.shape) > 1 or weight.shape == (0,)):
            pattern = pattern_of(weight.name)
            module = pattern.removesuffix(".weight").rpartition(".")[0]
            # Beside real FFNs, one without a layer number is a projector or a head.
            is_named_so = sounds_like_ffn(module) or (not ffns and is_unnumbered_ffn(module))
            if pattern in siblings or (is_named_so and not _HARMLESS.search(pattern.split("#", 1)[-1])):
                left.append(weight)
    return tuple(left)
