"""Matrices that are stored as one slice for each tensor-parallel rank, under one name in several files.

SGLang loads Grok-2 so: each rank reads the files `*-TP-common` and those of its own number, `*-TP-000` and so on.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.problems import Problem, UnreadableError
from ffn_inspect.formats.safetensors.header import read_header
from ffn_inspect.formats.sharded.container import Shard
from ffn_inspect.formats.tensors import Pattern, Tensor
from ffn_inspect.sources.source import Advance, Source

_RANKED = re.compile(r"(.*)-TP-([0-9]{3}|common)\.safetensors")
# Tensor parallelism cuts the outputs of the first matrices of a block, and the inputs of its last.
_CUT_IN_ROWS = ("w1", "w3", "gate_proj", "up_proj", "q_proj", "k_proj", "v_proj")
_CUT_IN_COLUMNS = ("w2", "down_proj", "o_proj")


class Joined(Shard, frozen=True, kw_only=True):
    """The files of all ranks, seen as one in which each tensor lies at its offset times the number of ranks."""

    ranks: tuple[Shard, ...]
    data_starts: tuple[int, ...]  # of each rank's file

    def starts(self, source: Source) -> dict[Pattern, dict[str, int]]:
        count, first = len(self.ranks), self.data_starts[0]
        return {
            _whole(pattern, count): {name: (start - first) * count for name, start in starts.items()}
            for pattern, starts in self.ranks[0].starts(source).items()
        }

    def read_into(
        self, source: Source, tensor: Tensor, start: int, buffer: memoryview, advance: Advance | None
    ) -> None:
        if not buffer:
            return
        count = len(self.ranks)
        # The tensor is a run from each rank in turn: once if it was cut in rows, or else once for each row.
        turns = 1 if _module(tensor.name) in _CUT_IN_ROWS else tensor.shape[0]
        run = tensor.nbytes // count // turns
        stop = start + len(buffer)
        for rank, (shard, data_start) in enumerate(zip(self.ranks, self.data_starts, strict=True)):
            first, last = (_bytes_of_rank(position, rank, run, count) for position in (start, stop))
            own = memoryview(bytearray(last - first))
            if own:
                source.read_into(shard.file, data_start + tensor.start // count + first, own, advance)
            done = first
            while done < last:
                turn, within = divmod(done, run)
                length = min(run - within, last - done)
                place = (turn * count + rank) * run + within - start
                buffer[place : place + length] = own[done - first : done - first + length]
                done += length


def _bytes_of_rank(position: int, rank: int, run: int, count: int) -> int:
    """How many of the bytes before a position of the whole tensor are this rank's."""
    turns, within = divmod(position, run * count)
    return turns * run + min(max(within - rank * run, 0), run)


def is_ranked(file: str) -> bool:
    return _RANKED.fullmatch(file) is not None


def join_ranks(source: Source, shards: Sequence[Shard], problems: list[Problem]) -> list[Shard]:
    """The common files as they are, and one file for each set of slices."""
    files: list[Shard] = []
    sets: dict[str, dict[int, Shard]] = defaultdict(dict)
    for shard in shards:
        match = _RANKED.fullmatch(shard.file)
        if match and match[2] != "common":
            sets[match[1]][int(match[2])] = shard
        else:
            files.append(shard)
    count = 1 + max((rank for ranks in sets.values() for rank in ranks), default=0)
    for stem, ranks in sets.items():
        try:
            for rank in range(count):
                if rank not in ranks:
                    file = f"{stem}-TP-{rank:03}.safetensors"
                    raise UnreadableError("missing_shard", file, f"{file} is missing", "fetch this rank's slices")
            if all(shard.size for shard in ranks.values()):  # an unreadable file has its own problem
                files.append(_join(source, [ranks[rank] for rank in range(count)]))
        except UnreadableError as error:
            problems.append(error.problem)
    return files


def _join(source: Source, ranks: list[Shard]) -> Joined:
    first, count = ranks[0], len(ranks)
    headers = [read_header(source, shard.file) for shard in ranks]
    for shard, header in zip(ranks, headers, strict=True):
        if header.entries != headers[0].entries:
            message = f"{shard.file} does not hold the same tensors as {first.file}, so they are no slices of one set"
            raise UnreadableError("broken_header", shard.file, message, "fetch or write both again")
    patterns: Counter[Pattern] = Counter()
    for pattern, tensors in first.patterns.items():
        name, _, shape, _ = pattern
        if len(shape) != 2 or _module(name) not in (*_CUT_IN_ROWS, *_CUT_IN_COLUMNS):
            message = f"{first.file} holds one rank's share of {name}, and it is not known how that was cut"
            raise InspectError(message, "join the ranks' files with their own tool")
        patterns[_whole(pattern, count)] = tensors
    shortest = min(header.file_size - header.data_start for header in headers)
    return Joined(
        file=first.file,
        size=shortest * count,
        patterns=patterns,
        ranks=tuple(ranks),
        data_starts=tuple(header.data_start for header in headers),
        strided=frozenset(headers[0].entries),  # none lies in one range of one file
    )


def _whole(pattern: Pattern, count: int) -> Pattern:
    name, dtype, (rows, columns), nbytes = pattern
    shape = (rows * count, columns) if _module(name) in _CUT_IN_ROWS else (rows, columns * count)
    return name, dtype, shape, nbytes * count


def _module(name: str) -> str:
    return name.removesuffix(".weight").rpartition(".")[2]
