"""Mistakes by kind. Each engine makes its mistake as a real one would, and knows nothing of how it is found."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, linear, silu

from ffn_inspect import verify_model
from fixtures.engine import Engine, gpt_oss, swiglu
from fixtures.written import Written

MLP = "model.layers.0.mlp"
ROLES = ("gate", "up", "down")
DTYPES = [torch.float32, torch.bfloat16]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mistake_of(folder, engine, layer=0, **options):
    (verdict,) = verify_model(folder, against=engine, layers=[layer], **options).engine
    assert verdict.status == ("mismatch" if verdict.mistake or verdict.reason else "verified")
    return verdict.mistake or verdict.reason


def stored(name):
    folder = Written(name).folder
    return folder, load_file(folder / "model.safetensors")


def dense(matrix_of):
    return lambda name, x: linear(swiglu(linear(x, matrix_of("gate")), linear(x, matrix_of("up"))), matrix_of("down"))


def over_ranks(weights, ranks, summed=None, sliced_whole=False, bias_on_each=False):
    """Each rank has a slice of the channels, and the all-reduce sums what they give."""

    def engine(name, x):
        gate, up, down = (weights[f"{name}.{role}_proj.weight"].float() for role in ROLES)
        biases = [weights.get(f"{name}.{role}_proj.bias", torch.zeros(1)).float() for role in ROLES]
        g, u = linear(x, gate) + biases[0], linear(x, up) + biases[1]
        pairs = zip(g.chunk(ranks, -1), u.chunk(ranks, -1), strict=True)
        if sliced_whole:
            pairs = (part.chunk(2, -1) for part in torch.cat([g, u], -1).chunk(ranks, -1))
        parts = [linear(swiglu(*pair), columns) for pair, columns in zip(pairs, down.chunk(ranks, -1), strict=True)]
        return sum(parts[:summed]) + biases[2] * (ranks if bias_on_each else 1)

    return engine


@pytest.mark.parametrize(
    ("ranks", "flaw", "mistake"),
    [
        (4, {}, None),
        (2, {"sliced_whole": True}, "weights misread: rows were joined from 2 tensor-parallel shards"),
        (4, {"sliced_whole": True}, "but were split as 4 tensor-parallel shards"),
        (2, {"summed": 1}, "of 2 tensor-parallel shards, shard 1 is missing"),
        (8, {"bias_on_each": True}, "down bias × 8 (as if each of 8 ranks added it)"),
    ],
)
def test_tensor_parallelism(ranks, flaw, mistake):
    folder, weights = stored("source-llama-biased")
    found = mistake_of(folder, over_ranks(weights, ranks, **flaw))
    assert found == mistake or found.endswith(mistake)


def test_a_matrix_that_is_reshaped_and_not_transposed():
    folder, weights = stored("source-llama")

    def matrix(role):
        right = weights[f"{MLP}.{role}_proj.weight"].float()
        return right.reshape(right.T.shape).T if role == "down" else right

    assert (
        mistake_of(folder, dense(matrix)) == "weights misread: reshaped where it should have been transposed, in down"
    )


@pytest.mark.parametrize(
    ("power", "mistake"),
    [(-1, None), (1, "weights misread: global scales are inverted"), (0, "weights misread: global scales are ignored")],
)
def test_nvfp4_global_scales(power, mistake):
    folder, weights = stored("llmcompressor-nvfp4")

    def matrix(role):
        codes, scales, of_all = (weights[f"{MLP}.{role}_proj.weight_{x}"] for x in ("packed", "scale", "global_scale"))
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
        return values * scales.float().repeat_interleave(16, -1) * of_all**power

    assert mistake_of(folder, dense(matrix)) == mistake


@pytest.mark.parametrize(
    ("flaw", "mistake"),
    [
        ({}, None),
        ({"offset": 0}, "weights misread: zero points are one too low, as when GPTQ v1 is labelled v2"),
        ({"in_order": True}, "weights misread: the group index is ignored"),
        ({"shifts": range(28, -4, -4)}, "weights misread: the codes of each word are reversed"),
    ],
)
def test_gptq_zero_points_and_groups(flaw, mistake):
    folder, weights = stored("gptqmodel-actorder")

    def matrix(role, offset=1, in_order=False, shifts=range(0, 32, 4)):
        codes, zeros, scales, groups = (
            weights[f"{MLP}.{role}_proj.{part}"] for part in ("qweight", "qzeros", "scales", "g_idx")
        )
        codes = torch.stack([codes >> shift & 15 for shift in shifts], 1).flatten(0, 1)
        zeros = torch.stack([zeros >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1) + offset
        groups = groups.sort().values if in_order else groups
        return ((codes - zeros[groups]) * scales.float()[groups]).T

    assert mistake_of(folder, dense(lambda role: matrix(role, **flaw))) == mistake


def test_two_mistakes_that_fit_are_both_named():
    folder, weights = stored("modelopt-fp8")

    def matrix(role):
        scale = 1 if role == "down" else weights[f"{MLP}.{role}_proj.weight_scale"]
        return weights[f"{MLP}.{role}_proj.weight"].float() * scale

    found, other = mistake_of(folder, dense(matrix)).split("; or else, as it fits too: ")
    assert found.startswith("weights misread: scales are ignored, in down")
    assert f"wrong scale: {1 / weights[f'{MLP}.down_proj.weight_scale'].item():.4g} times" in other


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_a_down_bias_without_its_routing_weight_is_no_matter_of_precision(tiny, altered, precision):
    folder = altered(tiny("gpt_oss"), lambda tensors: tensors[f"{MLP}.experts.down_proj_bias"].mul_(1e-3))
    weights = load_file(folder / "model.safetensors")
    biases = weights[f"{MLP}.experts.down_proj_bias"]
    engine = Engine(weights, combine=gpt_oss, top_k=4)
    engine.weigh = lambda expert, number, x, weight: weight * (expert(x) - biases[number]) + biases[number]
    (verdict,) = verify_model(folder, against=engine, precision=precision).engine
    assert verdict.mistake == "down bias added without its routing weight"
    assert max(verdict.errors.values()) < 3e-2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("changes", "mistake"),
    [
        ({}, None),
        ({"shared_scale": 1 / 2.5}, "shared experts × 0.4 (the inverse of the routed scale)"),
        ({"shared_scale": 2.5}, "shared experts × 2.5 (the routed scale)"),
        ({"shared_scale": 4}, "shared experts × 4 (as if each of 4 ranks added it)"),
        ({"shared_scale": 0}, "shared experts left out"),
        ({"scale": 1}, "routed scale left out"),
        ({"scale": 2.5 * 0.7}, "routed experts × 0.7"),
        ({"scale": 1, "shared_scale": 3}, "routed scale left out, shared experts × 3 (as if each of 3 ranks added it)"),
        ({"shared_scale": 1 / 8}, "shared experts × 0.125"),
        (
            {"weigh": lambda expert, n, x, w: w * expert(x) * (n < 6)},
            "only the first of 2 expert-parallel ranks is summed",
        ),
        (
            {"expert_order": [number % 3 for number in range(12)]},
            "wrong experts: each of 4 expert-parallel ranks holds the experts of the first",
        ),
        ({"weigh": lambda expert, _, x, w: 2.5 / 4 * expert(x)}, "experts averaged, not weighted"),
        ({"top_k": 3}, "wrong experts: top 3 instead of top 4"),
        ({"weigh": lambda expert, _, x, w: expert(w * x)}, "routing weight applied to the experts' input"),
        ({"weigh": lambda expert, _, x, w: w * w * expert(x)}, "routing weight applied twice"),
    ],
)
def test_factors_and_routing_weights(tiny, changes, mistake, dtype):
    folder = tiny("deepseek_v3", n_group=1, topk_group=1)
    settings = {"score": "sigmoid", "top_k": 4, "scale": 2.5} | changes
    assert mistake_of(folder, Engine(load_file(folder / "model.safetensors"), dtype, **settings), layer=1) == mistake


def test_a_function_is_asked_about_tokens_that_show_ignored_groups(tiny):
    folder = tiny("deepseek_v3", n_group=4, topk_group=3)
    engine = Engine(load_file(folder / "model.safetensors"), score="sigmoid", top_k=4, scale=2.5)
    assert mistake_of(folder, engine, layer=1).startswith("wrong experts: expert groups ignored")


@pytest.mark.parametrize("seed", range(4))
def test_any_factor_is_fitted(seed):
    folder, weights = stored("source-llama")
    factor = float(f"{10 ** torch.randn(1, generator=torch.Generator().manual_seed(seed)).item():.3g}")
    on_output = Engine(weights, combine=lambda g, u: factor * swiglu(g, u))
    assert mistake_of(folder, on_output) == f"wrong scale: {factor:g} times the right output"
    assert mistake_of(folder, Engine(weights, combine=lambda g, u: swiglu(factor * g, u))) == f"gate × {factor:g}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("factors", "mistake"),
    [
        ({}, None),
        ({"gate_bias": 0}, "gate bias left out"),
        ({"up_bias": -1}, "up bias × -1"),
        ({"gate_bias": 2, "up_bias": 2}, "gate and up bias × 2"),
        ({"down": 0.25}, "down × 0.25; or else, as it fits too: up × 0.25"),
        ({"x": 1}, "input added to the output"),
    ],
)
def test_factors_in_an_ffn_with_biases(factors, mistake, dtype):
    folder, weights = stored("source-llama-biased")

    def projected(x, role):
        matrix, bias = (weights[f"{MLP}.{role}_proj.{kind}"].to(dtype) for kind in ("weight", "bias"))
        return linear(x.to(dtype), factors.get(role, 1) * matrix, factors.get(f"{role}_bias", 1) * bias)

    def engine(name, x):
        return projected(swiglu(projected(x, "gate"), projected(x, "up")), "down") + factors.get("x", 0) * x.to(dtype)

    assert mistake_of(folder, engine) == mistake


def test_a_wrong_scale_on_each_matrix():
    folder, weights = stored("source-llama")
    factors = {"gate": 0.3, "up": 5, "down": 7}
    engine = dense(lambda role: factors[role] * weights[f"{MLP}.{role}_proj.weight"].float())
    assert mistake_of(folder, engine) == "gate × 0.3, wrong scale: 35 times the right output"


@pytest.mark.parametrize("seed", range(4))
def test_a_large_float32_router_leaves_large_inputs_to_judge_in_bfloat16(tiny, altered, seed):
    def enlarge(tensors):
        tensors[f"{MLP}.gate.weight"] = torch.randn(32, 64, generator=torch.Generator().manual_seed(100 + seed)) / 8

    folder = altered(tiny("olmoe", num_experts=32, norm_topk_prob=False), enlarge)
    engine = Engine(load_file(folder / "model.safetensors"), torch.bfloat16, top_k=4, renormalize=False)
    (verdict,) = verify_model(folder, against=engine, layers=[0]).engine
    assert (verdict.status, max(verdict.errors)) == ("verified", 40)


def test_a_mistake_that_fits_only_some_channels_is_not_named(tiny):
    folder = tiny("mixtral", hidden_size=320)
    weights, names = load_file(folder / "model.safetensors"), ("w1", "w3", "w2")
    right, swapped = Engine(weights, names=names), Engine(weights, names=names, combine=lambda g, u: silu(u) * g)

    def engine(name, x):
        return torch.cat([swapped(name, x)[:, :300], right(name, x)[:, 300:]], -1)

    assert mistake_of(folder, engine) == "no known mistake fits"


def test_activations_that_bfloat16_cannot_tell_apart_are_all_named():
    folder, weights = stored("source-llama")
    assert mistake_of(folder, Engine(weights, combine=lambda g, u: gelu(g) * u)) == "wrong activation: gelu"
    coarse = mistake_of(folder, Engine(weights, torch.bfloat16, combine=lambda g, u: gelu(g) * u))
    assert coarse.startswith("wrong activation: gelu; or else, as it fits too: wrong activation: gelu_tanh")


def test_float32_values_are_never_sent_to_a_coarser_precision(tiny):
    folder = tiny("llama")
    weights = load_file(folder / "model.safetensors")
    rounding = Engine(weights, combine=lambda g, u: swiglu(g, u).bfloat16().float())
    assert mistake_of(folder, rounding) == "no known mistake fits"
    assert mistake_of(folder, Engine({name: w.half() for name, w in weights.items()})) == "weights rounded to float16"
    assert "its values are bfloat16" in mistake_of(folder, Engine(weights, torch.bfloat16), precision="float32")


def test_rotations_skipped_in_an_ffn_with_biases():
    folder, weights = stored("llmcompressor-quip-biased-unquantized")
    found = mistake_of(folder, over_ranks(weights, 1))
    assert found == "weights misread: run-time transforms are skipped, and the biases taken as stored"


def test_a_quantized_router_whose_scales_are_rounded_is_neither_blamed_nor_passed(tiny, altered):
    mx = pytest.importorskip("mlx.core")
    source, router = tiny("olmoe", norm_topk_prob=False), f"{MLP}.gate"
    weights = load_file(source / "model.safetensors")
    codes, *numbers = mx.quantize(mx.array(weights[f"{router}.weight"].numpy()), 32, 8)
    packed = zip(("weight", "scales", "biases"), (codes, *numbers), strict=True)
    quantized = {f"{router}.{name}": torch.from_numpy(np.array(values)) for name, values in packed}
    folder = altered(source, lambda tensors: tensors.update(quantized), quantization={"group_size": 32, "bits": 8})
    rounded = mx.dequantize(codes, *(values.astype(mx.bfloat16) for values in numbers), 32, 8)
    weights[f"{router}.weight"] = torch.tensor(rounded.tolist())
    engine = Engine(weights, torch.bfloat16, top_k=4, renormalize=False)
    (verdict,) = verify_model(folder, against=engine, layers=[0]).engine
    assert (verdict.status, "the largest cannot be judged" in verdict.reason) == ("unconfirmed", True)
    engine = Engine(weights, torch.bfloat16, lambda g, u: swiglu(g, u).clamp(-1000, 1000), top_k=4, renormalize=False)
    assert not verify_model(folder, against=engine, layers=[0])
    engine.combine = lambda g, u: swiglu(u, g)
    assert mistake_of(folder, engine) == "gate and up swapped"
