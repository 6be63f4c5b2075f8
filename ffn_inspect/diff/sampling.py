"""Which FFNs and experts to read, when all would be too much."""

import random
from collections.abc import Sequence

from ffn_inspect.diff.pairing import Expert, Pair, Side


def shared_members(pair: Pair) -> list[Expert]:
    """Those whose values can be set against each other."""
    a, b = pair.a, pair.b
    if not a.block or not b.block or (a.block.down.inputs, a.block.down.outputs) != _sides(b):
        return []
    return [number for number, whole in a.experts.items() if whole and b.experts.get(number)]


def _sides(side: Side) -> tuple[int | None, int | None]:
    return side.ffn.intermediate_size, side.ffn.hidden_size


def member_size(pair: Pair) -> int:
    """The bytes of one FFN or expert, on the side that has more."""
    return max(
        sum(w.values.nbytes * w.count for p in side.block.projections.values() for w in p.matrices) // len(side.experts)
        for side in (pair.a, pair.b)
        if side.block
    )


def choose_members(pairs: Sequence[Pair], most_bytes: float | None) -> list[list[Expert]]:
    """For each pair, the members to read. Every token meets the dense and shared FFNs, so they have the first claim."""
    members = [shared_members(pair) for pair in pairs]
    sizes = [member_size(pair) * len(found) if found else 0 for pair, found in zip(pairs, members, strict=True)]
    if most_bytes is None or sum(sizes) <= most_bytes:
        return members
    routed = [at for at, pair in enumerate(pairs) if pair.a.ffn.role == "routed_experts" and sizes[at]]
    others = [at for at, pair in enumerate(pairs) if pair.a.ffn.role != "routed_experts" and sizes[at]]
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
