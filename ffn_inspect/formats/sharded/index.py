"""A sharded checkpoint's index, and how it compares with the shards."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from ffn_inspect.formats.problems import Problem, UnreadableError, encoding_problems, refuse_lfs_pointer
from ffn_inspect.formats.sharded.container import Container, Shard
from ffn_inspect.sources.source import SMALL_FILE_LIMIT, Source
from ffn_inspect.wording import counted, short_bytes

REBUILD = "rebuild the index from the shards"
_FIRST_READ = 262_144
_TOTAL_SIZE = re.compile(rb'"total_size"\s*:\s*([0-9]{1,19})\s*[,}]')
_TOTAL_PARAMETERS = re.compile(rb'"total_parameters"\s*:\s*([0-9]{1,19})\s*[,}]')


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def total_size_if_large(source: Source, file: str) -> int | None:
    """The bytes of all tensors, as the first lines of a large index give them."""
    head, _ = source.peek(file, 0, _FIRST_READ)
    found = _TOTAL_SIZE.search(head) if len(head) == _FIRST_READ else None
    return int(found[1]) if found else None


def total_parameters(source: Source, file: str) -> int | None:
    """The count that an index states. It stands before the weight map, where transformers writes it."""
    found = _TOTAL_PARAMETERS.search(source.peek(file, 0, _FIRST_READ)[0])
    return int(found[1]) if found else None


def index_encoding_problems(source: Source, file: str) -> list[Problem]:
    return encoding_problems("broken_index", file, source.peek(file, 0, _FIRST_READ)[0])


def read_index(source: Source, file: str) -> dict[str, str]:
    """The shard of each tensor."""

    def broken(why: str) -> UnreadableError:
        return UnreadableError("broken_index", file, f"{file} {why}", "fetch it again, or " + REBUILD)

    content, size = source.peek(file, 0, _FIRST_READ)
    refuse_lfs_pointer(file, content)
    if size > SMALL_FILE_LIMIT:
        raise broken(f"is {short_bytes(size)}; the limit for an index is {short_bytes(SMALL_FILE_LIMIT)}")
    if len(content) == _FIRST_READ:
        content = source.read_file(file)
    try:
        weight_map = msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=_Index).weight_map
    except msgspec.ValidationError as error:
        raise broken(f"is not an index of shards: {error}") from error
    except (ValueError, RecursionError) as error:
        raise broken(f"is not valid JSON in UTF-8: {error}") from error
    if not weight_map:
        raise broken("names no tensors")
    return weight_map


def names_by_file(weight_map: dict[str, str], files: set[str]) -> dict[str, tuple[str, ...]]:
    if not files:
        return {}
    groups = defaultdict(list)
    for name, file in weight_map.items():
        if file in files:
            groups[file].append(name)
    return {file: tuple(groups[file]) for file in sorted(groups)}


def compare(
    container: Container, source: Source, index: str, weight_map: dict[str, str], shards: Sequence[Shard]
) -> Iterator[Problem]:
    """Set every entry against the readable shards. This empties `weight_map` as it goes, to spare memory."""
    readable = {shard.file for shard in shards if shard.size}
    for shard in shards:
        if not shard.size:
            continue
        names = [name for name in container.tensor_names(source, shard.file) if name not in shard.without]
        places = [weight_map.pop(name, None) for name in names]
        if set(places) == {shard.file}:
            continue
        unindexed = tuple(name for name, place in zip(names, places, strict=True) if place is None)
        if unindexed:
            message = f"{shard.file} holds {counted(len(unindexed), 'tensor')} that the index does not name"
            yield Problem("unindexed_tensors", shard.file, message, REBUILD, unindexed)
        moved = tuple(name for name, place in zip(names, places, strict=True) if place not in (None, shard.file))
        if moved:
            message = f"{shard.file} holds {counted(len(moved), 'tensor')} that the index places in another shard"
            yield Problem("misplaced_tensors", shard.file, message, REBUILD, moved)
    for file, absent in names_by_file(weight_map, readable).items():
        message = f"{index} places {counted(len(absent), 'tensor')} in {file} that no shard holds"
        yield Problem("missing_tensors", file, message, "restore them, or " + REBUILD, absent)
