"""Where a checkpoint's bytes come from. A source lists files and reads byte ranges; all else is built on that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from ffn_inspect.errors import InspectError
from ffn_inspect.wording import short_bytes

FETCH_AGAIN = "the download looks incomplete; fetch this file again"
SMALL_FILE_LIMIT = 250_000_000

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]
"""Told of each further count of bytes read."""


def stays_inside(file: str) -> bool:
    """Whether a name from an untrusted file leads to a place within the folder, on every platform."""
    if any(character in file for character in "\\:\0"):
        return False
    return all(part not in ("", "..") for part in file.split("/"))


def ends_early(file: str) -> InspectError:
    return InspectError(f"{file} ends before the data that its header describes", FETCH_AGAIN)


class Source(ABC):
    """The folder that holds a model. File names are relative to it, with `/` between their parts."""

    repo_id: str | None = None  # set if the files come over the network
    commit: str | None = None
    subfolder: str = ""  # of the repository
    notes: tuple[str, ...] = ()
    unresolved: InspectError | None = None  # why the last commit seen stands in for the revision that was asked for
    unlisted: InspectError | None = None  # why a file that is absent here may be in the repository all the same

    def __init__(self) -> None:
        self._listings: dict[str, dict[str, None]] = {}

    @abstractmethod
    def _list(self, folder: str) -> Iterable[str]: ...

    @abstractmethod
    def peek(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        """As much of a range as the file has, and the file's size. For metadata, which `keep` can store."""

    @abstractmethod
    def read_into(self, file: str, start: int, buffer: memoryview, advance: Advance | None = None) -> None:
        """Fill a buffer of bytes from `start` on. Safe to call from several threads."""

    @abstractmethod
    def local_folder(self, files: Iterable[str]) -> Path:
        """A folder on this machine that holds at least these small files, for libraries that want a path."""

    def keep(self, file: str) -> None:  # noqa: B027 (only a source that fetches has anything to store)
        """What `peek` gave of this file has parsed, so later runs may use it."""

    def map(self, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Do several reads, at once where that is faster."""
        return map(read, items)

    def list_files(self, folder: str = "") -> Collection[str]:
        """The sorted names directly within a folder. Those of folders end in `/`."""
        if folder not in self._listings:
            self._listings[folder] = dict.fromkeys(sorted(self._list(folder)))
        return self._listings[folder].keys()

    def exists(self, file: str) -> bool:
        folder, _, name = file.rpartition("/")
        return stays_inside(file) and name in self.list_files(folder)

    def leads_outside(self, file: str) -> bool:
        """Whether it is a link to a file that is not the model's."""
        return False

    def read_file(self, file: str) -> bytes:
        """The whole of a small file, such as a tokenizer."""
        content, size = self.peek(file, 0, SMALL_FILE_LIMIT)
        if size > SMALL_FILE_LIMIT:
            raise InspectError(f"{file} is {short_bytes(size)}; the limit is {short_bytes(SMALL_FILE_LIMIT)}")
        return content
