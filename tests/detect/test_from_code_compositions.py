"""Matrices that are stored as low-rank factors, or as the blocks of their diagonal."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ffn_inspect import check_model, count_params, diff_models, inspect_model, verify_model
from ffn_inspect.checkpoint import open_checkpoint
from fixtures.own_experts import mixture_of_modules
from fixtures.own_source import THREE, TWO, build, source, write
from fixtures.quantized import quantize_checkpoint

GATED = "return self.b(F.silu(self.c(x)) * self.a(x))"
ALL_THREE = THREE.replace("nn.Linear", "Part")
SWAP = """
        for module in list(self.modules()):
            if hasattr(module, "c"):
                module.c = Part(module.c.in_features, module.c.out_features)
"""


def part(init, forward):
    """The source of a projection with `i` inputs and `o` outputs."""
    return f"""
def random(*shape):
    return nn.Parameter(torch.randn(shape) / 2)

class Part(nn.Module):
    def __init__(self, i, o):
        super().__init__()
        self.i, self.o = i, o
        {init}
    def forward(self, x):
        {forward}
"""


LINEARS = "self.v, self.u = nn.Linear(i, 4, bias=False), nn.Linear(4, o)"
BARE = "self.v, self.u, self.shift = random(i, 4), random(4, o), random(o)"
BLOCKS = "self.weight, self.bias = random(4, o // 4, i // 4), random(o)"
BY_BMM = "torch.bmm(x.reshape(-1, 4, self.i // 4).transpose(0, 1), self.weight.transpose(1, 2))"
BY_EINSUM = "torch.einsum('...ki,koi->...ko', x.unflatten(-1, (4, -1)), self.weight)"
FOLLOWED = {
    "two linears": (LINEARS, "return self.u(self.v(x))"),
    "three factors": (
        "self.v, self.m, self.u = nn.Linear(i, 6, bias=False), nn.Linear(6, 4, bias=False), nn.Linear(4, o)",
        "return self.u(self.m(self.v(x)))",
    ),
    "a rank between the sides": (LINEARS.replace("4", "12"), "return self.u(self.v(x))"),
    "a rank above both sides": (LINEARS.replace("4", "32"), "return self.u(self.v(x))"),
    "bare factors": (BARE, "return x @ self.v @ self.u + self.shift"),
    "singular values": (
        "self.v, self.s, self.u = random(i, 4), random(4), random(o, 4)",
        "return F.linear(x @ self.v * self.s, self.u)",
    ),
    "singular values between linears": (LINEARS + "; self.s = random(4)", "return self.u(self.s * self.v(x))"),
    "the weights of linears": (LINEARS, "return F.linear(x, self.u.weight @ self.v.weight, self.u.bias)"),
    "blocks with named sizes": (
        BLOCKS,
        "n = x.shape[0]; y = torch.einsum('nki,koi->nko', x.view(n, 4, -1), self.weight)\n"
        "        return y.reshape(n, -1) + self.bias",
    ),
    "multiplied first": (
        "self.v, self.u, self.shift = random(4, i), random(o, 4), random(o)",
        "return F.linear(x, self.u @ self.v, self.shift)",
    ),
    "blocks by bmm": (BLOCKS, f"return {BY_BMM}.transpose(0, 1).reshape(*x.shape[:-1], self.o) + self.bias"),
    "blocks by einsum": (BLOCKS, f"return {BY_EINSUM}.flatten(-2) + self.bias"),
    "turned blocks": (
        "self.weight = random(2, i // 2, o // 2)",
        "return torch.einsum('...ki,kio->...ko', x.view(*x.shape[:-1], 2, -1), self.weight).flatten(-2)",
    ),
}
NO_PRODUCTS = {
    "an activation between factors": (LINEARS, "return self.u(self.v(x).tanh())"),
    "a bias between factors": (LINEARS.replace(", bias=False", ""), "return self.u(self.v(x))"),
    "a constant between factors": (LINEARS, "return self.u(self.v(x) * 2)"),
    "a norm between factors": (LINEARS + "; self.n = nn.LayerNorm(4)", "return self.u(self.n(self.v(x)))"),
    "an activation and a high rank": (LINEARS.replace("4", "32"), "return self.u(self.v(x).tanh())"),
}
NEAR_MISSES = {
    "a bias that is scaled": (BARE, "return x @ self.v @ self.u + 2 * self.shift"),
    "a bias that is added twice": (BARE, "return x @ self.v @ self.u + self.shift + self.shift"),
    "a bias that is left out": (BARE, "return x @ self.v @ self.u"),
    "blocks whose outputs are interleaved": (BLOCKS, f"return {BY_EINSUM}.transpose(-1, -2).flatten(-2) + self.bias"),
    "blocks that are not turned back": (BLOCKS, f"return {BY_BMM}.reshape(*x.shape[:-1], self.o) + self.bias"),
    "blocks whose inputs are interleaved": (
        BLOCKS,
        "return torch.einsum('...ik,koi->...ko', x.unflatten(-1, (-1, 4)), self.weight).flatten(-2) + self.bias",
    ),
}


def assert_read_as_the_code_multiplies(folder, modules):
    ffn = inspect_model(folder).layer_ffns[0]
    matrices = ffn.matrices(open_checkpoint(folder))
    for role, module in modules.items():
        x = torch.randn(5, matrices[role].shape[1])
        bias = torch.tensor(matrices[f"{role}_bias"].values()[:, 0]) if role in ffn.biases else 0
        torch.testing.assert_close(x @ torch.tensor(matrices[role].values()).T + bias, module(x))


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_composed_matrix_is_one_projection(tmp_path, name):
    model = build(tmp_path, source(ALL_THREE, GATED, part(*FOLLOWED[name])), depth=1)
    (ffn,), mlp = inspect_model(tmp_path).layer_ffns, model.layers[0].mlp
    assert (ffn.basis, ffn.form.spec, ffn.hidden_size, ffn.intermediate_size) == ("code", "swiglu", 8, 24)
    assert_read_as_the_code_multiplies(tmp_path, {"gate": mlp.c, "up": mlp.a, "down": mlp.b})
    assert count_params(tmp_path).ffn == sum(weight.numel() for weight in mlp.parameters())
    assert not check_model(tmp_path, weights=True).findings
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.parametrize("forward", [GATED, "return self.b(F.relu(self.a(x)))"], ids=["gated", "plain"])
def test_a_near_miss_is_not_read_as_code(tmp_path, name, forward):
    build(tmp_path, source(ALL_THREE, forward, part(*NEAR_MISSES[name])), depth=1)
    ffns = inspect_model(tmp_path).layer_ffns
    assert all(ffn.basis != "code" and (ffn.hidden_size, ffn.intermediate_size) == (8, 24) for ffn in ffns)


@pytest.mark.parametrize("name", NO_PRODUCTS)
@pytest.mark.parametrize("forward", [GATED, "return self.b(F.relu(self.a(x)))"], ids=["gated", "plain"])
def test_a_step_between_factors_is_named(tmp_path, name, forward):
    init = ALL_THREE if forward == GATED else TWO.replace("nn.Linear", "Part")
    model = build(tmp_path, source(init, forward, part(*NO_PRODUCTS[name])), depth=1, hidden_size=8)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.hidden_size, ffn.intermediate_size) == ("inferred", 8, 24)
    assert "between its factors" in ffn.doubts[0]
    assert count_params(tmp_path).total == sum(weight.numel() for weight in model.parameters())
    assert not check_model(tmp_path, weights=True).findings
    assert verify_model(tmp_path, trust_remote_code=True).status == "unconfirmed"
    assert diff_models(tmp_path, tmp_path).status == "unconfirmed"


def test_a_residual_ends_a_product(tmp_path):
    init = THREE.replace("c.wide, c.size", "c.wide, c.size, bias=False") + "; self.side = Part(c.size, c.size)"
    forward = "y = self.b(F.silu(self.c(x)) * self.a(x))\nreturn y + self.side(y)"
    build(tmp_path, source(init, forward, part(*FOLLOWED["bare factors"])), depth=1)
    assert not any(ffn.extra("factors") for ffn in inspect_model(tmp_path).layer_ffns)
    assert verify_model(tmp_path, trust_remote_code=True).status != "mismatch"


def test_a_square_matrix_beside_a_plain_ffn_is_no_factor(tmp_path):
    init = TWO + "; self.mix = nn.Linear(c.size, c.size, bias=False)"
    build(tmp_path, source(init, "return self.b(F.relu(self.a(self.mix(x))))"), depth=1)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, [item.name for item in ffn.unexplained]) == ("inferred", ["mlp.mix.weight"])


@pytest.mark.parametrize("seed", range(4))
def test_factors_beside_one_another_with_ranks_that_vary(tmp_path, seed):
    chance = random.Random(seed)
    ranks = [[chance.randint(2, 4) for _ in range(2)] for _ in range(2)]
    init = f"""
        first, second = {ranks}[layer_idx]
        self.up_v, self.up_u = nn.Linear(c.size, first, bias=False), nn.Linear(first, c.wide)
        self.down_v, self.down_u = nn.Linear(c.wide, second, bias=False), nn.Linear(second, c.size)
    """
    model = build(tmp_path, source(init, "return self.down_u(self.down_v(F.gelu(self.up_u(self.up_v(x)))))"), depth=2)
    mlp = model.layers[0].mlp
    assert [(ffn.basis, ffn.hidden_size) for ffn in inspect_model(tmp_path).layer_ffns] == [("code", 8)] * 2
    in_a_row = torch.nn.Sequential
    assert_read_as_the_code_multiplies(
        tmp_path, {"up": in_a_row(mlp.up_v, mlp.up_u), "down": in_a_row(mlp.down_v, mlp.down_u)}
    )
    assert count_params(tmp_path).ffn_flops == 2 * (8 + 24) * sum(map(sum, ranks))
    (tmp_path / "model.safetensors").unlink()
    assert inspect_model(tmp_path).layer_ffns[0].hidden_size == 8
    assert count_params(tmp_path).ffn is None


def test_an_adapter_beside_down_is_no_ffn_of_its_own(tmp_path):
    init = THREE + "; self.side = Part(c.wide, c.size)"
    forward = "h = F.silu(self.c(x)) * self.a(x)\nreturn self.b(h) + self.side(h)"
    build(tmp_path, source(init, forward, part(*FOLLOWED["two linears"])), depth=1)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.down.weight.name) == ("inferred", "layers.0.mlp.b.weight")


@pytest.mark.parametrize(
    ("forward", "status"), [("self.u(self.v(x))", "verified"), ("self.u(self.v(x).tanh())", "unconfirmed")]
)
def test_factors_that_are_swapped_in_after_building_are_inferred(tmp_path, forward, status):
    build(tmp_path, source(THREE, GATED, part(LINEARS, f"return {forward}")) + SWAP, depth=1)
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.gate.weight.shape, ffn.unexplained) == ("inferred", (24, 8), ())
    assert verify_model(tmp_path, trust_remote_code=True).status == status


def test_diff_compares_the_products(tmp_path):
    whole, factored = tmp_path / "whole", tmp_path / "factored"
    build(whole, source(THREE, GATED), depth=1)
    mlp = build(factored, source(ALL_THREE, GATED, part(*FOLLOWED["two linears"])), depth=1).layers[0].mlp
    assert diff_models(whole, factored).status == "different"
    tensors = load_file(whole / "model.safetensors")
    for name, module in mlp.named_children():
        tensors[f"layers.0.mlp.{name}.weight"] = (module.u.weight @ module.v.weight).detach()
        tensors[f"layers.0.mlp.{name}.bias"] = module.u.bias.detach()
    save_file(tensors, whole / "model.safetensors")
    assert diff_models(whole, factored).status == "same"


def test_diff_does_not_pass_factors_that_are_only_assumed(tmp_path):
    whole, factored = tmp_path / "whole", tmp_path / "factored"
    build(whole, source(THREE, GATED), depth=1)
    text = source(THREE, GATED, part(LINEARS, "return self.u(self.v(x).tanh())")) + SWAP
    gate = build(factored, text, depth=1).layers[0].mlp.c
    tensors = {name: each for name, each in load_file(factored / "model.safetensors").items() if ".c." not in name}
    product = {"layers.0.mlp.c.weight": gate.u.weight @ gate.v.weight, "layers.0.mlp.c.bias": gate.u.bias}
    save_file(tensors | {name: each.detach() for name, each in product.items()}, whole / "model.safetensors")
    assert diff_models(whole, factored).status == "unconfirmed"
    assert diff_models(factored, factored).status == "same"


def test_a_missing_factor_is_reported(tmp_path):
    build(tmp_path, source(ALL_THREE, GATED, part(*FOLLOWED["two linears"])))
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["layers.1.mlp.c.v.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    assert all(ffn.basis != "code" for ffn in inspect_model(tmp_path).layer_ffns if ffn.layer == 1)
    assert check_model(tmp_path).findings


@pytest.mark.parametrize("name", ["two linears", "bare factors", "blocks by einsum"])
def test_experts_may_be_composed(tmp_path, name):
    mlp = build(tmp_path, mixture_of_modules(ALL_THREE, part(*FOLLOWED[name])), depth=1).layers[0].mlp
    (ffn,) = inspect_model(tmp_path).layer_ffns
    assert (ffn.basis, ffn.experts, ffn.hidden_size, ffn.intermediate_size) == ("code", 4, 8, 24)
    assert count_params(tmp_path).ffn == sum(weight.numel() for weight in mlp.parameters())
    assert verify_model(tmp_path, trust_remote_code=True).status == "verified"


def test_a_config_that_ranks_its_matrices_gives_no_count(tmp_path):
    text = source(THREE, GATED, part(*FOLLOWED["two linears"])) + SWAP
    write(tmp_path, text, depth=1, ranks={"layers.0.mlp.c": 4})
    assert (inspect_model(tmp_path).ffns[0].intermediate_size, count_params(tmp_path).ffn) == (24, None)


@pytest.mark.parametrize(("name", "last"), [("two linears", "a.u.weight"), ("blocks by einsum", "a.weight")])
def test_diff_tells_a_cast_from_a_small_edit(tmp_path, name, last):
    text, folders = source(ALL_THREE, GATED, part(*FOLLOWED[name])), [tmp_path / each for each in "abc"]
    for folder in folders:
        build(folder, text, size=32, factor=16, depth=1)
    cast = {key: tensor.bfloat16() for key, tensor in load_file(folders[0] / "model.safetensors").items()}
    save_file(cast, folders[1] / "model.safetensors")
    cast[f"layers.0.mlp.{last}"].flatten(0, -2)[3] *= 1.1  # one row of 512, so the whole stays within rounding
    save_file(cast, folders[2] / "model.safetensors")
    assert [diff_models(folders[0], other).status for other in folders[1:]] == ["same", "different"]


def test_diff_does_not_guess_what_quantized_factors_allow(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    build(a, source(ALL_THREE, GATED, part(LINEARS.replace("4", "32"), FOLLOWED["two linears"][1])), size=64, depth=1)
    quantize_checkpoint(a, b, "fp8_block")
    shutil.copy(a / "modeling.py", b)
    assert [diff_models(a, b).status, diff_models(b, b).status] == ["unconfirmed", "same"]
    assert diff_models(a, b, tolerance=0.1).status == "same"


def test_an_engine_is_judged_on_the_product(tmp_path):
    mlp = build(tmp_path, source(ALL_THREE, GATED, part(*FOLLOWED["two linears"])), depth=1).layers[0].mlp

    def swapped(name, x):
        return mlp.b(torch.nn.functional.silu(mlp.a(x)) * mlp.c(x))

    engines = lambda name, x: mlp(x), swapped
    results = [verify_model(tmp_path, against=engine, trust_remote_code=True) for engine in engines]
    assert [result.status for result in results] == ["verified", "mismatch"]
