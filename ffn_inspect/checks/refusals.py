"""The values of config keys that transformers refuses, though a reader can tell what they mean."""

from collections.abc import Iterator, Sequence

from ffn_inspect.checkpoint.mlx import is_for_mlx
from ffn_inspect.checks.context import Context
from ffn_inspect.detect.catalog.loading import ACTIVATION_NAMES, Loading, kind_of, loading_for
from ffn_inspect.detect.catalog.special_cases import refuses_activation
from ffn_inspect.detect.config import Config, Scope, dotted, has_own_code, is_null, lookup, model_type_of, part_of

_KIND_NAMES = {
    "null": "null",
    "bool": "true or false",
    "int": "an integer",
    "float": "a number with a decimal point",
    "str": "a string",
    "list": "a list",
    "dict": "an object",
}


def refused_values(context: Context) -> dict[str, str]:
    """Why, by the dotted path of the key."""
    refused: dict[str, str] = {}
    in_use = _keys_in_use(context)
    for scope, loading in _measured_parts(context.config, ()):
        part = part_of(context.config, scope)
        swapped = tuple(f"{tower}." for tower in _swapped_towers(part, loading))
        kinds = loading.kinds_of_other_keys | loading.kinds
        for key in dict.fromkeys([*kinds, *loading.unbuildable, *loading.exact]):
            path = dotted(scope, key)
            if key.startswith(swapped) or not _is_present(part, key):
                continue
            why = _why_wrong_kind(lookup(part, key), kinds.get(key, ()))
            if not why and path in in_use:
                why = _why_unbuildable(context, loading, key, path)
            if why:
                refused.setdefault(path, why)
    for ffn in context.inspection.ffns:
        if refuses_activation(part_of(context.config, ffn.scope)) and not has_own_code(context.config):
            why = "transformers takes only silu or sigmoid there, unless output_gate_type is set"
            refused.setdefault(dotted(ffn.scope, "hidden_act"), why)
    if context.config.get("quantization_config") == {} and context.is_catalogued:
        refused["quantization_config"] = "transformers needs a quant_method there"
    return {} if refused and is_for_mlx(context.checkpoint) else refused


def _is_present(config: Config, key: str) -> bool:
    return lookup(config, key) is not None or is_null(config, key)


def _measured_parts(config: Config, scope: Scope) -> Iterator[tuple[Scope, Loading]]:
    """The model, and its towers that may be of any type, as far as transformers' own code reads them."""
    part = part_of(config, scope)
    loading = loading_for(model_type_of(part))
    if loading and not has_own_code(part):
        yield scope, loading
        for tower in loading.towers:
            yield from _measured_parts(config, (*scope, *tower.split(".")))


def _swapped_towers(part: Config, loading: Loading) -> list[str]:
    types = {tower: model_type_of(part_of(part, tuple(tower.split(".")))) for tower in loading.towers}
    return [tower for tower, found in types.items() if found not in (None, loading.towers[tower])]


def _keys_in_use(context: Context) -> set[str]:
    """Those that give a size or the activation to an FFN that this config builds."""
    keys: set[str] = set()
    for entry in context.inspection.declared:
        keys.update(entry.origins.size_keys)
        if entry.site:  # the first that is present rules
            present = [key for key in entry.site.activation.keys if _is_present(context.config, key)]
            keys.update(present[:1])
    return keys


def _why_wrong_kind(value: object, allowed: Sequence[str]) -> str | None:
    is_infinity_or_nan = isinstance(value, dict) and "__float__" in value  # as transformers writes them
    kind = "float" if is_infinity_or_nan else kind_of(value)
    if allowed and kind not in allowed:
        return f"transformers takes only {' or '.join(_KIND_NAMES[kind] for kind in allowed)} there"
    return None


def _why_unbuildable(context: Context, loading: Loading, key: str, path: str) -> str | None:
    value = lookup(context.config, path)
    if kind_of(value) in loading.unbuildable.get(key, ()):
        return "transformers cannot build the FFN from it"
    if key in loading.exact and isinstance(value, str) and value not in _activation_names(context, path):
        return "transformers has no activation of this spelling"
    return None


def _activation_names(context: Context, path: str) -> set[str]:
    names = set(ACTIVATION_NAMES)
    for setting in (known.site.activation for known in context.inspection.architecture.known):
        if path in setting.keys:
            names.update(setting.spellings)
    return names
