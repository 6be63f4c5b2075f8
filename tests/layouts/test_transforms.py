"""Transforms folded into a matrix, against compressed-tensors applying them as it runs."""

import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.values import dequantized, effective, effective_bias
from fixtures.checkpoints import write_checkpoint
from fixtures.quantized import LAYOUTS


def group(kind, *locations, targets="Linear", ignore=(), inverse=False, **more):
    apply = [{"targets": [targets], "ignore": list(ignore), "location": at, "inverse": inverse} for at in locations]
    return {"type": kind, "apply": apply} | more


def opened(folder, groups, tensors):
    scheme = {"quant_method": "compressed-tensors", "transform_config": {"config_groups": groups}}
    checkpoint = open_checkpoint(write_checkpoint(folder, {"quantization_config": scheme}, tensors))
    return checkpoint, {weight.name: weight for weight in checkpoint.weights}


def small_model():
    def ffn():
        return nn.ModuleDict({"up_proj": nn.Linear(16, 32), "down_proj": nn.Linear(32, 16)})

    torch.manual_seed(0)
    layer = {"q_proj": nn.Linear(16, 16), "mlp": ffn(), "experts": nn.ModuleList([ffn(), ffn()])}
    return nn.ModuleDict({"embed_tokens": nn.Embedding(16, 16), "layer": nn.ModuleDict(layer)})


CONFIGS = {
    "hadamard": {"v": group("hadamard", "input")},
    "both_sides_share_a_matrix": {"v": group("random-hadamard", "input", "output")},
    "inverse_in_blocks": {"u": group("random-hadamard", "output", inverse=True, head_dim=8)},
    "permuted": {"v": group("random-hadamard", "input", "output", inverse=True, randomize=True)},
    "inverted_matrix": {
        "u": {"type": "random-matrix", "head_dim": 4}
        | {"apply": group("", "input")["apply"] + group("", "output", inverse=True)["apply"]}
    },
    "several_in_order": {
        "a": group("random-hadamard", "input", "output", head_dim=4),
        "b": group("random-matrix", "input", "output", head_dim=8),
        "c": group("random-hadamard", "input", "output"),
    },
    "patterns": {"R4": group("hadamard", "input", targets="re:.*_proj$", ignore=["layer.q_proj", "re:.*up_"])},
    "offline": {"v": group("hadamard", "weight_input", "weight_output")},
}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("config", CONFIGS)
def test_effective_matrices_compute_what_compressed_tensors_does(tmp_path, config, tied):
    library = pytest.importorskip("compressed_tensors.transform")
    model = small_model()
    before = {name.replace(".0.", ".*.").replace(".1.", ".*.") for name in model.state_dict()}
    library.apply_transform_config(model, library.TransformConfig(config_groups=CONFIGS[config]))
    tensors = {name: tensor.detach().clone() for name, tensor in model.named_parameters(remove_duplicate=tied)}
    checkpoint, weights = opened(tmp_path, CONFIGS[config], tensors)
    assert (set(weights), checkpoint.quantization.unexplained) == (before, ())
    assert pickle.loads(pickle.dumps(weights)) == weights
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            folded, expert = name.replace(".0.", ".*.").replace(".1.", ".*."), int(".1." in name)
            raw = checkpoint.read_weight(weights[f"{folded}.weight"], expert if "*" in folded else None)
            x, bias = torch.randn(5, module.in_features), effective_bias(raw, module.bias.detach().numpy())
            assert_close(torch.from_numpy(x.numpy() @ effective(raw).T + bias), module(x), atol=1e-4, rtol=1e-4)
            assert_close(effective(raw, 3, 13), effective(raw)[3:13], atol=1e-5, rtol=1e-5)
            assert np.array_equal(dequantized(raw), module.weight.detach().numpy())


UP = {"mlp.up.weight": ("F32", (8, 4))}
WITH_MATRIX = UP | {"mlp.up.v_input.weight": ("F32", (4, 4))}


@pytest.mark.parametrize(
    ("declared", "tensors", "reason"),
    [
        (group("hadamard", "input"), UP, "no weight of shape"),
        (group("hadamard", "input", randomize=True), WITH_MATRIX, "no perm of shape"),
        (group("hadamard", "input", head_dim=3), WITH_MATRIX, "do not divide"),
        (group("butterfly", "input"), WITH_MATRIX, "butterfly"),
        (group("hadamard", "input", targets="mlp.other"), WITH_MATRIX, "no declared transform"),
        (group("hadamard", "input", targets="re:("), WITH_MATRIX, "invalid"),
        (group("hadamard", "input", targets="re:(a{9999}){9999}"), WITH_MATRIX, "too costly"),
        (group("hadamard", "input", head_dim="4"), WITH_MATRIX, "invalid"),
        (group("hadamard", "input"), {"mlp.gate.weight": ("F32", (8, 4))} | WITH_MATRIX, "its class"),
    ],
)
def test_a_transform_that_cannot_be_applied_is_named(tmp_path, declared, tensors, reason):
    checkpoint, weights = opened(tmp_path, {"v": declared}, tensors)
    weight = weights[next(iter(tensors))]
    assert weight.fault is None
    assert all("transform_config" in key for key in checkpoint.quantization.unexplained or [""])
    with pytest.raises(InspectError, match=reason):
        effective(checkpoint.read_weight(weight))


@pytest.mark.parametrize("target", ["LlamaMLP", "re:mlp", "re:nothing"])
def test_a_transform_of_something_other_than_a_matrix_is_unexplained(tmp_path, target):
    checkpoint, _ = opened(tmp_path, {"v": group("hadamard", "input", targets=target)}, UP)
    assert checkpoint.quantization.unexplained == ("quantization_config.transform_config.config_groups.v",)


def test_a_pattern_that_backtracks_is_cut_short(tmp_path):
    declared = group("hadamard", "input", targets=r"re:(a|aa)+\1$")
    _, weights = opened(tmp_path, {"v": declared}, {"a" * 90 + "b.weight": ("F32", (8, 4))})
    assert all("too costly" in weight.unexplained for weight in weights.values())


@pytest.mark.parametrize(
    ("scheme", "name", "factor"),
    [
        (LAYOUTS["awq"][2], "mlp.act.scales", torch.reciprocal),
        (LAYOUTS["awq"][2], "mlp.gelu_impl.scales", torch.reciprocal),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "mlp.dense_4h_to_h.pre_quant_scale", torch.clone),
    ],
)
def test_scales_of_the_inputs(tmp_path, scheme, name, factor):
    matrix, scales = torch.randn(4, 8), torch.rand(8) + 0.5
    tensors = {"h.0.mlp.dense_4h_to_h.weight": matrix, f"h.0.{name}": scales}
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, {"quantization_config": scheme}, tensors))
    (weight,) = checkpoint.weights
    assert_close(torch.from_numpy(effective(checkpoint.read_weight(weight))), matrix * factor(scales))


def test_gptqmodels_rotation_is_refused_for_the_down_projection(tmp_path):
    tensors = {f"layers.0.mlp.{role}_proj.weight": ("F32", (8, 8)) for role in ("up", "down")}
    folder = write_checkpoint(tmp_path, {}, tensors)
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "rotation": "hadamard"}))
    checkpoint = open_checkpoint(folder)
    assert checkpoint.quantization.unexplained == ("rotation",)
    (down,) = [weight for weight in checkpoint.weights if weight.unexplained]
    with pytest.raises(InspectError, match=r"down_proj.*online Hadamard"):
        effective(checkpoint.read_weight(down))
