"""A model in files of one kind, with the config that lies beside them."""

from typing import Any

from ffn_inspect.formats.documents import (
    CONFIG,
    MISTRAL_CONFIG,
    PIPELINE_INDEX,
    find_config,
    named_file,
    read_config,
    usual_config,
)
from ffn_inspect.formats.interface import StoredModel
from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.safetensors.ranks import is_ranked, join_ranks
from ffn_inspect.formats.sharded.choice import Choice, choose, choose_named, is_index, is_one_of_several, set_name
from ffn_inspect.formats.sharded.container import Container
from ffn_inspect.formats.sharded.reader import ShardReader
from ffn_inspect.progress import Progress
from ffn_inspect.sources.locate import Location
from ffn_inspect.sources.source import Source


def find_model_in(container: Container, location: Location, thorough: bool, progress: Progress) -> StoredModel | None:
    source, named = location.source, named_file(location)
    if named and not set_name(named).lower().endswith((".json", *container.suffixes)):
        return None
    format = container.title.lower()
    notes = []
    problems: list[Problem] = []
    lacks_config = False
    if named and _names_weights(source, named):
        choice = choose_named(named)
        config_file = _config_for(source, choice)
        config = read_config(source, config_file, problems) if config_file else {}
        notes.append(f"used the {config_file} beside it" if config_file else "there is no config.json beside it")
    else:
        config_file, config, choice = _choose_in_folder(container, location, problems)
        if not choice.name and not choice.problems:
            return None
        if not config_file:
            lacks_config = True
            notes.append("there is no config.json")
        elif choice.name and config_file not in (CONFIG, MISTRAL_CONFIG):
            notes.append(f"used the weights beside it, {choice.name}")
    if not thorough and any(problem.fatal for problem in problems):
        return StoredModel(format=format, config=config, config_file=config_file, problems=problems)

    reader = ShardReader(container, source, thorough, progress)
    shards = reader.read(choice)
    is_single = choice.files == (location.file,)
    if thorough and shards and not is_single:
        reader.look_for_leftovers(choice, shards)
    notes += reader.notes
    if choice.by_rank:
        shards = join_ranks(source, shards, problems)
    partial = is_single and _is_shard(container, source, choice.name)
    if partial:
        notes.append(f"{choice.name} is one shard of several, so this covers only its tensors")
    return StoredModel(
        format=format,
        config=config,
        config_file=config_file,
        files=shards,
        index_file=choice.index,
        partial=partial,
        aliases=[names for shard in shards for names in shard.aliases],
        lacks_config=lacks_config,
        notes=notes,
        problems=problems + reader.problems,
    )


def _names_weights(source: Source, file: str) -> bool:
    if not file.lower().endswith(".json") or is_index(file):
        return True
    return file != CONFIG and b'"weight_map"' in source.peek(file, 0, 4096)[0]


def _choose_in_folder(
    container: Container, location: Location, problems: list[Problem]
) -> tuple[str | None, dict[str, Any], Choice]:
    source = location.source
    config_file = find_config(location)
    if not config_file:
        is_pipeline = source.exists(PIPELINE_INDEX)  # whose models are in its folders
        return None, {}, Choice() if is_pipeline else choose(container, source, {}, mistral=False)
    config_problems: list[Problem] = []
    config = read_config(source, config_file, config_problems)
    choice = choose(container, source, config, mistral=config_file == MISTRAL_CONFIG)
    fitting = named_file(location) or _config_for(source, choice)
    if fitting and fitting != config_file:
        return fitting, read_config(source, fitting, problems), choice
    problems += config_problems
    return config_file, config, choice


def _config_for(source: Source, choice: Choice) -> str | None:
    """Mistral's own weights go with its own config, in a repository that has both kinds."""
    return usual_config(source, mistral_first=choice.name.startswith("consolidated"))


def _is_shard(container: Container, source: Source, file: str) -> bool:
    if is_one_of_several(file) or is_ranked(file):
        return True
    usual = container.usual_files[0]
    stem = usual.partition(".")[0]
    if source.exists(f"{file}.index.json") or file.startswith(("consolidated.", f"{stem}.")):
        return False
    return source.exists(f"{usual}.index.json") and len(container.weight_files(source)) > 1
