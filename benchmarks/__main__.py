"""Build inputs, time ffn-inspect and its peers on them in one run, and print Markdown tables."""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path

from huggingface_hub import snapshot_download

import ffn_inspect
from benchmarks import gguf_inputs, inputs
from benchmarks.timing import Command, time_call, time_commands
from fixtures.hub_server import HubServer

INPUTS: dict[str, Callable[[Path], None]] = {
    "GLM-5.3": inputs.glm_5_3,
    "Kimi-K3": inputs.kimi_k3,
    "Llama-2-7B": inputs.llama_2_7b,
    "Llama-405B": inputs.llama_405b,
    "Llama-2-7B-bin": inputs.llama_2_7b_pytorch,
    "dense": inputs.dense_2gb,
    "dense-tuned": partial(inputs.dense_2gb, noise=0.05),
    "dense-copy": inputs.dense_2gb,
    "dense-4-bit": partial(inputs.dense_2gb_quantized, layout="packed_ct"),
    "dense-fp8": partial(inputs.dense_2gb_quantized, layout="fp8_channel"),
    "gguf-135M": gguf_inputs.smollm2,
    "gguf-135M-x4": partial(gguf_inputs.smollm2, layers=120),
    "gguf-vocabulary": partial(gguf_inputs.smollm2, layers=2, vocabulary=151_936),
    "Qwen3-30B": inputs.qwen3_moe,
    "Qwen3-30B-x10": partial(inputs.qwen3_moe, layers=480),
}
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LOCAL_METADATA = "import sys, huggingface_hub as hub; hub.get_local_safetensors_metadata(sys.argv[1])"
REMOTE_METADATA = "import sys, huggingface_hub as hub; hub.get_safetensors_metadata(sys.argv[1])"
TORCH_LOAD = "import sys, torch; torch.load(sys.argv[1], mmap=True)"
ONE_FFN = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
model.model.layers[3].mlp.float()(torch.randn(1, 32, 4096))
"""
GGUF_DIFF = """import sys, gguf, torch
from safetensors import safe_open
with safe_open(sys.argv[1], "pt") as source:
    for tensor in gguf.GGUFReader(sys.argv[2]).tensors:
        words = tensor.name.split(".")
        if words[-2] in ("ffn_gate", "ffn_up", "ffn_down"):
            a = source.get_tensor(f"model.layers.{words[1]}.mlp.{words[2][4:]}_proj.weight").float()
            b = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type))
            print(tensor.name, float((b - a).norm() / a.norm()))
