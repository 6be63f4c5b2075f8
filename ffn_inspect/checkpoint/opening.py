"""From a MODEL string to a checkpoint."""

import os
from typing import Any

from ffn_inspect.checkpoint.checkpoint import Checkpoint
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.documents import read_config
from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.safetensors import choice as choices
from ffn_inspect.formats.safetensors.choice import Choice
from ffn_inspect.formats.safetensors.shards import ShardReader
from ffn_inspect.formats.store import Store
from ffn_inspect.layouts.families import is_packed
from ffn_inspect.layouts.recognition import logical_weights
from ffn_inspect.layouts.scheme import Quantization, read_quantization
from ffn_inspect.layouts.weight import Weight
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.sources.locate import Location, locate
from ffn_inspect.sources.source import Source
from ffn_inspect.wording import counted

NO_CONFIG = "there is no config.json"
_CONFIG, _MISTRAL_CONFIG = "config.json", "params.json"


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    tolerant: bool = False,
    progress: Progress = no_progress,
) -> Checkpoint:
    """Read the config and headers of a Hub id or URL, a folder, a cache entry, a config, an index or one file.

    Damage that leaves part of the model unknown raises `InspectError`. With `tolerant` it is only recorded in
    `problems`, and the files are searched for every lesser problem too.
    """
    location = locate(os.fspath(model), revision, subfolder, progress)
    source = location.source
    reader = ShardReader(source, tolerant, progress)
    notes, problems = reader.notes, reader.problems
    notes += source.notes
    config_file, config, choice = _choose_files(location, notes, problems)
    if not tolerant:
        _refuse_fatal(location, problems)
    shards = reader.read(choice)
    if source.unlisted and _lacks_weights(source, choice, problems):
        source.unresolved = source.unresolved or source.unlisted
    is_single = bool(location.file) and choice.files == (location.file,)
    if tolerant and shards and not is_single:
        reader.look_for_leftovers(choice, shards)
    quantization = read_quantization(source, config, config_file, problems)
    if not tolerant:
        _refuse_fatal(location, problems)
    partial = is_single and _is_shard(source, choice.name)
    if partial:
        notes.append(f"{choice.name} is one shard of several, so this covers only its tensors")
    if not shards:
        if not config_file and not problems:
            raise choices.nothing_to_read(source, location.name)
        found = choices.other_weights(source) or "no safetensors weights"
        notes.append(f"from the config alone, as there {_verb(found)} {found}: shapes and dtypes were not seen")
    elif source.exists(choices.ADAPTER_CONFIG):
        _note_adapter(source, choice, notes, problems)
    store = Store(source, shards)
    weights, quantization = logical_weights(store, quantization)
    if _has_unknown_packing(weights, quantization):
        notes.append("some weights are packed in a layout that is not known, so their sizes are the stored ones")
    elif not any(problem.fatal for problem in problems):
        for shard in shards:
            source.keep(shard.file)  # the small tensors in which some layouts state a shape
    return Checkpoint(
        name=location.name,
        revision=source.commit,
        config=config,
        config_file=config_file,
        files=tuple(shard.file for shard in shards),
        index_file=choice.index,
        weights=weights,
        quantization=quantization,
        partial=partial,
        notes=tuple(notes),
        problems=tuple(problems),
        store=store,
    )


def _choose_files(
    location: Location, notes: list[str], problems: list[Problem]
) -> tuple[str | None, dict[str, Any], Choice]:
    source, named = location.source, location.file
    if named and not named.lower().endswith((".json", ".safetensors")):
        raise InspectError(
            f"{location.name} is not a .safetensors or .json file; pickled and GGUF weights are never opened",
            "give its folder, for what the config there can tell",
        )
    if named in ("model_index.json", "pytorch_model.bin.index.json", choices.ADAPTER_CONFIG):
        named = None
    if named and (named.lower().endswith(".safetensors") or _holds_index(source, named)):
        choice = choices.choose_named(named)
        config_file = _config_for(source, choice)
        notes.append(f"used the {config_file} beside it" if config_file else "there is no config.json beside it")
        return config_file, read_config(source, config_file, problems) if config_file else {}, choice
    config_file = named or _config_for(source, Choice())
    if not config_file and source.exists("model_index.json"):
        raise choices.nothing_to_read(source, location.name)
    found: list[Problem] = []
    config = read_config(source, config_file, found) if config_file else {}
    choice = choices.choose(source, config, mistral=config_file == _MISTRAL_CONFIG)
    if not named and (fitting := _config_for(source, choice)) and fitting != config_file:
        config_file, config = fitting, read_config(source, fitting, found := [])
    if choice.name and not config_file:
        notes.append(NO_CONFIG)
    elif choice.name and config_file not in (_CONFIG, _MISTRAL_CONFIG):
        notes.append(f"used the weights beside it, {choice.name}")
    problems += found
    return config_file, config, choice


def _lacks_weights(source: Source, choice: Choice, problems: list[Problem]) -> bool:
    if any(problem.kind in ("missing_shard", "missing_index") for problem in problems):
        return True
    return not choice.name and not choices.other_weights(source)


def _holds_index(source: Source, file: str) -> bool:
    return choices.is_index(file) or (file != _CONFIG and b'"weight_map"' in source.peek(file, 0, 4096)[0])


def _config_for(source: Source, choice: Choice) -> str | None:
    """Mistral's own weights go with its own config, in a repository that has both kinds."""
    order = (_MISTRAL_CONFIG, _CONFIG) if choice.name.startswith("consolidated") else (_CONFIG, _MISTRAL_CONFIG)
    return next(filter(source.exists, order), None)


def _is_shard(source: Source, file: str) -> bool:
    if choices.is_one_of_several(file):
        return True
    is_whole = source.exists(f"{file}.index.json") or file.startswith(("consolidated.", "model."))
    return not is_whole and source.exists("model.safetensors.index.json") and len(choices.weight_files(source)) > 1


def _has_unknown_packing(weights: tuple[Weight, ...], quantization: Quantization | None) -> bool:
    layouts = {weight.layout for weight in weights}
    if quantization and layouts == {None}:
        return any(is_packed(weight.values) and len(weight.shape) > 1 for weight in weights)
    return any(weight.has_unknown_packing for weight in weights)


def _verb(found: str) -> str:
    return "is" if found.startswith("only an ") else "are"


def _note_adapter(source: Source, choice: Choice, notes: list[str], problems: list[Problem]) -> None:
    adapter = f"an adapter for {choices.adapter_base(source) or 'an unnamed base model'}"
    if choice.name.startswith("adapter_model"):
        notes.append(f"these tensors are {adapter}, not a whole model")
        return
    notes.append(f"{adapter} lies beside the weights and is not included")
    message = f"{choices.ADAPTER_CONFIG} lies beside full weights, so some loaders apply it as {adapter}"
    hint = "if the adapter has been merged, remove its files"
    problems.append(Problem("leftover_adapter", choices.ADAPTER_CONFIG, message, hint))


def _refuse_fatal(location: Location, problems: list[Problem]) -> None:
    if fatal := [problem for problem in problems if problem.fatal]:
        place = "" if location.file == fatal[0].file else f"{location.name}: "
        more = f" (and {counted(len(fatal) - 1, 'more problem')})" if len(fatal) > 1 else ""
        raise InspectError(place + fatal[0].message + more, fatal[0].hint)
