"""AutoAWQ."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from awq import AutoAWQForCausalLM
from transformers import PreTrainedTokenizerFast

from tools.quantizers import expected
from tools.quantizers.sources import SAMPLE_LENGTH, calibration_tokens

PACKAGES = ("autoawq",)


def write(source: Path, folder: Path, ffn: str, **settings: Any) -> expected.Outputs:
    quantizer = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu", trust_remote_code=False)
    quantizer.quantize(
        PreTrainedTokenizerFast.from_pretrained(source),
        quant_config=settings,
        calib_data=calibration_tokens().tolist(),
        max_calib_seq_len=SAMPLE_LENGTH,
        apply_clip=False,  # it needs 64 rows, and our key projection has 32
    )
    quantizer.save_quantized(str(folder))
    # AutoAWQ loads a folder on a CPU only with Intel's extension, so the packed model in memory is the reference.
    with patch("awq.modules.linear.gemm.TRITON_AVAILABLE", False):
        return expected.compute(quantizer.model, ffn, dtype=torch.float16)
