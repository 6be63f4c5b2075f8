"""The quantization scheme that a checkpoint declares, wherever it does so."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.formats.documents import read_config
from ffn_inspect.formats.problems import Problem
from ffn_inspect.sources.source import Source

WIDTHS = range(1, 9)  # the bits that a quantized value can have
WHOLE = 0  # in a block: one scale for the whole axis
_IGNORE_KEYS = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers", "llm_int8_skip_modules")


class Setting(Struct, frozen=True):
    """One way in which the scheme quantizes weights. `None` is for what it does not say."""

    bits: int | None
    block: tuple[int, int] | None  # the outputs and inputs that share a scale
    zero_points: bool = False  # declared asymmetric


class Quantization(Struct, frozen=True):
    method: str  # `fp8`, `mxfp4`, `compressed-tensors`, `modelopt`, `gptq`, `awq`, `bitsandbytes`, `mlx` and so on
    format: str | None  # the method's own word, in lower case: `nvfp4`, `pack-quantized`, `gptq_v2`, `gemm`, `nf4`
    settings: tuple[Setting, ...]  # all that it uses; several if it mixes precisions
    ignore: tuple[str, ...]  # the modules left unquantized, in the method's own syntax
    fp4_experts: bool  # routed experts are MXFP4, whatever the method
    file: str
    key: str  # the dotted path to it within the file
    raw: dict[str, Any]
    unexplained: tuple[str, ...] = ()  # the dotted keys, or `key=value`, that may change what FFN weights mean
    names_unknown_packing: bool = False  # its method or format is not known, so tensors that do not fit prove no fault

    @property
    def title(self) -> str:
        return f"{self.method} ({self.format})" if self.format else self.method

    def path_of(self, key: str) -> str:
        return f"{self.key}.{key}" if self.key else key

    @property
    def bits(self) -> int | None:
        """Of the modules that have no setting of their own."""
        return self.settings[0].bits if self.settings else None

    @property
    def widths(self) -> set[int]:
        return {setting.bits for setting in self.settings if setting.bits and setting.bits in WIDTHS}

    def has_zero_points(self, bits: int) -> bool:
        return {setting.zero_points for setting in self.settings if setting.bits == bits} == {True}

    def mentions(self, word: str) -> bool:
        return word in self.method or word in (self.format or "")


NO_SCHEME = Quantization(method="", format=None, settings=(), ignore=(), fp4_experts=False, file="", key="", raw={})


def read_quantization(
    source: Source, config: dict[str, Any], config_file: str | None, problems: list[Problem]
) -> Quantization | None:
    if declarations := list(_declarations(config)):
        first, *others = (_parse(raw, holder, config_file or "", key) for key, raw, holder in declarations)
        # Only the first is followed, so the transforms of another would be missed.
        doubts = [key for other in others if other.raw != first.raw for key in _doubts_of_second(other)]
        return replace(first, unexplained=(*first.unexplained, *doubts))
    if source.exists(file := "hf_quant_config.json"):
        if isinstance(own := read_config(source, file, problems).get("quantization"), dict):
            return _parse({"quant_method": "modelopt"} | own, config, file, "quantization")
    elif source.exists(file := "quantize_config.json") and (raw := read_config(source, file, problems)):
        return _parse({"quant_method": "gptq"} | raw, config, file, "")
    return None


def _doubts_of_second(scheme: Quantization) -> tuple[str, ...]:
    if scheme.raw.get("transform_config"):
        return (*scheme.unexplained, scheme.path_of("transform_config"))
    return scheme.unexplained


def _declarations(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each scheme with its path and the object that holds it, the outermost first."""
    holders = [("", config)]
    for prefix, holder in holders:
        for key in ("quantization", "quantization_config", "compression_config"):
            if isinstance(raw := holder.get(key), dict) and raw and (key == "quantization_config" or _method(raw, key)):
                yield prefix + key, raw, holder
        holders += [(f"{prefix}{key}.", value) for key, value in holder.items() if isinstance(value, dict)]


