"""The sizes of one site in its layers."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.catalog.sizes import Conditions, Field
from ffn_inspect.detect.catalog.special_cases import lfm2_width, nemotron_nas_width
from ffn_inspect.detect.config import Scope, dotted, is_number, lookup, quoted
from ffn_inspect.detect.evidence import Origin
from ffn_inspect.detect.from_config.layers import declared_depth, declared_layers
from ffn_inspect.detect.from_config.size_reader import LARGEST_SIZE, Reader, joined, unknown
from ffn_inspect.detect.from_config.usual_keys import SHARED_COUNT_KEYS

LATENT_KEYS = ("routed_expert_hidden_size", "moe_latent_size")
_BY_LAYER_KEYS = ("per_layer_config", "use_double_wide_mlp", "block_configs")

Size = tuple[int | None, Origin]


class Sized(Struct, frozen=True):
    layers: tuple[int, ...]  # empty if they are not known
    hidden_size: int | None
    intermediate_size: int | None
    experts: int | None
    biases: tuple[str, ...]
    origins: dict[Field, Origin]


def sized_layers(reader: Reader, top: Scope, *, may_be_empty: bool, one_by_one: bool) -> Iterator[Sized]:
    """All layers at once, unless their sizes can differ or they are wanted `one_by_one`.

    `top` leads to the config of the model that the row was made for. A shared expert `may_be_empty`.
    """
    row = reader.row
    if _unmet(reader, top, row.present_if):
        return
    layers, layers_origin = declared_layers(reader)
    untested: dict[Field, Origin] = {}
    for field, conditions in row.assumes.items():
        if key := _unmet(reader, top, conditions):
            untested[field] = Origin(keys=(key,), doubt=f"{quoted(reader.config, key)} changes it")
    biases = () if "biases" in untested or _unmet(reader, top, row.biased_if) else row.biases
    common: dict[Field, Origin] = {"layers": layers_origin, "biases": _bias_origin(reader, top)}
    groups: list[tuple[int, ...]]
    if layers is None or "layers" in untested:
        groups = [()]
    elif one_by_one or not layers or _sizes_vary_by_layer(reader):
        groups = [(layer,) for layer in layers]
    else:
        groups = [layers]
    for group in groups:
        layer = group[0] if group else None
        width = _width(reader, layer)
        if width is None or (may_be_empty and _is_nothing(reader, width)):
            continue
        sizes: dict[Field, Size] = {"hidden_size": _hidden_size(reader), "intermediate_size": width}
        if row.experts is not None:
            sizes["experts"] = reader.size(row.experts, layer)
        if any(value == 0 and origin.default for value, origin in sizes.values()):
            continue
        sizes = {field: _usable(reader, size, layer) for field, size in sizes.items() if field not in untested}
        values = {field: value for field, (value, _) in sizes.items()}
        yield Sized(
            layers=group,
            hidden_size=values.get("hidden_size"),
            intermediate_size=values.get("intermediate_size"),
            experts=values.get("experts"),
            biases=biases,
            origins=common | {field: origin for field, (_, origin) in sizes.items()} | untested,
        )


def _sizes_vary_by_layer(reader: Reader) -> bool:
    row = reader.row
    products = (row.intermediate_size, row.experts or "", *row.defaults.values())
    keys = [key for product in products for key in product.split(" * ")]
    keys += [alias for aliases in row.aliases.values() for alias in aliases]
    has_list = any(isinstance(reader.get(key), list) for key in keys)
    return has_list or any(reader.get(key) is not None for key in _BY_LAYER_KEYS)


def _unmet(reader: Reader, top: Scope, conditions: Conditions) -> str | None:
    paths = {dotted(top, key): values for key, values in conditions.items()}
    return next((path for path, values in paths.items() if lookup(reader.config, path) not in values), None)


def _bias_origin(reader: Reader, top: Scope) -> Origin:
    origins = []
    for path in (dotted(top, key) for key in reader.row.biased_if):
        value = lookup(reader.config, path)
        if value is None:
            origins.append(Origin(f"the default; {path} is not declared", (path,), certain=True, default=True))
        else:
            origin = Origin(quoted(reader.config, path), (path,), certain=True)
            origins.append(origin if isinstance(value, bool) else origin.doubted(f"{origin.text} is not true or false"))
    return joined(origins, ", ") if origins else Origin("the model type decides", certain=True)


def _is_nothing(reader: Reader, width: Size) -> bool:
    value, origin = width
    if not reader.row.intermediate_size:  # no product of keys gives the width, as in ERNIE-4.5-VL
        return any(reader.get(key) == 0 for key in SHARED_COUNT_KEYS)
    is_null = any(reader.is_null(key) for key in reader.row.intermediate_size.split(" * ") if "shared" in key)
    return value == 0 or (value is None and is_null and bool(origin.keys))


def _usable(reader: Reader, size: Size, layer: int | None) -> Size:
    value, origin = size
    if value == 0:
        return unknown(f"{origin.text} is not a usable size", origin.keys, "unusable")
    overrides = reader.get(f"per_layer_config.{layer}")
    for key in overrides if isinstance(overrides, dict) else ():
        if reader.path(key) in origin.keys:
            return unknown(f"{reader.path('per_layer_config')} changes {key} in some layers", origin.keys)
    return size


def _hidden_size(reader: Reader) -> Size:
    latent = next((key for key in LATENT_KEYS if reader.get(key)), None) if reader.row.experts is not None else None
    if latent is None:
        return reader.size(reader.row.hidden_size)
    value, origin = reader.size(latent)
    return value, origin if latent in reader.row.switches else replace(origin, certain=False)


def _width(reader: Reader, layer: int | None) -> Size | None:
    """`None` if the layer has no FFN."""
    if "block_configs" in reader.row.switches and layer is not None and reader.get("block_configs") is not None:
        return _searched_width(reader, layer)
    width, origin = reader.size(reader.row.intermediate_size, layer)
    adjusts = "block_auto_adjust_ff_dim" in reader.row.switches and reader.get("block_auto_adjust_ff_dim") is not False
    if width and adjusts:
        return _adjusted_width(reader, width, origin)
    if width and reader.row.experts is None and reader.get("use_double_wide_mlp") is True:
        depth, _ = declared_depth(reader)
        sharing, _ = reader.size("num_kv_shared_layers")
        if depth is None or layer is None or sharing is None or sharing >= depth:
            return unknown("use_double_wide_mlp doubles it in layers that are not known", origin.keys)
        if layer >= depth - sharing:
            doubled = joined([origin, reader.said("use_double_wide_mlp")], ", doubled as ")
            return 2 * width, replace(doubled, certain="use_double_wide_mlp" in reader.row.switches)
    return width, origin


def _adjusted_width(reader: Reader, width: int, origin: Origin) -> Size:
    multiple, rounding = reader.size("block_multiple_of")
    if not multiple or reader.get("block_ffn_dim_multiplier") not in (None, 1):
        return unknown("block_auto_adjust_ff_dim changes it by keys that are not understood", origin.keys)
    origin = joined([replace(origin, text=f"2/3 of {origin.text}"), rounding], ", rounded up by ")
    return lfm2_width(width, multiple), origin


def _searched_width(reader: Reader, layer: int) -> Size | None:
    """`block_configs` gives each layer a width, a multiplier, or no FFN."""
    blocks, path = reader.get("block_configs"), reader.path("block_configs")
    hidden_size, _ = reader.size(reader.row.hidden_size)
    ffn = lookup(blocks[layer], "ffn") if isinstance(blocks, list) and layer < len(blocks) else None
    match ffn:
        case {"no_op": True} | {"replace_with_linear": True}:
            return None
        case {"intermediate_size": int(width)} if 0 < width < LARGEST_SIZE:
            return width, Origin(f"{path} has it by layer", (path,), certain=True)
        case {"ffn_mult": multiplier} if hidden_size and is_number(multiplier) and 0 < multiplier < 1000:
            width = nemotron_nas_width(multiplier, hidden_size)
            return width, Origin(f"ffn_mult {multiplier:g} in {path}", (path,), certain=True)
    return unknown(f"{path} gives no usable width for some layers", (path,), "unusable")
