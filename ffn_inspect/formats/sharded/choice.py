"""Which of a folder's files are the model: the choice that transformers makes, then those of other loaders."""

import re
from typing import Any

from msgspec import Struct

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.other_files import some_of
from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.safetensors.ranks import is_ranked
from ffn_inspect.formats.sharded.container import Container
from ffn_inspect.groups import by_key
from ffn_inspect.sources.source import Source, stays_inside

_INDEX = re.compile(r"(.*?)(\.safetensors|\.bin)\.index((?:\..*)?)\.json", re.DOTALL)
_NUMBERED = re.compile(r"-([0-9]{1,9})-of-([0-9]{1,9})(?=\.)")


class Choice(Struct, frozen=True):
    """An index, or else the files themselves. With neither there are no weights to read."""

    index: str | None = None
    files: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    by_rank: bool = False  # the files hold slices of matrices for tensor-parallel ranks

    @property
    def name(self) -> str:
        return self.index or next(iter(self.files), "")


def is_index(file: str) -> bool:
    return _INDEX.fullmatch(file) is not None


def set_name(file: str) -> str:
    """What the shards of one set and their index have in common: `model.safetensors`, `model.fp16.safetensors`."""
    if index := _INDEX.fullmatch(file):
        stem, suffix, variant = index.groups()
        return stem + variant + suffix
    return _NUMBERED.sub("", file)


def is_one_of_several(file: str) -> bool:
    numbered = _NUMBERED.search(file)
    if not numbered:
        return False
    number, total = int(numbered[1]), int(numbered[2])
    return total > 1 or number == 0


def choose_named(file: str) -> Choice:
    return Choice(index=file) if file.lower().endswith(".json") else Choice(files=(file,))


def choose(container: Container, source: Source, config: dict[str, Any], mistral: bool) -> Choice:
    named = config.get("transformers_weights")
    if isinstance(named, str):
        return _choose_declared(source, named)
    singles = reversed(container.usual_files) if mistral else container.usual_files
    candidates = [single + ending for single in singles for ending in ("", ".index.json")]
    usual = list(filter(source.exists, candidates))
    if not usual:
        has_rival = any(map(source.exists, container.rivals))
        if has_rival and not any("model" in file for file in container.weight_files(source)):
            return Choice()  # such files are a head of their own or exported vectors, and not the model
        return choose_without_index(container, source)
    choice = choose_named(usual[0])
    others = [file for file in usual if set_name(file) != set_name(usual[0])]
    if others:
        return Choice(choice.index, choice.files, notes=(f"read {usual[0]}, not the second copy in {others[0]}",))
    return choice


def _choose_declared(source: Source, file: str) -> Choice:
    if source.exists(file):
        return choose_named(file)
    declared = f"the config's transformers_weights names {file}"
    if stays_inside(file):
        problem = Problem("missing_shard", file, f"{declared}, which is missing", fatal=True)
    else:
        problem = Problem("escaping_shard", file, f"{declared}, which is outside the model's folder", fatal=True)
    return Choice(problems=(problem,))


def choose_without_index(container: Container, source: Source, stale: str | None = None) -> Choice:
    """The folder's only set of weight files, whatever its name, or the one that a `stale` index is named for."""
    found = container.weight_files(source)
    if found and all(map(is_ranked, found)):
        return Choice(files=tuple(found), notes=("the slices of tensor-parallel ranks were joined",), by_rank=True)
    sets: dict[str, list[str]] = by_key(found, set_name)
    if stale and set_name(stale) in sets:
        sets = {set_name(stale): sets[set_name(stale)]}
    if not sets:
        return Choice()
    usual = container.usual_files[0]
    if len(sets) > 1:
        raise InspectError(
            f"there are {len(sets)} sets of {container.title} files and none is named {usual}: {some_of(sets)}",
            "give the file or index that you mean as MODEL",
        )
    ((name, files),) = sets.items()
    for index in source.list_files():
        if is_index(index) and set_name(index) == name and index != stale:
            return Choice(index=index, notes=(f"read {index}, as there is no {usual}",))
    problems = _numbering_problems(files)
    if stale:
        return Choice(files=tuple(files), problems=problems)
    if files == [name]:
        return Choice(files=(name,), notes=(f"read {name}, the only {container.title} file",), problems=problems)
    message = f"the shards of {name} have no index, without which transformers cannot load them"
    no_index = Problem("missing_index", f"{name}.index.json", message, "restore or rebuild the index")
    return Choice(files=tuple(files), notes=(message,), problems=(*problems, no_index))


def _numbering_problems(files: list[str]) -> tuple[Problem, ...]:
    """What the names alone tell of shards that are missing, or left from another save."""
    numbered = list(filter(None, map(_NUMBERED.search, files)))
    totals = {int(match[2]) for match in numbered}
    if len(totals) > 1:
        raise InspectError(
            f"the shards come from several saves ({some_of(f'of {total}' for total in sorted(totals))}), "
            "and no index says which is meant",
            "remove the leftover shards",
        )
    total = max(totals, default=0)
    if len(numbered) < total:
        message = f"only {len(numbered)} of the {total} shards of {set_name(files[0])} are present"
        return (Problem("missing_shard", set_name(files[0]), message, "fetch the others", fatal=True),)
    return ()
