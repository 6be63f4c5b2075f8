"""How a tensor of scales covers a matrix."""

import math
from collections.abc import Sequence

from ffn_inspect.layouts.scheme import WHOLE

Block = tuple[int, int]


def ceil_div(length: int, part: int) -> int:
    return -(-length // part)


def sized(block: Block, shape: Sequence[int]) -> Block:
    """A declared block in numbers, for the last two axes of `shape`."""
    rows, columns = (max(length, 1) if side == WHOLE else side for side, length in zip(block, shape[-2:], strict=True))
    return rows, columns


def grid(shape: Sequence[int], block: Block) -> Block:
    """How many scales there are down and across. The last block of each axis can be ragged."""
    return ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1])


def fit_block(shape: tuple[int, ...], scales: tuple[int, ...], declared: Sequence[Block]) -> Block | None:
    """The block that gives scales of this shape: a declared one or, if none is declared, one that the shapes imply."""
    if not (found := _grid_of(shape, scales)):
        return None
    options = [sized(block, shape) for block in declared] or [(_side(shape[-2], found[0]), _side(shape[-1], found[1]))]
    return next((block for block in options if grid(shape, block) == found), None)


def _grid_of(shape: tuple[int, ...], scales: tuple[int, ...]) -> Block | None:
    stack = shape[:-2]
    if math.prod(scales) == 1:
        return 1, 1
    if scales[: len(stack)] != stack:
        return None
    match scales[len(stack) :]:
        case () | (1,):
            return 1, 1
        case (rows,) if rows == shape[-2]:
            return rows, 1
        case (rows, columns) | (rows, 1, columns, 1):
            return rows, columns
    return None


def _side(length: int, count: int) -> int:
    """Blocks are powers of two, which also settles a ragged edge: 192 rows under 2 scales are 128 and 64."""
    return max(length, 1) if count <= 1 else 1 << max(ceil_div(length, count) - 1, 0).bit_length()
