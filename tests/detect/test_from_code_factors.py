"""Constant factors on the outputs of an FFN's projections."""

import random

import pytest
import torch

from ffn_inspect import inspect_model, verify_model
from fixtures.own_source import FUSED, THREE, TWO, build, source

SCALED = """
class Scaled(nn.Linear):
    def forward(self, x):
        return super().forward(x) / math.sqrt(self.in_features)
"""
ALL_SCALED = source(THREE.replace("nn.Linear", "Scaled"), "return self.b(F.gelu(self.c(x)) * self.a(x))", SCALED)


def factors_of(ffn):
    extra = ffn.extra("multiplier")
    return extra.values if extra else {}


def test_projections_that_divide_by_the_root_of_their_input_size(tmp_path):
    build(tmp_path, ALL_SCALED)
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert (ffn.basis, ffn.form.spec) == ("code", "geglu:gelu")
    assert factors_of(ffn) == pytest.approx({"gate": 8**-0.5, "up": 8**-0.5, "down": 24**-0.5})
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"
    assert verify_model(tmp_path, trust_remote_code=True, claim="swiglu").status == "mismatch"
    (tmp_path / "model.safetensors").unlink()
    assert factors_of(inspect_model(tmp_path).layer_ffns[0]) == factors_of(ffn)


@pytest.mark.parametrize("seed", range(8))
def test_the_factors_that_are_read_give_the_codes_output(tmp_path, seed):
    chance = random.Random(seed)

    def scaled(value):
        factor = round(chance.uniform(0.1, 3), 3)
        return chance.choice([f"({value} * {factor})", f"({factor} * {value})", f"({value} / {factor} * 2)"])

    activation = chance.choice(["F.silu(g)", "g * g.sigmoid()"])
    forward = f"u, g = {scaled('self.a(x)')}.chunk(2, -1)\ng = {scaled('g')}\n"
    model = build(tmp_path, source(FUSED, forward + f"return {scaled(f'self.b({activation} * u)')}"))
    ffn, mlp, x = inspect_model(tmp_path).layer_ffns[0], model.layers[0].mlp, torch.randn(16, 8) * 5
    assert (ffn.basis, ffn.form.spec, ffn.fused) == ("code", "swiglu", "up_first")
    factors, (up, gate) = factors_of(ffn), mlp.a(x).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate * factors["gate"]) * up * factors["up"]
    torch.testing.assert_close(mlp.b(hidden) * factors["down"], mlp(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "forward",
    [
        "y = self.a(x)\nreturn self.b(F.gelu(y * 3) + y)",
        "y = self.a(x)\nreturn self.b(y * torch.sigmoid(y * 3))",
        "return self.b(F.gelu(3 / self.a(x)))",
        "return self.b(F.gelu(self.a(x) * 3 + 1))",
        "return self.b(F.gelu(self.a(x) * x.shape[0]))",
        "return self.b(F.gelu(self.a(x) * (3 if x.is_cuda else 2)))",
        "return self.b(F.gelu(torch.div(self.a(x), 3, rounding_mode='floor')))",
        "return self.b(F.gelu(F.linear(x, self.a.weight) * 3 + self.a.bias))",
    ],
)
def test_what_is_no_constant_factor_is_not_read_as_one(tmp_path, forward):
    build(tmp_path, source(TWO, forward))
    assert "code" not in {ffn.basis for ffn in inspect_model(tmp_path).layer_ffns}


def test_in_a_layer_the_factor_on_the_output_may_be_either_ones(tmp_path):
    init = TWO.replace("nn.Linear", "Scaled") + "; self.norm = nn.LayerNorm(c.size)"
    text = source(init, "return x + self.b(F.gelu(self.a(self.norm(x))))", SCALED)
    build(tmp_path, text.replace("[Layer(config, n)", "[Ffn(config, n)"))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert ffn.basis == "inferred"
    assert "the down projection's or the layer's" in ffn.doubts[0]


def test_the_factors_of_experts_are_not_the_routers_too(tmp_path):
    init = "self.experts = nn.ModuleList([Expert(c) for _ in range(4)]); self.gate = nn.Linear(c.size, 4, bias=False)"
    forward = """
    weights, chosen = self.gate(x.flatten(0, -2)).softmax(-1).topk(2)
    rows = x.flatten(0, -2)
    y = torch.zeros_like(rows)
    for n, expert in enumerate(self.experts):
        token, slot = torch.where(chosen == n)
        y.index_add_(0, token, expert(rows[token]) * weights[token, slot, None])
    return y.view_as(x)
    """
    expert = f"""{SCALED}
class Expert(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.a, self.b = Scaled(c.size, c.wide), Scaled(c.wide, c.size)
    def forward(self, x):
        return self.b(F.silu(self.a(x)))
"""
    build(tmp_path, source(init, forward, expert))
    ffn = inspect_model(tmp_path).layer_ffns[0]
    assert factors_of(ffn) == pytest.approx({"up": 8**-0.5, "down": 24**-0.5})
    assert ffn.mixture.routing.scale == 1
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"
