"""The answers of the Hub that are kept on disk between runs."""

import hashlib
import zlib
from contextlib import suppress
from pathlib import Path

from ffn_inspect.errors import InspectError
from ffn_inspect.files import write_whole

_FORMAT = "v2"  # the entries of v1 were never checked, so they are not read


class Cache:
    """Bytes by key. An entry that is damaged is a miss, and one that cannot be written is kept in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / _FORMAT
        self._unwritten: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        with suppress(OSError), self._path(key).open("rb", buffering=0) as file:
            checksum, content = file.read(4), file.read()
            if checksum == _checksum(content):
                return content
        return self._unwritten.get(key)

    def put(self, key: str, content: bytes) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._path(key), _checksum(content) + content)
        except (OSError, InspectError):
            self._unwritten[key] = content

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()[:40]


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content, 1).to_bytes(4, "little")
