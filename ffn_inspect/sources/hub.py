"""A repository on the Hub as a source, pinned to one commit."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import constants

from ffn_inspect.errors import InspectError, RefusedError, UnreachableError
from ffn_inspect.files import temporary_folder
from ffn_inspect.progress import Progress
from ffn_inspect.sources.cache import Cache
from ffn_inspect.sources.connections import CONNECTIONS
from ffn_inspect.sources.folder import Folder
from ffn_inspect.sources.listing import Listing, fetch_commit, fetch_listing, quoted
from ffn_inspect.sources.snapshots import COMMIT, find_snapshot
from ffn_inspect.sources.source import Advance, Item, Result, Source, ends_early, stays_inside
from ffn_inspect.sources.transport import Transport

PART = 16 * 2**20  # one connection is slower than most links, so larger reads go as several ranges
_PARTS_AT_ONCE = 8


def open_repository(repo_id: str, revision: str, subfolder: str, progress: Progress) -> Source:
    """The files of a revision. Without an answer from the Hub, the last one or a downloaded snapshot serves."""
    transport = Transport(repo_id, revision, progress)
    cache = _own_cache(repo_id)
    commit = revision if re.fullmatch(COMMIT, revision) else None
    try:
        commit = commit or fetch_commit(transport, repo_id, revision)
        listing = _known_listing(cache, commit) or fetch_listing(transport, repo_id, commit)
    except (UnreachableError, RefusedError) as error:
        # Of a repository that is closed to the user, only what was downloaded can be read.
        last = None if isinstance(error, RefusedError) else _known_listing(cache, revision)
        stand_in = _downloaded_snapshot(repo_id, commit or revision, subfolder, last, error)
        if not stand_in and last:
            stand_in = Repository(repo_id, subfolder, last, transport)
        if not stand_in:
            raise
        reason = "offline mode is on" if constants.HF_HUB_OFFLINE else error.message
        stand_in.notes = (f"answered from the cache, as {reason}",)
        if not constants.HF_HUB_OFFLINE and stand_in.commit != commit:
            stand_in.unresolved = InspectError(
                f"cannot tell what {revision} of {repo_id} holds now: {error.message}",
                f"{error.hint}; or judge the last commit seen with --revision {stand_in.commit}",
            )
        return stand_in
    for name in {commit, revision}:
        if listing.sizes and listing != _known_listing(cache, name):  # an empty list is more often a fault than true
            cache.put(_listing_key(name), msgspec.json.encode(listing))
    return Repository(repo_id, subfolder, listing, transport)


def _known_listing(cache: Cache, revision: str) -> Listing | None:
    known = cache.get(_listing_key(revision))
    return msgspec.json.decode(known, type=Listing) if known else None


def _listing_key(revision: str) -> str:
    return f"{constants.ENDPOINT} {revision}"


def _downloaded_snapshot(
    repo_id: str, revision: str, subfolder: str, last: Listing | None, error: InspectError
) -> Source | None:
    """What the Hub client has of a revision, unless the last listing tells more."""
    try:
        path = find_snapshot(_client_cache(repo_id), revision)
    except (InspectError, OSError):
        return None
    if last and (last.commit == path.name or not any([*path.glob("*.safetensors"), *path.glob("*pytorch_model*.bin")])):
        return None
    snapshot = Folder(path / subfolder, path.name)
    snapshot.unlisted = InspectError(f"{repo_id} is only partly downloaded, and {error.message}", error.hint)
    return snapshot


def _own_cache(repo_id: str) -> Cache:
    return Cache(Path(constants.HF_ASSETS_CACHE) / "ffn-inspect" / repo_id.replace("/", "--"))


def _client_cache(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


class Repository(Source):
    def __init__(self, repo_id: str, subfolder: str, listing: Listing, transport: Transport) -> None:
        super().__init__()
        self.repo_id = repo_id
        self.commit = listing.commit
        self.subfolder = subfolder
        self._listing = listing
        self._transport = transport
        self._cache = _own_cache(repo_id)
        self._unparsed: dict[str, dict[str, bytes]] = {}  # answers by file and cache key, until `keep`
        self._snapshot = Folder(_client_cache(repo_id) / "snapshots" / listing.commit / subfolder)
        prefix = f"{subfolder}/" if subfolder else ""
        self._base_url = f"{constants.ENDPOINT}/{repo_id}/resolve/{listing.commit}/{quoted(prefix)}"
        self._sizes = {
            path.removeprefix(prefix): size
            for path, size in listing.sizes.items()
            if path.startswith(prefix) and stays_inside(path)
        }
        self._folders: dict[str, set[str]] = defaultdict(set)
        for file in self._sizes:
            *folders, name = file.split("/")
            self._folders["/".join(folders)].add(name)
            for depth, folder in enumerate(folders):
                self._folders["/".join(folders[:depth])].add(f"{folder}/")

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy uses the endpoint and caches of its own process. The endpoint's URL can hold a password."""
        arguments = (self.repo_id, self.subfolder, self._listing, self._transport)
        return Repository, arguments, {"notes": self.notes, "unresolved": self.unresolved}

    def _list(self, folder: str) -> Iterable[str]:
        return self._folders.get(folder, ())

    def peek(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        if self._is_downloaded(file):
            return self._snapshot.peek(file, start, stop)
        url, size = self._base_url + quoted(file), self._size(file)
        stop = min(stop, size)
        key = f"{url} {start} {stop}"
        content = self._unparsed.get(file, {}).get(key) or self._cache.get(key)
        if content is None:
            pieces = BytesIO()

            def write(offset: int, piece: bytes) -> None:
                pieces.seek(offset)
                pieces.write(piece)

            self._transport.get_range(url, file, size, start, stop, write)
            content = pieces.getvalue()
            self._unparsed.setdefault(file, {})[key] = content
        return content, size

    def keep(self, file: str) -> None:
        for key, content in list(self._unparsed.pop(file, {}).items()):
            self._cache.put(key, content)

    def read_into(self, file: str, start: int, buffer: memoryview, advance: Advance | None = None) -> None:
        if self._is_downloaded(file):
            self._snapshot.read_into(file, start, buffer, advance)
            return
        url, size = self._base_url + quoted(file), self._size(file)
        if start + len(buffer) > size:
            raise ends_early(file)

        def read_part(first: int) -> None:
            part = buffer[first : first + PART]

            def write(offset: int, piece: bytes) -> None:
                part[offset : offset + len(piece)] = piece
                if advance:
                    advance(len(piece))

            self._transport.get_range(url, file, size, start + first, start + first + len(part), write)

        list(self._in_threads(read_part, range(0, len(buffer), PART), _PARTS_AT_ONCE))

    def local_folder(self, files: Iterable[str]) -> Path:
        files = [file for file in files if self.exists(file)]
        if files and all(map(self._is_downloaded, files)):
            return self._snapshot.path
        try:
            folder = temporary_folder()
            for file, content in zip(files, self.map(self.read_file, files), strict=True):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_bytes(content)
                if _looks_sound(file, content):
                    self.keep(file)
        except OSError as error:
            raise InspectError(f"cannot write a temporary copy of {self.repo_id}'s files: {error}") from error
        return folder

    def map(self, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        # Some threads ask the Hub for a file's address while the others read from the CDN.
        return self._in_threads(read, items, 2 * CONNECTIONS)

    def _in_threads(self, read: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
        items = list(items)
        if len(items) < 2:
            yield from map(read, items)
            return
        pool = ThreadPoolExecutor(threads)
        try:
            yield from pool.map(read, items)
        except KeyboardInterrupt:
            self._transport.retries.interrupt()
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _size(self, file: str) -> int:
        if file not in self._sizes:
            raise InspectError(f"{self.repo_id} has no file {file}")
        return self._sizes[file]

    def _is_downloaded(self, file: str) -> bool:
        with suppress(OSError):
            return (self._snapshot.path / file).is_file()
        return False


def _looks_sound(file: str, content: bytes) -> bool:
    """For files that another library parses. Each has the size that the Hub lists."""
    if not file.endswith(".json"):
        return not content[:100].lstrip().lower().startswith((b"<!doctype", b"<html"))
    try:
        json.loads(content)
    except (ValueError, RecursionError):
        return False
    return True
