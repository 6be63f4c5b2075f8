"""Every command on a small and a large input, as a process and as a call in Python."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path

import ffn_inspect
from benchmarks.bench import LARGER_MODEL, MIXTURE, SMALL_MODEL, Bench, cells, downloaded, ours
from benchmarks.timing import time_call, time_commands

COLUMNS = ("Command", "Inputs", "CLI, small", "CLI, large", "API, small", "API, large")
_SLOW_RUNS = 2


def headers(bench: Bench) -> Iterator[str]:
    folders = [[bench.input(name)] for name in ("Qwen3-30B", "Qwen3-30B-x10")]
    calls = {"show": ffn_inspect.inspect_model, "params": ffn_inspect.count_params, "check": ffn_inspect.check_model}
    for command, call in calls.items():
        yield _row([command], call, "18,771 tensors, and ten times as many", folders, bench.runs)


def values(bench: Bench) -> Iterator[str]:
    folders = [[downloaded(model)] for model in (SMALL_MODEL, MIXTURE)]
    check = partial(ffn_inspect.check_model, weights=True)
    yield _row(["check", "--weights"], check, "SmolLM2-135M, granite", folders, bench.runs)
    yield _row(["verify"], ffn_inspect.verify_model, "SmolLM2-135M, granite", folders, _SLOW_RUNS)
    pairs = [[downloaded(model), bench.quantized(model, "rounding")] for model in (SMALL_MODEL, MIXTURE)]
    yield _row(["diff"], ffn_inspect.diff_models, "each and its 4-bit rounding", pairs, _SLOW_RUNS)


def text(bench: Bench) -> Iterator[str]:
    texts = [[_text(bench, repeats)] for repeats in (1, 10)]
    inputs = "2,000 and 20,000 characters"
    model = downloaded(SMALL_MODEL)

    def activations(file: Path) -> object:
        return ffn_inspect.measure_activations(model, text=file)

    yield _row(["activations", model, "--text"], activations, f"SmolLM2-135M; {inputs}", texts, runs=1)
    pair = downloaded(LARGER_MODEL), bench.quantized(LARGER_MODEL, "awq")

    def diff(file: Path) -> object:
        return ffn_inspect.diff_models(*pair, text=file)

    yield _row(["diff", *pair, "--text"], diff, f"SmolLM2-360M and its AWQ; {inputs}", texts, runs=1)


def _text(bench: Bench, repeats: int) -> Path:
    sample = files("ffn_inspect.activations").joinpath("sample.txt").read_text(encoding="utf-8")
    file = bench.folder / f"text-{repeats}.txt"
    file.write_text(sample[:2000] * repeats, encoding="utf-8")
    return file


def _row(
    words: Sequence[str | Path], call: Callable[..., object], title: str, inputs: Sequence[Sequence[Path]], runs: int
) -> str:
    timings = time_commands([ours(*words, *arguments) for arguments in inputs], runs)
    seconds = [f"{time_call(partial(call, *arguments), runs):.2f} s" for arguments in inputs]
    command = " ".join(word for word in words if isinstance(word, str))
    return cells(f"`{command}`", title, *timings, *seconds)


CASES = (headers, values, text)
