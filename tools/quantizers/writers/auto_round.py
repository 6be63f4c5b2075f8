"""Intel's auto-round."""

import shutil
from pathlib import Path
from typing import Any

from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoRoundConfig

from tools.quantizers import expected
from tools.quantizers.sources import SAMPLE_LENGTH, SAMPLES, calibration_tokens

PACKAGES = ("auto-round",)


def write(source: Path, folder: Path, ffn: str, packing: str, **settings: Any) -> expected.Outputs:
    quantizer = AutoRound(
        str(source),
        dataset=list(calibration_tokens()[:, None]),
        nsamples=SAMPLES,
        seqlen=SAMPLE_LENGTH,
        iters=10,
        device_map="cpu",
        enable_torch_compile=False,
        **settings,
    )
    _, saved = quantizer.quantize_and_save(str(folder.with_name("output")), format=packing)
    shutil.move(saved, folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", quantization_config=AutoRoundConfig(backend="torch")
    )
    return expected.compute(model, ffn, dtype=model.dtype)
