"""The step that writes `sizes.json`: which keys size each site of `ffns.json`, and what they default to."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ffn_inspect.detect.catalog import entry_for
from ffn_inspect.detect.catalog.sizes import Conditions, Field, Sizes
from ffn_inspect.detect.config import Config, dotted, is_number, lookup, part_of
from ffn_inspect.detect.from_config.layer_sizes import LATENT_KEYS, sized_layers
from ffn_inspect.detect.from_config.layers import LAYER_KEYS
from ffn_inspect.detect.from_config.size_reader import Reader
from ffn_inspect.detect.roles import role_of
from fixtures.tiny import tiny_config
from tools.census.ffns import with_a_dense_layer
from tools.census.sizes_built import Built, built_sites, forget_builds, parsed_value, unwritten_keys
from tools.census.sizes_layers import with_layers
from tools.census.sizes_products import FIELDS, default_of, fitted, keys_of, site_values, stand_ins, variations
from tools.census.trials import DELETED, changed, leaves

FILE = "sizes.json"

_MAY_MATTER = re.compile(
    r"mlp|ff|feedforward|moe|expert|glu|latent|inner|inter|multiple|dense|hidden|layers$|shared|heads$"
)
_NEVER_MATTERS = re.compile(r"cache|output_|return_|rope|rotary|norm|drop|token|_ids?$|top_?k|per_tok|loss|_value_")
_NAMES_THE_FFN = re.compile(r"(^|_)(mlp|ffn|moe|experts?|glu)(_|$)")
_SWITCHES = (*LATENT_KEYS, "use_double_wide_mlp", "block_configs")
_NAMES_ANOTHER_PART = re.compile(r"router|adapter")
_NAMES_A_KIND = re.compile(r"(mlp|ffn|moe|expert)_(type|kind|style|variant)$")


def measure(model_type: str) -> list[Sizes]:
    forget_builds()
    entry, config = entry_for(model_type), tiny_config(model_type)
    if entry is None:
        return []
    switches = {key for site in entry.sites for key in site.when}
    rows = _rows(config, switches)
    for dense_first in with_a_dense_layer(config):
        if (built_sites(dense_first) or {}).keys() - {row.at for row in rows}:
            rows += _rows(dense_first, switches)
    for site in entry.sites:
        if not site.resaved and site.when and not any((row.at, row.when) == (site.at, site.when) for row in rows):
            rows += [row for row in _rows(changed(config, site.when), switches) if row.when == site.when]
    return [row for at, row in enumerate(rows) if (row.at, row.when) not in [(r.at, r.when) for r in rows[:at]]]


def _rows(config: Config, switches: set[str]) -> list[Sizes]:
    sites = {at: built for at, built in (built_sites(config) or {}).items() if _has_one_role(built)}
    configs = variations(config)
    rows = {at: _row(built, configs) for at, built in sites.items()}
    sized = [at for at, built in sites.items() if not built.is_staged]
    explained = switches | {
        dotted(sites[at].site.scope, key) for at in sized for key in (*_keys_used(rows[at]), *LAYER_KEYS)
    }
    changes = {path: value for path, value in _other_changes(config, sites) if path not in explained}
    for path in _refused(config, changes):
        fields = {"biases"} if path.endswith("bias") else {"intermediate_size", "layers"}
        for at in (at for at in sized if path.startswith(dotted(sites[at].site.scope, ""))):
            rows[at] = _assuming(rows[at], sorted(fields), _being(config, path, lookup(config, path)))
    biases = [{path: changes.pop(path)} for path in list(changes) if re.search("(mlp|ffn?|use|[.]|^)_?bias$", path)]
    for group in (*biases, changes) if sized else ():
        for path, at, fields in _surprises(config, group, {at: rows[at] for at in sized}):
            rows[at] = _explained(rows[at], config, path, group[path], fields)
    return list(rows.values())


def _has_one_role(built: Built) -> bool:
    """A row cannot describe a site that is a dense FFN in one layer and a shared expert in another."""
    named = f"{built.site.at}.{built.site.up}"
    return all(ffn.role == role_of(named, ffn.experts) for ffn in built.layers.values())


def _row(built: Built, configs: list[Config]) -> Sizes:
    site, config, first = built.site, configs[0], next(iter(built.layers.values()))
    row = Sizes(at=site.at, when=site.when, experts="" if first.experts else None, biases=first.biases)
    if built.is_staged:
        return replace(row, hidden_size="", intermediate_size="", depth="")
    scope, part = site.scope, part_of(config, site.scope)
    fields = [field for field in FIELDS if field != "experts" or first.experts]
    products = {field: fitted(configs, scope, site_values(site.at, field), field == "depth") for field in fields}
    row = replace(row, **products, switches=tuple(key for key in _SWITCHES if key in part))
    row = replace(row, module=first.module if site.at.count("#") > 1 else None, defaults={}, aliases={})
    meddlers = []
    for field, product in products.items():
        keys = keys_of(product)
        for key in keys:  # grows by the keys that defaults rest on
            default = default_of(configs, scope, key, site_values(site.at, field) if key == product else None)
            if default and not set(keys_of(default)) & set(keys):
                row.defaults[key] = default
                keys += keys_of(default)
            aliases, others = stand_ins(config, scope, key)
            row.aliases.update({key: tuple(aliases)} if aliases else {})
            meddlers += [(field.replace("depth", "layers"), other) for other in others]
    for field, key in meddlers:
        row = row if key in _keys_used(row) else _assuming(row, [field], {dotted(scope, key): (None,)})
    for path in (dotted(scope, key) for key, value in part.items() if _NAMES_A_KIND.search(key)):
        row = _assuming(row, ["intermediate_size", "biases"], _being(config, path, lookup(config, path)))
    return with_layers(replace(row, flat=scope == ("text_config",) and _reads_flat(configs[-1], row)), scope, configs)


def _reads_flat(config: Config, row: Sizes) -> bool:
    text = config["text_config"]
    flat = changed(text | config, {"text_config": DELETED})
    keys = [key for key in _keys_used(row) if key in text]
    return all(parsed_value(flat, f"text_config.{key}") == text[key] for key in keys)


def _keys_used(row: Sizes) -> list[str]:
    products = (row.hidden_size, row.intermediate_size, row.experts or "", row.depth)
    derived = [default for key, default in row.defaults.items() if key not in LAYER_KEYS]
    keys = [key for product in (*products, *derived) for key in keys_of(product)]
    return [*keys, *(alias for aliases in row.aliases.values() for alias in aliases)]


def _other_changes(config: Config, sites: dict[str, Built]) -> Iterator[tuple[str, Any]]:
    scopes = {built.site.scope for built in sites.values()}
    unwritten = [(dotted(scope, key), None) for scope in sorted(scopes) for key in unwritten_keys(config, scope)]
    for path, value in [*leaves(config), *unwritten]:
        key = path.rpartition(".")[2]
        if _NEVER_MATTERS.search(key):
            continue
        if isinstance(value, bool):
            yield path, not value
        elif "ratio" in key and isinstance(value, list) and all(map(is_number, value)):
            yield path, [2 * item for item in value]
        elif "bias" in key and value is None:
            yield path, not parsed_value(config, path)
        elif _MAY_MATTER.search(key) and (value is None or isinstance(value, int | float)):
            yield path, 2 * value if value else 1 if "layers" in key or value is not None else 48


def _refused(config: Config, changes: dict[str, Any]) -> Iterator[str]:
    """The keys of the FFN whose change transformers refuses, which is no sign that they have no effect."""
    for path, value in changes.items():
        key = path.rpartition(".")[2]
        is_of_the_ffn = _NAMES_THE_FFN.search(key) and not _NAMES_ANOTHER_PART.search(key)
        if is_of_the_ffn and lookup(config, path) is not None and built_sites(changed(config, {path: value})) is None:
            yield path


def _surprises(config: Config, changes: dict[str, Any], rows: dict[str, Sizes]) -> Iterator[tuple[str, str, set[str]]]:
    """Each key that makes a row wrong, with the row's place and the fields that it gets wrong."""
    varied = changed(config, changes)
    base, sites = built_sites(config) or {}, built_sites(varied)
    wrong = {at: _wrong(row, varied, base[at], sites.get(at)) for at, row in rows.items()} if sites is not None else {}
    if len(changes) == 1:
        yield from ((next(iter(changes)), at, fields) for at, fields in wrong.items() if fields)
    elif changes and (sites is None or any(wrong.values())):
        # Many changes are refused as the config is read, which is far cheaper to find out than by building.
        items = [item for item in changes.items() if parsed_value(changed(config, dict([item])), "") is not DELETED]
        middle = len(items) // 2 if len(items) == len(changes) else 0
        for half in filter(None, (items[:middle], items[middle:])):
            yield from _surprises(config, dict(half), rows)


