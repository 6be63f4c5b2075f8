"""Looking things up in a config whose keys may be nested, missing, null or of the wrong type."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ffn_inspect.detect.names import tower_named
from ffn_inspect.wording import printable

Config = dict[str, Any]
Scope = tuple[str, ...]

HIDDEN_SIZE_KEYS = ("hidden_size", "d_model", "n_embd", "n_embed", "dim", "embed_dim", "emb_dim", "hidden_dim", "width")
LAYER_COUNT_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
EXPERT_COUNT_KEYS = (
    "n_routed_experts",
    "num_local_experts",
    "num_experts",
    "moe_num_experts",
    "ffn_config.moe_num_experts",
    "moe.num_experts",
)
MTP_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")

MOST_SCOPES = 32

_ENCODER = json.JSONEncoder(ensure_ascii=False)
_SHOWN = 40
_VISION_KEYS = ("image_size", "patch_size", "num_channels", "backbone_config")
_AUDIO_KEYS = ("num_mel_bins", "conv_dim", "sampling_rate", "feature_projection_input_dim")


def lookup(config: Config, path: str | Scope) -> Any:
    """The value at a dotted path, or `None`."""
    value: Any = config
    for key in path.split(".") if isinstance(path, str) else path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_null(config: Config, path: str) -> bool:
    """Whether the key is there, and null."""
    *scope, last = path.split(".")
    return part_of(config, tuple(scope)).get(last, True) is None


def part_of(config: Config, scope: Scope) -> Config:
    part = lookup(config, scope)
    return part if isinstance(part, dict) else {}


def dotted(scope: Scope, key: str) -> str:
    return ".".join((*scope, key))


def quoted(config: Config, path: str) -> str:
    """`hidden_act = "silu"`, as the file has it. A key of the members of a list has no one value."""
    value, words = lookup(config, path), tuple(path.split("."))
    if value is None and any(isinstance(lookup(config, words[:end]), list) for end in range(1, len(words))):
        return printable(path)
    # Encoded piece by piece, as only the beginning of a value of any size is shown.
    pieces = _ENCODER.iterencode(value[:_SHOWN] if isinstance(value, str) else value)
    text = "".join(islice(pieces, _SHOWN + 1))
    return printable(f"{path} = {text if len(text) <= _SHOWN else text[: _SHOWN - 1] + '…'}")


def is_number(value: Any) -> bool:
    """Whether it is a number that arithmetic is safe with. JSON allows integers of any length."""
    return type(value) in (int, float) and abs(value) < 1e15 and not math.isnan(value)


def first_size(config: Config, keys: Iterable[str]) -> tuple[str, int] | None:
    """The first of these keys that holds a positive integer, and that integer."""
    for key in keys:
        value = lookup(config, key)
        if type(value) is int and is_number(value) and value > 0:
            return key, value
    return None


def size_of(config: Config, keys: Iterable[str]) -> int | None:
    found = first_size(config, keys)
    return found[1] if found else None


def is_past_the_last_layer(config: Config, layer: int) -> bool:
    """Whether it is a layer for multi-token prediction, at the end of the list of ordinary ones."""
    count, further = size_of(config, LAYER_COUNT_KEYS), size_of(config, MTP_COUNT_KEYS)
    return count is not None and further is not None and count <= layer < count + further


def model_type_of(config: Config) -> str | None:
    model_type = config.get("model_type")
    if model_type in (None, "transformer") and config.keys() >= {"dim", "hidden_dim", "n_layers", "n_kv_heads"}:
        return "mistral_params"
    return printable(model_type[:200]) if isinstance(model_type, str) and model_type else None


def has_own_code(config: Config) -> bool:
    """Whether the config points at a model class in its repository. A tokenizer's or a processor's does not count."""
    return any(name.startswith("AutoModel") for name in part_of(config, ("auto_map",)))


def scopes(config: Config, scope: Scope = ()) -> Iterator[Scope]:
    """The config itself, and each part of it that describes a model of its own."""
    yield scope
    for key, part in config.items():
        if isinstance(part, dict) and "." not in key and _describes_a_model(key, part):
            yield from scopes(part, (*scope, key))


def all_scopes(config: Config) -> Iterator[Scope]:
    """The scopes, also those within a wrapper that has no sizes or type of its own, such as a `thinker_config`."""
    found = list(scopes(config))
    yield from found
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict) and "." not in key and (key,) not in found:
            yield from islice(scopes(part, (key,)), 1, None)


def _describes_a_model(key: str, part: Config) -> bool:
    is_named_so = key.endswith("config") and tower_named(key) is not None
    return is_named_so or "model_type" in part or size_of(part, HIDDEN_SIZE_KEYS) is not None


def scope_for(config: Config, path: str, hidden_size: int, width: int) -> Scope:
    """The part of the config that most likely governs the FFN at this path."""
    tower, words = tower_named(path), set(re.split("[._]", path))

    def fit(scope: Scope) -> tuple[int, ...]:
        part, name = part_of(config, scope), ".".join(scope)
        sizes = {value for value in part.values() if type(value) is int}
        scope_tower = tower_named(name)
        return (
            not (tower and scope_tower and tower != scope_tower),
            bool(tower) and tower == scope_tower,
            hidden_size in sizes,
            width in sizes,
            len(words & set(re.split("[._]", name)) - {"model", "config"}),
            scope_tower in (None, "text") and size_of(part, LAYER_COUNT_KEYS) is not None,
            -len(scope),
        )

    return max(scopes(config), key=fit)


def tower_of(config: Config, scope: Scope, stack: str) -> str:
    part = part_of(config, scope)
    if named := tower_named(dotted(scope, stack)):
        return named
    if "vocab_size" in part and ("decoder" in stack or not any(key in part for key in _AUDIO_KEYS)):
        return "text"
    if any(key in part for key in _AUDIO_KEYS):
        return "audio"
    if any(key in part or key in scope for key in _VISION_KEYS):
        return "vision"
    return tower_named(model_type_of(part) or "") or ("other" if scope or "_class_name" in part else "text")
