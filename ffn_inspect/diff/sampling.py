"""Which FFNs and experts to read, when all would be too much."""

import random
from collections.abc import Sequence

from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.pairing import Counterparts, Expert


def shared_members(pair: Counterparts) -> list[Expert]:
    """Those whose values can be set against each other."""
    a, b = pair.a, pair.b
    if not (a.is_stored and b.is_stored):
        return []
    if a.hidden_size != b.hidden_size:
        return []
    return [number for number, is_whole in pair.members_a.items() if is_whole and pair.members_b.get(number)]


def member_size(pair: Counterparts) -> int:
    """The bytes of one FFN or expert, on the side that has more."""
    return max(_matrix_bytes(pair.a) // len(pair.members_a), _matrix_bytes(pair.b) // len(pair.members_b))


def _matrix_bytes(ffn: LayerFfn) -> int:
    return sum(weight.values.nbytes * weight.count for p in ffn.projections.values() for weight in p.matrices)


def choose_members(pairs: Sequence[Counterparts], most_bytes: float | None) -> list[list[Expert]]:
    """For each pair, the members to read. Every token meets the dense and shared FFNs, so they have the first claim."""
    members = [shared_members(pair) for pair in pairs]
    sizes = [member_size(pair) * len(found) if found else 0 for pair, found in zip(pairs, members, strict=True)]
    if most_bytes is None or sum(sizes) <= most_bytes:
        return members
    routed = [at for at, pair in enumerate(pairs) if pair.a.role == "routed_experts" and sizes[at]]
    others = [at for at, pair in enumerate(pairs) if pair.a.role != "routed_experts" and sizes[at]]
    routed_size, other_size = (sum(sizes[at] for at in group) for group in (routed, others))
    allowed = min(other_size, max(most_bytes / 2, most_bytes - routed_size))
    generator = random.Random(0)
    if others:
        kept = set(generator.sample(others, max(1, int(len(others) * allowed / other_size))))
        for at in set(others) - kept:
            members[at] = []
    for at in routed:
        count = max(1, int(len(members[at]) * min(1, (most_bytes - allowed) / routed_size)))
        members[at] = [members[at][index] for index in sorted(generator.sample(range(len(members[at])), count))]
    return members
