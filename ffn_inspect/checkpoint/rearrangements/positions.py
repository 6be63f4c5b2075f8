"""The ways in which converters put the right values in the wrong places, each as a map of positions.

Every function answers one question: if the mistake was made, where does the value lie that belongs here?
"""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ffn_inspect.layouts.awq import ORDER as AWQ_ORDER

Positions = NDArray[np.int64]

_SHARDS = (2, 3, 4, 6, 8, 16, 32)
TURNS = ("equals the transpose", "the transpose was reshaped", "reshaped where it should have been transposed")
Order = tuple[int, ...]
"""For each of the eight codes of a 32-bit word, its place there."""

IN_SEQUENCE: Order = (0, 1, 2, 3, 4, 5, 6, 7)
_REORDERINGS: dict[str, Order] = {
    "the two codes of each byte are exchanged": (1, 0, 3, 2, 5, 4, 7, 6),
    "the codes of each word are reversed": (7, 6, 5, 4, 3, 2, 1, 0),
    "the bytes of each word are reversed": (6, 7, 4, 5, 2, 3, 0, 1),
}


class Joining(Struct, frozen=True):
    """How the rows of gate and up lie in one matrix: in `shards` runs, each with its gate rows and its up rows."""

    text: str
    shards: int

    def rows(self, channels: Positions, width: int) -> tuple[Positions, Positions]:
        """The rows of these channels: those that come first in each shard, and those that come second."""
        size = width // self.shards
        first = channels // size * 2 * size + channels % size
        return first, first + size

    def rows_if_split(self, channels: Positions, width: int) -> tuple[Positions, Positions]:
        """The rows of these channels after two plain halves were taken apart as if they lay in this way."""
        size = width // self.shards
        shard, within = np.divmod(np.stack([channels, channels + width]), 2 * size)
        gate, up = within // size * width + shard * size + within % size
        return gate, up


def shard_counts(width: int) -> list[int]:
    """The usual numbers of tensor-parallel ranks, of those over which so many channels can be split."""
    return [shards for shards in _SHARDS if width % shards == 0 and shards < width]


def joinings(width: int, *, is_read_interleaved: bool) -> Iterator[Joining]:
    """Each way to join gate and up, but for the one in which they are read."""
    if is_read_interleaved:
        yield Joining("gate and up lie in two halves, but are read as interleaved rows", 1)
    else:
        yield Joining("rows of gate and up are interleaved, but are read as two halves", width)
    for shards in shard_counts(width):
        yield Joining(f"rows were joined from {shards} tensor-parallel shards", shards)


def splittings(width: int) -> Iterator[Joining]:
    """Each joining that a converter can undo where it was never made. Undoing that of 2 shards is making it."""
    yield Joining("gate and up lay in two halves, but were split as interleaved rows", width)
    for shards in shard_counts(width):
        if shards > 2:
            yield Joining(f"gate and up lay in two halves, but were split as {shards} tensor-parallel shards", shards)


def turns(flat: Positions, height: int, width: int) -> Iterator[tuple[str, Positions]]:
    """Where values come from if the axes were exchanged, and the shape then put right without moving them.

    Each is the other's inverse, so the same two say where values went.
    """
    square, reshaped_after, reshaped_before = TURNS
    if height == width > 1:
        yield square, flat % height * width + flat // height
    elif min(height, width) > 1:
        yield reshaped_after, flat % height * width + flat // height
        yield reshaped_before, flat % width * height + flat // width


def code_orders(read: Order) -> Iterator[tuple[str, Order]]:
    """Other orders in which 4-bit codes can have been packed, each as the places at which this reader finds them."""
    written = {text: tuple(moved[place] for place in read) for text, moved in _REORDERINGS.items()}
    written |= {
        "codes are packed in sequence, not in AWQ's order": IN_SEQUENCE,
        "codes are packed in AWQ's order": AWQ_ORDER,
    }
    for text, places in written.items():
        if places != read:
            yield text, tuple(map(read.index, places))


def within_words(positions: Positions, order: Order) -> Positions:
    moved: Positions = positions // len(order) * len(order) + np.array(order)[positions % len(order)]
    return moved


def string_order(count: int) -> Positions:
    """The numbers as sorting their names leaves them: 0, 1, 10, 11, 2."""
    return np.array(sorted(range(count), key=str))


def expert_orders(count: int) -> Iterator[tuple[str, Positions]]:
    """For each row of the router, the place at which its expert lies."""
    numbers = np.arange(count)
    if count > 10:
        yield "experts are in string order (0, 1, 10, 11, …)", np.argsort(string_order(count))
        yield "the router's rows are in string order (0, 1, 10, 11, …)", string_order(count)
    if count > 2:
        yield "experts are numbered one too high", np.roll(numbers, -1)
        yield "experts are numbered one too low", np.roll(numbers, 1)
    yield "experts are in reverse order", numbers[::-1]
