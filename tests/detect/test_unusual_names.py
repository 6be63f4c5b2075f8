"""What a tensor is to an FFN follows from its shape and its use, whatever it is called."""

import pytest
import torch
from safetensors.torch import save_file

from ffn_inspect import check_model, inspect_model, verify_model
from fixtures.own_source import HEAD, THREE, TWO, build, source

SEQUENTIALS = f"""{HEAD}
class Residual(nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.fn = nn.Sequential(*steps)
    def forward(self, x):
        return x + self.fn(x)

def stack(steps):
    return nn.Sequential(*(nn.Sequential(nn.Identity(), Residual(*steps())) for _ in range(2)))

class Model(PreTrainedModel):
    config_class = Settings
    def __init__(self, config):
        super().__init__(config)
        ffn = lambda: (nn.Linear(8, 24), nn.ReLU(), nn.Dropout(), nn.Linear(24, 8))
        self.trunk = nn.Sequential(stack(lambda: (nn.GELU(), nn.Dropout(), nn.Conv1d(6, 6, 1))), stack(ffn))
        self.body = stack(ffn)
"""


def stored(folder, shapes):
    save_file({f"layers.0.{name}": torch.ones(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return inspect_model(folder).layer_ffns


@pytest.mark.parametrize("matrix", ["a", "b", "c"])
def test_a_projection_that_is_called_linear(tmp_path, matrix):
    text = source(THREE, "return self.b(F.silu(self.c(x)) * self.a(x))").replace("self.mlp", "self.channels")
    build(tmp_path, text.replace(f"self.{matrix} ", "self.linear ").replace(f"self.{matrix}(", "self.linear("))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.path, ffn.form.spec) == ("code", "layers.0.channels", "swiglu")
    assert not check_model(tmp_path).findings
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"


def test_linear_is_the_layer_of_a_wrapper_that_holds_only_smaller_matrices(tmp_path):
    shapes = {"mlp.fc1.linear.weight": (24, 8), "mlp.fc1.lora_A.weight": (2, 8), "mlp.fc2.linear.weight": (8, 24)}
    assert [(ffn.path, ffn.intermediate_size) for ffn in stored(tmp_path, shapes)] == [("layers.0.mlp", 24)]


def test_tables_beside_an_ffn_are_no_second_one(tmp_path):
    shapes = {"gate_proj": (24, 8), "up_proj": (24, 8), "down_proj": (8, 24), "keys": (64, 8), "values": (64, 8)}
    (ffn,) = stored(tmp_path, {f"mlp.{name}.weight": shape for name, shape in shapes.items()})
    assert {item.name for item in ffn.unexplained} == {"mlp.keys.weight", "mlp.values.weight"}


def test_layers_that_are_sequentials_beside_convolutions_with_numbers_for_names(tmp_path):
    build(tmp_path, SEQUENTIALS)
    places = {(ffn.stack, ffn.layer, ffn.module) for ffn in inspect_model(tmp_path).layer_ffns}
    assert places == {(stack, layer, "1.fn") for stack in ("trunk.1", "body") for layer in range(2)}
    assert not check_model(tmp_path).findings


def test_two_convolutions_that_change_the_size_are_no_fused_ffn_turned_round(tmp_path):
    shapes = {"fc1.weight": (8, 16, 1, 1), "fc1.bias": (8,), "fc2.weight": (8, 8, 1, 1), "fc2.bias": (8,)}
    assert not stored(tmp_path, {f"mlp.{name}": shape for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("init", "normed"),
    [
        ("self.g = nn.Parameter(torch.rand(8))", "F.rms_norm(x, (8,), self.g)"),
        ("self.g = nn.Parameter(torch.rand(8))", "F.layer_norm(x, (8,), weight=self.g)"),
        ("self.pre = nn.LayerNorm(8)", "self.pre(x)"),
    ],
)
def test_a_norm_that_feeds_the_ffn_from_within_its_module(tmp_path, init, normed):
    build(tmp_path, source(f"{TWO}; {init}", f"return x + self.b(F.relu(self.a({normed})))"))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.unexplained) == ("code", ())
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"


def test_the_vector_of_such_a_norm_is_unexplained_if_it_also_scales_the_output(tmp_path):
    forward = "return self.g * self.b(F.relu(self.a(F.rms_norm(x, (8,), self.g))))"
    build(tmp_path, source(f"{TWO}; self.g = nn.Parameter(torch.rand(8))", forward))
    assert [item.name for item in inspect_model(tmp_path).layer_ffns[0].unexplained] == ["mlp.g"]
