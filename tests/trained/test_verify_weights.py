"""`verify` on weights that its reference, which reads the same tensors, would agree with."""

import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import check_model, verify_model
from fixtures import trained
from fixtures.trained import dense_layers, routed_layers, write_dense, write_routed

LAYERS = dense_layers()


def reasons(verification):
    return [verdict.reason for verdict in verification.blocks if verdict.part == "weights"]


def test_sound_and_untrained_weights_are_verified(tmp_path):
    assert verify_model(write_dense(tmp_path / "sound", LAYERS)).status == "verified"
    assert verify_model(write_dense(tmp_path / "random", list(map(trained.untrained, LAYERS)))).status == "verified"


@pytest.mark.parametrize(
    ("make", "cause"),
    [(trained.swapped, "gate and up are exchanged"), (trained.untrained, "as when an FFN is never loaded")],
)
def test_a_fault_in_the_layer_that_is_read_is_a_mismatch(tmp_path, cli, make, cause):
    folder = write_dense(tmp_path / "model", [make(LAYERS[0]), *LAYERS[1:]])
    outcome = cli("verify", folder, "--export", tmp_path / "vectors.safetensors")
    assert outcome.code == 1
    assert cause in " ".join(outcome.out.split())
    assert not (tmp_path / "vectors.safetensors").exists()
    assert verify_model(folder, layers=[1]).status == "verified"


def test_the_router_is_tested_when_all_experts_are_read(tmp_path):
    layers = [(router, [experts[n] for n in sorted(range(12), key=str)]) for router, experts in routed_layers(1)]
    (reason,) = reasons(verify_model(write_routed(tmp_path, layers), all_experts=True))
    assert reason.startswith("experts are in string order")


def test_exported_vectors_follow_the_order_that_the_weights_show(tmp_path):
    folder = write_dense(tmp_path / "model", list(map(trained.swapped, LAYERS)), fused=True, model_type="novel")
    verification = verify_model(folder, export=tmp_path / "vectors.safetensors")
    assert any("the weights show that the second half" in note for note in verification.notes)
    vectors = {
        name.rpartition("mlp")[2][1:]: each for name, each in load_file(tmp_path / "vectors.safetensors").items()
    }
    x, (gate, up, down) = vectors["input"], map(torch.from_numpy, LAYERS[0].values())
    expected = (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T
    assert (vectors["expected_output"] - expected).norm() < 1e-4 * expected.norm()


def test_gradient_descent_itself_leaves_the_marks(tmp_path):
    """One residual SwiGLU learns a fixed nonlinear map, from inputs that share a mean as a residual stream's do."""
    torch.manual_seed(0)
    shapes = {"gate": (512, 64), "up": (512, 64), "down": (64, 512)}
    ffn = {role: (0.02 * torch.randn(shape)).requires_grad_() for role, shape in shapes.items()}
    features, mean = torch.randn(256, 64) / 8, torch.randn(64) / 2
    optimizer = torch.optim.AdamW(ffn.values(), lr=0.01, weight_decay=0.1)
    for _ in range(400):
        x = torch.randn(128, 64)
        target = (x @ features.T - 1).relu() @ features
        output = (torch.nn.functional.silu((x + mean) @ ffn["gate"].T) * ((x + mean) @ ffn["up"].T)) @ ffn["down"].T
        optimizer.zero_grad()
        (output - target).square().mean().backward()
        optimizer.step()
    weights = {role: matrix.detach().numpy() for role, matrix in ffn.items()}
    names = []
    for number, make in enumerate((dict, trained.swapped, trained.interleaved)):
        result = check_model(write_dense(tmp_path / str(number), [make(weights)]), weights=True, select="FFN52")
        names.append([finding.name for finding in result.findings])
    assert names == [[], ["swapped-gate"], ["mixed-gate"]]
