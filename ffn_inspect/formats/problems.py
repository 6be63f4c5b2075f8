"""What can be wrong with a checkpoint's files."""

import json
from typing import Literal

from msgspec import Struct

from ffn_inspect.errors import InspectError

WRITE_AGAIN = "the file is damaged; fetch or write it again"

ProblemKind = Literal[
    "missing_shard",
    "truncated",
    "trailing_bytes",
    "lfs_pointer",
    "broken_header",
    "oversized_header",
    "inconsistent_header",
    "unknown_dtype",
    "broken_config",
    "broken_index",
    "missing_index",  # numbered shards without one
    "stale_index",
    "missing_tensors",  # index entries that no shard has
    "misplaced_tensors",  # in another shard than the index says
    "unindexed_file",
    "unindexed_tensors",
    "duplicate_tensors",
    "escaping_shard",
    "leftover_adapter",
    "duplicate_key",
    "non_finite_json",
]


class Problem(Struct, frozen=True):
    """`message` names the file. A `fatal` problem leaves part of the model unknown."""

    kind: ProblemKind
    file: str
    message: str
    hint: str | None = None
    tensors: tuple[str, ...] = ()
    fatal: bool = False


class UnreadableError(InspectError):
    """A problem that ends the reading of one file."""

    def __init__(self, kind: ProblemKind, file: str, message: str, hint: str | None = None) -> None:
        super().__init__(message, hint)
        self.problem = Problem(kind, file, message, hint, fatal=True)


def refuse_lfs_pointer(file: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise UnreadableError(
            "lfs_pointer", file, f"{file} is a Git LFS pointer, not the file itself", "run `git lfs pull` in the clone"
        )


def encoding_problems(kind: ProblemKind, file: str, head: bytes) -> list[Problem]:
    """Of a JSON file that we can read, but that loaders refuse, as they open it as plain UTF-8."""
    encoding = json.detect_encoding(head)
    if encoding == "utf-8":
        return []
    fault = "begins with a byte-order mark" if encoding == "utf-8-sig" else f"is {encoding.upper()} text"
    message = f"{file} {fault}, which transformers refuses"
    return [Problem(kind, file, message, "save it as UTF-8 without a byte-order mark")]
