"""The two files of a PEFT adapter."""

from ffn_inspect.formats.documents import ADAPTER_CONFIG, read_config
from ffn_inspect.formats.interface import StoredModel
from ffn_inspect.formats.problems import WRITE_AGAIN, Problem
from ffn_inspect.formats.pytorch.model import container_for
from ffn_inspect.formats.safetensors.model import SAFETENSORS
from ffn_inspect.formats.sharded.choice import choose_named
from ffn_inspect.formats.sharded.reader import ShardReader
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in peft's order of preference


def adapter_file(location: Location) -> str | None:
    """That of the adapter's tensors, if MODEL means an adapter. One that names another file means that file."""
    source = location.source
    if location.tag or not source.exists(ADAPTER_CONFIG):
        return None
    if location.file in (None, ADAPTER_CONFIG):
        return next(filter(source.exists, _WEIGHT_FILES), None)
    return location.file if location.file in _WEIGHT_FILES else None


def read_adapter(location: Location, file: str, thorough: bool, progress: Progress) -> StoredModel:
    problems: list[Problem] = []
    config = read_config(location.source, ADAPTER_CONFIG, problems)
    container = SAFETENSORS if file.endswith(".safetensors") else container_for(location.source, thorough)
    reader = ShardReader(container, location.source, thorough, progress)
    shards = reader.read(choose_named(file))
    problems += reader.problems
    if not any(shard.patterns for shard in shards) and not any(problem.fatal for problem in problems):
        problems.append(Problem("broken_header", file, f"{file} holds no tensors", WRITE_AGAIN, fatal=True))
    return StoredModel(config=config, config_file=ADAPTER_CONFIG, files=shards, notes=reader.notes, problems=problems)
