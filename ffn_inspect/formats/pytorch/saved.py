"""What the zipped and the legacy format have in common: one pickled object, and storages that lie beside it."""

from typing import Any

from msgspec import Struct

from ffn_inspect.sources.source import Source

BLOCK = 65_536


class Ranges:
    """Ranges of one file. What an earlier read holds is not asked for again, as each read may be a request."""

    def __init__(self, source: Source, file: str) -> None:
        self._source = source
        self._file = file
        self.head, self.size = source.peek(file, 0, BLOCK)
        self._known = [(0, self.head)]

    def read(self, start: int, stop: int) -> bytes:
        """As much of the range as the file has."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        for first, content in self._known:
            if first <= start and stop <= first + len(content):
                return content[start - first : stop - first]
        content = self._source.peek(self._file, start, stop)[0]
        self._known.append((start, content))
        return content


class Place(Struct, frozen=True):
    """Where a run of bytes lies. A prefix stands before it, which tells where exactly, and must be read first."""

    name: str
    prefix_start: int
    nbytes: int

    @property
    def prefix_stop(self) -> int:
        raise NotImplementedError

    def start_after(self, prefix: bytes) -> int:
        raise NotImplementedError


class Saved(Struct, frozen=True):
    root: Any  # in the records of `records.py`
    places: dict[str, Place]  # by the key of the storage
