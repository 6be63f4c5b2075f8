"""Read a TOML file that the user names, whatever the name turns out to lead to."""

import os
from pathlib import Path

from ffn_inspect.wording import short_bytes

_SIZE_LIMIT = 5_000_000


def read_small_file(path: Path) -> bytes:
    """The content of a regular file or a pipe. Raises `OSError` or `ValueError`."""
    if path.is_char_device() or path.is_block_device():
        raise ValueError("it is a device")
    with open(path, "rb", opener=_open_pipe if path.is_fifo() else None) as stream:
        content = stream.read(_SIZE_LIMIT + 1)
    if not content and path.is_fifo():
        raise ValueError("it is a pipe, and nothing was written to it")
    if len(content) > _SIZE_LIMIT:
        raise ValueError(f"it is larger than {short_bytes(_SIZE_LIMIT)}")
    return content


def _open_pipe(path: str, flags: int) -> int:
    """A pipe that nobody writes to reads as empty, where a plain `open` would wait for ever."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor
