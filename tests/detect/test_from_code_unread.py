"""FFNs with other parts than gate, up and down, which have to be an unknown and nothing worse."""

import pytest

from ffn_inspect import check_model, count_params, inspect_model
from fixtures.own_source import FUSED, THREE, TWO, build, source

MIXED = """
class LowRank(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.left, self.right = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)
    def forward(self, x):
        return self.right(self.left(x))

class Mixed(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base, self.scores = nn.Linear(inputs, outputs), nn.Linear(inputs, 3)
        self.experts = nn.ModuleList([MEMBER(inputs, outputs) for _ in range(3)])
    def forward(self, x):
        weights, chosen = self.scores(x).softmax(-1).topk(1)
        y = self.base(x)
        for n, expert in enumerate(self.experts):
            y = y + expert(x) * weights * (chosen == n)
        return y
"""
KEYS = {"hidden_size": 8, "intermediate_size": 24, "num_hidden_layers": 3, "hidden_act": "silu"}


def assert_unknown(folder, reason):
    ffns = inspect_model(folder).layer_ffns
    assert [(f.role, f.basis, f.hidden_size, f.intermediate_size) for f in ffns] == [("dense", "unknown", 8, 24)] * 3
    assert all(reason in ffn.doubts[0] for ffn in ffns)
    assert not [finding for finding in check_model(folder).findings if finding.severity != "note"]
    assert count_params(folder).ffn_flops is None


@pytest.mark.parametrize("member", ["LowRank", "nn.Linear"])
def test_projections_that_are_mixtures(tmp_path, member):
    text = source(
        TWO.replace("nn.Linear", "Mixed"), "return self.b(F.silu(self.a(x)))", MIXED.replace("MEMBER", member)
    )
    build(tmp_path, text, num_local_experts=3, num_experts_per_tok=1, **KEYS)
    assert_unknown(tmp_path, "mixtures of experts themselves")
    assert count_params(tmp_path).active is None
    (tmp_path / "model.safetensors").unlink()
    assert_unknown(tmp_path, "mixtures of experts themselves")


def test_a_product_of_three_projections_whatever_its_name(tmp_path):
    forward = "u, g = self.a(x).chunk(2, -1)\nreturn self.b(F.silu(g) * u * self.c(x))"
    text = source(f"{FUSED}; self.c = nn.Linear(c.size, c.wide)", forward)
    build(tmp_path, text.replace("self.mlp", "self.transition"), **KEYS)
    assert_unknown(tmp_path, "more than two projections")
    (tmp_path / "model.safetensors").unlink()
    assert_unknown(tmp_path, "more than two projections")


def test_halves_of_experts_that_pair_freely(tmp_path):
    forward = """
    first, second = self.scores(x).softmax(-1).chunk(2, -1)
    halves = F.silu(self.a(x)).unflatten(-1, (6, 4))
    return self.b(torch.einsum("tim,ti,tj->tjm", halves, first, second).flatten(-2))
    """
    text = source(f"{TWO}; self.scores = nn.Linear(c.size, 12)", forward)
    build(tmp_path, text.replace("self.mlp", "self.moe"), **KEYS)
    assert_unknown(tmp_path, "routing weights mix its channels")
    assert count_params(tmp_path).active is None


def test_gate_and_up_in_one_stack_are_not_one_projection_used_twice(tmp_path):
    init = "self.both, self.b = nn.Parameter(torch.randn(2, c.size, c.wide)), nn.Linear(c.wide, c.size)"
    build(tmp_path, source(init, "return self.b(F.relu(x @ self.both[0]) * (x @ self.both[1]))"))
    (tmp_path / "model.safetensors").unlink()
    assert not [ffn.form.spec for ffn in inspect_model(tmp_path).layer_ffns if ffn.form.is_known]


def test_a_low_rank_correction_is_no_third_projection(tmp_path):
    init = THREE + "; self.lo_a, self.lo_b = nn.Linear(c.size, 2, False), nn.Linear(2, c.wide, False)"
    forward = "return self.b(F.silu(self.c(x)) * (self.a(x) + self.lo_b(self.lo_a(x))))"
    build(tmp_path, source(init, forward), depth=1, hidden_act="silu")
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.form.spec, ffn.basis) == ("swiglu", "inferred")
