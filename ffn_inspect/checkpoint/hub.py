"""A repository on the Hub as a source, pinned to one commit."""

import atexit
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import msgspec
from huggingface_hub import constants
from msgspec import Meta, Struct

from ffn_inspect.checkpoint.cache import Cache
from ffn_inspect.checkpoint.snapshots import COMMIT, find_snapshot
from ffn_inspect.checkpoint.sources import Advance, Folder, Item, Result, Source, ends_early, stays_inside
from ffn_inspect.checkpoint.transport import CONNECTIONS, Transport, UnreachableError
from ffn_inspect.errors import InspectError

PART = 16 * 2**20  # one connection is slower than most links, so larger reads go as several ranges
_PARTS_AT_ONCE = 8
_LISTING_LIMIT = 50_000_000


class _File(Struct):
    rfilename: str


class _Listing(Struct):
    sha: Annotated[str, Meta(pattern=rf"\A{COMMIT}\Z")]
    siblings: list[_File] = []


def open_repository(repo_id: str, revision: str, subfolder: str) -> Source:
    """One request gives the commit and its files. Without an answer, the last one or a downloaded snapshot serves."""
    transport = Transport(repo_id, revision)
    cache = Cache(Path(constants.HF_ASSETS_CACHE) / "ffn-inspect" / repo_id.replace("/", "--"))
    known = cache.get(_listing_key(revision))
    listing = msgspec.json.decode(known, type=_Listing) if known else None
    if listing and re.fullmatch(COMMIT, revision):
        return Repository(repo_id, subfolder, listing, transport, cache)
    try:
        return Repository(repo_id, subfolder, _fetch_listing(repo_id, revision, transport, cache), transport, cache)
    except UnreachableError as error:
        source: Source | None = Repository(repo_id, subfolder, listing, transport, cache) if listing else None
        with suppress(InspectError, OSError):
            snapshot = find_snapshot(_client_cache(repo_id), revision)
            if not listing or (listing.sha != snapshot.name and any(snapshot.glob("*.safetensors"))):
                source = Folder(snapshot / subfolder, snapshot.name)
        if not source:
            raise
        reason = "offline mode is on" if constants.HF_HUB_OFFLINE else error.message
        source.notes = (f"answered from the cache, as {reason}",)
        if not constants.HF_HUB_OFFLINE and not re.fullmatch(COMMIT, revision):
            source.unresolved = InspectError(
                f"cannot tell which commit {revision} of {repo_id} is now: {error.message}",
                f"try again later, or judge the last commit seen with --revision {source.commit}",
            )
        return source


def _fetch_listing(repo_id: str, revision: str, transport: Transport, cache: Cache) -> _Listing:
    url = f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{_quoted(revision, safe='')}"
    try:
        listing = msgspec.json.decode(transport.get(url, "the file list", _LISTING_LIMIT), type=_Listing)
    except (ValueError, RecursionError) as error:
        message = f"the answer about {repo_id} is not the Hub's list of files"
        raise UnreachableError(message, "check HF_ENDPOINT, and any proxy or sign-in page in between") from error
    for name in (revision, listing.sha):
        cache.put(_listing_key(name), msgspec.json.encode(listing))
    return listing


def _listing_key(revision: str) -> str:
    return f"{constants.ENDPOINT} {revision}"


def _client_cache(repo_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def _quoted(text: str, safe: str = "/") -> str:
    return quote(text, safe=safe, errors="replace")


class Repository(Source):
    def __init__(self, repo_id: str, subfolder: str, listing: _Listing, transport: Transport, cache: Cache) -> None:
        super().__init__()
        self.repo_id, self.commit, self.subfolder = repo_id, listing.sha, subfolder
        self._transport = transport
        self._cache = cache
        self._snapshot = Folder(_client_cache(repo_id) / "snapshots" / listing.sha / subfolder)
        self._interruptions = 0
        prefix = f"{subfolder}/" if subfolder else ""
        self._base_url = f"{constants.ENDPOINT}/{repo_id}/resolve/{listing.sha}/{_quoted(prefix)}"
        self._folders: dict[str, set[str]] = defaultdict(set)
        for file in (sibling.rfilename for sibling in listing.siblings):
            if file.startswith(prefix) and stays_inside(file):
                parts = file.removeprefix(prefix).split("/")
                for depth, part in enumerate(parts):
                    self._folders["/".join(parts[:depth])].add(part + "/" * (depth < len(parts) - 1))

    def _list(self, folder: str) -> Iterable[str]:
        return self._folders.get(folder, ())

    def peek(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        if self._is_downloaded(file):
            return self._snapshot.peek(file, start, stop)
        url = self._base_url + _quoted(file)
        key = f"{url} {start} {stop}"
        if (entry := self._cache.get(key)) is None:
            pieces = BytesIO()

            def write(offset: int, piece: bytes) -> None:
                pieces.seek(8 + offset)
                pieces.write(piece)

            size = self._transport.get_range(url, file, start, stop, write)
            write(-8, size.to_bytes(8, "little"))
            self._cache.put(key, entry := pieces.getvalue())
        return entry[8:], int.from_bytes(entry[:8], "little")

    def read_into(self, file: str, start: int, buffer: memoryview, advance: Advance | None = None) -> None:
        if self._is_downloaded(file):
            self._snapshot.read_into(file, start, buffer, advance)
            return
        url, interruptions = self._base_url + _quoted(file), self._interruptions

        def read_part(first: int) -> None:
            part = buffer[first : first + PART]

            def write(offset: int, piece: bytes) -> None:
                if self._interruptions != interruptions:
                    raise InspectError(f"reading {file} was interrupted")
                part[offset : offset + len(piece)] = piece
                if advance:
                    advance(len(piece))

            stop = start + first + len(part)
            if self._transport.get_range(url, file, start + first, stop, write) < stop:
                raise ends_early(file)

        list(self._in_threads(read_part, range(0, len(buffer), PART), _PARTS_AT_ONCE))

    def local_folder(self, files: Iterable[str]) -> Path:
        files = [file for file in files if self.exists(file)]
        if files and all(map(self._is_downloaded, files)):
            return self._snapshot.path
        try:
            folder = Path(tempfile.mkdtemp(prefix="ffn_inspect_"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            for file, content in zip(files, self.map(self.read_file, files), strict=True):
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (folder / file).write_bytes(content)
        except OSError as error:
            raise InspectError(f"cannot write a temporary copy of {self.repo_id}'s files: {error}") from error
        return folder

    def map(self, read: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return self._in_threads(read, items, CONNECTIONS)

    def _in_threads(self, read: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
        items = list(items)
        if len(items) < 2:
            yield from map(read, items)
            return
        pool = ThreadPoolExecutor(threads)
        try:
            yield from pool.map(read, items)
        except KeyboardInterrupt:
            self._interruptions += 1  # so that downloads under way stop too
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _is_downloaded(self, file: str) -> bool:
        with suppress(OSError):
            return (self._snapshot.path / file).is_file()
        return False
