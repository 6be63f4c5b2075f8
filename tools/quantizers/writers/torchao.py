"""torchao, which quantizes as transformers loads a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torchao import quantization
from transformers import AutoModelForCausalLM, TorchAoConfig

from tools.quantizers import expected

PACKAGES = ("torchao",)


def write(
    source: Path, folder: Path, ffn: str, config: str, int8_modules: Sequence[str] = (), **settings: Any
) -> expected.Outputs:
    chosen = getattr(quantization, config)(**{key: _setting(key, value) for key, value in settings.items()})
    if int8_modules:
        own = dict.fromkeys(int8_modules, quantization.IntxWeightOnlyConfig(weight_dtype=torch.int8))
        chosen = quantization.FqnToConfig({"_default": chosen, **own})
    method = TorchAoConfig(chosen)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=method, device_map="cpu").save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    return expected.compute(model, ffn, dtype=model.dtype)


def _setting(key: str, value: Any) -> Any:
    """torchao's object for a value that the provenance can hold as JSON."""
    if key == "granularity":
        return quantization.PerTensor() if value == "tensor" else quantization.PerGroup(value)
    if key == "weight_dtype":
        return getattr(torch, value)
    if key == "mapping_type":
        return quantization.MappingType[value]
    return value
