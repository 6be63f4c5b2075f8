"""Every fixture: the tool that writes it, the model that it starts from and the tool's settings."""

from dataclasses import dataclass
from typing import Any

# The tools that each file of `requirements` installs.
ENVIRONMENTS = {
    "main": ("llmcompressor", "bitsandbytes", "mlx_lm", "auto_round", "torchao", "quanto", "hqq"),
    "gptqmodel": ("gptqmodel",),
    "modelopt": ("modelopt",),
    "legacy": ("autoawq", "llmcompressor_legacy"),
}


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
_NESTED_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
_FOUR_BITS = {"bits": 4, "group_size": 32}
_GPTQ = {"config": "GPTQConfig", "backend": "gptq_torch", **_FOUR_BITS}
_AUTOAWQ = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}

RECIPES = {
    "llmcompressor-w4a16": _compressor("llama", _W4A16),
    "llmcompressor-gptq-actorder": _compressor(
        "llama", _rounding("W4A16", "GPTQModifier", group_size=32, actorder="weight")
    ),
    "llmcompressor-awq": _compressor("llama", {"modifier": "AWQModifier"}, _rounding("W4A16_ASYM", group_size=32)),
    "llmcompressor-smoothquant-w8a8": _compressor("llama", {"modifier": "SmoothQuantModifier"}, _rounding("W8A8")),
    "llmcompressor-fp8-static": _compressor("llama", _rounding("FP8")),
    "llmcompressor-fp8-dynamic": _compressor("llama", _rounding("FP8_DYNAMIC")),
    "llmcompressor-fp8-zero-points": _compressor("llama", _rounding("FP8_DYNAMIC", symmetric=False)),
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
    "llmcompressor-legacy-sparse24": _recipe(
        "llmcompressor_legacy",
        "llama",
        SparseGPTModifier={"sparsity": 0.5, "mask_structure": "2:4", "ignore": ["lm_head"]},
    ),
    "llmcompressor-legacy-group-order": _recipe(
        "llmcompressor_legacy",
        "llama",
        GPTQModifier={
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"},
                }
            },
            "ignore": ["lm_head"],
        },
    ),
    "bitsandbytes-nf4": _recipe("bitsandbytes", "llama", **_NESTED_NF4),
    "bitsandbytes-gpt2-nf4": _recipe("bitsandbytes", "gpt2", **_NESTED_NF4),
    "bitsandbytes-granitemoe-nf4": _recipe("bitsandbytes", "granitemoe", **_NESTED_NF4),
    "bitsandbytes-int8": _recipe("bitsandbytes", "llama", load_in_8bit=True),
    "bitsandbytes-gpt2-int8": _recipe("bitsandbytes", "gpt2", load_in_8bit=True),
    "mlx-4bit": _recipe("mlx_lm", "llama", q_bits=4, q_group_size=32),
    "mlx-qwen3_moe-4bit": _recipe("mlx_lm", "qwen3_moe", q_bits=4, q_group_size=32),
    "mlx-granitemoe-4bit": _recipe("mlx_lm", "granitemoe-wide", q_bits=4, q_group_size=32),
    "gptqmodel-symmetric": _recipe("gptqmodel", "llama", **_GPTQ),
    "gptqmodel-actorder": _recipe("gptqmodel", "llama", **_GPTQ, desc_act=True, act_group_aware=False),
    "gptqmodel-zero-points": _recipe("gptqmodel", "llama-positive", **_GPTQ, sym=False),
    "gptqmodel-v2-zero-points": _recipe("gptqmodel", "llama-positive", **_GPTQ, sym=False, format="gptq_v2"),
    "gptqmodel-fp8": _recipe("gptqmodel", "llama", config="FP8Config", backend="fp8_torch"),
    "gptqmodel-gpt_neox-awq": _recipe("gptqmodel", "gpt_neox", config="AWQConfig", backend="awq_torch", **_FOUR_BITS),
    "autoawq-gemm": _recipe("autoawq", "llama", **_AUTOAWQ),
    "autoawq-gpt_neox": _recipe("autoawq", "gpt_neox", **_AUTOAWQ),
    "autoround-symmetric": _recipe("auto_round", "llama", packing="auto_round", **_FOUR_BITS),
    "autoround-asymmetric-2bit": _recipe("auto_round", "llama", packing="auto_round", bits=2, group_size=32, sym=False),
    "autoround-gptq": _recipe("auto_round", "llama", packing="auto_gptq", **_FOUR_BITS),
    "torchao-int8": _recipe("torchao", "llama", config="Int8WeightOnlyConfig", version=2),
    "torchao-fp8": _recipe("torchao", "llama", config="Float8WeightOnlyConfig"),
    "torchao-fp8-tensor": _recipe("torchao", "llama", config="Float8WeightOnlyConfig", granularity="tensor"),
    "torchao-int4-int8": _recipe(
        "torchao",
        "llama",
        config="IntxWeightOnlyConfig",
        granularity=32,
        weight_dtype="int4",
        mapping_type="ASYMMETRIC",
        int8_modules=["model.layers.0.mlp.down_proj"],
    ),
    "quanto-fp8": _recipe("quanto", "llama", weights="qfloat8"),
    "quanto-int2": _recipe("quanto", "llama-wide", weights="qint2"),
    "quanto-int4": _recipe("quanto", "llama", weights="qint4"),
    "quanto-int8": _recipe("quanto", "llama", weights="qint8"),
    "hqq-4bit": _recipe("hqq", "llama", nbits=4, group_size=32),
    "hqq-3bit": _recipe("hqq", "llama", nbits=3, group_size=32),
    "hqq-2bit-columns": _recipe("hqq", "llama", nbits=2, group_size=16, axis=0),
    "hqq-8bit-across-rows": _recipe("hqq", "llama", nbits=8, group_size=128),
    "modelopt-fp8": _recipe("modelopt", "llama", config="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": _recipe("modelopt", "llama", config="NVFP4_DEFAULT_CFG"),
    "modelopt-int4-awq": _recipe("modelopt", "llama", config="INT4_AWQ_CFG", block_size=32),
    "modelopt-qwen3_moe-nvfp4": _recipe("modelopt", "qwen3_moe", config="NVFP4_DEFAULT_CFG"),
    "modelopt-gpt_oss-nvfp4": _recipe("modelopt", "gpt_oss", config="NVFP4_DEFAULT_CFG"),
    "modelopt-gpt_oss-fp8": _recipe("modelopt", "gpt_oss", config="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}

_WHOLE_W4A16 = _rounding("W4A16", group_size=64)

# For `tools.quantizers.whole`: llm-compressor's modifiers for a real model, whose widths must be multiples of 64.
WHOLE_RECIPES = {
    "rounding": [_WHOLE_W4A16],
    "gptq": [_rounding("W4A16", "GPTQModifier", group_size=64)],
    "gptq-fp8": [_rounding("FP8_DYNAMIC", "GPTQModifier")],
    "awq": [{"modifier": "AWQModifier", "n_grid": 8}, _rounding("W4A16_ASYM", group_size=64)],
    "smoothquant": [{"modifier": "SmoothQuantModifier"}, _rounding("W8A8")],
    "quip": [_quip("random-hadamard", transform_block_size=64), _WHOLE_W4A16],
    "spinquant": [_spinquant("R1", "R2", "R4", transform_block_size=64), _WHOLE_W4A16],
    "fp8-static": [_rounding("FP8")],
    "nvfp4": [_rounding("NVFP4")],
}
