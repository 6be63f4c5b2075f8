"""The values of FFN keys that transformers refuses, though a reader can tell what they mean."""

from collections.abc import Iterator
from itertools import islice

from ffn_inspect.checks.loader import is_for_mlx
from ffn_inspect.checks.subject import Subject
from ffn_inspect.detect.catalog.loading import ACTIVATION_NAMES, Loading, kind_of, loading_for
from ffn_inspect.detect.config import (
    Config,
    Scope,
    dotted,
    has_own_code,
    is_null,
    lookup,
    model_type_of,
    part_of,
    quoted,
)

_KIND_NAMES = {
    "null": "null",
    "bool": "true or false",
    "int": "an integer",
    "float": "a number with a decimal point",
    "str": "a string",
    "list": "a list",
    "dict": "an object",
}


def refused_values(subject: Subject) -> dict[str, str]:
    """What is wrong, by the dotted path of the key."""
    refused: dict[str, str] = {}
    in_use = _keys_in_use(subject)
    for scope, loading in _measured_parts(subject.config, ()):
        part = part_of(subject.config, scope)
        for key in dict.fromkeys([*loading.kinds, *loading.unbuildable, *loading.exact]):
            path = dotted(scope, key)
            is_present = lookup(part, key) is not None or is_null(part, key)
            if not is_present or any(key.startswith(f"{tower}.") for tower in _swapped_towers(part, loading)):
                continue
            if why := _why_refused(subject, loading, key, path, path in in_use):
                refused[path] = f"{quoted(subject.config, path)}: {why}"
    return {} if refused and is_for_mlx(subject.checkpoint) else refused


def _measured_parts(config: Config, scope: Scope) -> Iterator[tuple[Scope, Loading]]:
    """The model, and its towers of another type than was measured, as far as transformers' own code reads them."""
    part = part_of(config, scope)
    loading = loading_for(model_type_of(part))
    if loading and not has_own_code(part):
        yield scope, loading
        for tower in _swapped_towers(part, loading):
            yield from _measured_parts(config, (*scope, *tower.split(".")))


def _swapped_towers(part: Config, loading: Loading) -> list[str]:
    types = {tower: model_type_of(part_of(part, tuple(tower.split(".")))) for tower in loading.towers}
    return [tower for tower, found in types.items() if found not in (None, loading.towers[tower])]


def _keys_in_use(subject: Subject) -> set[str]:
    """Those that give a size or the activation to an FFN that this config builds."""
    keys: set[str] = set()
    for entry in subject.declared:
        keys.update(entry.origins.size_keys)
        if entry.site:  # the first that is present rules
            candidates = entry.site.activation.keys
            present = (k for k in candidates if lookup(subject.config, k) is not None or is_null(subject.config, k))
            keys.update(islice(present, 1))
    return keys


def _why_refused(subject: Subject, loading: Loading, key: str, path: str, is_in_use: bool) -> str | None:
    value = lookup(subject.config, path)
    allowed = loading.kinds.get(key)
    if allowed and kind_of(value) not in allowed:
        return f"transformers takes only {' or '.join(_KIND_NAMES[kind] for kind in allowed)} there"
    if not is_in_use:
        return None
    if kind_of(value) in loading.unbuildable.get(key, ()):
        return "transformers cannot build the FFN from it"
    if key in loading.exact and isinstance(value, str) and value not in _activation_names(subject, path):
        return "transformers has no activation of this spelling"
    return None


def _activation_names(subject: Subject, path: str) -> set[str]:
    names = set(ACTIVATION_NAMES)
    for setting in (known.site.activation for known in subject.architecture.known):
        if path in setting.keys:
            names.update(setting.spellings)
    return names
