"""llm-compressor, which saves through compressed-tensors."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.offload import remove_dispatch
from compressed_tensors.quantization import QuantizationScheme, disable_quantization, preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers import Modifier, ModifierFactory
from transformers import AutoModelForCausalLM

from tools.quantizers import expected
from tools.quantizers.sources import calibration_tokens

PACKAGES = ("llmcompressor", "compressed-tensors")
UNQUANTIZED = ["lm_head", r"re:.*\.gate$", r"re:.*\.router"]


def write(source: Path, folder: Path, ffn: str, modifiers: list[dict[str, Any]]) -> expected.Outputs:
    model = quantize(source, modifiers, calibration_tokens())
    model.save_pretrained(folder, save_compressed=True)
    # transformers loads such a folder without its online transforms, so the model in memory is the reference.
    remove_dispatch(model)
    _widen(model)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    model.float().apply(disable_quantization)
    return expected.compute(model, ffn)


def quantize(source: Path, modifiers: Sequence[dict[str, Any]], tokens: torch.Tensor) -> torch.nn.Module:
    """`tokens` are `[samples, tokens]`, to calibrate on."""
    model = AutoModelForCausalLM.from_pretrained(source)
    ModifierFactory.refresh()
    with patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor):  # AWQ pins, which needs a GPU
        return oneshot(
            model=model,
            recipe=[_modifier(**settings) for settings in modifiers],
            dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}),
            num_calibration_samples=len(tokens),
            max_seq_length=tokens.shape[1],
        )


def _modifier(modifier: str, scheme: str = "", weights: dict[str, Any] | None = None, **settings: Any) -> Modifier:
    if scheme:
        preset = preset_name_to_scheme(scheme, ["Linear"]).model_dump()
        preset["weights"] |= weights
        if "block_structure" in weights:
            preset["input_activations"]["group_size"] = weights["block_structure"][1]
        settings |= {"config_groups": {"group_0": QuantizationScheme(**preset)}, "ignore": UNQUANTIZED}
    return ModifierFactory.create(modifier, allow_registered=True, allow_experimental=True, **settings)


def _widen(model: torch.nn.Module) -> None:
    """Weights are decompressed into the type of their scales, and bfloat16 would round them."""
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
