"""A folder on this machine as a source."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from ffn_inspect.errors import InspectError
from ffn_inspect.sources.source import Advance, Source, ends_early


class Folder(Source):
    def __init__(self, path: Path, commit: str | None = None) -> None:
        super().__init__()
        self.path = path  # as the user gave it
        self.commit = commit
        self._root = path.absolute()  # a result may be read later, from another working directory

    def _list(self, folder: str) -> Iterable[str]:
        path = self._root / folder
        if not os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it does not raise for an overlong name)
            return ()
        names = []
        with _named_failure(self.path / folder), os.scandir(path) as entries:
            # Pipes and dangling links are left out: opening one would hang or fail.
            for entry in entries:
                if entry.is_dir():
                    names.append(f"{entry.name}/")
                elif entry.is_file():
                    names.append(entry.name)
        return names

    def leads_outside(self, file: str) -> bool:
        """In the Hub's cache each file is a link, so the folder that the config really lies in is the model's too."""
        target, root, config = (Path(os.path.realpath(self._root / name)) for name in (file, "", "config.json"))
        return not target.is_relative_to(root) and target.parent != config.parent

    def peek(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        with self._open(file, start) as stream:
            size = os.fstat(stream.fileno()).st_size
            return stream.read(max(0, min(stop, size) - start)), size

    def read_into(self, file: str, start: int, buffer: memoryview, advance: Advance | None = None) -> None:
        with self._open(file, start) as stream:
            if stream.readinto(buffer) < len(buffer):
                raise ends_early(file)
        if advance:
            advance(len(buffer))

    def local_folder(self, files: Iterable[str]) -> Path:
        return self._root

    @contextmanager
    def _open(self, file: str, start: int) -> Iterator[BufferedReader]:
        with _named_failure(self.path / file), (self._root / file).open("rb") as stream:
            stream.seek(start)
            yield stream


@contextmanager
def _named_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InspectError(f"cannot read {path}: {error.strerror or error}") from error
