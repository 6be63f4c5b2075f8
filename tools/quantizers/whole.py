"""Have llm-compressor quantize a whole real model on a CPU, for the benchmarks and for trying `diff` by hand.

It runs in the `main` environment that `python -m tools.quantizers --help` describes. A model of 135M parameters takes
up to a minute a recipe, and granite-3.1-1b-a400m up to five.
"""

import argparse
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, set_seed

from tools.quantizers.recipes import WHOLE_RECIPES
from tools.quantizers.writers.llmcompressor import quantize

TEXT = Path(__file__).parents[2] / "ffn_inspect/activations/sample.txt"
SAMPLES, SAMPLE_LENGTH = 8, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id")
    parser.add_argument("recipe", choices=WHOLE_RECIPES)
    parser.add_argument("output", type=Path, help="the folder to write")
    arguments = parser.parse_args()
    output = arguments.output.resolve()

    source = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(TEXT.read_text(encoding="utf-8")).input_ids
    tokens = torch.tensor(ids[: SAMPLES * SAMPLE_LENGTH]).view(SAMPLES, SAMPLE_LENGTH)
    set_seed(0)
    with TemporaryDirectory() as logs, chdir(logs):
        model = quantize(source, WHOLE_RECIPES[arguments.recipe], tokens)
        model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


if __name__ == "__main__":
    main()
