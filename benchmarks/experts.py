"""Our recomputation of all experts of a layer beside transformers' eager MoE module. Needs no network."""

import tempfile
from collections.abc import Callable

import torch
import transformers

from benchmarks.timing import time_call
from ffn_inspect import inspect_model
from ffn_inspect.compute.device import choose_device, true_float32
from ffn_inspect.compute.forward import forward, to_device
from ffn_inspect.compute.mixture import choose, routed_output
from ffn_inspect.forms.formulas import relative_error
from fixtures.tiny import save

# One layer of Qwen3-30B-A3B.
_LAYER = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8}
_TOKENS = 128


def time_experts(runs: int) -> tuple[str, float, float]:
    """The device, and our seconds and the peer's with the weights already on it."""
    device = choose_device(None)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model = save("qwen3_moe", folder, num_hidden_layers=1, **_LAYER)
        inspection = inspect_model(folder)
        (ffn,), (mixture,) = inspection.ffns, inspection.mixtures
        experts = [to_device(ffn.blocks[0].matrices(inspection.checkpoint, e), device)[0] for e in range(ffn.experts)]
    model.set_experts_implementation("eager")
    module = model.model.layers[0].mlp.to(device)
    parts, x = {"router": module.gate.weight}, torch.randn(_TOKENS, ffn.hidden_size, device=device)

    def ours() -> torch.Tensor:
        choice = choose(mixture, parts, x)
        return routed_output(mixture, parts, x, choice, lambda e, inputs: forward(experts[e], ffn.form, inputs))

    def seconds(compute: Callable[[], torch.Tensor]) -> float:
        return time_call(lambda: compute().sum().item(), runs)  # `item` waits for the GPU

    with torch.no_grad(), true_float32(device):
        assert relative_error(ours(), module(x[None])[0]) < 1e-5
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        return name, seconds(ours), seconds(lambda: module(x[None]))
