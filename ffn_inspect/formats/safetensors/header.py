"""Reading and checking one safetensors header.

A header can name 100,000 tensors, so each step over its entries is one pass in C, and only a summary is kept.
"""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from operator import attrgetter, sub
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from ffn_inspect.formats.folding import fold_all
from ffn_inspect.formats.problems import WRITE_AGAIN, Problem, ProblemKind, UnreadableError, refuse_lfs_pointer
from ffn_inspect.formats.sharded.container import Shard
from ffn_inspect.formats.tensors import AXES_LIMIT, DTYPE_BITS, Pattern
from ffn_inspect.sources.source import FETCH_AGAIN, Source
from ffn_inspect.wording import counted, short_bytes

HEADER_LIMIT = 100_000_000  # that of the safetensors library
_FIRST_READ = 100_000  # as the Hub client reads; it spares DeepSeek-V3 a second request for each of its 163 shards
_OTHER_FORMATS = {b"GGUF": "a GGUF file", b"PK\x03\x04": "a zip archive, as torch.save writes", b"<!DOC": "a web page"}

_Size = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Entry(Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Size, ...], Meta(max_length=AXES_LIMIT)]
    data_offsets: tuple[_Size, _Size]


class Header(Struct, frozen=True):
    entries: dict[str, Entry]
    data_start: int
    file_size: int


class SafetensorsShard(Shard, frozen=True):
    def starts(self, source: Source) -> dict[Pattern, dict[str, int]]:
        header = read_header(source, self.file)
        starts: dict[Pattern, dict[str, int]] = defaultdict(dict)
        for (name, entry), pattern in zip(header.entries.items(), patterns_of(header.entries), strict=True):
            if name not in self.without:
                starts[pattern][name] = header.data_start + entry.data_offsets[0]
        return starts


_ENTRIES = msgspec.json.Decoder(dict[str, Entry])
_ENTRY = msgspec.json.Decoder(Entry)
_METADATA = msgspec.json.Decoder(dict[str, str] | None)
_USUAL_METADATA = re.compile(rb'\{"__metadata__":\{"\w+":"[\w.]*"(?:,"\w+":"[\w.]*")*+\},(?=")')


def read_header(source: Source, file: str) -> Header:
    head, size = source.peek(file, 0, _FIRST_READ)
    refuse_lfs_pointer(file, head)
    if size < 8:
        raise UnreadableError("truncated", file, f"{file} is truncated: it holds {counted(size, 'byte')}", FETCH_AGAIN)
    length = int.from_bytes(head[:8], "little")
    if length > HEADER_LIMIT:
        for magic, other in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise UnreadableError("broken_header", file, f"{file} is not a safetensors file but {other}")
        message = f"{file} declares an oversized header of {length:,} bytes; the limit is {short_bytes(HEADER_LIMIT)}"
        raise UnreadableError("oversized_header", file, message, "it is damaged, or not a safetensors file")
    if 8 + length > size:
        message = f"{file} is truncated: it holds {counted(size, 'byte')}, and its header alone needs {8 + length:,}"
        raise UnreadableError("truncated", file, message, FETCH_AGAIN)
    text = head[8 : 8 + length]
    if len(text) < length:
        text += source.peek(file, len(head), 8 + length)[0]
    try:
        entries = _decode(text)
    except (ValueError, RecursionError) as error:
        raise UnreadableError("broken_header", file, f"{file} has a broken header: {error}", WRITE_AGAIN) from error
    return Header(entries, 8 + length, size)


def tensor_names(source: Source, file: str) -> Collection[str]:
    return read_header(source, file).entries


def _decode(text: bytes) -> dict[str, Entry]:
    metadata = _USUAL_METADATA.match(text)
    try:
        entries = _ENTRIES.decode(b"{" + text[metadata.end() :] if metadata else text)
        if "__metadata__" not in entries:
            return entries
    except msgspec.ValidationError:
        pass
    # One entry at a time, to pass over any metadata and to name the entry at fault.
    entries = {}
    for name, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
        try:
            if name == "__metadata__":
                _METADATA.decode(raw)
            else:
                entries[name] = _ENTRY.decode(raw)
        except msgspec.ValidationError as error:
            raise ValueError(f"{name:.200}: {error}") from error
    return entries