def _method(raw: dict[str, Any], key: str) -> str | None:
    if method := _word(raw, "quant_method"):
        return "modelopt" if method.startswith("modelopt") else method
    if "quant_algo" in raw:
        return "modelopt"
    if raw.get("load_in_4bit") or raw.get("load_in_8bit"):
        return "bitsandbytes"
    if str(raw.get("qformat_weight")).startswith("fp8"):  # Mistral's params.json
        return "fp8"
    is_mlx = "bits" in raw and (key.endswith("quantization") or "mode" in raw)
    return "mlx" if is_mlx else None


def _parse(raw: dict[str, Any], holder: dict[str, Any], file: str, key: str) -> Quantization:
    from ffn_inspect.layouts.known_keys import FORMAT_KEYS, names_unknown_packing, unexplained_keys

    method = _method(raw, key) or "unknown"
    word = _word(raw, *FORMAT_KEYS)
    if method == "compressed-tensors":  # its `version` is that of the library
        word = _word(raw, "format")
    if method == "bitsandbytes":
        word = (_word(raw, "bnb_4bit_quant_type") or "fp4") if raw.get("load_in_4bit") else "int8"
    lists = [raw[key] for key in _IGNORE_KEYS if isinstance(raw.get(key), list)]
    ignore = tuple(dict.fromkeys(entry for entries in lists for entry in entries if isinstance(entry, str)))
    fp4_experts = "fp4" in (raw.get("expert_dtype"), holder.get("expert_dtype"))
    scheme = Quantization(
        method=method,
        format=word,
        settings=tuple(dict.fromkeys(_settings(raw))),
        ignore=ignore,
        fp4_experts=fp4_experts,
        file=file,
        key=key,
        raw=raw,
        names_unknown_packing=names_unknown_packing(method, raw),
    )
    return replace(scheme, unexplained=tuple(map(scheme.path_of, unexplained_keys(method, raw))))


def _settings(raw: dict[str, Any]) -> Iterator[Setting]:
    for group in _objects(raw.get("config_groups")):
        if isinstance(weights := group.get("weights"), dict):
            by_strategy = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE)}.get(str(weights.get("strategy")))
            block = by_strategy or _pair(weights.get("block_structure")) or _group(weights)
            yield Setting(_positive(weights.get("num_bits")), block, weights.get("symmetric") is False)
    if block := _pair(raw.get("weight_block_size")):
        yield Setting(8, block)
    if "bits" in raw or "w_bit" in raw:
        yield setting_of(raw)
        # Per-module overrides: MLX keeps them beside the defaults, GPTQModel and AutoRound under a key.
        for override in (*_objects(raw), *_objects(raw.get("dynamic")), *_objects(raw.get("extra_config"))):
            yield setting_of(raw, override)


def setting_of(raw: dict[str, Any], override: object = None) -> Setting:
    """The bits and group size of a scheme, or of one module that overrides them."""
    keys = ("bits", "w_bit", "group_size", "q_group_size")
    found = {key: part[key] for part in (raw, override) if isinstance(part, dict) for key in keys if key in part}
    return Setting(_positive(found.get("bits", found.get("w_bit"))), _group(found))


def _group(settings: dict[str, Any]) -> tuple[int, int] | None:
    size = settings.get("group_size", settings.get("q_group_size"))
    return (1, WHOLE) if size == -1 else _pair([1, size])


def _pair(value: object) -> tuple[int, int] | None:
    return (value[0], value[1]) if isinstance(value, list) and len(value) == 2 and all(map(_positive, value)) else None


def _positive(value: object) -> int | None:
    return value if type(value) is int and 0 < value < 2**31 else None


def _objects(value: object) -> list[dict[str, Any]]:
    return [child for child in value.values() if isinstance(child, dict)] if isinstance(value, dict) else []


def _word(raw: dict[str, Any], *keys: str) -> str | None:
    return next((raw[key].lower() for key in keys if isinstance(raw.get(key), str)), None)
