"""Reading a GGUF header front to back. It does not state its own length, so it is fetched in growing windows."""

import struct
from typing import Any

from ffn_inspect.formats.problems import UnreadableError, refuse_lfs_pointer
from ffn_inspect.sources.source import FETCH_AGAIN, Source
from ffn_inspect.wording import short_bytes

HEADER_LIMIT = 100_000_000
_FIRST_WINDOW = 2**18
_LOCAL_WINDOW, _HUB_WINDOW = 2**20, 2**23  # the largest; each costs a request on the Hub
_LENGTH = struct.Struct("<Q")


class Cursor:
    def __init__(self, source: Source, file: str) -> None:
        self._source = source
        self.file = file
        self._window, self.size = source.peek(file, 0, _FIRST_WINDOW)
        refuse_lfs_pointer(file, self._window)
        self._window_start = 0
        self.position = 0

    def broken(self, why: str) -> UnreadableError:
        return UnreadableError("broken_header", self.file, f"{self.file} {why}", "fetch or convert this file again")

    def past_limit(self, what: str, limit: str) -> UnreadableError:
        return UnreadableError("oversized_header", self.file, f"{self.file} claims {what}; the limit is {limit}")

    def skip(self, count: int) -> None:
        self._require(self.position + count)
        self.position += count

    def take(self, count: int) -> bytes:
        at = self._load(count)
        self.position += count
        return self._window[at : at + count]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        """`code` is that of `struct`."""
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def skip_strings(self, count: int) -> None:
        """A vocabulary has hundreds of thousands, so this loop is most of the time that a header takes."""
        self._require(self.position + count * _LENGTH.size)
        length_at = _LENGTH.unpack_from
        while count:
            at = self._load(_LENGTH.size)
            window = self._window
            last = len(window) - _LENGTH.size
            while count and at <= last:
                at += length_at(window, at)[0] + 8
                count -= 1
            self.skip(self._window_start + at - self.position)

    def _require(self, stop: int) -> None:
        if self.size < stop and self.size <= HEADER_LIMIT:
            raise self._ends_early()
        if stop > HEADER_LIMIT:
            raise self.past_limit(f"a header of {short_bytes(stop)} or more", short_bytes(HEADER_LIMIT))

    def _ends_early(self) -> UnreadableError:
        message = f"{self.file} ends within its header, after {self.size:,} bytes"
        return UnreadableError("truncated", self.file, message, FETCH_AGAIN)

    def _load(self, count: int) -> int:
        """Where in the window the next `count` bytes are."""
        stop = self.position + count
        if stop > self._window_start + len(self._window):
            self._require(stop)
            largest = _HUB_WINDOW if self._source.repo_id else _LOCAL_WINDOW
            length = max(count, min(8 * len(self._window), largest))
            self._window_start = self.position
            self._window = self._source.peek(self.file, self.position, self.position + length)[0]
            if len(self._window) < count:
                raise self._ends_early()
        return self.position - self._window_start
