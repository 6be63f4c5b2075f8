"""GPTQModel, in its GPTQ, AWQ and FP8 methods."""

from pathlib import Path
from typing import Any

import torch
from gptqmodel import GPTQModel, quantization

from tools.quantizers import expected
from tools.quantizers.sources import calibration_tokens

PACKAGES = ("gptqmodel",)


def write(source: Path, folder: Path, ffn: str, config: str, backend: str, **settings: Any) -> expected.Outputs:
    method = getattr(quantization.config, config)(device="cpu", offload_to_disk=False, **settings)
    quantizer = GPTQModel.load(str(source), method)
    samples = [{"input_ids": tokens, "attention_mask": torch.ones_like(tokens)} for tokens in calibration_tokens()]
    quantizer.quantize(samples, backend=backend)
    quantizer.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
    return expected.compute(model, ffn, dtype=torch.float16)
