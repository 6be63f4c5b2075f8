"""The mistakes that put values in other places: wrong fusions, wrong shardings and transposes."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import permutations

import numpy as np

from ffn_inspect.checkpoint.rearrangements.entries import HALVES, LOST, Move, Reshape, Shape, Shuffle
from ffn_inspect.checkpoint.rearrangements.positions import (
    IN_SEQUENCE,
    TURNS,
    Joining,
    Order,
    Positions,
    code_orders,
    joinings,
    shard_counts,
    splittings,
    string_order,
    turns,
    within_words,
)
from ffn_inspect.forms.fusion import fused_rows

_MOST_SHARDS_IN_ANY_ORDER = 4
_MOST_SHARDS_ONE_BY_ONE = 8  # of more, only the first and the last are tried as the one that was lost
_FUSED_ORDERS = {"gate_first": "fused", "up_first": "fused with up first", "interleaved": "interleaved"}


@lru_cache(8)
def moves(width: int, *, is_gated: bool) -> tuple[Move, ...]:
    """For an FFN of this many channels. Where two give the same matrix, the simpler comes first."""
    fusions = _fusions(width) if is_gated else ()
    return (*fusions, *_transposes(is_gated), *_shardings(width))


def _fusions(width: int) -> Iterator[Shuffle]:
    swap = partial(_other_half, width)
    yield Shuffle(kind="fusion", text="gate and up swapped", is_joint=True, channel_sources=swap)
    mistakes = [(joining, _joined) for joining in joinings(width, is_read_interleaved=False)]
    mistakes += [(joining, _split) for joining in splittings(width)]
    for was_up_first, is_swapped in ((False, False), (False, True), (True, False), (True, True)):
        for joining, sources in mistakes:
            text = joining.text
            if was_up_first:
                text += " (up first)"
            if is_swapped != was_up_first:
                text += ", and gate and up swapped"
            yield Shuffle(
                kind="fusion" if joining.shards == width else "sharding",
                text=text,
                is_joint=True,
                channel_sources=partial(
                    _between_swaps, partial(sources, joining, width), width, was_up_first, is_swapped
                ),
            )


def _other_half(width: int, rows: Positions) -> Positions:
    return (rows + width) % (2 * width)


def _joined(joining: Joining, width: int, rows: Positions) -> Positions:
    """Joining is the inverse of splitting, so a value comes from where a split would put it."""
    half, channels = np.divmod(rows, width)
    return np.where(half, *reversed(joining.rows_if_split(channels, width)))


def _split(joining: Joining, width: int, rows: Positions) -> Positions:
    half, channels = np.divmod(rows, width)
    return np.where(half, *reversed(joining.rows(channels, width)))


def _between_swaps(sources: "partial[Positions]", width: int, before: bool, after: bool, rows: Positions) -> Positions:
    rows = sources(_other_half(width, rows) if after else rows)
    return _other_half(width, rows) if before else rows


def _shardings(width: int) -> Iterator[Move]:
    for count in shard_counts(width):
        for text, order in _gatherings(count):
            sources = partial(_gathered, np.array(order), width // count)
            yield Shuffle(kind="sharding", text=text, channel_sources=sources)
        for text, is_inverse in (
            (f"{count} tensor-parallel shards were joined along the wrong axis", False),
            (f"{count} tensor-parallel shards were cut along the wrong axis", True),
        ):
            yield Reshape(kind="sharding", text=text, value_sources=partial(_along_wrong_axis, count, is_inverse))


def _gatherings(count: int) -> Iterator[tuple[str, list[int]]]:
    """For each place, the shard that lies there."""
    shards, last = list(range(count)), count - 1
    orders = [shards[::-1], [*shards[1:], 0], [last, *shards[:-1]], string_order(count).tolist()]
    if count <= _MOST_SHARDS_IN_ANY_ORDER:
        orders = [list(order) for order in permutations(shards)]
    for order in orders:
        if order != shards:
            listed = ", ".join(map(str, order[:_MOST_SHARDS_ONE_BY_ONE]))
            rest = ", …" if count > _MOST_SHARDS_ONE_BY_ONE else ""
            yield f"{count} tensor-parallel shards were gathered in the order {listed}{rest}", order
    for shard in (0, last):
        yield f"all {count} tensor-parallel shards are copies of shard {shard}", [shard] * count
    if count > 2:
        yield f"of {count} tensor-parallel shards, all but shard 0 are missing", [0, *[LOST] * last]
    for shard in shards if count <= _MOST_SHARDS_ONE_BY_ONE else (0, last):
        before, after = shards[:shard], shards[shard + 1 :]
        yield f"of {count} tensor-parallel shards, shard {shard} is missing", [*before, LOST, *after]
        for source in sorted({0, shard - 1}) if shard and count > 2 else ():
            text = f"of {count} tensor-parallel shards, shard {shard} is a copy of shard {source}"
            yield text, [*before, source, *after]


def _gathered(order: Positions, size: int, channels: Positions) -> Positions:
    shards = order[channels // size]
    return np.where(shards == LOST, LOST, shards * size + channels % size)


def _along_wrong_axis(count: int, is_inverse: bool, flat: Positions, role: str, shape: Shape) -> Positions | None:
    """Shards of channels were laid side by side along the hidden axis, and the result reshaped; or the reverse."""
    height, width = shape
    if min(shape) == 1:
        return None
    # Either way, the first two of three axes are exchanged.
    outer, inner = (height, count) if role == "down" else (count, height // count)
    run = height * width // (outer * inner)
    if is_inverse:
        outer, inner = inner, outer
    first, second = np.divmod(flat // run, outer)
    sources: Positions = (second * inner + first) * run + flat % run
    return sources


def unpackings() -> Iterator[Reshape]:
    """What a wrong order of codes leaves in values that were then dequantized. Only the bytes show the other faults."""
    for text, order in code_orders(IN_SEQUENCE):
        inverse = tuple(np.argsort(order).tolist())
        yield Reshape(kind="packing", text=text, value_sources=partial(_within_words, inverse))


def _within_words(order: Order, flat: Positions, role: str, shape: Shape) -> Positions | None:
    return None if shape[1] % len(order) else within_words(flat, order)


def _transposes(is_gated: bool) -> Iterator[Reshape]:
    for text in TURNS:
        yield Reshape(kind="transpose", text=text, value_sources=partial(_turned, text))
    for order in _FUSED_ORDERS if is_gated else ():
        for text in TURNS:
            sources = partial(_turned_while_fused, text, order)
            text_in_full = f"{text}, while {_FUSED_ORDERS[order]}"
            yield Reshape(kind="transpose", text=text_in_full, is_joint=True, value_sources=sources)


def _turned(text: str, flat: Positions, role: str, shape: Shape) -> Positions | None:
    return dict(turns(flat, *shape)).get(text)


def _turned_while_fused(text: str, order: str, flat: Positions, role: str, shape: Shape) -> Positions | None:
    height, width = shape
    halves = fused_rows(order, height)
    own = halves[role]
    moved = _turned(text, (own.start + flat // width * own.step) * width + flat % width, role, (2 * height, width))
    if moved is None:
        return None
    row_of = np.argsort(np.concatenate([np.asarray(halves[half]) for half in HALVES]))
    return row_of[moved // width] * width + moved % width
