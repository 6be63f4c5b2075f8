import pytest
import torch
from torch.testing import assert_close

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.checkpoint.matrices import open_projections
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.compute.forward import to_device
from ffn_inspect.errors import InspectError
from fixtures.checkpoints import write_checkpoint

EXPERTS, HIDDEN, WIDTH = 12, 4, 6
STORAGES = {
    "per_expert": lambda name, stack: {f"experts.{e}.{name}": matrix for e, matrix in enumerate(stack)},
    "stacked": lambda name, stack: {name: stack},
    "transposed": lambda name, stack: {name: stack.mT if stack.ndim == 3 else stack},
    "flat": lambda name, stack: {name: stack.flatten(0, 1)},
}
FUSIONS = {
    "gate_first": lambda gate, up: torch.cat([gate, up], 1),
    "up_first": lambda gate, up: torch.cat([up, gate], 1),
    "interleaved": lambda gate, up: torch.stack([gate, up], 2).flatten(1, 2),
}


def opened(folder, storage, fused):
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    parts = {role: torch.randn(EXPERTS, *shape) for role, shape in shapes.items()}
    parts |= {f"{role}_bias": torch.randn(EXPERTS, shape[0]) for role, shape in shapes.items()}
    stacks = dict(parts)
    for suffix in ("", "_bias") if fused else ():
        stacks[f"up{suffix}"] = FUSIONS[fused](stacks.pop(f"gate{suffix}"), stacks[f"up{suffix}"])
    tensors = {key: value for name, stack in stacks.items() for key, value in STORAGES[storage](name, stack).items()}
    checkpoint = open_checkpoint(write_checkpoint(folder, {}, tensors, shards=2))
    weights = {weight.name.rpartition(".")[2]: weight for weight in checkpoint.weights}
    projections = {
        role: Projection(weights[role], weights[f"{role}_bias"], *stacks[role].shape[:0:-1], storage == "transposed")
        for role in shapes
        if role in stacks
    }
    return lambda expert: open_projections(checkpoint, projections, fused=fused, experts=EXPERTS, expert=expert), parts


@pytest.mark.parametrize("fused", [None, *FUSIONS])
@pytest.mark.parametrize("storage", STORAGES)
def test_an_expert_is_the_same_however_it_is_stored(tmp_path, storage, fused):
    expert, parts = opened(tmp_path, storage, fused)
    matrices, _ = to_device(expert(10))
    for name, stack in parts.items():
        assert_close(torch.from_numpy(expert(10)[name].values(slice(1, 3))).flatten(), stack[10, 1:3].flatten())
        assert_close(getattr(matrices, name), stack[10])


@pytest.mark.parametrize("storage", ["per_expert", "stacked"])
def test_an_absent_expert_is_an_error(tmp_path, storage):
    with pytest.raises(InspectError, match="no expert 12"):
        to_device(opened(tmp_path, storage, None)[0](12))
