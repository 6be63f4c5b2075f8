"""optimum-quanto."""

from pathlib import Path

from optimum.quanto import QuantizedModelForCausalLM
from transformers import AutoModelForCausalLM

from tools.quantizers import expected

PACKAGES = ("optimum-quanto",)


def write(source: Path, folder: Path, ffn: str, weights: str) -> expected.Outputs:
    model = AutoModelForCausalLM.from_pretrained(source).float()
    QuantizedModelForCausalLM.quantize(model, weights=weights, exclude="lm_head").save_pretrained(folder)
    return expected.compute(model, ffn)
