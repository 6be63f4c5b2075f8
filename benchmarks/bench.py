"""What all cases share: their inputs, the programs that they run, and the cells of a row."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from benchmarks import gguf_inputs, inputs
from benchmarks.timing import Command, time_commands

INPUTS: dict[str, Callable[[Path], None]] = {
    "GLM-5.3": inputs.glm_5_3,
    "DeepSeek-V3": inputs.deepseek_v3,
    "Kimi-K3": inputs.kimi_k3,
    "Llama-2-7B": inputs.llama_2_7b,
    "Llama-405B": inputs.llama_405b,
    "Llama-2-7B-bin": inputs.llama_2_7b_pytorch,
    "dense": inputs.dense_2gb,
    "dense-tuned": partial(inputs.dense_2gb, noise=0.05),
    "dense-copy": inputs.dense_2gb,
    "dense-4-bit": partial(inputs.dense_2gb_quantized, layout="packed_ct"),
    "dense-fp8": partial(inputs.dense_2gb_quantized, layout="fp8_channel"),
    "own-code": partial(inputs.own_code, layers=32),
    "gguf-135M": gguf_inputs.smollm2,
    "gguf-135M-x4": partial(gguf_inputs.smollm2, layers=120),
    "gguf-vocabulary": partial(gguf_inputs.smollm2, layers=2, vocabulary=151_936),
    "Qwen3-30B": inputs.qwen3_moe,
    "Qwen3-30B-x10": partial(inputs.qwen3_moe, layers=480),
}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class NotGivenError(Exception):
    """A case needs an option of the benchmark that was not given."""


@dataclass(frozen=True)
class Bench:
    folder: Path
    runs: int
    peers: str | None
    release: Path | None
    quantizers: Path | None

    def input(self, name: str) -> Path:
        path, done = self.folder / name, self.folder / f"{name}.done"
        if not done.exists():
            INPUTS[name](path)
            done.touch()
        return path

    def quantized(self, model: str, recipe: str) -> Path:
        """What llm-compressor makes of a model on the Hub."""
        path = self.folder / f"{Path(model).name}-{recipe}"
        if not (path / "tokenizer.json").exists():  # which is written last
            if not self.quantizers:
                raise NotGivenError("--quantizers")
            words = [self.quantizers, "-m", "tools.quantizers.whole", model, recipe, path]
            subprocess.run(words, check=True, stdout=sys.stderr)
        return path

    def released(self, *words: object, exits_with: int = 0) -> Command:
        """The same command in the checkout of an earlier release."""
        if not self.release:
            raise NotGivenError("--release")
        return ours(*words, exits_with=exits_with, environment=lambda _: {"PYTHONPATH": str(self.release)})

    def peer(self, program: str, *words: object) -> Command | None:
        found = shutil.which(program, path=self.peers)
        return Command((found, *words)) if found else None

    def row(self, work: str, us: Command, peer_name: str, peer: Command | None, goal: str, runs: int = 0) -> str:
        ours, *theirs = time_commands([us, peer] if peer else [us], runs or self.runs)
        ratio = f"{ours.seconds / theirs[0].seconds:.2f}" if theirs else ""
        return cells(work, ours, peer_name, theirs[0] if theirs else "not installed", ratio, goal)


def ours(*words: object, **options: object) -> Command:
    return Command((Path(sys.executable).with_name("ffn-inspect"), *words), **options)


def script(code: str, *words: object, **options: object) -> Command:
    return Command((sys.executable, "-c", code, *words), **options)


def downloaded(model: str) -> Path:
    disable_progress_bars()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def cells(*values: object) -> str:
    return f"| {' | '.join(map(str, values))} |"
