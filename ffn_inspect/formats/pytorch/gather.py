"""Reading a view whose elements are not in row-major order."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ffn_inspect.formats.pytorch.records import item_size
from ffn_inspect.formats.pytorch.views import View, span

PIECE = 2**25  # the most bytes of a storage that are held at once

Read = Callable[[int, memoryview], None]
"""Fills a buffer from so many bytes after the view's first element."""


def gather(view: View, read: Read, start: int, buffer: memoryview) -> None:
    """Fill the buffer from byte `start` of the view's values in row-major order."""
    # The stride of an axis of length 1 may be anything.
    shape = [length for length in view.shape if length > 1]
    strides = tuple(stride for length, stride in zip(view.shape, view.strides, strict=True) if length > 1)
    size = item_size(view.dtype)
    row_size = view.nbytes // shape[0]
    first, skipped = divmod(start, row_size)
    is_whole_rows = not skipped and len(buffer) % row_size == 0
    rows = buffer
    if not is_whole_rows:
        count = (skipped + len(buffer) + row_size - 1) // row_size
        rows = memoryview(bytearray(count * row_size))
    _fill(np.frombuffer(rows, f"u{size}").reshape(-1, *shape[1:]), strides, first * strides[0], read)
    if not is_whole_rows:
        buffer[:] = rows[skipped : skipped + len(buffer)]


def _fill(values: NDArray[Any], strides: tuple[int, ...], offset: int, read: Read) -> None:
    size = values.itemsize
    nbytes = span(values.shape, strides) * size
    if nbytes <= PIECE:
        content = bytearray(nbytes)
        read(offset * size, memoryview(content))
        values[...] = np.ndarray(values.shape, values.dtype, content, strides=[stride * size for stride in strides])
        return
    # The halves of the coarsest axis lie apart in the storage, so no byte is read twice.
    stride, axis = max((stride, axis) for axis, stride in enumerate(strides) if values.shape[axis] > 1)
    half = values.shape[axis] // 2
    low, high = np.split(values, [half], axis)
    _fill(low, strides, offset, read)
    _fill(high, strides, offset + half * stride, read)
