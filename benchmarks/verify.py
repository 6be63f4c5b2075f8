"""Time `verify` beside a `from_pretrained` script, locally and over a loopback Hub. No network is used.

python -m benchmarks.verify [--device cuda]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from ffn_inspect.compute.device import choose_device, device_title, true_float32
from ffn_inspect.compute.forward import forward
from ffn_inspect.compute.matrices import Matrices
from ffn_inspect.compute.probes import TOKENS
from ffn_inspect.forms import Form
from fixtures.checkpoints import write_checkpoint
from fixtures.hub_server import HubServer

LAYER, BANDWIDTH = 3, 100e6
PEER = f"""
import sys, torch, transformers
mlp = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[{LAYER}].mlp.float()
with torch.no_grad():
    mlp(torch.randn({TOKENS}, 4096))
"""


def write_llama(folder: Path) -> int:
    """Llama-2-7B's shape. One layer's FFN has values, and the rest are holes. Returns the bytes of all its tensors."""
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"], dtype="float16")
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).state_dict().items()}
    tensors = {
        name: (0.02 * torch.randn(shape)).half() if f".{LAYER}.mlp." in name else ("F16", shape)
        for name, shape in shapes.items()
    }
    write_checkpoint(folder, config.to_diff_dict(), tensors, shards=2)
    return sum(2 * shape.numel() for shape in shapes.values())


def timed(arguments: list[str], environment: dict[str, str] | None = None) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=os.environ | (environment or {}), capture_output=True, check=True)
    return time.perf_counter() - start


def whole_processes(device: str, repeats: int) -> None:
    def verify(model: str) -> list[str]:
        return ["-m", "ffn_inspect", "verify", model, "--layer", str(LAYER), "--device", device]

    with TemporaryDirectory() as folder, TemporaryDirectory() as home:
        size = write_llama(Path(folder))
        runs = [(timed(verify(folder)), timed(["-c", PEER, folder])) for _ in range(repeats)]
        ours, peer = map(min, zip(*runs, strict=True))
        print(f"local:  {ours:.1f} s, peer {peer:.1f} s: {ours / peer:.2f}×")
        with HubServer(bandwidth=BANDWIDTH) as hub:
            ours = timed(verify(hub.add("org/llama", folder)), hub.environment(home))
        # The peer needs every byte, so it cannot beat the link.
        least = size / BANDWIDTH
        print(
            f"remote: {ours:.1f} s and {hub.bytes_sent() / 1e6:.1f} MB, "
            f"peer at least {least:.0f} s: {ours / least:.3f}×"
        )


def all_experts(device: torch.device, repeats: int) -> None:
    """Every expert of a layer of Qwen3-30B-A3B's shape on the probes, with the weights already on the device."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = transformers.Qwen3MoeConfig(experts_implementation="eager")
    with device, true_float32(device):
        theirs, x = Qwen3MoeExperts(config), torch.randn(TOKENS, config.hidden_size)
        both, down = (weight.normal_(std=0.02) for weight in (theirs.gate_up_proj, theirs.down_proj))
        experts = [Matrices(*gate_and_up.chunk(2), own) for gate_and_up, own in zip(both, down, strict=True)]
        chosen = torch.arange(len(experts)).repeat(TOKENS, 1)
        weights = torch.ones(chosen.shape)

        def seconds(work) -> float:
            start = time.perf_counter()
            work().sum().item()  # waits for the device
            return time.perf_counter() - start

        swiglu = Form(True, "silu")
        ours = min(seconds(lambda: [forward(e, swiglu, x) for e in experts][-1]) for _ in range(repeats + 1))
        peer = min(seconds(lambda: theirs(x, chosen, weights)) for _ in range(repeats + 1))
    print(f"{len(experts)} experts on {device_title(device)}: {ours:.3f} s, peer {peer:.3f} s: {ours / peer:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: CUDA if there is one)")
    parser.add_argument("--repeats", type=int, default=3, help="the best of this many counts")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    whole_processes(str(device), arguments.repeats)
    if device.type == "cuda":
        all_experts(device, arguments.repeats)


if __name__ == "__main__":
    main()
