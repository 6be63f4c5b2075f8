"""HQQ, through its own model class, as transformers 5 does not quantize with it."""

from pathlib import Path

import torch
from hqq.core.quantize import BaseQuantizeConfig
from hqq.models.hf.base import AutoHQQHFModel
from transformers import AutoModelForCausalLM

from tools.quantizers import expected

PACKAGES = ("hqq",)


def write(source: Path, folder: Path, ffn: str, **settings: int) -> expected.Outputs:
    model = AutoModelForCausalLM.from_pretrained(source)
    AutoHQQHFModel.quantize_model(model, BaseQuantizeConfig(**settings), compute_dtype=torch.float16, device="cpu")
    AutoHQQHFModel.save_to_safetensors(model, str(folder))
    return expected.compute(model, ffn, dtype=torch.float16)
