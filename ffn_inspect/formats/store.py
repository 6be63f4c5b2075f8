"""The tensors of all shards: a summary at once, and single tensors on demand."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from threading import Lock
from typing import Any

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.folding import expert_number, expert_numbers, fold
from ffn_inspect.formats.safetensors.header import Pattern, Shard, patterns_of, read_header
from ffn_inspect.formats.tensors import EXPERT, Stored, Tensor
from ffn_inspect.sources.source import Source

_NAMES_KEPT = 256  # folded names whose tensors are kept as objects; all of a large mixture's would take 250 MB


class _Members(Struct, frozen=True):
    """Where one file keeps the tensors of one pattern, in 16 bytes a tensor."""

    numbers: Sequence[int]
    starts: Sequence[int]  # from the end of the header
    names: Sequence[str]  # only where the numbers do not spell them


class _Contents(Struct, frozen=True):
    data_start: int
    members: dict[Pattern, _Members]


class Store:
    """Each header is parsed at most once more, however the tensors are spread over the shards."""

    def __init__(self, source: Source, shards: Sequence[Shard]) -> None:
        self.source = source
        self._shards = {shard.file: shard for shard in shards}
        self._files: dict[Pattern, list[str]] = defaultdict(list)
        counts: dict[Pattern, int] = defaultdict(int)
        for shard in shards:
            for pattern, count in shard.patterns.items():
                counts[pattern] += count
                self._files[pattern].append(shard.file)
        self.stored = tuple(Stored(*pattern, count) for pattern, count in counts.items())
        self._stored_by_name: dict[str, list[Stored]] = defaultdict(list)
        for stored in self.stored:
            self._stored_by_name[stored.name].append(stored)
        self._contents: dict[str, _Contents] = {}
        self._recent: dict[str, dict[str, Tensor]] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.source, list(self._shards.values()))

    def tensor(self, name: str) -> Tensor | None:
        folded = fold(name)
        with self._lock:
            if folded not in self._recent:
                if len(self._recent) == _NAMES_KEPT:
                    del self._recent[next(iter(self._recent))]
                kinds = self._stored_by_name.get(folded, ())
                self._recent[folded] = {tensor.name: tensor for stored in kinds for tensor in self.tensors(stored)}
            return self._recent[folded].get(name)

    def tensors(self, stored: Stored) -> list[Tensor]:
        found = []
        for file in self._files.get(_pattern(stored), ()):
            contents = self._contents_of(file)
            members = contents.members[_pattern(stored)]
            names = members.names or [stored.name.replace(EXPERT, str(number)) for number in members.numbers]
            for name, offset in zip(names, members.starts, strict=True):
                start = contents.data_start + offset
                found.append(Tensor(name, stored.dtype, stored.shape, file, start, start + stored.nbytes))
        return sorted(found, key=lambda tensor: expert_number(tensor.name, stored.name) or 0)

    def expert_ids(self, stored: Stored) -> tuple[int, ...]:
        numbers: list[int] = []
        for file in self._files.get(_pattern(stored), ()):
            numbers += self._contents_of(file).members[_pattern(stored)].numbers
        return tuple(sorted(numbers))

    def holds(self, tensor: Tensor, stop: int) -> bool:
        """Whether the file really has the tensor's first `stop` bytes."""
        return tensor.start + stop <= self._shards[tensor.file].size

    def _contents_of(self, file: str) -> _Contents:
        if file not in self._contents:
            self._contents[file] = _read_contents(self.source, self._shards[file])
        return self._contents[file]


def _read_contents(source: Source, shard: Shard) -> _Contents:
    header = read_header(source, shard.file)
    names_by_pattern = defaultdict(list)
    for name, pattern in zip(header.entries, patterns_of(header.entries), strict=True):
        if name not in shard.without:
            names_by_pattern[pattern].append(name)
    if names_by_pattern.keys() != shard.patterns.keys():
        raise InspectError(f"{shard.file} changed while it was being read", "run the command again")
    members = {}
    for pattern, names in names_by_pattern.items():
        folded = pattern[0]
        numbers = array("q", expert_numbers(names, folded))
        starts = array("q", [header.entries[name].data_offsets[0] for name in names])
        is_spelled_by_numbers = folded.count(EXPERT) == 1 and len(numbers) == len(names)
        members[pattern] = _Members(numbers, starts, () if is_spelled_by_numbers else names)
    return _Contents(header.data_start, members)


def _pattern(stored: Stored) -> Pattern:
    return stored.name, stored.dtype, stored.shape, stored.nbytes