def read_shard(source: Source, file: str, without: frozenset[str] = frozenset()) -> Shard:
    try:
        shard = _summary(file, read_header(source, file), without)
    except UnreadableError as error:
        return Shard(file, problems=(error.problem,))
    # Only once the entries are gone: while one thread writes, the others run, and each would hold a parsed header.
    source.keep(file)
    return shard


def _summary(file: str, header: Header, without: frozenset[str]) -> Shard:
    entries = header.entries
    offsets = list(chain.from_iterable(map(attrgetter("data_offsets"), entries.values())))
    starts, stops = offsets[::2], offsets[1::2]
    dtypes = map(attrgetter("dtype"), entries.values())
    shapes = map(attrgetter("shape"), entries.values())
    patterns = Counter(zip(fold_all(entries), dtypes, shapes, map(sub, stops, starts), strict=True))
    problems = tuple(_check(file, header, patterns, starts, stops))
    if without:
        patterns -= Counter(patterns_of({name: entries[name] for name in without}))
    name_hashes = array("q", list(map(hash, entries)))
    return SafetensorsShard(file, header.file_size, patterns, name_hashes, problems=problems, without=without)


def patterns_of(entries: dict[str, Entry]) -> list[Pattern]:
    return [
        (folded, entry.dtype, entry.shape, entry.data_offsets[1] - entry.data_offsets[0])
        for folded, entry in zip(fold_all(entries), entries.values(), strict=True)
    ]


def _check(
    file: str, header: Header, patterns: Collection[Pattern], starts: list[int], stops: list[int]
) -> Iterator[Problem]:
    entries = header.entries

    def problem(kind: ProblemKind, text: str, hint: str, tensors: Collection[str] = (), fatal: bool = True) -> Problem:
        return Problem(kind, file, f"{file} {text}", hint, tuple(tensors), fatal)

    kinds = {pattern[1:] for pattern in patterns}
    unknown = {dtype for dtype, _, _ in kinds} - DTYPE_BITS.keys()
    if unknown:
        names = [name for name, entry in entries.items() if entry.dtype in unknown]
        text = f"holds {counted(len(names), 'tensor')} of unknown dtype {', '.join(sorted(unknown)):.60}"
        yield problem("unknown_dtype", text, "a newer ffn-inspect may know it", names, fatal=False)
    wrong = {kind for kind in kinds if not _size_fits(*kind)}
    if wrong:
        found = {name: p[1:] for name, p in zip(entries, patterns_of(entries), strict=True) if p[1:] in wrong}
        name, (dtype, shape, nbytes) = next(iter(found.items()))
        text = f"has an inconsistent header: {name} is {dtype} {list(shape)}, but its offsets span {nbytes:,} bytes"
        yield problem("inconsistent_header", text, WRITE_AGAIN, found)
        return
    is_tiled = _tiles(starts, stops)
    if not is_tiled:  # a header need not list its tensors in the order of their bytes
        starts, stops = sorted(starts), sorted(stops)
        is_tiled = _tiles(starts, stops)
    if not is_tiled:
        start, expected = next(pair for pair in zip(starts, [0, *stops], strict=False) if pair[0] != pair[1])
        names = [name for name, entry in entries.items() if entry.data_offsets[0] == start]
        fault = "overlaps another tensor" if start < expected else f"follows a gap of {start - expected:,} bytes"
        yield problem("inconsistent_header", f"has an inconsistent header: {names[-1]} {fault}", WRITE_AGAIN, names)
        return
    present = header.file_size - header.data_start
    missing = (stops[-1] if stops else 0) - present
    if missing > 0:
        names = [name for name, entry in entries.items() if entry.data_offsets[1] > present]
        text = f"is truncated: it lacks its last {counted(missing, 'byte')}, which hits {counted(len(names), 'tensor')}"
        yield problem("truncated", text, FETCH_AGAIN, names)
    elif missing < 0:
        text = f"has {counted(-missing, 'byte')} after its last tensor, so the safetensors library refuses it"
        yield problem("trailing_bytes", text, WRITE_AGAIN, fatal=False)


def _size_fits(dtype: str, shape: tuple[int, ...], nbytes: int) -> bool:
    if dtype not in DTYPE_BITS:
        return nbytes >= 0
    return math.prod(shape) * DTYPE_BITS[dtype] == nbytes * 8


def _tiles(starts: list[int], stops: list[int]) -> bool:
    return not starts or (starts[0] == 0 and starts[1:] == stops[:-1])
