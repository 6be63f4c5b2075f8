"""Which layers a config makes dense, which sparse (a mixture of experts), and which it leaves without an FFN."""

import json
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ffn_inspect.detect.config import EXPERT_COUNT_KEYS
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.from_config.size_reader import Reader, joined, unknown

MOST_LAYERS = 2000

_KINDS = {"dense": "dense", "mlp": "dense", "-": "dense"} | dict.fromkeys(("sparse", "moe", "hash_moe", "E"), "sparse")

# Keys that settle every layer. The first that is declared rules.
KIND_LISTS = ("mlp_layer_types", "layers_block_type", "hybrid_override_pattern")
SPARSE_LISTS = ("moe_layers", "moe_layers_enum")
# Keys that each keep some layers dense: whether a layer may be sparse, given the key's value and the others'.
FILTERS: dict[str, Callable[[int, Any, dict[str, Any]], bool]] = {
    "first_k_dense_replace": lambda layer, count, _: layer >= count,
    "moe.first_k_dense_replace": lambda layer, count, _: layer >= count,
    "num_dense_layers": lambda layer, count, _: layer >= count,
    "num_dense_blocks": lambda layer, count, _: layer >= count,
    "dense_mlp_idx": lambda layer, count, _: layer >= count,
    "moe_layer_start_index": lambda layer, first, _: layer >= first,
    "moe_layer_end_index": lambda layer, last, _: layer <= last or last == -1,
    "mlp_only_layers": lambda layer, dense, _: layer not in dense,
    "moe_layer_freq": lambda layer, step, _: layer % step == 0 if isinstance(step, int) else bool(step[layer]),
    "decoder_sparse_step": lambda layer, step, _: (layer + 1) % step == 0,
    "encoder_sparse_step": lambda layer, step, _: (layer + 1) % step == 0,
    "interleave_moe_layer_step": lambda layer, step, _: (layer + 1) % step == 0,
    "moe_layer_interval": lambda layer, step, _: (layer + 1) % step == 0,
    "expert_layer_period": lambda layer, step, given: layer % step == given.get("expert_layer_offset", 0),
    "expert_layer_offset": lambda *_: True,
}
LAYER_KEYS = (*KIND_LISTS, *SPARSE_LISTS, *FILTERS)


def declared_layers(reader: Reader) -> tuple[tuple[int, ...] | None, Origin]:
    """The layers in which the reader's site lies."""
    depth, origin = declared_depth(reader)
    if depth is None:
        return None, origin
    if reader.row.on == "all" and reader.row.experts is None:
        return tuple(range(depth)), origin
    if key := next((key for key in EXPERT_COUNT_KEYS if reader.get(key) in (0, 1)), None):
        origin = replace(joined([origin, reader.said(key)], ", "), certain=False)
        if reader.get(key) == 0:
            return tuple(range(depth) if reader.row.on == "dense" else ()), origin
        origin = origin.doubted(f"{reader.said(key).text}, which some models take to mean dense layers")
    if reader.row.on == "all":
        return tuple(range(depth)), origin
    kinds, reason = _kinds(reader, depth)
    if kinds is None:
        return None, reason
    origin = origin if reason.keys == origin.keys else joined([origin, reason], ", ")
    return tuple(layer for layer in range(depth) if kinds[layer] == reader.row.on), origin


def declared_depth(reader: Reader) -> tuple[int | None, Origin]:
    key = _first_declared(reader, KIND_LISTS)
    kinds = reader.get(key) if key else None
    if not reader.row.depth and key and isinstance(kinds, list | str):
        depth, origin = len(kinds) or None, reader.said(key)
    else:
        depth, origin = reader.size(reader.row.depth)
    if origin.text and not 0 < (depth or 0) <= MOST_LAYERS:
        return unknown(f"{origin.text} is not a number of layers from 1 to {MOST_LAYERS:,}", origin.keys)
    return depth, origin


def _first_declared(reader: Reader, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in reader.row.layer_keys and reader.get(key) is not None), None)


def _kinds(reader: Reader, depth: int) -> tuple[list[str | None] | None, Origin]:
    if key := _first_declared(reader, KIND_LISTS):
        names = reader.get(key)
        if not isinstance(names, list | str) or len(names) < depth:
            return _unusable(reader, key)
        kinds = [_KINDS.get(str(name)) for name in names[:depth]]
        return _unusable(reader, key) if key == "mlp_layer_types" and None in kinds else (kinds, reader.said(key))
    if key := _first_declared(reader, SPARSE_LISTS):
        sparse = _numbers(reader.get(key))
        if sparse is None:
            return _unusable(reader, key)
        return ["sparse" if layer in sparse else "dense" for layer in range(depth)], reader.said(key)
    return _filtered(reader, depth)


def _filtered(reader: Reader, depth: int) -> tuple[list[str | None] | None, Origin]:
    given: dict[str, Any] = {}
    origins = []
    for key in FILTERS:
        if _first_declared(reader, (key,)):
            given[key] = _filter_value(key, reader.get(key), depth)
            origins.append(reader.said(key))
            if given[key] is None:
                return _unusable(reader, key)
        elif key in reader.row.defaults:
            given[key] = json.loads(reader.row.defaults[key])
            origins.append(Origin(f"{key} {given[key]} (the default)", (reader.path(key),), True, default=True))
    if not given:
        return unknown("no config key says which layers have experts")
    sparse = (all(FILTERS[key](layer, value, given) for key, value in given.items()) for layer in range(depth))
    return ["sparse" if is_sparse else "dense" for is_sparse in sparse], joined(origins, ", ")


def _filter_value(key: str, value: object, depth: int) -> object:
    """`None` if the key cannot mean anything with this value."""
    if key == "mlp_only_layers":
        return _numbers(value)
    if key == "moe_layer_freq" and isinstance(value, list):
        return value if len(value) >= depth and _numbers(value) is not None else None
    is_step = key.endswith(("step", "freq", "interval", "period"))
    return value if type(value) is int and value >= (1 if is_step else -1) else None


def _numbers(value: object) -> set[int] | None:
    if isinstance(value, str):
        value = [int(word) if len(word) < 9 and word.strip().isdecimal() else None for word in value.split(",")]
    return set(value) if isinstance(value, list) and all(type(item) is int for item in value) else None


def _unusable(reader: Reader, key: str) -> tuple[None, Origin]:
    said = reader.said(key)
    return unknown(f"{said.text} does not say what each layer is", said.keys)
