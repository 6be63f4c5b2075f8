"""Which commit a revision is, and which files that commit has, asked as the Hub client asks."""

from typing import Annotated, TypeVar
from urllib.parse import quote

import msgspec
from huggingface_hub import constants
from msgspec import Meta, Struct

from ffn_inspect.errors import InspectError, UnreachableError
from ffn_inspect.sources.snapshots import COMMIT
from ffn_inspect.sources.transport import CHECK_ENDPOINT, Transport
from ffn_inspect.wording import short_bytes

LISTING_LIMIT = 50_000_000
PAGES_LIMIT = 1000

Answer = TypeVar("Answer")


class Listing(Struct, frozen=True):
    commit: str
    sizes: dict[str, int]  # by path


class _Revision(Struct):
    sha: Annotated[str, Meta(pattern=rf"\A{COMMIT}\Z")]


class _Entry(Struct):
    """As for the Hub client, whatever is not of the type `file` is a folder."""

    type: str
    path: str
    size: Annotated[int, Meta(ge=0)] = -1

    def __post_init__(self) -> None:
        if self.type == "file" and self.size < 0:
            raise ValueError("a file has no size")


_REVISION = msgspec.json.Decoder(_Revision)
_PAGE = msgspec.json.Decoder(list[_Entry])


def quoted(text: str, safe: str = "/") -> str:
    return quote(text, safe=safe, errors="replace")


def fetch_commit(transport: Transport, repo_id: str, revision: str) -> str:
    url = f"{constants.ENDPOINT}/api/models/{repo_id}/revision/{quoted(revision, safe='')}"
    content, _ = transport.get(url, "the file list", LISTING_LIMIT, constants.HF_HUB_ETAG_TIMEOUT)
    return _decode(_REVISION, content, repo_id).sha


def fetch_listing(transport: Transport, repo_id: str, commit: str) -> Listing:
    """From the pages of the tree: the `siblings` that come with a revision may be cut short or absent."""
    url: str | None = f"{constants.ENDPOINT}/api/models/{repo_id}/tree/{commit}?recursive=true&expand=false"
    sizes: dict[str, int] = {}
    pages = received = 0
    while url:
        content, url = transport.get(url, "the file list", LISTING_LIMIT, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        sizes |= {entry.path: entry.size for entry in _decode(_PAGE, content, repo_id) if entry.type == "file"}
        pages += 1
        received += len(content)
        if received > LISTING_LIMIT or pages > PAGES_LIMIT:
            limit = f"{short_bytes(LISTING_LIMIT)} in {PAGES_LIMIT:,} pages"
            raise InspectError(f"the file list of {repo_id} is past the limit of {limit}")
    return Listing(commit, sizes)


def _decode(decoder: msgspec.json.Decoder[Answer], content: bytes, repo_id: str) -> Answer:
    try:
        return decoder.decode(content)
    except (ValueError, RecursionError) as error:
        raise UnreachableError(f"the answer about {repo_id} is not the Hub's list of files", CHECK_ENDPOINT) from error
