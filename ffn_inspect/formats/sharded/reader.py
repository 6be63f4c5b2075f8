"""From a choice of files to their headers, with all that is wrong among them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from posixpath import normpath

from ffn_inspect.formats.problems import Problem, UnreadableError
from ffn_inspect.formats.sharded.choice import Choice, choose_without_index, set_name
from ffn_inspect.formats.sharded.container import Container, Shard
from ffn_inspect.formats.sharded.index import (
    REBUILD,
    compare,
    index_encoding_problems,
    names_by_file,
    read_index,
    total_size_if_large,
)
from ffn_inspect.progress import Progress
from ffn_inspect.sources.source import Source, stays_inside
from ffn_inspect.wording import counted


class ShardReader:
    """Gathers `notes` and `problems` as it reads. Only if `thorough` does it look for what cannot change an answer."""

    def __init__(self, container: Container, source: Source, thorough: bool, progress: Progress) -> None:
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self._container = container
        self._source = source
        self._thorough = thorough
        self._progress = progress
        self._known: dict[str, Shard] = {}

    def read(self, choice: Choice) -> list[Shard]:
        shards = self._read_choice(choice)
        self.problems += [problem for shard in shards for problem in shard.problems]
        self.notes += [note for shard in shards for note in shard.notes]
        return shards

    def look_for_leftovers(self, choice: Choice, shards: Sequence[Shard]) -> None:
        """Files of the same model that loaders which take every file of its kind would read too."""
        used = {shard.file for shard in shards}
        stem = set_name(choice.name).rpartition(".")[0]
        index = f"{set_name(choice.name)}.index.json"
        if not choice.index and self._source.exists(index):
            self._compare_unused_index(index, choice.name, shards)
        for file in self._weight_files():
            is_other_copy = file.startswith(("consolidated", f"{stem}.")) and set_name(file) != set_name(choice.name)
            if file in used or is_other_copy or not (choice.index or file.startswith(stem)):
                continue
            try:
                names = tuple(self._container.tensor_names(self._source, file))
                self._source.keep(file)
            except UnreadableError:
                names = ()
            message = (
                f"{file} ({counted(len(names), 'tensor')}) is not part of {choice.name}, so only some loaders read it"
            )
            self.problems.append(Problem("unindexed_file", file, message, "add it to the index, or remove it", names))

    def _compare_unused_index(self, index: str, single: str, shards: Sequence[Shard]) -> None:
        try:
            weight_map = self._read_index(index)
        except UnreadableError as error:
            self.problems.append(Problem(error.problem.kind, index, error.message, "remove it"))
            return
        if set(weight_map.values()) == {single}:
            self.problems += compare(self._container, self._source, index, weight_map, shards)
        else:
            message = f"{index} is stale: it names other files, but transformers loads {single}"
            self.problems.append(Problem("stale_index", index, message, "remove whichever is out of date"))

    def _read_choice(self, choice: Choice) -> list[Shard]:
        self.notes += choice.notes
        self.problems += choice.problems
        if choice.by_rank:
            return self._read_files(choice.files)
        if not choice.index:
            return self._without_repeats(self._read_files(choice.files), {})
        if not self._thorough:
            shards = self._read_by_name(choice.index)
            if shards:
                return shards
        try:
            weight_map = self._read_index(choice.index)
        except UnreadableError as error:
            self.problems.append(error.problem)
            if not self._thorough:
                return []
            return self._read_choice(choose_without_index(self._container, self._source, stale=choice.index))
        self.problems += index_encoding_problems(self._source, choice.index)
        return self._read_indexed(choice.index, weight_map)

    def _read_index(self, index: str) -> dict[str, str]:
        weight_map = read_index(self._source, index)
        self._source.keep(index)
        return weight_map

    def _read_by_name(self, index: str) -> list[Shard]:
        """The files named like the index, if they hold exactly the bytes that it declares.

        That spares fetching and parsing an index that can be 60 MB.
        """
        total = total_size_if_large(self._source, index)
        if total is None:
            return []
        shards = self._read_files([file for file in self._weight_files() if set_name(file) == set_name(index)])
        found = sum(pattern[3] * count for shard in shards for pattern, count in shard.patterns.items())
        is_sound = all(shard.size for shard in shards) and not _may_repeat(shards)
        if found != total or not is_sound:
            return []
        self._source.keep(index)
        return shards

    def _read_indexed(self, index: str, weight_map: dict[str, str]) -> list[Shard]:
        named = set(weight_map.values())
        if any(file.startswith("./") for file in named):
            weight_map = {name: normpath(file) for name, file in weight_map.items()}
            named = set(weight_map.values())
        escaping = {file for file in named if not stays_inside(file)}
        present = sorted(file for file in named - escaping if self._source.exists(file))
        for file, names in names_by_file(weight_map, escaping).items():
            message = f"{index} names a shard outside the model's folder: {file}"
            hint = "do not trust this checkpoint"
            self.problems.append(Problem("escaping_shard", index, message, hint, names, fatal=True))
        if not present and not escaping and any(set_name(f) == set_name(index) for f in self._weight_files()):
            choice = choose_without_index(self._container, self._source, index)
            message = (
                f"{index} is stale: none of the {counted(len(named), 'file')} that it names is present, "
                f"so the folder's own {len(choice.files)} were read"
            )
            self.notes.append(message)
            self.problems.append(Problem("stale_index", index, message, REBUILD))
            return self._read_choice(choice)
        for file, names in names_by_file(weight_map, named - escaping - set(present)).items():
            message = f"{file} is missing; the index places {counted(len(names), 'tensor')} in it"
            # With no shard at all, the config still gives an honest answer.
            self.problems.append(
                Problem("missing_shard", file, message, "fetch this shard", names, fatal=bool(present))
            )
        shards = self._without_repeats(self._read_files(present), weight_map)
        if self._thorough:
            self.problems += compare(self._container, self._source, index, weight_map, shards)
        return shards

    def _weight_files(self) -> list[str]:
        return self._container.weight_files(self._source)

    def _read_shard(self, file: str, without: frozenset[str] = frozenset()) -> Shard:
        return self._container.read_shard(self._source, file, without)

    def _read_files(self, files: Sequence[str]) -> list[Shard]:
        new = [file for file in files if file not in self._known]
        for done, shard in enumerate(self._source.map(self._read_shard, new), 1):
            self._known[shard.file] = shard
            self._progress("reading headers", done, len(new))
        return [self._known[file] for file in files]

    def _without_repeats(self, shards: list[Shard], weight_map: dict[str, str]) -> list[Shard]:
        """Keep one copy of each tensor: that which the index points to, or else the last, as transformers would."""
        if not _may_repeat(shards):
            return shards
        holders = defaultdict(list)
        for shard in _sharing_patterns(shards):
            for name in self._container.tensor_names(self._source, shard.file):
                holders[name].append(shard.file)
        repeats, dropped = defaultdict(list), defaultdict(set)
        for name, files in holders.items():
            kept = weight_map[name] if weight_map.get(name) in files else files[-1]
            for file in files:
                if file != kept:
                    repeats[file, kept].append(name)
                    dropped[file].add(name)
        for (file, kept), names in repeats.items():
            message = (
                f"{file} and {kept} share {counted(len(names), 'tensor name')}, so the result depends on the loader; "
                f"those in {kept} are used here"
            )
            self.problems.append(
                Problem("duplicate_tensors", file, message, "remove the unwanted copies", tuple(names))
            )
        if repeats:
            repeated = set().union(*dropped.values())
            self.notes.append(f"counted once: {counted(len(repeated), 'tensor')} in several shards")
        return [self._read_shard(s.file, frozenset(dropped[s.file])) if s.file in dropped else s for s in shards]


def _sharing_patterns(shards: Sequence[Shard]) -> list[Shard]:
    names = [{pattern[0] for pattern in shard.patterns} for shard in shards]
    shared = {name for name, count in Counter(chain.from_iterable(names)).items() if count > 1}
    return [shard for shard, own in zip(shards, names, strict=True) if not shared.isdisjoint(own)]


def _may_repeat(shards: Sequence[Shard]) -> bool:
    hashes = [shard.name_hashes for shard in _sharing_patterns(shards)]
    return len(set(chain.from_iterable(hashes))) < sum(map(len, hashes))
