"""Which of a folder's files are the model: the choice that transformers makes, then those of other loaders."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.documents import read_config
from ffn_inspect.formats.problems import Problem, ProblemKind
from ffn_inspect.groups import by_key
from ffn_inspect.sources.source import Source, stays_inside

ADAPTER_CONFIG = "adapter_config.json"
_STEMS = ("model", "diffusion_pytorch_model", "consolidated")
_NUMBERED = re.compile(r"-([0-9]{1,9})-of-([0-9]{1,9})(?=\.)")


class Choice(Struct, frozen=True):
    """An index, or else the files themselves. With neither there are no weights to read."""

    index: str | None = None
    files: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()

    @property
    def name(self) -> str:
        return self.index or next(iter(self.files), "")


def is_index(file: str) -> bool:
    return ".safetensors.index." in file and file.endswith(".json")


def set_name(file: str) -> str:
    """What the shards of one set and their index have in common: `model.safetensors`, `model.fp16.safetensors`."""
    if is_index(file):
        stem, _, variant = file.removesuffix(".json").partition(".safetensors.index")
        return f"{stem}{variant}.safetensors"
    return _NUMBERED.sub("", file)


def is_one_of_several(file: str) -> bool:
    return bool((numbered := _NUMBERED.search(file)) and (int(numbered[2]) > 1 or int(numbered[1]) == 0))


def weight_files(source: Source) -> list[str]:
    """The folder's safetensors files, but for adapters and the resource forks that macOS leaves."""
    return [f for f in source.list_files() if f.endswith(".safetensors") and not f.startswith(("adapter_model", "."))]


def choose_named(file: str) -> Choice:
    return Choice(index=file) if file.lower().endswith(".json") else Choice(files=(file,))


def choose(source: Source, config: dict[str, Any], mistral: bool) -> Choice:
    if isinstance(named := config.get("transformers_weights"), str):
        if source.exists(named):
            return choose_named(named)
        kind: ProblemKind = "missing_shard" if stays_inside(named) else "escaping_shard"
        fault = "is missing" if stays_inside(named) else "is outside the model's folder"
        message = f"the config's transformers_weights names {named}, which {fault}"
        return Choice(problems=(Problem(kind, named, message, fatal=True),))
    stems = _STEMS[::-1] if mistral else _STEMS
    usual = [f for stem in stems for f in (f"{stem}.safetensors", f"{stem}.safetensors.index.json") if source.exists(f)]
    if not usual:
        return choose_without_index(source)
    choice = choose_named(usual[0])
    if others := [file for file in usual if set_name(file) != set_name(usual[0])]:
        return Choice(choice.index, choice.files, (f"read {usual[0]}, not the second copy in {others[0]}",))
    return choice


def choose_without_index(source: Source, stale: str | None = None) -> Choice:
    """The folder's only set of safetensors files, whatever its name, or the one that a `stale` index is named for."""
    sets = by_key(weight_files(source), set_name)
    if stale and set_name(stale) in sets:
        sets = defaultdict(list, {set_name(stale): sets[set_name(stale)]})
    if not sets:
        return Choice()
    if len(sets) > 1:
        raise InspectError(
            f"there are {len(sets)} sets of safetensors files and none is named model.safetensors: {_some(sets)}",
            "give the file or index that you mean as MODEL",
        )
    ((name, files),) = sets.items()
    if index := next((f for f in source.list_files() if is_index(f) and set_name(f) == name and f != stale), None):
        return Choice(index, notes=(f"read {index}, as there is no model.safetensors",))
    problems = _numbering_problems(files)
    if files == [name] or stale:
        return Choice(None, tuple(files), () if stale else (f"read {name}, the only safetensors file",), problems)
    message = f"the shards of {name} have no index, without which transformers cannot load them"
    no_index = Problem("missing_index", f"{name}.index.json", message, "restore or rebuild the index")
    return Choice(None, tuple(files), (message,), (*problems, no_index))


def _numbering_problems(files: list[str]) -> tuple[Problem, ...]:
    """What the names alone tell of shards that are missing, or left from another save."""
    numbered = [match for file in files if (match := _NUMBERED.search(file))]
    totals = {int(match[2]) for match in numbered}
    if len(totals) > 1:
        raise InspectError(
            f"the shards come from several saves ({_some(f'of {total}' for total in sorted(totals))}), "
            "and no index says which is meant",
            "remove the leftover shards",
        )
    if totals and len(numbered) < (total := totals.pop()):
        message = f"only {len(numbered)} of the {total} shards of {set_name(files[0])} are present"
        return (Problem("missing_shard", set_name(files[0]), message, "fetch the others", fatal=True),)
    return ()


def adapter_base(source: Source) -> str | None:
    base = read_config(source, ADAPTER_CONFIG, []).get("base_model_name_or_path")
    return base if isinstance(base, str) and base else None


def other_weights(source: Source) -> str | None:
    """In words, the weights that are there in place of safetensors."""
    files = source.list_files()
    if ADAPTER_CONFIG in files:
        return f"only an adapter for {adapter_base(source) or 'an unnamed base model'}"
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) and file != "training_args.bin" for file in files):
        return "only pickled weights (.bin or .pt), which are never opened"
    if any(file.endswith(".gguf") for file in files):
        return "only GGUF weights, which are not read"
    return None


def nothing_to_read(source: Source, name: str) -> InspectError:
    """Why a folder with neither config nor safetensors gives no answer, and where to look instead."""
    files = source.list_files()
    if ADAPTER_CONFIG in files and (base := adapter_base(source)):
        return InspectError(f"{name} is an adapter for {base}, not a whole model", f"inspect its base model, {base}")
    folders = [file[:-1] for file in files if file.endswith("/") and not file.startswith(".")][:100]
    models = [folder for folder in folders if _holds_config(source, folder)]
    hint = f"choose one with --subfolder: {_some(models, 12)}" if models else None
    if "model_index.json" in files:
        return InspectError(f"{name} is a diffusers pipeline, with a model in each of several folders", hint)
    if other := other_weights(source):
        return InspectError(
            f"{name} has no config.json and {other}", hint or "inspect the safetensors model that it was made from"
        )
    return InspectError(f"{name} has no config.json and no safetensors files", hint)


def _holds_config(source: Source, folder: str) -> bool:
    try:
        return source.exists(f"{folder}/config.json")
    except InspectError:
        return False


def _some(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")
