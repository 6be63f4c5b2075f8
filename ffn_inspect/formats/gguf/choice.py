"""Which of the GGUF models at a location is meant, and which files are its parts."""

import re

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.documents import usual_config
from ffn_inspect.formats.other_files import some_of
from ffn_inspect.sources.locate import Location
from ffn_inspect.sources.source import Source

MOST_PARTS = 1000
_MOST_FOLDERS = 100
_MOST_LISTED = 40
_PART = r"(?is)(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)"
_TYPE = r"(?i)(?:^|[-._/])((?:UD-)?(?:I?Q\d|TQ\d|B?F16|F32|MXFP4|NVFP4)\w*)$"
# An image encoder, or the statistics for a quantization. With a type in its name, `-imatrix` marks a model.
_ACCESSORY = r"(?i)mmproj|(^|[/.])imatrix\w*\.gguf$|^(?!.*Q\d).*imatrix[^/]*$"
_RESOURCE_FORK = r"(^|/)\._"  # which macOS leaves beside a file on another system's disk


def is_gguf(file: str) -> bool:
    return file.lower().endswith(".gguf")


def parts_of(file: str) -> list[str]:
    """All that the name of one calls for, whether they exist or not."""
    found = re.fullmatch(_PART, file)
    if not found:
        return [file]
    stem, number, count, ending = found.groups()
    if not 0 < int(number) <= int(count):
        return [file]
    if int(count) > MOST_PARTS:
        raise InspectError(f"{file} is one of {int(count):,} parts; the limit is {MOST_PARTS:,}")
    return [f"{stem}-{part:05}-of-{count}{ending}" for part in range(1, int(count) + 1)]


def chosen_file(location: Location) -> str | None:
    """A file of the one model that MODEL can mean."""
    if location.file:
        return location.file if is_gguf(location.file) else None
    models = _models(location)
    if location.tag:
        return _tagged(location, location.tag, models)
    if len(models) > 1:
        raise InspectError(f"{location.name} has {len(models)} GGUF models", _how_to_choose(location, models))
    return next(iter(models.values()), None)


def _models(location: Location) -> dict[str, str]:
    """A file of each, by its path without part number and ending. Repositories keep large ones in folders."""
    source = location.source
    files = list(filter(is_gguf, source.list_files()))
    if source.repo_id and (files or location.tag or not usual_config(source)):
        files += _in_folders(source)
    files = [file for file in files if not re.search(_RESOURCE_FORK, file)]
    models = [file for file in files if not re.search(_ACCESSORY, file)]
    if not models and not usual_config(source):
        models = files
    return {_stem(file): file for file in reversed(models)}


def _in_folders(source: Source) -> list[str]:
    folders = [name for name in source.list_files() if name.endswith("/")][:_MOST_FOLDERS]
    return [folder + name for folder in folders for name in source.list_files(folder[:-1]) if is_gguf(name)]


def _stem(file: str) -> str:
    found = re.fullmatch(_PART, file)
    return found[1] if found else file[: -len(".gguf")]


def _type_named(stem: str) -> str:
    found = re.search(_TYPE, stem)
    return found[1].upper() if found else ""


def _tagged(location: Location, tag: str, models: dict[str, str]) -> str:
    """`Q4_K_XL` is `UD-Q4_K_XL` where there is no plain one. `Q4_K` is never `Q4_K_M`."""
    ending = rf"(?i)(^|[-._/]){re.escape(tag)}$"
    found = [stem for stem in models if _type_named(stem) == tag.upper()]
    found = found or [stem for stem in models if re.search(ending, stem)]
    if len(found) == 1:
        return models[found[0]]
    if found:
        hint = _how_to_choose(location, {stem: models[stem] for stem in found})
        raise InspectError(f"{location.name} fits {len(found)} GGUF models", hint)
    hint_or_none = _how_to_choose(location, models) if models else None
    raise InspectError(f"{location.source.repo_id} has no GGUF file for {tag}", hint_or_none)


def _how_to_choose(location: Location, models: dict[str, str]) -> str:
    repo_id = location.source.repo_id
    tags = sorted(map(_type_named, models))
    if repo_id and all(tags) and len(set(tags)) == len(tags):
        return f"choose one, as in {repo_id}:{tags[0]}, from {some_of(tags, _MOST_LISTED)}"
    files = sorted(models.values())
    folder = "/".join(filter(None, (f"hf://{repo_id}", location.source.subfolder))) if repo_id else location.name
    return f"choose one, as in {folder}/{files[0]}, from {some_of(files, _MOST_LISTED)}"
