"""The tensors of all of a model's files: a summary at once, and single tensors on demand."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from threading import Lock
from typing import Any

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.folding import expert_number, expert_numbers, fold_lists
from ffn_inspect.formats.interface import TensorFile
from ffn_inspect.formats.networks import networks_among
from ffn_inspect.formats.tensors import EXPERT, Pattern, Stored, Tensor
from ffn_inspect.sources.source import Advance, Source

_NAMES_KEPT = 256  # folded names whose tensors are kept as objects; all of a large mixture's would take 250 MB


class _Members(Struct, frozen=True):
    """Where one file keeps the tensors of one pattern, in 16 bytes a tensor."""

    numbers: Sequence[int]
    starts: Sequence[int]
    names: Sequence[str]  # only where the numbers do not spell them


class Store:
    """Each header is parsed at most once more, however the tensors are spread over the files."""

    def __init__(
        self,
        source: Source,
        files: Sequence[TensorFile],
        expert_lists: frozenset[str] = frozenset(),
        networks: frozenset[str] = frozenset(),
    ) -> None:
        """`expert_lists` are the paths of lists of experts that have no usual name, such as `layers.3.moe`.

        `networks` begin the names of members that are no FFNs, whatever their list is called. Most show in the tensors.
        """
        self.source = source
        self.expert_lists = expert_lists
        tensors = ((name, shape) for summary in files for name, _, shape, _ in summary.patterns)
        self.networks = networks | networks_among(tensors)
        self._files = {summary.file: summary for summary in files}
        self._holders: dict[Pattern, list[str]] = defaultdict(list)
        counts: dict[Pattern, int] = defaultdict(int)
        for summary in files:
            for pattern, count in self._patterns_of(summary):
                counts[pattern] += count
                if summary.file not in self._holders[pattern][-1:]:
                    self._holders[pattern].append(summary.file)
        self.stored = tuple(Stored(*pattern, count) for pattern, count in counts.items())
        self._stored_by_name: dict[str, list[Stored]] = defaultdict(list)
        for stored in self.stored:
            self._stored_by_name[stored.name].append(stored)
        self._members: dict[str, dict[Pattern, _Members]] = {}
        self._recent: dict[str, dict[str, Tensor]] = {}
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.source, list(self._files.values()), self.expert_lists, self.networks)

    def with_expert_lists(self, expert_lists: frozenset[str], networks: frozenset[str]) -> "Store":
        return Store(self.source, list(self._files.values()), expert_lists, networks)

    def fold(self, name: str) -> str:
        return fold_lists(name, self.expert_lists, self.networks)

    def _patterns_of(self, summary: TensorFile) -> Iterable[tuple[Pattern, int]]:
        """With their counts. The summary has lost the numbers of networks, which only the header can give back."""
        if self.networks:
            return [(pattern, len(own)) for pattern, own in self._regrouped(summary.starts(self.source)).items()]
        return [(self._refolded(pattern), count) for pattern, count in summary.patterns.items()]

    def _regrouped(self, starts: dict[Pattern, dict[str, int]]) -> dict[Pattern, dict[str, int]]:
        joined: dict[Pattern, dict[str, int]] = defaultdict(dict)
        for pattern, own in starts.items():
            if pattern[0].partition(EXPERT)[0] in self.networks:
                for name, start in own.items():
                    joined[self.fold(name), *pattern[1:]][name] = start
            else:
                joined[self._refolded(pattern)].update(own)
        return joined

    def _refolded(self, pattern: Pattern) -> Pattern:
        return (self.fold(pattern[0]), *pattern[1:]) if self.expert_lists else pattern

    def named(self, folded: str) -> Sequence[Stored]:
        return self._stored_by_name.get(folded, ())

    def tensor(self, name: str) -> Tensor | None:
        folded = self.fold(name)
        with self._lock:
            if folded not in self._recent:
                if len(self._recent) == _NAMES_KEPT:
                    del self._recent[next(iter(self._recent))]
                kinds = self.named(folded)
                self._recent[folded] = {tensor.name: tensor for stored in kinds for tensor in self.tensors(stored)}
            return self._recent[folded].get(name)

    def tensors(self, stored: Stored) -> list[Tensor]:
        found = []
        for file in self._holders.get(stored.pattern, ()):
            members = self._members_in(file)[stored.pattern]
            names = members.names or [stored.name.replace(EXPERT, str(number)) for number in members.numbers]
            for name, start in zip(names, members.starts, strict=True):
                found.append(Tensor(name, stored.dtype, stored.shape, file, start, start + stored.nbytes))
        return sorted(found, key=lambda tensor: expert_number(tensor.name, stored.name) or 0)

    def expert_ids(self, stored: Stored) -> tuple[int, ...]:
        numbers: list[int] = []
        for file in self._holders.get(stored.pattern, ()):
            numbers += self._members_in(file)[stored.pattern].numbers
        return tuple(sorted(numbers))

    def holds(self, tensor: Tensor, stop: int) -> bool:
        """Whether the file really has the tensor's first `stop` bytes."""
        return tensor.start + stop <= self._files[tensor.file].size

    def is_strided(self, tensor: Tensor) -> bool:
        """If so, its range of the file does not hold its values in order, and it is best read whole."""
        return tensor.name in self._files[tensor.file].strided

    def peek(self, tensor: Tensor) -> bytes:
        """A small tensor that serves as metadata, which the source can keep."""
        if not self.is_strided(tensor):
            return self.source.peek(tensor.file, tensor.start, tensor.stop)[0]
        content = bytearray(tensor.nbytes)
        self.read_into(tensor, 0, memoryview(content))
        return bytes(content)

    def read_into(self, tensor: Tensor, start: int, buffer: memoryview, advance: Advance | None = None) -> None:
        self._files[tensor.file].read_into(self.source, tensor, start, buffer, advance)

    def _members_in(self, file: str) -> dict[Pattern, _Members]:
        if file not in self._members:
            starts = self._files[file].starts(self.source)
            if starts.keys() != self._files[file].patterns.keys():
                raise InspectError(f"{file} changed while it was being read", "run the command again")
            joined = self._regrouped(starts)
            self._members[file] = {pattern: _compact(pattern[0], own) for pattern, own in joined.items()}
        return self._members[file]


def _compact(folded: str, starts: dict[str, int]) -> _Members:
    numbers = array("q", expert_numbers(starts, folded))
    is_spelled_by_numbers = folded.count(EXPERT) == 1 and len(numbers) == len(starts)
    names = () if is_spelled_by_numbers else list(starts)
    return _Members(numbers, array("Q", starts.values()), names)
