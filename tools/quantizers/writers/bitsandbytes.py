"""bitsandbytes, which quantizes as transformers loads a model."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tools.quantizers import expected

PACKAGES = ("bitsandbytes",)


def write(source: Path, folder: Path, ffn: str, **settings: Any) -> expected.Outputs:
    config = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    # The int8 layers would round their inputs.
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").dequantize(dtype=torch.float32)
    return expected.compute(model.float(), ffn)
