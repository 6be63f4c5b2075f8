"""Find the layers of B that hold another layer of A, and pair them with it before any values are compared.

Layers are matched by the signs of a corner of their matrices, which quantization and rescaling leave alone. Each
corner is read at most twice, so reading is linear in the layers.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.pairing import Counterparts, Pairing, counterparts, members_of
from ffn_inspect.diff.results import REPEATED, Change, Ledger
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.sampling import Sampler

_CHANNELS, _DIMENSIONS = 32, 64
_ALIKE = 0.5  # as a cosine; two bits leave 0.7, and one matrix of three in common gives 0.33
_BEYOND_CHANCE = 6  # standard deviations
_NEARER = 0.25  # of what the namesake lacks to a cosine of 1, so that a near copy within A does not displace it


def follow_moved_layers(pairing: Pairing, a: Inspection, b: Inspection, ledger: Ledger) -> Pairing:
    # The pairing leaves out the tied copies that only one side stores.
    paths_a = {ffn.path for ffn in (*(pair.a for pair in pairing.pairs), *pairing.only_a)}
    paths_b = {ffn.path for ffn in (*(pair.b for pair in pairing.pairs), *pairing.only_b)}
    for pairs in by_key(pairing.pairs, lambda pair: (pair.a.stack, pair.a.mtp)).values():
        ours = [ffn for ffn in a.layer_ffns if ffn.path in paths_a and _is_in_stack(ffn, pairs[0].a)]
        theirs = [ffn for ffn in b.layer_ffns if ffn.path in paths_b and _is_in_stack(ffn, pairs[0].b)]
        is_paired_up = len(pairs) == len(ours) == len(theirs)
        if not ours or not theirs or (is_paired_up and _all_stayed(pairs, a.checkpoint, b.checkpoint)):
            continue
        found = _found_pairs(ours, theirs, a, b)
        if any(pair.is_moved for pair in found):
            pairing = _with_pairs(pairing, found)
    used = {pair.a.path for pair in pairing.pairs if not pair.is_moved}
    for pair in pairing.pairs:
        if pair.is_moved:
            detail = REPEATED if pair.a.path in used else None
            ledger.changes.append(Change(pair.place, "all", "moved", detail=detail, source_layer=pair.a.layer))
            used.add(pair.a.path)
    return pairing


def _is_in_stack(ffn: LayerFfn, member: LayerFfn) -> bool:
    """Schemes number MTP layers in different ways, so those stay as they were paired."""
    return ffn.stack == member.stack and ffn.is_stored and not (ffn.mtp or member.mtp)


def _all_stayed(pairs: Sequence[Counterparts], a: Checkpoint, b: Checkpoint) -> bool:
    """One matrix of each FFN settles the usual case."""
    ours = a.source.map(lambda pair: _signs(a, pair.a, ("up",)), pairs)
    theirs = b.source.map(lambda pair: _signs(b, pair.b, ("up",)), pairs)
    return all(len(one) == len(other) and one @ other > _ALIKE for one, other in zip(ours, theirs, strict=True))


def _signs(checkpoint: Checkpoint, ffn: LayerFfn, roles: tuple[str, ...] = ("gate", "up", "down")) -> Floats:
    """Of unit length, less what all channels have in common. It is empty where there is nothing to go by."""
    nothing = np.empty(0, np.float32)
    whole = [number for number, is_whole in members_of(checkpoint, ffn).items() if is_whole]
    if not (ffn.is_stored and whole):
        return nothing
    sampler = Sampler(ffn.matrices(checkpoint, whole[0]))
    channels, dimensions = np.arange(min(_CHANNELS, sampler.width)), sampler.dimensions(_DIMENSIONS)
    if not (len(channels) and len(dimensions)):
        return nothing
    try:
        corners = np.stack([sampler.vectors(role, channels, dimensions) for role in roles if role in sampler.matrices])
    except InspectError:  # the comparison of values reports it
        return nothing
    signs = np.sign(np.nan_to_num(corners))
    centred: Floats = (signs - signs.mean(axis=1, keepdims=True)).reshape(-1)
    return centred / np.linalg.norm(centred) if centred.any() else nothing


def _found_pairs(ours: list[LayerFfn], theirs: list[LayerFfn], a: Inspection, b: Inspection) -> list[Counterparts]:
    alike_in_a, found = _by_kind(a.checkpoint, ours), []
    for kind, alike in _by_kind(b.checkpoint, theirs).items():
        candidates = alike_in_a.get(kind, {})
        signs_of_a = {layer: signs for layer, (_, signs) in candidates.items()}
        for layer, source in _sources(signs_of_a, {layer: signs for layer, (_, signs) in alike.items()}).items():
            pair = counterparts(a, candidates[source][0], b, alike[layer][0])
            found.append(replace(pair, is_moved=source != layer))
    return found


def _by_kind(checkpoint: Checkpoint, ffns: list[LayerFfn]) -> dict[Hashable, dict[int, tuple[LayerFfn, Floats]]]:
    """Those that could stand for each other, by layer. The second FFN of a layer is only set against second ones."""
    kinds: dict[Hashable, dict[int, tuple[LayerFfn, Floats]]] = {}
    seen: Counter[tuple[int, str]] = Counter()
    for ffn, signs in zip(ffns, checkpoint.source.map(lambda ffn: _signs(checkpoint, ffn), ffns), strict=True):
        seen[ffn.layer, ffn.role] += 1
        if len(signs):
            kinds.setdefault((ffn.role, seen[ffn.layer, ffn.role], len(signs)), {})[ffn.layer] = ffn, signs
    return kinds


def _sources(ours: Mapping[int, Floats], theirs: Mapping[int, Floats]) -> dict[int, int]:
    """For each layer of B that clearly holds a layer of A, that layer."""
    if not ours:
        return {}
    layers, candidates = list(ours), np.stack(list(ours.values()))
    places = {layer: at for at, layer in enumerate(layers)}
    least = max(_ALIKE, _BEYOND_CHANCE / math.sqrt(candidates.shape[1]))
    sources, shift = {}, 0
    for layer, signs in theirs.items():
        cosines = candidates @ signs
        best = int(cosines.argmax())
        if cosines[best] < least:
            continue
        # Where A has equal layers, B more likely goes on as it began than leaps to the first of them.
        is_as_good = _NEARER * (1 - cosines) <= max(1 - cosines[best], 1e-4)
        likely = [each for each in (layer + shift, layer) if each in places and cosines[places[each]] >= least]
        source = next((each for each in likely if is_as_good[places[each]]), layers[best])
        sources[layer], shift = source, source - layer
    return sources


def _with_pairs(pairing: Pairing, found: list[Counterparts]) -> Pairing:
    """What these pairs leave over of A was dropped, and what they leave over of B was added."""
    ours, theirs = {pair.a.path for pair in found}, {pair.b.path for pair in found}
    kept, only_a, only_b = [], list(pairing.only_a), list(pairing.only_b)
    for pair in pairing.pairs:
        if pair.a.path in ours or pair.b.path in theirs:
            only_a.append(pair.a)
            only_b.append(pair.b)
        else:
            kept.append(pair)
    stacks = list(dict.fromkeys(pair.a.stack for pair in pairing.pairs))
    return replace(
        pairing,
        pairs=sorted([*kept, *found], key=lambda pair: (stacks.index(pair.a.stack), pair.place.layer or 0)),
        only_a=[ffn for ffn in only_a if ffn.path not in ours],
        only_b=[ffn for ffn in only_b if ffn.path not in theirs],
    )
