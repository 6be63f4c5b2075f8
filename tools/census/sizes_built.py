"""Build a config on "meta", and see what sizes its FFNs get."""

import inspect
import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers.core_model_loading import revert_weight_conversion

from ffn_inspect.checkpoint import Stored, Weight
from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.config import LAYER_COUNT_KEYS, Config, Scope, dotted, lookup, part_of
from ffn_inspect.detect.from_tensors import stored_ffns
from ffn_inspect.detect.inspection import stacks_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.formats.folding import fold
from fixtures.tiny import build, parse
from tools.census.trials import DELETED, changed

_BY_LAYER = re.compile(r"layer|types$|pattern|limit|intermediate_size|compress_ratios|per_block|topk$|^num_experts$")
_READS_A_KEY = re.compile(r'(?:kwargs\.(?:pop|get)\(|(?:get|has)attr\([\w.]*(?:config|self),)\s*"(\w+)"')


class Built(NamedTuple):
    """What lies at one site."""

    site: Site
    depth: int
    layers: dict[int, LayerFfn]
    is_staged: bool  # several stacks share the site, as a Swin's stages do


Sites = dict[str, Built]


def built_sites(config: Config) -> Sites | None:
    """By the site's `at`. `None` if transformers refuses the config."""
    return _built_sites(json.dumps(config))


@cache
def _built_sites(text: str) -> Sites | None:
    config = json.loads(text)
    try:
        weights = _saved_weights(config)
    except Exception:  # validation raises many kinds of error
        return None
    neighbours = Neighbours(weights)
    ffns = stored_ffns(weights, None, neighbours, architecture_of(config))
    depths = {stack.name: len(stack.layers) for stack in stacks_of(ffns, neighbours)}
    sites: Sites = {}
    for ffn in ffns:
        site, path = ffn.site, ffn.path
        if site and re.sub(r"\.(expert_)?\*$", "", site.at) == pattern_of(path):
            built = sites.setdefault(site.at, Built(site, depths[ffn.stack], {}, False))
            if ffn.layer in built.layers or ffn.stack != site.at.partition(".#")[0]:
                sites[site.at] = built._replace(is_staged=True)
            built.layers[ffn.layer] = ffn
    return sites


def _saved_weights(config: Config) -> list[Weight]:
    model = build(config, device="meta")
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    counts: dict[tuple[str, tuple[int, ...]], int] = {}
    for name, tensor in revert_weight_conversion(model, tensors).items():
        key = fold(name), tuple(tensor.shape)
        counts[key] = counts.get(key, 0) + 1
    return [Weight(name, shape, Stored(name, "F32", shape, 0, count)) for (name, shape), count in counts.items()]


def parsed_value(config: Config, path: str) -> Any:
    """What transformers makes of a key, or `DELETED` if it refuses the config."""
    try:
        value: Any = _parsed(json.dumps(config))
        for key in path.split(".") if path else ():
            value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    except Exception:
        return DELETED
    return value


@cache
def _parsed(text: str) -> Any:
    return parse(json.loads(text))


def forget_builds() -> None:
    _built_sites.cache_clear()
    _parsed.cache_clear()


def unwritten_keys(config: Config, scope: Scope) -> list[str]:
    """Keys that the config class accepts although it does not write them: aliases, and those of older releases."""
    config_class: Any = type(parsed_value(config, ".".join(scope)))
    return [key for key in _keys_named_by(config_class) if key not in part_of(config, scope)]


@cache
def _keys_named_by(config_class: Any) -> list[str]:
    if not hasattr(config_class, "attribute_map"):
        return []
    files = [file := Path(inspect.getfile(config_class)), *sorted(file.parent.glob("modeling_*.py"))]
    named = [key for file in files for key in _READS_A_KEY.findall(file.read_text(encoding="utf-8"))]
    return list(dict.fromkeys([*config_class.attribute_map, *named]))


def resized(config: Config, changes: dict[str, Any]) -> Config:
    """As `changed`, but lists by layer follow a new number of layers, or go when that number goes."""
    lists: dict[str, Any] = {}
    for path, depth in changes.items():
        *words, key = path.split(".")
        part, old = part_of(config, tuple(words)), lookup(config, path)
        if key == next((key for key in LAYER_COUNT_KEYS if key in part), None):
            for name, value in part.items():
                if isinstance(value, list) and len(value) == old and _BY_LAYER.search(name):
                    if name in ("moe_layers", "mlp_only_layers") or name.endswith(("indices", "_ids", "step_limit")):
                        continue
                    value = changes.get(dotted(tuple(words), name), value)
                    is_gone = depth is DELETED or value is DELETED
                    lists[dotted(tuple(words), name)] = DELETED if is_gone else (value * depth)[:depth]
    return changed(config, changes | lists)
