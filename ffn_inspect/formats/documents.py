"""Reading a checkpoint's JSON files as people really save them."""

import json
from typing import Any

from ffn_inspect.formats.problems import Problem, UnreadableError, encoding_problems, refuse_lfs_pointer
from ffn_inspect.sources.locate import Location
from ffn_inspect.sources.source import Source
from ffn_inspect.wording import short_bytes

CONFIG = "config.json"
MISTRAL_CONFIG = "params.json"
ADAPTER_CONFIG = "adapter_config.json"
PIPELINE_INDEX = "model_index.json"
_NOT_CONFIGS = (PIPELINE_INDEX, ADAPTER_CONFIG)  # each stands for its folder
CONFIG_LIMIT = 20_000_000
NESTING_LIMIT = 32


def named_file(location: Location) -> str | None:
    return None if location.file in _NOT_CONFIGS else location.file


def find_config(location: Location) -> str | None:
    """The config that MODEL names, or else that of its folder."""
    return named_file(location) or usual_config(location.source)


def usual_config(source: Source, mistral_first: bool = False) -> str | None:
    order = (MISTRAL_CONFIG, CONFIG) if mistral_first else (CONFIG, MISTRAL_CONFIG)
    return next(filter(source.exists, order), None)


def read_config(source: Source, file: str, problems: list[Problem], limit: int = CONFIG_LIMIT) -> dict[str, Any]:
    """The object that a config file holds, or `{}` with a fatal problem."""
    try:
        config = _read_object(source, file, problems, limit)
    except UnreadableError as error:
        problems.append(error.problem)
        return {}
    source.keep(file)
    return config


def _read_object(source: Source, file: str, problems: list[Problem], limit: int) -> dict[str, Any]:
    def broken(why: str, hint: str | None = None) -> UnreadableError:
        return UnreadableError("broken_config", file, f"{file} {why}", hint)

    repeats: dict[str, tuple[Any, Any]] = {}
    constants: set[str] = set()

    def to_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                repeats[key] = found[key], value
            found[key] = value
        return found

    def to_float(constant: str) -> float:
        constants.add(constant)
        return float(constant)

    content, size = source.peek(file, 0, limit)
    refuse_lfs_pointer(file, content)
    if size > limit:
        raise broken(f"is {short_bytes(size)}; the limit for a config is {short_bytes(limit)}")
    if not content:
        raise broken("is empty")
    too_deep = broken(f"is nested more than {NESTING_LIMIT} levels deep")
    try:
        document = json.loads(content, object_pairs_hook=to_object, parse_constant=to_float)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError as error:
        raise broken(f"is not UTF-8 text (byte {error.start:,})", "save it as UTF-8") from error
    except ValueError as error:
        raise broken(f"is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise broken("is JSON, but not an object of keys and values")
    if _is_too_deep([document, *map(list, repeats.values())]):
        raise too_deep
    problems += encoding_problems("broken_config", file, content)
    for key, (first, last) in repeats.items():
        message = f"{file} has {key} twice, as {json.dumps(first):.60} and as {json.dumps(last):.60}; the last is used"
        problems.append(Problem("duplicate_key", file, message, "keep one of them"))
    if constants:
        message = f"{file} holds a bare {' and '.join(sorted(constants))}, which strict JSON parsers refuse"
        problems.append(Problem("non_finite_json", file, message, "use a finite number, or remove the key"))
    return document


def _is_too_deep(level: list[Any]) -> bool:
    for _ in range(NESTING_LIMIT):
        children: list[Any] = []
        for node in level:
            children += node.values() if isinstance(node, dict) else node
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
