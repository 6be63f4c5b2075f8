"""torchao, which quantizes as transformers loads a model."""

from pathlib import Path

from torchao import quantization
from transformers import AutoModelForCausalLM, TorchAoConfig

from tools.quantizers import expected

PACKAGES = ("torchao",)


def write(source: Path, folder: Path, ffn: str, config: str, **settings: int) -> expected.Outputs:
    method = TorchAoConfig(getattr(quantization, config)(**settings))
    AutoModelForCausalLM.from_pretrained(source, quantization_config=method, device_map="cpu").save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    return expected.compute(model, ffn, dtype=model.dtype)
