"""torchao's `Int8Tensor`, `IntxUnpackedToInt8Tensor` and `Float8Tensor`: one value a byte, under even blocks.

Its other tensor classes are packed for particular kernels, and are not read.
"""

from typing import Any

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.fp8 import FP8
from ffn_inspect.layouts.grids import Block
from ffn_inspect.layouts.int8 import INT8
from ffn_inspect.layouts.layout import Match, not_read
from ffn_inspect.layouts.own_names import STRANGE, TORCHAO
from ffn_inspect.layouts.scheme import WIDTHS, Quantization

_INT8_CONFIGS = (
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "Int8StaticActivationInt8WeightConfig",
)
_INTX_CONFIGS = ("IntxWeightOnlyConfig", "Int8DynamicActivationIntxWeightConfig")
_INTX_BITS = {f"int{bits}": bits for bits in WIDTHS}


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if family.writer != TORCHAO:
        return None
    values, scale = family.values, family.get("scale")
    configs = _configs(scheme, family.logical_name)
    kinds = sorted({str(config.get("_type"))[:60] for config in configs})
    refusal = not_read(values.shape, f"{TORCHAO} ({kinds[0]})" if len(kinds) == 1 else TORCHAO)
    has_float_scales = not scale or scale.dtype in ("F32", "BF16", "F16")
    if family.get(STRANGE) or len(values.shape) < 2 or not has_float_scales:
        return refusal
    block = _even_block(values.shape, scale.shape) if scale else None
    if values.dtype.startswith("F8_") and not family.get("zero"):
        return Match(FP8, values.shape, bits=8, block=block)
    widths = {_integer_bits(config) for config in configs}
    if values.dtype != "I8" or len(widths) != 1 or None in widths:
        return refusal
    needs = ("scale", "zero") if set(kinds) <= set(_INTX_CONFIGS) else ("scale",)
    return Match(INT8, values.shape, bits=widths.pop(), needs=needs, block=block)


def _configs(scheme: Quantization, name: str) -> list[dict[str, Any]]:
    """The serialized configs that may have quantized this weight: its own, or else all that are not for one name."""
    config = _object(_object(scheme.raw, "quant_type"), "default")
    settings = _object(config, "_data")
    by_name = _object(settings, "fqn_to_config") or _object(settings, "module_fqn_to_config")
    if not by_name:
        return [config] if config else []
    own = [key for key in (name, name.removesuffix(".weight")) if key in by_name]
    general = [key for key in by_name if key == "_default" or key.startswith("re:")]
    return [by_name[key] for key in own[:1] or general if isinstance(by_name[key], dict)]


def _integer_bits(config: dict[str, Any]) -> int | None:
    if config.get("_type") in _INT8_CONFIGS:
        return 8
    if config.get("_type") in _INTX_CONFIGS:
        return _INTX_BITS.get(str(_object(_object(config, "_data"), "weight_dtype").get("_data")))
    return None


def _object(holder: dict[str, Any], key: str) -> dict[str, Any]:
    value = holder.get(key)
    return value if isinstance(value, dict) else {}


def _even_block(shape: tuple[int, ...], scales: tuple[int, ...]) -> Block | None:
    if len(scales) != len(shape) or 0 in scales:
        return None
    return max(shape[-2] // scales[-2], 1), max(shape[-1] // scales[-1], 1)
