"""The stand-in refuses and counts what CUDA would."""

import pytest
import torch

from benchmarks.experts import count_experts

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "mix",
    [
        lambda there: there + torch.ones(3),
        lambda there: there @ torch.ones(3),
        lambda there: torch.cat([there, torch.ones(3)]),
        lambda there: torch.ones(3)[there.long()],
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(3, device="cuda"))


@pytest.mark.parametrize(
    ("compute", "operations", "waits"),
    [
        (lambda x: x[:1].T, 0, 0),
        (lambda x: x @ x * 2, 2, 0),
        (lambda x: float(x.sum()), 2, 1),
        (lambda x: x.tolist(), 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: torch.where(x > 0), 2, 1),
        (lambda x: torch.ones(2).to(x.device), 1, 1),
    ],
)
def test_operations_and_waits_are_counted(gpu, compute, operations, waits):
    x = torch.ones(2, 2, device="cuda")
    gpu.operations = gpu.waits = 0
    compute(x)
    assert (gpu.operations, gpu.waits) == (operations, waits)


def test_recomputing_more_experts_takes_no_more_operations_or_waits(gpu):
    (*few, _), (*many, eager) = (count_experts({"num_local_experts": count}).values() for count in (8, 32))
    assert few == many
    for operations, waits in many:
        assert operations < eager[0] / 4
        assert waits < eager[1] / 4
