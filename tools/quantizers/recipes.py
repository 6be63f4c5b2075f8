"""Every fixture: the tool that writes it, the model that it starts from and the tool's settings."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Recipe:
    tool: str  # a module of tools.quantizers.writers
    source: str  # a key of SOURCES
    settings: dict[str, Any]  # keywords of that module's `write`


def _recipe(tool: str, source: str, /, **settings: Any) -> Recipe:
    return Recipe(tool, source, settings)


def _compressor(source: str, *modifiers: dict[str, Any]) -> Recipe:
    return _recipe("llmcompressor", source, modifiers=modifiers)


def _rounding(scheme: str, modifier: str = "QuantizationModifier", **weights: Any) -> dict[str, Any]:
    """A preset scheme of compressed-tensors. `weights` fits its groups and blocks to our small matrices."""
    return {"modifier": modifier, "scheme": scheme, "weights": weights}


def _quip(transform_type: str, **settings: Any) -> dict[str, Any]:
    return {"modifier": "QuIPModifier", "transform_type": transform_type, **settings}


def _spinquant(*rotations: str, **settings: Any) -> dict[str, Any]:
    return {"modifier": "SpinQuantModifier", "rotations": rotations, **settings}


_W4A16 = _rounding("W4A16", group_size=32)
_BOTH_SIDES = ["v", "u"]

RECIPES = {
    "llmcompressor-w4a16": _compressor("llama", _W4A16),
    "llmcompressor-gptq-actorder": _compressor(
        "llama", _rounding("W4A16", "GPTQModifier", group_size=32, actorder="weight")
    ),
    "llmcompressor-awq": _compressor("llama", {"modifier": "AWQModifier"}, _rounding("W4A16_ASYM", group_size=32)),
    "llmcompressor-smoothquant-w8a8": _compressor("llama", {"modifier": "SmoothQuantModifier"}, _rounding("W8A8")),
    "llmcompressor-fp8-static": _compressor("llama", _rounding("FP8")),
    "llmcompressor-fp8-dynamic": _compressor("llama", _rounding("FP8_DYNAMIC")),
    "llmcompressor-fp8-block": _compressor("llama", _rounding("FP8_BLOCK", block_structure=[32, 32])),
    "llmcompressor-nvfp4": _compressor("llama", _rounding("NVFP4")),
    "llmcompressor-mxfp4": _compressor("llama", _rounding("MXFP4")),
    "llmcompressor-mxfp6": _compressor("llama", _rounding("MXFP6A16")),
    "llmcompressor-mxfp8": _compressor("llama", _rounding("MXFP8")),
    "llmcompressor-quip-hadamard-w4a16": _compressor("llama", _quip("hadamard"), _W4A16),
    "llmcompressor-quip-random-hadamard-block-w4a16": _compressor(
        "llama", _quip("random-hadamard", rotations=_BOTH_SIDES, transform_block_size=32), _W4A16
    ),
    "llmcompressor-quip-random-matrix-biased-w4a16": _compressor(
        "llama-biased", _quip("random-matrix", rotations=_BOTH_SIDES, transform_block_size=8), _W4A16
    ),
    "llmcompressor-quip-biased-unquantized": _compressor(
        "llama-biased", _quip("random-hadamard", rotations=_BOTH_SIDES, transform_block_size=16)
    ),
    "llmcompressor-quip-random-matrix-unquantized": _compressor(
        "llama", _quip("random-matrix", transform_block_size=8)
    ),
    "llmcompressor-spinquant-r4-w4a16": _compressor(
        "llama", _spinquant("R1", "R2", "R4", transform_block_size=32), _W4A16
    ),
    "llmcompressor-spinquant-offline-w4a16": _compressor("llama", _spinquant("R1", "R2"), _W4A16),
    "llmcompressor-qwen3_moe-w4a16": _compressor("qwen3_moe", _W4A16),
    "llmcompressor-qwen3_moe-fp8": _compressor("qwen3_moe", _rounding("FP8_DYNAMIC")),
    "llmcompressor-granitemoe-w4a16": _compressor("granitemoe", _W4A16),
}