"""


class Bench:
    def __init__(self, folder: Path, peers: str | None, runs: int) -> None:
        self.folder, self.peers, self.runs = folder, peers, runs

    def input(self, name: str) -> Path:
        path, done = self.folder / name, self.folder / f"{name}.done"
        if not done.exists():
            INPUTS[name](path)
            done.touch()
        return path

    def peer(self, program: str, *words: object) -> Command | None:
        found = shutil.which(program, path=self.peers)
        return Command((found, *words)) if found else None

    def row(self, work: str, us: Command, peer_name: str, peer: Command | None, goal: str, runs: int = 0) -> str:
        ours, *theirs = time_commands([us, peer] if peer else [us], runs or self.runs)
        ratio = f"{ours.seconds / theirs[0].seconds:.2f}" if theirs else ""
        return _cells(work, ours, peer_name, theirs[0] if theirs else "not installed", ratio, goal)


def ours(*words: object, **options: object) -> Command:
    return Command((Path(sys.executable).with_name("ffn-inspect"), *words), **options)


def script(code: str, *words: object, **options: object) -> Command:
    return Command((sys.executable, "-c", code, *words), **options)


def show(bench: Bench) -> Iterator[str]:
    for name in ("GLM-5.3", "Kimi-K3"):
        peer = bench.peer("modelinfo", bench.input(name) / "model.safetensors.index.json")
        yield bench.row(f"`show`, local {name}", ours(bench.input(name)), "modelinfo-cli", peer, "0.5")
    llama = bench.input("Llama-2-7B")
    peer = script(LOCAL_METADATA, llama)
    yield bench.row("`show`, local Llama-2-7B", ours(llama), "`get_local_safetensors_metadata`", peer, "0.8")


def pytorch(bench: Bench) -> Iterator[str]:
    llama = bench.input("Llama-2-7B-bin")
    peer = script(TORCH_LOAD, llama / "pytorch_model.bin")
    yield bench.row("`show`, local Llama-2-7B as `.bin`", ours(llama), "`torch.load(mmap=True)`", peer, "0.15")


def hub(bench: Bench) -> Iterator[str]:
    for name in ("GLM-5.3", "Kimi-K3"):
        with HubServer(latency=0.05) as server:
            repo = server.add(f"bench/{name}", bench.input(name))
            us = ours(repo, environment=server.environment)
            peer = script(REMOTE_METADATA, repo, environment=server.environment)
            yield bench.row(f"`show`, Hub at 50 ms, cold, {name}", us, "`get_safetensors_metadata`", peer, "0.5")
            kept = server.environment(bench.folder / f"cache-{id(server)}")
            warm, requests = ours(repo, environment=lambda _, kept=kept: kept), []
            for _ in range(2):
                server.requests.clear()
                (timing,) = time_commands([warm], 1)
                requests.append(len(server.requests))
            shutil.rmtree(kept["HF_HOME"])
            yield _cells(f"the same again: {requests[1]} of {requests[0]} requests", timing, "", "", "", "")


def weights(bench: Bench) -> Iterator[str]:
    dense = bench.input("dense") / "model.safetensors"
    us, peer = ours("check", "--weights", dense.parent), bench.peer("sft", "check", dense)
    yield bench.row("`check --weights`, 2.2 GB", us, "`sft check`", peer, "0.25")
    granite = Path(snapshot_download(MIXTURE, allow_patterns=["config.json", "model.safetensors"]))
    copy = bench.folder / "granite.safetensors"  # sft follows symbolic links, and then misses the suffix
    if not copy.exists():
        shutil.copyfile(granite / "model.safetensors", copy)
    us, peer = ours("check", "--weights", granite), bench.peer("sft", "check", copy)
    yield bench.row("`check --weights`, granite's 768 experts", us, "`sft check`", peer, "0.5")
    for name, kind, code in (("dense-copy", "a copy", 0), ("dense-tuned", "a fine-tune", 1)):
        us = ours("diff", dense.parent, bench.input(name), exits_with=code)
        peer = bench.peer("sft", "diff", "--delta", dense, bench.input(name) / dense.name)
        yield bench.row(f"`diff`, 2.2 GB and {kind}", us, "`sft diff --delta`", peer, "0.5", runs=min(bench.runs, 3))
    for name, kind in (("dense-4-bit", "its 4-bit copy"), ("dense-fp8", "its FP8 copy")):
        (timing,) = time_commands([ours("diff", dense.parent, bench.input(name))], bench.runs)
        yield _cells(f"`diff`, 2.2 GB and {kind}", timing, "", "", "", "")


def gguf(bench: Bench) -> Iterator[str]:
    small, large = (bench.input(name) / gguf_inputs.FILE for name in ("gguf-135M", "gguf-vocabulary"))
    dump = Command((Path(sys.executable).with_name("gguf-dump"), small))
    yield bench.row("`show`, GGUF, 49,152 tokens", ours(small), "`gguf-dump`", dump, "0.1")
    yield bench.row("`show`, GGUF, 151,936 tokens", ours(large), "modelinfo-cli", bench.peer("modelinfo", large), "1")
    us, peer = ours("diff", small.parent, small), script(GGUF_DIFF, small.with_name("model.safetensors"), small)
    yield bench.row("`diff`, 135M parameters and their Q4_K_M", us, "a script on `gguf` and torch", peer, "0.33")
    deeper = bench.input("gguf-135M-x4")
    (timing,) = time_commands([ours("diff", deeper, deeper / gguf_inputs.FILE)], 1)
    yield _cells("the same with four times the layers", timing, "", "", "", "")


def verify(bench: Bench) -> Iterator[str]:
    llama = bench.input("Llama-2-7B")
    us = ours("verify", llama, "--layer", 3, "--device", "cpu")
    yield bench.row("`verify`, local Llama-2-7B", us, "`from_pretrained`, one FFN", script(ONE_FFN, llama), "1")


def remote(bench: Bench) -> Iterator[str]:
    with HubServer(bandwidth=100e6) as server:
        repo = server.add("bench/llama", bench.input("Llama-2-7B"))
        us = ours("verify", repo, "--layer", 3, "--device", "cpu", environment=server.environment)
        peer = script(ONE_FFN, repo, environment=server.environment)
        yield bench.row("`verify`, Llama-2-7B at 100 MB/s", us, "`from_pretrained`, one FFN", peer, "0.1", runs=1)


def experts(bench: Bench) -> Iterator[str]:
    from benchmarks.experts import time_experts

    device, *seconds = time_experts(bench.runs)
    us, peer = (f"{1000 * value:.1f} ms" for value in seconds)
    ratio = f"{seconds[0] / seconds[1]:.2f}"
    yield _cells(f"recomputing 128 experts, {device}", us, "transformers' eager MoE", peer, ratio, "0.5 on CUDA")


def growth(bench: Bench) -> Iterator[str]:
    small, large = bench.input("Qwen3-30B"), bench.input("Qwen3-30B-x10")
    calls = {"show": ffn_inspect.inspect_model, "params": ffn_inspect.count_params, "check": ffn_inspect.check_model}
    for command, call in calls.items():
        timings = time_commands([ours(command, folder) for folder in (small, large)], bench.runs)
        seconds = [f"{time_call(partial(call, folder), bench.runs):.2f} s" for folder in (small, large)]
        yield _cells(f"`{command}`", *timings, *seconds)


def activations(bench: Bench) -> Iterator[str]:
    sample = files("ffn_inspect.activations").joinpath("sample.txt").read_text(encoding="utf-8")
    timings, seconds = [], []
    for repeats in (1, 10):
        text = bench.folder / f"text-{repeats}.txt"
        text.write_text(sample[:2000] * repeats, encoding="utf-8")
        timings += time_commands([ours("activations", TEXT_MODEL, "--text", text)], 2)
        seconds.append(f"{time_call(partial(ffn_inspect.measure_activations, TEXT_MODEL, text=text), 1):.2f} s")
    yield _cells("`activations`", *timings, *seconds)


TABLES = {
    ("Work", "ffn-inspect", "Peer", "Its time", "Ratio", "Goal"): (
        show,
        pytorch,
        hub,
        weights,
        gguf,
        verify,
        remote,
        experts,
    ),
    ("Command", "CLI", "CLI, 10× the input", "API", "API, 10× the input"): (growth, activations),
}


def _cells(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    names = [case.__name__ for cases in TABLES.values() for case in cases]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--inputs", type=Path, default=Path("build/benchmark"), help="where to keep 10 GB of inputs")
    parser.add_argument("--peers", help="the folder of the programs in peers.txt (default: PATH)")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(names):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    arguments.inputs.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.inputs, arguments.peers, arguments.runs)
    for columns, cases in TABLES.items():
        if wanted := [case for case in cases if case.__name__ in (arguments.cases or names)]:
            print(f"\n{_cells(*columns)}\n{'|---' * len(columns)}|")
            for case in wanted:
                for row in case(bench):
                    print(row, flush=True)


if __name__ == "__main__":
    main()
