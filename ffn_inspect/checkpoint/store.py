"""The tensors of all shards: a summary at once, and single tensors on demand."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

from ffn_inspect.checkpoint.folding import expert_number, expert_numbers, fold
from ffn_inspect.checkpoint.header import Pattern, Shard, patterns_of, read_header
from ffn_inspect.checkpoint.sources import Source
from ffn_inspect.checkpoint.tensors import Stored, Tensor

_OPEN_SHARDS = 12  # keeping every header parsed would take 250 MB for half a million tensors


class Store:
    def __init__(self, source: Source, shards: Sequence[Shard]) -> None:
        self.source = source
        self._shards = {shard.file: shard for shard in shards}
        self._files: dict[str, dict[str, None]] = defaultdict(dict)  # by folded name
        counts: dict[Pattern, int] = defaultdict(int)
        for shard in shards:
            for pattern, count in shard.patterns.items():
                counts[pattern] += count
                self._files[pattern[0]][shard.file] = None
        self.stored = tuple(Stored(*pattern, count) for pattern, count in counts.items())
        self._header = lru_cache(_OPEN_SHARDS)(lambda file: read_header(source, file))
        self._names = lru_cache(_OPEN_SHARDS)(self._group_names)
        self._ids = cache(self._group_ids)

    def tensor(self, name: str) -> Tensor | None:
        for file in self._files.get(fold(name), ()):
            if name in self._header(file).entries and name not in self._shards[file].without:
                return self._tensor(file, name)
        return None

    def tensors(self, stored: Stored) -> list[Tensor]:
        pattern = _pattern(stored)
        files = self._files.get(stored.name, ())
        members = [self._tensor(file, name) for file in files for name in self._names(file).get(pattern, ())]
        return sorted(members, key=lambda tensor: expert_number(tensor.name, stored.name) or 0)

    def expert_ids(self, stored: Stored) -> tuple[int, ...]:
        pattern = _pattern(stored)
        return tuple(sorted(n for file in self._files.get(stored.name, ()) for n in self._ids(file).get(pattern, ())))

    def holds(self, tensor: Tensor, stop: int) -> bool:
        """Whether the file really has the tensor's first `stop` bytes."""
        return tensor.start + stop <= self._shards[tensor.file].size

    def _tensor(self, file: str, name: str) -> Tensor:
        header = self._header(file)
        entry = header.entries[name]
        start, stop = entry.data_offsets
        return Tensor(name, entry.dtype, entry.shape, file, header.data_start + start, header.data_start + stop)

    def _group_names(self, file: str) -> dict[Pattern, list[str]]:
        entries, without = self._header(file).entries, self._shards[file].without
        groups = defaultdict(list)
        for name, pattern in zip(entries, patterns_of(entries), strict=True):
            if name not in without:
                groups[pattern].append(name)
        return groups

    def _group_ids(self, file: str) -> dict[Pattern, list[int]]:
        return {pattern: expert_numbers(names, pattern[0]) for pattern, names in self._names(file).items()}


def _pattern(stored: Stored) -> Pattern:
    return stored.name, stored.dtype, stored.shape, stored.nbytes
