"""FFNs whose products cannot be watched are named, and the others are measured."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

OWN_CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

class Factored(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.v, self.u = nn.Linear(inputs, 4, bias=False), nn.Linear(4, outputs, bias=False)
    def forward(self, x):
        return self.u(self.v(x))

class Bent(Factored):
    def forward(self, x):
        return self.u(self.v(x).tanh())

class Rounded(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
    def forward(self, x):
        size = self.weight.abs().mean()
        return nn.functional.linear(x, (self.weight / size).round().clamp(-1, 1) * size)

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.up_proj = {kind}(config.hidden_size, config.intermediate_size)
"""


@pytest.mark.parametrize(
    ("kind", "why"), [("Factored", "stored as factors"), ("Bent", "factors"), ("Rounded", "weights rounded")]
)
def test_such_a_layer_is_left_out_with_its_reason(cli, reader, text, tmp_path, monkeypatch, kind, why):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = reader("llama")
    (folder / f"{kind}.py").write_text(OWN_CODE.format(kind=kind))
    auto_map = {"AutoConfig": f"{kind}.OwnConfig", "AutoModelForCausalLM": f"{kind}.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": auto_map}
    (folder / "config.json").write_text(json.dumps(config))
    if kind != "Rounded":
        tensors, up = load_file(folder / "model.safetensors"), "model.layers.0.mlp.up_proj"
        outputs, inputs = tensors.pop(f"{up}.weight").shape
        tensors |= {f"{up}.v.weight": torch.randn(4, inputs), f"{up}.u.weight": torch.randn(outputs, 4)}
        save_file(tensors, folder / "model.safetensors")

    found = cli("activations", folder, "--text", text, "--trust-remote-code", "--json").json
    (left_out,) = found["unexamined"]
    assert (left_out["layers"], why in left_out["reason"]) == ([0], True)
    assert found["ffns"][0]["layers"][0]["layer"] == 1
    on_text = cli("diff", folder, folder, "--text", text, "--trust-remote-code")
    assert why in " ".join(on_text.out.split())
