"""`diff` on what real quantizers wrote, and on what it cannot explain."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import diff_models, verify_model
from fixtures.written import UNREAD, Written, names

MAGNIFIED = "llmcompressor-quip-random-matrix-biased-w4a16"
TRANSFORMED = [
    "llmcompressor-quip-biased-unquantized",
    "llmcompressor-quip-hadamard-w4a16",
    "llmcompressor-quip-random-hadamard-block-w4a16",
]


def contents(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@pytest.mark.parametrize("name", sorted({*names()} - {*UNREAD, MAGNIFIED}))
def test_a_sound_quantization_is_the_same_as_its_source(name):
    written = Written(name)
    assert diff_models(written.source.folder, written.folder).status == "same"


@pytest.mark.parametrize("name", TRANSFORMED)
def test_rotated_weights_without_their_transforms_are_another_function(name, diff):
    written = Written(name)
    config, tensors = contents(written.folder)
    del config["quantization_config"]["transform_config"]
    kept = {name: tensor for name, tensor in tensors.items() if "_input." not in name and "_output." not in name}
    assert diff(written.source.folder, (config, kept)).code == 1


def test_a_transform_dropped_after_a_rotation_of_the_stream_is_named(diff):
    written = Written("llmcompressor-spinquant-r4-w4a16")
    config, tensors = contents(written.folder)
    del config["quantization_config"]["transform_config"]
    report = diff(written.source.folder, (config, {n: t for n, t in tensors.items() if "_input." not in n}))
    assert (report.found, "the config lacks a transform" in report.text) == ({(0, "down", "rotated")}, True)


def test_a_transform_that_magnifies_the_rounding_is_a_fault(diff):
    written = Written(MAGNIFIED)
    found, expected = written.expected()["output"], written.source.expected()["output"]
    assert np.linalg.norm(found - expected) > np.linalg.norm(expected)
    assert "magnify the rounding" in diff(written.source.folder, written.folder).text


@pytest.mark.parametrize("name", ["llmcompressor-awq", "llmcompressor-smoothquant-w8a8"])
def test_norms_put_back_after_smoothing(name, diff):
    written = Written(name)
    (config, tensors), source = contents(written.folder), contents(written.source.folder)[1]
    report = diff(written.source.folder, (config, tensors | {n: t for n, t in source.items() if "norm" in n}))
    assert (report.code, "its columns are scaled" in report.text) == (1, True)


@pytest.mark.parametrize("factor", [0, -1, 0.5, 2])
@pytest.mark.parametrize("role", ["gate", "up", "down"])
@pytest.mark.parametrize("name", ["llmcompressor-awq", "llmcompressor-gptq-actorder", "llmcompressor-fp8-dynamic"])
def test_a_corrupt_scale_in_one_row(name, role, factor, save):
    written = Written(name)
    config, tensors = contents(written.folder)
    tensors[f"model.layers.0.mlp.{role}_proj.weight_scale"][7] *= factor
    findings = [c for c in diff_models(written.source.folder, save(config, tensors)).changes if not c.is_same]
    assert any(c.part == role and ("row 7" in c.detail or "channel 7" in c.detail) for c in findings)


@pytest.mark.parametrize("name", ["llmcompressor-fp8-static", "modelopt-fp8"])
def test_activation_scales_divided_by_448(name, diff):
    written = Written(name)
    config, tensors = contents(written.folder)
    broken = config, tensors | {n: t / 448 for n, t in tensors.items() if n.endswith("input_scale")}
    for source, cause in ((written.source.folder, "far too small"), (written.folder, "of the range of A's")):
        report = diff(source, broken)
        assert report.found == {(0, f"{role}_input_scale", "changed") for role in ("gate", "up", "down")}
        assert cause in report.text


def test_equal_matrices_under_other_activation_scales_differ(diff):
    folder = Written("autoawq-gpt_neox").folder
    config, tensors = contents(folder)
    name = next(name for name in tensors if name.endswith("layers.0.mlp.act.scales"))
    assert diff(folder, folder).code == 0
    assert diff(folder, (config, tensors | {name: tensors[name] * 2})).found == {(0, "down", "changed")}


def test_activation_scales_are_folded_into_down(diff):
    """AWQ multiplies the columns of down by them, so only with them is it close to its source's."""
    written = Written("autoawq-gpt_neox")
    config, tensors = contents(written.folder)
    ones = {name: torch.ones_like(tensor) for name, tensor in tensors.items() if name.endswith("act.scales")}

    def error_of_down(model):
        return max(
            change["error"] for change in diff(written.source.folder, model)["changes"] if change["part"] == "down"
        )

    assert error_of_down(written.folder) < 0.15 < error_of_down((config, tensors | ones))


@pytest.mark.parametrize(("name", "packing"), UNREAD.items())
def test_an_unknown_packing_is_named_and_is_no_difference(name, packing, diff):
    written = Written(name)
    for report in (diff(written.source.folder, written.folder), diff(written.folder, written.folder)):
        assert (report.code, report.findings) == (2, [])
        assert packing in report.text


def test_an_unknown_key_of_the_scheme_leaves_equal_bytes_unconfirmed(diff):
    config, tensors = contents(Written("llmcompressor-w4a16").folder)
    config["quantization_config"]["online_rotation"] = "hadamard"
    report = diff((config, tensors), (config, tensors))
    assert (report.code, report.findings) == (2, [])
    assert "online_rotation" in report.text


@pytest.mark.parametrize(
    ("model_type", "value", "code"), [("llama", 0, 0), ("llama", 1, 2), ("new", 0, 0), ("new", 1, 1)]
)
def test_biases_that_gptq_added_count_only_if_they_are_not_zero(diff, model_type, value, code):
    written = Written("gptqmodel-symmetric")
    (source_config, source), (config, tensors) = contents(written.source.folder), contents(written.folder)
    biases = {
        name.replace("qweight", "bias"): np.full(tensor.shape[1], value, np.float16)
        for name, tensor in tensors.items()
        if name.endswith("qweight")
    }
    renamed = {"model_type": model_type}
    assert diff((source_config | renamed, source), (config | renamed, tensors | biases)).code == code


NF4 = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}}


def in_nf4(name, values):
    packed, state = pytest.importorskip("bitsandbytes").functional.quantize_4bit(values.contiguous(), quant_type="nf4")
    return {name: packed} | {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}


def test_square_conv1d_matrices_that_bitsandbytes_stored_as_linear(load, save):
    config, tensors = load("gpt2", n_embd=64, n_inner=64)
    quantized = dict(tensors)
    for name in tensors:
        if ".mlp." in name and name.endswith(".weight"):
            assert tensors[name].shape == (64, 64)
            quantized |= in_nf4(name, tensors[name].T)
    folder = save(config | NF4, quantized)
    assert diff_models(save(config, tensors), folder).status == "same"
    assert verify_model(folder).status == "verified"


def test_a_gate_of_one_row_in_nf4_is_the_same_as_its_source(load, save):
    config, tensors = load("qwen2_moe")
    name = "model.layers.0.mlp.shared_expert_gate.weight"
    gate = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0)).clamp(-2, 2)
    gate[0, :2] = torch.tensor([3.0, -2.55])  # the second lies midway between NF4's two lowest values
    source, quantized = save(config, tensors | {name: gate}), save(config | NF4, tensors | in_nf4(name, gate))
    assert diff_models(source, quantized).status == "same"
