"""Experts that have an `nn.ParameterList` for each of their matrices."""

import pytest

from ffn_inspect import check_model, count_params, inspect_model, verify_model
from fixtures.own_experts import mixture
from fixtures.own_source import build, source

LISTED = """
def listed(*shapes):
    return nn.ParameterList([nn.Parameter(torch.randn(shape) / 2) for shape in shapes])
"""
BANK = """
class Bank(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.{up} = listed(*[(width, c.size) for width in {widths}])
        self.{down} = listed(*[(c.size, width) for width in {widths}])
        self.{gate} = nn.ParameterList()
        for width in {widths}:
            self.{gate}.append(nn.Parameter(torch.randn(width, c.size)))
    def forward(self, x, i):
        return F.linear(F.relu(F.linear(x, self.{gate}[i])) * F.linear(x, self.{up}[i]), self.{down}[i])
"""


def bank(gate, up, down, widths="[c.wide] * 4"):
    classes = LISTED + BANK.format(gate=gate, up=up, down=down, widths=widths)
    return mixture("Bank(c)", "self.experts(rows[tokens], n)", classes)


@pytest.mark.parametrize("names", [("weight_gate", "weight_up", "weight_down"), ("w3", "w1", "w2")])
def test_the_lists_are_routed_experts(tmp_path, names):
    experts = build(tmp_path, bank(*names), depth=1).layers[0].mlp.experts
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.form.spec, ffn.experts, ffn.experts_per_token) == ("code", "reglu", 4, 2)
    assert ffn.gate.weight.name == f"layers.0.mlp.experts.{names[0]}.*"
    assert not check_model(tmp_path).findings
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"
    (tmp_path / "model.safetensors").unlink()
    assert count_params(tmp_path).ffn == sum(weight.numel() for weight in experts.parameters())


def test_members_of_several_shapes_are_not_read(tmp_path):
    build(tmp_path, bank("weight_gate", "weight_up", "weight_down", widths=[12, 16, 20, 24]), depth=1)
    found = [(ffn.basis, ffn.intermediate_size) for ffn in inspect_model(tmp_path).layer_ffns]
    assert found == [("unknown", width) for width in (12, 16, 20, 24)]


def test_lists_that_no_router_chooses_from_are_no_experts(tmp_path):
    init = "self.w, self.v = listed((24, 8), (24, 8)), listed((8, 24), (8, 24))"
    forward = "for w, v in zip(self.w, self.v):\n    x = F.linear(F.silu(F.linear(x, w)), v)\nreturn x"
    build(tmp_path, source(init, forward, LISTED), depth=1)
    (tmp_path / "model.safetensors").unlink()
    assert not inspect_model(tmp_path).ffns
