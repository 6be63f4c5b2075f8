"""Each command beside the best other tool for its job."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import gguf_inputs
from benchmarks.bench import MIXTURE, Bench, cells, downloaded, ours, script
from benchmarks.timing import Command, time_commands
from fixtures.hub_server import HubServer

COLUMNS = ("Work", "ffn-inspect", "Peer", "Its time", "Ratio", "Goal")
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
    for name in ("GLM-5.3", "Kimi-K3", "DeepSeek-V3", "Llama-405B"):
        with HubServer(latency=0.05) as server:
            repo = server.add(f"bench/{name}", bench.input(name))
            us = ours(repo, environment=server.environment)
            peer = script(REMOTE_METADATA, repo, environment=server.environment)
            yield bench.row(f"`show`, Hub at 50 ms, cold, {name}", us, "`get_safetensors_metadata`", peer, "0.33")
            kept = server.environment(bench.folder / f"cache-{id(server)}")
            warm, requests = ours(repo, environment=lambda _, kept=kept: kept), []
            for _ in range(2):
                server.requests.clear()
                (timing,) = time_commands([warm], 1)
                requests.append(len(server.requests))
            shutil.rmtree(kept["HF_HOME"])
            yield cells(f"the same again: {requests[1]} of {requests[0]} requests", timing, "", "", "", "")


def weights(bench: Bench) -> Iterator[str]:
    dense = bench.input("dense") / "model.safetensors"
    us, peer = ours("check", "--weights", dense.parent), bench.peer("sft", "check", dense)
    yield bench.row("`check --weights`, 2.2 GB", us, "`sft check`", peer, "0.25")
    granite = downloaded(MIXTURE)
    copy = bench.folder / "granite.safetensors"  # sft follows symbolic links, and then misses the suffix
    if not copy.exists():
        shutil.copyfile(granite / "model.safetensors", copy)
    us, peer = ours("check", "--weights", granite), bench.peer("sft", "check", copy)
    yield bench.row("`check --weights`, granite's 768 experts", us, "`sft check`", peer, "0.5")
    for name, kind, code in (("dense-copy", "a copy", 0), ("dense-tuned", "a fine-tune", 1)):
        us = ours("diff", dense.parent, bench.input(name), exits_with=code)
        peer = bench.peer("sft", "diff", "--delta", dense, bench.input(name) / dense.name)
        yield bench.row(f"`diff`, 2.2 GB and {kind}", us, "`sft diff --delta`", peer, "0.5", runs=min(bench.runs, 3))


def gguf(bench: Bench) -> Iterator[str]:
    small, large = (bench.input(name) / gguf_inputs.FILE for name in ("gguf-135M", "gguf-vocabulary"))
    dump = Command((Path(sys.executable).with_name("gguf-dump"), small))
    yield bench.row("`show`, GGUF, 49,152 tokens", ours(small), "`gguf-dump`", dump, "0.1")
    yield bench.row("`show`, GGUF, 151,936 tokens", ours(large), "modelinfo-cli", bench.peer("modelinfo", large), "1")
    us, peer = ours("diff", small.parent, small), script(GGUF_DIFF, small.with_name("model.safetensors"), small)
    yield bench.row("`diff`, 135M parameters and their Q4_K_M", us, "a script on `gguf` and torch", peer, "0.33")
    deeper = bench.input("gguf-135M-x4")
    (timing,) = time_commands([ours("diff", deeper, deeper / gguf_inputs.FILE)], 1)
    yield cells("the same with four times the layers", timing, "", "", "", "")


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
    yield cells(f"recomputing 128 experts, {device}", us, "transformers' eager MoE", peer, ratio, "0.5 on CUDA")


CASES = (show, pytorch, hub, weights, gguf, verify, remote, experts)
