"""Projections that norm and round their inputs, and round their weights, on each call."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from ffn_inspect import diff_models, inspect_model, verify_model
from ffn_inspect.compute.rounding import rounded, without_ties
from ffn_inspect.verify.rounded import roundings_of
from fixtures.own_experts import mixture_of_modules
from fixtures.own_source import FUSED, THREE, build, source

BITS = """
def of_inputs(x):
    scale = 127 / x.abs().max(dim=-1, keepdim=True).values.clamp(min=1e-5)
    return (x * scale).round().clamp(-128, 127) / scale

def of_weights(w):
    scale = 1 / w.abs().mean().clamp_(min=1e-5)
    return (w * scale).round().clamp_(-1, 1) / scale

class Bits(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
    def forward(self, x):
        w = self.weight
        return F.linear(x + (of_inputs(x) - x).detach(), w + (of_weights(w) - w).detach(), self.bias)
"""
GATED = "return self.b(F.silu(self.c(x)) * self.a(x))"
MEMBERS = THREE.replace("nn.Linear", "Bits")
CALL = "        w = self.weight\n"
WITH_NORM = BITS.replace(CALL, CALL + "        x = self.pre(x)\n").replace(
    "(inputs, outputs)\n",
    "(inputs, outputs)\n        self.pre = nn.RMSNorm(inputs, 1e-3)\n        nn.init.normal_(self.pre.weight)\n",
)
SPELLED_OUT = BITS.replace(CALL, CALL + "        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)\n")
FOLLOWED = {
    "three matrices": (MEMBERS, GATED, BITS),
    "fused": (
        FUSED.replace("nn.Linear", "Bits"),
        "g, u = self.a(x).chunk(2, -1)\nreturn self.b(F.silu(g) * u)",
        WITH_NORM,
    ),
    "a norm in each projection, and one on h": (
        MEMBERS + "; self.norm = nn.LayerNorm(c.wide); nn.init.normal_(self.norm.weight)",
        "return self.b(self.norm(F.silu(self.c(x)) * self.a(x)))",
        WITH_NORM,
    ),
    "a bias that is added afterwards": (
        MEMBERS,
        GATED,
        BITS.replace("return F.linear", "y = F.linear").replace(
            ", self.bias)", ")\n        y += self.bias.view(1, -1).expand_as(y)\n        return y"
        ),
    ),
    "a norm that is spelled out": (MEMBERS, GATED, SPELLED_OUT),
    "a norm alone": (MEMBERS, GATED, WITH_NORM.replace("x + (of_inputs(x) - x).detach()", "x")),
}
NEAR_MISSES = {
    "one scale for all tokens": ("max(dim=-1, keepdim=True).values", "max()"),
    "a scale for each channel": ("dim=-1", "dim=0"),
    "no magnitudes": ("x.abs().max", "x.max"),
    "rounding down": ("(x * scale).round()", "(x * scale).floor()"),
    "not scaled back": ("clamp_(-1, 1) / scale", "clamp_(-1, 1)"),
    "half of the rounding": ("(of_inputs(x) - x).detach()", "(of_inputs(x) - x).detach() / 2"),
    "centred weights": ("(w * scale)", "((w - w.mean()) * scale)"),
    "a second clamp": ("(w * scale).round().clamp_(-1, 1)", "(w * scale).round().clamp(-8, 7).clamp(max=2)"),
    "only in some calls": (
        "        return F.linear",
        "        if x.sum() > 0: return F.linear(x, w, self.bias)\n        return F.linear",
    ),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_the_steps_are_read_and_recomputed(tmp_path, name):
    build(tmp_path, source(*FOLLOWED[name]), depth=1)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.form.spec, ffn.doubts) == ("code", "swiglu", ())
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"
    (tmp_path / "model.safetensors").unlink()
    assert inspect_model(tmp_path).ffns[0].extras == tuple(extra.text for extra in ffn.extras)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_only_inferred(tmp_path, name):
    old, new = NEAR_MISSES[name]
    assert old in BITS
    build(tmp_path, source(MEMBERS, GATED, BITS.replace(old, new)), depth=1)
    assert [(ffn.basis, ffn.form.spec) for ffn in inspect_model(tmp_path).layer_ffns] == [("inferred", "swiglu")]
    assert verify_model(tmp_path, trust_remote_code=True).status == "unconfirmed"


@pytest.mark.parametrize(
    ("statement", "basis"),
    [
        ("self.weight.data = of_weights(self.weight.data)", "inferred"),
        ("self.weight.data.copy_(of_weights(self.weight))", "inferred"),
        ("self.weight.data = self.weight.data.to(x.dtype)", "code"),
    ],
)
def test_a_forward_that_overwrites_its_weights(tmp_path, statement, basis):
    text = f"{BITS.partition(CALL)[0]}        {statement}\n        return F.linear(x, self.weight, self.bias)"
    build(tmp_path, source(MEMBERS, GATED, text), depth=1)
    assert [(ffn.basis, ffn.form.spec) for ffn in inspect_model(tmp_path).layer_ffns] == [(basis, "swiglu")]


@pytest.mark.parametrize("seed", range(8))
def test_the_rounding_that_is_read_is_the_codes(tmp_path, seed):
    chance = random.Random(seed)
    top, bound = chance.choice([1, 7, 2.5]), chance.choice([1, 3, 7])
    size = "w.abs()." + chance.choice(["mean()", "max()", "mean(-1, keepdim=True)", "amax(dim=-1, keepdim=True)"])
    size = chance.choice([f"({size} + 1e-6)", f"{size}.clamp(min=1e-4)"])
    steps = f"w / {size} * {top}"
    whole = chance.choice([f"({steps}).round().clamp(-{bound + 1}, {bound})", f"({steps}).clip(-1, {bound}).round()"])
    formula = f"{whole} * {size} / {top}"
    build(tmp_path, source(MEMBERS, GATED, BITS.replace("of_weights(w) - w", f"{formula} - w")), depth=1)
    rounding = roundings_of(inspect_model(tmp_path).layer_ffns[0], "weights")["down"]
    for scale in (1, 1e-5):
        weights = without_ties(torch.randn(30, 40).double() ** 3 * scale, rounding)
        torch.testing.assert_close(rounded(weights, rounding), eval(formula, {"w": weights}), rtol=1e-9, atol=0)


def test_a_wide_ffn_verifies_although_some_values_lie_at_ties(tmp_path):
    by_the_largest = BITS.replace("1 / w.abs().mean()", "7 / w.abs().max()").replace("clamp_(-1, 1)", "clamp_(-8, 7)")
    build(tmp_path, source(MEMBERS, GATED, by_the_largest), size=128, factor=64, depth=1)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"


def test_another_form_is_a_mismatch_and_no_vectors_are_exported(tmp_path):
    build(tmp_path, source(MEMBERS, GATED, BITS), depth=1)
    assert verify_model(tmp_path, trust_remote_code=True, claim="geglu:gelu").status == "mismatch"
    engine = verify_model(tmp_path, against=lambda name, x: x)
    assert engine.status == "unconfirmed"


def test_a_norm_whose_weight_is_missing_leaves_a_doubt(tmp_path):
    build(tmp_path, source(MEMBERS, GATED, WITH_NORM), depth=1)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["layers.0.mlp.c.pre.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.doubts[0]) == ("inferred", "c.pre.weight is not stored as the code builds it")


def test_an_activation_within_a_rounding_projection_is_not_passed_over(tmp_path):
    activated = BITS.replace("(x * scale).round()", "(x * scale).floor()").replace(
        CALL, CALL + "        x = x.relu() if self.in_features > self.out_features else x\n"
    )
    build(tmp_path, source(MEMBERS, "return self.b(self.c(x) * self.a(x))", activated), depth=1)
    assert [ffn.form.is_known for ffn in inspect_model(tmp_path).layer_ffns] == [False]


def test_an_adapter_is_not_merged_into_weights_that_are_rounded(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    model = build(base, source(MEMBERS, GATED, BITS), depth=1)
    get_peft_model(model, LoraConfig(r=2, target_modules=["a"], init_lora_weights=False)).save_pretrained(adapter)
    (ffn,) = inspect_model(adapter, base=base).layer_ffns
    assert [item.name for item in ffn.unexplained] == ["layers.0.mlp.a.weight"]
    assert verify_model(adapter, base=base, trust_remote_code=True).status == "unconfirmed"


def test_experts_that_round_are_read_and_not_recomputed(tmp_path):
    build(tmp_path, mixture_of_modules(MEMBERS, BITS), depth=1)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.form.spec, ffn.experts) == ("code", "swiglu", 4)
    result = verify_model(tmp_path, trust_remote_code=True)
    assert (result.status, result.blocks[0].reason[:18]) == ("unconfirmed", "experts that round")


@pytest.mark.parametrize("size", ["mean()", "mean(-1, keepdim=True)"])
def test_diff_heeds_whether_fused_halves_share_a_size(tmp_path, size):
    bits = BITS.replace("mean()", size)
    apart = build(tmp_path / "apart", source(MEMBERS, GATED, bits), depth=1)
    fused = build(tmp_path / "fused", source(*FOLLOWED["fused"][:2], bits), depth=1)
    tensors = apart.state_dict()
    for part in ("weight", "bias"):
        up = f"layers.0.mlp.a.{part}"
        tensors[up] = torch.cat([tensors.pop(f"layers.0.mlp.c.{part}"), tensors[up]])
    fused.load_state_dict(tensors)
    save_file(tensors, tmp_path / "fused/model.safetensors")
    x = torch.randn(5, 8)
    is_same = torch.allclose(apart.layers[0].mlp(x), fused.layers[0].mlp(x), atol=1e-5)
    assert is_same == (size != "mean()")
    assert diff_models(tmp_path / "apart", tmp_path / "fused").status == ("same" if is_same else "different")


def test_diff_tells_rounded_rows_from_rounded_columns(tmp_path):
    by_rows = BITS.replace("mean()", "mean(-1, keepdim=True)")
    by_columns = by_rows.replace("w + (of_weights(w) - w).detach()", "of_weights(w).T").replace(
        "(inputs, outputs)\n", "(inputs, outputs)\n        self.weight = nn.Parameter(torch.randn(inputs, outputs))\n"
    )
    tensors = build(tmp_path / "a", source(MEMBERS, GATED, by_rows), depth=1).state_dict()
    build(tmp_path / "b", source(MEMBERS, GATED, by_columns), depth=1)
    turned = {name: tensor.t().contiguous() if ".mlp." in name else tensor for name, tensor in tensors.items()}
    save_file(turned, tmp_path / "b/model.safetensors")
    assert verify_model(tmp_path / "b", trust_remote_code=True).status == "verified"
    assert diff_models(tmp_path / "a", tmp_path / "b").status == "different"


def test_diff_lets_the_channels_of_an_ffn_that_rounds_be_reordered(tmp_path):
    a, b = (build(tmp_path / name, source(MEMBERS, GATED, BITS), size=16, depth=1) for name in "ab")
    mlp, order, x = b.layers[0].mlp, torch.randperm(48), torch.randn(5, 16)
    for tensor in (*mlp.a.parameters(), *mlp.c.parameters()):
        tensor.data = tensor.data[order]
    mlp.b.weight.data = mlp.b.weight.data[:, order].contiguous()
    save_file(b.state_dict(), tmp_path / "b/model.safetensors")
    torch.testing.assert_close(a.layers[0].mlp(x), mlp(x))
    assert diff_models(tmp_path / "a", tmp_path / "b").status == "same"