def _wrong(row: Sizes, config: Config, base: Built, built: Built | None) -> set[str]:
    said = list(sized_layers(Reader(config, base.site.scope, row), (), may_be_empty=False, one_by_one=False))
    if built is None:
        return {"presence"} if said else set()
    if built.is_staged:  # each layer now has several
        return {"layers"}
    layers = {layer for sized in said for layer in sized.layers}
    is_unplaced = bool(said) and not layers
    wrong = set() if is_unplaced or layers == set(built.layers) else {"layers"}
    for sized in said:
        for ffn in (ffn for layer, ffn in built.layers.items() if is_unplaced or layer in sized.layers):
            fields = ("hidden_size", "intermediate_size", "experts", "biases")
            wrong |= {field for field in fields if getattr(sized, field) not in (None, getattr(ffn, field))}
    return wrong


def _explained(row: Sizes, config: Config, path: str, value: Any, fields: set[str]) -> Sizes:
    usual = _being(config, path, lookup(config, path))
    if fields == {"presence"}:
        is_switch = isinstance(lookup(config, path), bool)
        return replace(row, present_if=row.present_if | usual) if is_switch else _assuming(row, ["layers"], usual)
    if fields == {"biases"} and isinstance(lookup(config, path), bool) and not row.biased_if:
        biases = next(iter((built_sites(changed(config, {path: value})) or {})[row.at].layers.values())).biases
        if not biases:
            return replace(row, biased_if=usual)
        if not row.biases:
            return replace(row, biases=biases, biased_if=_being(config, path, value))
    return _assuming(row, sorted(fields), usual)


def _being(config: Config, path: str, value: Any) -> Conditions:
    is_default = value is not None and parsed_value(changed(config, {path: DELETED}), path) == value
    return {path: (value, None) if is_default else (value,)}


def _assuming(row: Sizes, fields: list[Any], conditions: Conditions) -> Sizes:
    assumed: dict[Field, Conditions] = {field: row.assumes.get(field, {}) | conditions for field in fields}
    return replace(row, assumes=row.assumes | assumed) if conditions else row
