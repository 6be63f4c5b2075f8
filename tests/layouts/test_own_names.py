"""torchao, optimum-quanto, HQQ and ModelOpt's stacks: any run of rows, and what is broken or not read."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ffn_inspect import check_model, count_params, diff_models
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.layouts.values import dequantized
from fixtures.written import Written, names

ALL = [*names("hqq-*"), *names("quanto-*"), *names("torchao-*"), *names("modelopt-gpt_oss-*")]
DOWN = "model.layers.0.mlp.down_proj"


def edited(name, folder, edit):
    source = Written(name).folder
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    edit(config, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def down_of(folder):
    return next(weight for weight in open_checkpoint(folder).weights if weight.name == f"{DOWN}.weight")


@pytest.mark.parametrize("name", ALL)
def test_any_run_of_rows_is_that_part_of_the_whole(name):
    checkpoint, generator = open_checkpoint(Written(name).folder), random.Random(0)
    for weight in (weight for weight in checkpoint.weights if weight.layout):
        raw = checkpoint.read_weight(weight)
        whole = dequantized(raw).reshape(-1, weight.shape[-1])
        for _ in range(5):
            start, stop = sorted(generator.sample(range(len(whole) + 1), 2))
            assert np.array_equal(dequantized(raw, start, stop), whole[start:stop])


@pytest.mark.parametrize(
    ("name", "suffix"),
    [("hqq-4bit", "zero"), ("hqq-3bit", "scale"), ("quanto-int4", "weight._shift"), ("torchao-fp8", "_weight_scale")],
)
def test_a_lost_companion_fails_check(name, suffix, tmp_path):
    folder = edited(name, tmp_path, lambda config, tensors: tensors.pop(f"{DOWN}.{suffix}"))
    assert "FFN401" in {finding.code for finding in check_model(folder).findings}


@pytest.mark.parametrize(("name", "suffix"), [("hqq-4bit", "W_q"), ("quanto-int4", "weight._data._data")])
def test_planes_in_the_other_order_differ_from_the_source(name, suffix, tmp_path):
    def exchange_nibbles(config, tensors):
        codes = tensors[f"{DOWN}.{suffix}"]
        tensors[f"{DOWN}.{suffix}"] = codes << 4 | codes >> 4

    assert diff_models(Written(name).source.folder, edited(name, tmp_path, exchange_nibbles)).status == "different"


@pytest.mark.parametrize(
    ("name", "suffix", "packing"),
    [
        ("hqq-4bit", "scale_q", "HQQ"),
        ("quanto-int8", "weight._rotation", "optimum-quanto"),
        ("torchao-fp8", "_weight_per_tensor_scale", "torchao (Float8WeightOnlyConfig)"),
    ],
)
def test_a_strange_tensor_makes_the_packing_unread(name, suffix, packing, tmp_path):
    folder = edited(name, tmp_path, lambda config, tensors: tensors.update({f"{DOWN}.{suffix}": torch.ones(1)}))
    assert down_of(folder).packing == packing


def test_bytes_under_another_torchao_config_are_not_taken_for_int8(tmp_path):
    def rename(config, tensors):
        config["quantization_config"]["quant_type"]["default"]["_type"] = "Int4WeightOnlyConfig"

    assert down_of(edited("torchao-int8", tmp_path, rename)).packing == "torchao (Int4WeightOnlyConfig)"


def test_quantos_shape_is_not_guessed_without_a_norm(tmp_path):
    def drop_norms(config, tensors):
        for name in [name for name in tensors if "norm" in name]:
            del tensors[name]

    assert down_of(edited("quanto-int4", tmp_path, drop_norms)).packing == "optimum-quanto"


def test_the_ffns_have_their_own_bits_per_weight():
    report = count_params(Written("mlx-4bit").folder)
    assert report.ffn_bits_per_weight == 4 + 2 * 16 / 32  # a scale and an offset of 16 bits for each 32 values
    assert report.bits_per_weight > report.ffn_bits_per_weight


@pytest.mark.parametrize(
    ("module", "is_read"),
    [
        ("model.layers.0.mlp.shared_expert_gate", True),
        ("model.layers.0.attn.Wqkv", True),
        ("lm_head", True),
        ("visual.blocks.0.mlp.up_proj", False),
    ],
)
def test_quantos_shape_comes_from_a_norm_of_the_same_tower(module, is_read, tmp_path):
    up = "model.layers.0.mlp.up_proj"

    def copy_up(config, tensors):
        tensors.pop(f"{module}.weight", None)
        tensors |= {name.replace(up, module): tensor.clone() for name, tensor in tensors.items() if up in name}

    weights = {weight.name: weight for weight in open_checkpoint(edited("quanto-int4", tmp_path, copy_up)).weights}
    assert (weights[f"{module}.weight"].shape == weights[f"{up}.weight"].shape) == is_read


def test_hqq_codes_that_do_not_fill_their_planes_fail_check(tmp_path):
    def drop_a_group(config, tensors):
        groups, size = len(tensors[f"{DOWN}.scale"]) - 1, tensors[f"{DOWN}.W_q"].shape[1]
        tensors[f"{DOWN}.shape"] = torch.tensor([groups, size])
        for role in ("scale", "zero"):
            tensors[f"{DOWN}.{role}"] = tensors[f"{DOWN}.{role}"][:groups]

    assert down_of(edited("hqq-4bit", tmp_path, drop_a_group)).fault == "has a shape that does not fit its codes"
