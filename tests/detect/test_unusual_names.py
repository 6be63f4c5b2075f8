"""What a tensor is to an FFN follows from its shape and its use, whatever it is called."""

import pytest
import torch
from safetensors.torch import save_file

from ffn_inspect import check_model, inspect_model, verify_model
from fixtures.own_source import THREE, build, source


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
