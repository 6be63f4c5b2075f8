"""What the search for a model's files needs to know of a kind of file."""

import re
from collections.abc import Callable, Collection

from msgspec import Struct

from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.tensors import Pattern, Tensor
from ffn_inspect.sources.source import Advance, Source


class Shard(Struct, frozen=True):
    """The summary of a file. An unreadable one has only a problem; a readable one is of its format's subclass."""

    file: str
    size: int = 0
    patterns: dict[Pattern, int] = {}
    name_hashes: Collection[int] = ()  # enough to tell that no name is in two shards
    problems: tuple[Problem, ...] = ()
    without: frozenset[str] = frozenset()  # tensors that are taken from another shard
    notes: tuple[str, ...] = ()
    strided: Collection[str] = ()
    aliases: tuple[tuple[str, ...], ...] = ()  # each group names one tensor

    def starts(self, source: Source) -> dict[Pattern, dict[str, int]]:
        return {}

    def read_into(
        self, source: Source, tensor: Tensor, start: int, buffer: memoryview, advance: Advance | None
    ) -> None:
        source.read_into(self.file, tensor.start + start, buffer, advance)


class Container(Struct, frozen=True, kw_only=True):
    title: str
    suffixes: tuple[str, ...]  # of a file that is given as MODEL
    usual_files: tuple[str, ...]  # in order of preference; each stands for its index too
    weight_file: re.Pattern[str]  # the names that are taken for weights in a folder
    rivals: tuple[str, ...] = ()  # another format's files, which win over weights without `model` in their name
    read_shard: Callable[[Source, str, frozenset[str]], Shard]  # leaving out the given tensors
    tensor_names: Callable[[Source, str], Collection[str]]

    def weight_files(self, source: Source) -> list[str]:
        return list(filter(self.weight_file.fullmatch, source.list_files()))
