"""One GGUF file: its metadata, and where its tensors lie. What is refused follows ggml's own reader, `gguf.cpp`."""

import math
from collections import defaultdict

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.folding import fold
from ffn_inspect.formats.gguf.cursor import Cursor
from ffn_inspect.formats.gguf.metadata import Metadata, read_metadata, read_name
from ffn_inspect.formats.gguf.types import TYPES, UNKNOWN_TYPE
from ffn_inspect.formats.problems import Problem, UnreadableError
from ffn_inspect.formats.tensors import EXPERT, Pattern, Tensor
from ffn_inspect.sources.source import FETCH_AGAIN, Advance, Source
from ffn_inspect.wording import counted

MOST_TENSORS = 50_000
_LONGEST_NAME = 256
_MOST_AXES = 4
_LONGEST_AXIS = 2**31
_USUAL_ALIGNMENT = 32


class GgufFile(Struct, frozen=True):
    """Experts are stacked, so even the largest models have few enough tensors to keep them all."""

    file: str
    size: int
    tensors: tuple[Tensor, ...]

    @property
    def patterns(self) -> dict[Pattern, int]:
        return {pattern: len(starts) for pattern, starts in self._starts().items()}

    @property
    def strided(self) -> tuple[str, ...]:
        return ()

    def starts(self, source: Source) -> dict[Pattern, dict[str, int]]:
        return self._starts()

    def read_into(
        self, source: Source, tensor: Tensor, start: int, buffer: memoryview, advance: Advance | None
    ) -> None:
        source.read_into(self.file, tensor.start + start, buffer, advance)

    def _starts(self) -> dict[Pattern, dict[str, int]]:
        starts: dict[Pattern, dict[str, int]] = defaultdict(dict)
        for tensor in self.tensors:
            starts[fold(tensor.name), tensor.dtype, tensor.shape, tensor.nbytes][tensor.name] = tensor.start
        return starts


class Header(Struct, frozen=True):
    metadata: Metadata
    file: GgufFile
    problems: tuple[Problem, ...]


class _Entry(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]  # outermost axis first, which is the reverse of ggml's order
    type: int
    offset: int


def read_header(source: Source, file: str) -> Header:
    cursor = Cursor(source, file)
    _read_version(cursor)
    tensor_count, key_count = cursor.numbers("Q", 2)
    if tensor_count > MOST_TENSORS:
        raise cursor.past_limit(f"{tensor_count:,} tensors", f"{MOST_TENSORS:,}")
    metadata = read_metadata(cursor, key_count)
    alignment = metadata.get("general.alignment", _USUAL_ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment < 2**32 or alignment.bit_count() != 1:
        raise cursor.broken("has a general.alignment that is no power of two")
    entries = [_read_entry(cursor) for _ in range(tensor_count)]
    summary = GgufFile(file, cursor.size, _placed(cursor, entries, alignment))
    problems = (*_truncation(summary), *_unknown_types(summary))
    if not any(problem.fatal for problem in problems):
        source.keep(file)
    return Header(metadata, summary, problems)


def _read_version(cursor: Cursor) -> None:
    if cursor.take(4) != b"GGUF":
        raise cursor.broken("is not a GGUF file: it does not begin with those four letters")
    version = cursor.integer("I")
    if version in (2 << 24, 3 << 24):
        raise InspectError(f"{cursor.file} is big-endian, which is not read", "convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise InspectError(f"{cursor.file} is of GGUF version {version}; versions 2 and 3 are read")


def _read_entry(cursor: Cursor) -> _Entry:
    name = read_name(cursor, "tensor name", _LONGEST_NAME)
    if EXPERT in name:
        raise cursor.broken(f"has a tensor with {EXPERT} in its name, {name}")
    axes = cursor.integer("I")
    if axes > _MOST_AXES:
        raise cursor.broken(f"gives {name} {axes:,} axes, where ggml has at most {_MOST_AXES}")
    shape = cursor.numbers("Q", axes)[::-1]
    if max(shape, default=0) >= _LONGEST_AXIS or math.prod(shape) >= 2**60:
        raise cursor.broken(f"gives {name} the impossible shape {list(shape)}")
    return _Entry(name, shape, type=cursor.integer("I"), offset=cursor.integer("Q"))


def _placed(cursor: Cursor, entries: list[_Entry], alignment: int) -> tuple[Tensor, ...]:
    """Each tensor has to follow the one before it, so none can share bytes with another."""

    def inconsistent(why: str) -> UnreadableError:
        return UnreadableError("inconsistent_header", cursor.file, f"{cursor.file} {why}", "convert the model again")

    def aligned(position: int) -> int:
        return position + -position % alignment

    data_start = aligned(cursor.position)
    tensors: dict[str, Tensor] = {}
    expected = 0
    ends = [*(entry.offset for entry in entries), cursor.size - data_start][1:]
    for entry, end in zip(entries, ends, strict=True):
        if entry.name in tensors:
            raise inconsistent(f"has two tensors called {entry.name}")
        if entry.offset != expected:
            raise inconsistent(f"puts {entry.name} at offset {entry.offset:,}, where {expected:,} is next")
        if kind := TYPES.get(entry.type):
            row = entry.shape[-1] if entry.shape else 1
            if row % kind.values:
                raise inconsistent(f"gives {entry.name} rows of {row:,}, but {kind.name} has blocks of {kind.values}")
            dtype, nbytes = kind.name, math.prod(entry.shape) // kind.values * kind.nbytes
        else:
            dtype, nbytes = f"{UNKNOWN_TYPE}{entry.type}", max(end - entry.offset, 0)
        start = data_start + entry.offset
        if start + nbytes >= 2**63:
            raise inconsistent(f"puts {entry.name} beyond the end of any file")
        tensors[entry.name] = Tensor(entry.name, dtype, entry.shape, cursor.file, start, start + nbytes)
        expected = aligned(entry.offset + nbytes)
    return tuple(tensors.values())


def _truncation(summary: GgufFile) -> list[Problem]:
    cut = [tensor for tensor in summary.tensors if tensor.stop > summary.size]
    if not cut:
        return []
    message = f"{summary.file} is truncated: it has {summary.size:,} of {cut[-1].stop:,} bytes"
    message += f", which cuts off {counted(len(cut), 'tensor')}"
    names = tuple(tensor.name for tensor in cut)
    return [Problem("truncated", summary.file, message, FETCH_AGAIN, names, fatal=True)]


def _unknown_types(summary: GgufFile) -> list[Problem]:
    unknown = [tensor for tensor in summary.tensors if tensor.dtype.startswith(UNKNOWN_TYPE)]
    if not unknown:
        return []
    message = f"{summary.file} stores {unknown[0].name} as {unknown[0].dtype}, which is not known"
    hint = "it may be from a newer llama.cpp, or from a fork"
    return [Problem("unknown_dtype", summary.file, message, hint, tuple(tensor.name for tensor in unknown))]
