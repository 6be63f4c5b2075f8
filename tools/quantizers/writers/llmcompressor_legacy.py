"""An old llm-compressor, for the sparse format and the group order that published checkpoints still have."""

import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from llmcompressor import oneshot
from transformers import AutoModelForCausalLM, CompressedTensorsConfig, PreTrainedTokenizerFast

from tools.quantizers import expected
from tools.quantizers.sources import SAMPLE_LENGTH, SAMPLES, calibration_tokens

PACKAGES = ("llmcompressor", "compressed-tensors")


def write(source: Path, folder: Path, ffn: str, **modifiers: dict[str, Any]) -> expected.Outputs:
    model = AutoModelForCausalLM.from_pretrained(source, torch_dtype="auto")
    tokens = calibration_tokens()
    oneshot(
        model=model,
        tokenizer=PreTrainedTokenizerFast.from_pretrained(source),
        recipe=json.dumps({"only_stage": {"only_modifiers": modifiers}}),
        dataset=Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}),
        num_calibration_samples=SAMPLES,
        max_seq_length=SAMPLE_LENGTH,
    )
    model.save_pretrained(folder, save_compressed=True, skip_sparsity_compression_stats=False)
    loaded = AutoModelForCausalLM.from_pretrained(
        folder, torch_dtype="auto", quantization_config=CompressedTensorsConfig(run_compressed=False)
    )
    return expected.compute(loaded, ffn, dtype=loaded.dtype)
