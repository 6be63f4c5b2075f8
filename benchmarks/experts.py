"""Our recomputation of all experts of a layer beside transformers' eager MoE module. Needs no network.

`python -m benchmarks experts` times the two, on a GPU if there is one. `python -m benchmarks.experts` counts what each
asks of the stand-in for a GPU, which says nothing of time.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import transformers

from benchmarks.timing import time_call
from ffn_inspect import inspect_model
from ffn_inspect.compute.device import choose_device, true_float32
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.probes import noise
from ffn_inspect.forms.formulas import relative_error
from ffn_inspect.progress import no_progress
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.plan import all_cases
from ffn_inspect.verify.reading import read_case
from ffn_inspect.verify.recompute import recompute
from fixtures import stand_in_cuda
from fixtures.tiny import save

# One layer of Qwen3-30B-A3B.
_LAYER = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_local_experts": 128, "num_experts_per_tok": 8}
_TOKENS = 128
_STREAMED, _RESIDENT, _EAGER = "ours, from the file", "ours, weights on the device", "eager, weights on the device"


class _Resident(LoadedCase):
    """It keeps the batches of its first run on the device, where the eager module's weights are too."""

    kept = None

    def batches(self, *arguments):
        self.kept = self.kept or list(super().batches(*arguments))
        yield from self.kept


@contextmanager
def _contenders(device: torch.device, sizes: dict[str, int]) -> Iterator[dict[str, Callable[[], torch.Tensor]]]:
    """Each has run once, and given the output of the others."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder, true_float32(device):
        model = save("qwen3_moe", folder, num_hidden_layers=1, **sizes)
        model.set_experts_implementation("eager")
        module = model.model.layers[0].mlp.to(device)
        inspection = inspect_model(folder)
        (case,) = all_cases(inspection, None)
        checkpoint = inspection.checkpoint
        raw = read_case(checkpoint, case, no_progress)
        streamed, resident = (kind(checkpoint, device, no_progress, raw) for kind in (LoadedCase, _Resident))
        tokens = Tokens(noise(_TOKENS, streamed.width)).to(device)
        contenders = {
            _STREAMED: lambda: recompute(streamed, tokens).fields["output"],
            _RESIDENT: lambda: recompute(resident, tokens).fields["output"],
            _EAGER: lambda: module(tokens.x[None])[0],
        }
        expected = contenders[_EAGER]()
        assert all(relative_error(contenders[ours](), expected) < 1e-5 for ours in (_STREAMED, _RESIDENT))
        yield contenders


def time_experts(runs: int) -> tuple[str, float, float]:
    """The device, and our seconds and the peer's with the weights already on it."""
    device = choose_device(None)

    def seconds(compute: Callable[[], torch.Tensor]) -> float:
        return time_call(lambda: compute().sum().item(), runs)  # `item` waits for the GPU

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    with _contenders(device, _LAYER) as contenders:
        return name, seconds(contenders[_RESIDENT]), seconds(contenders[_EAGER])


def count_experts(sizes: dict[str, int]) -> dict[str, tuple[int, int]]:
    """Each contender's operations and waits. The stand-in must be installed."""
    gpu, counts = stand_in_cuda.GPU, {}
    with _contenders(stand_in_cuda.CUDA, sizes) as contenders:
        for name, compute in contenders.items():
            gpu.operations = gpu.waits = 0
            compute()
            counts[name] = gpu.operations, gpu.waits
    return counts


if __name__ == "__main__":
    stand_in_cuda.install()
    print("| Computation | Device operations | Host waits |\n|---|---|---|")
    for name, (operations, waits) in count_experts(_LAYER).items():
        print(f"| {name} | {operations:,} | {waits:,} |")
