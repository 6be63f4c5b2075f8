"""The same rules through every layout, and the faults that only quantized values can have."""

import json
import re
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import check_model, inspect_model
from ffn_inspect.trained.sampling import Sampler
from fixtures import trained
from fixtures.checkpoints import write_checkpoint
from fixtures.quantized import LAYOUTS, quantize_checkpoint
from fixtures.written import FOLDER

LAYERS = trained.dense_layers(2)
DENSE_LAYOUTS = [layout for layout in LAYOUTS if layout != "mxfp4_gpt_oss"]
WRITTEN = sorted(folder.name for folder in FOLDER.iterdir() if (folder / "config.json").exists())
SCALES = r"(weight_scale|scale_inv|\.scales|absmax|SCB)$"


def quantized(folder, layout, layers=LAYERS):
    quantize_checkpoint(trained.write_dense(folder / "source", layers), folder / layout, layout)
    return folder / layout


def changed(source, folder, pattern, change):
    tensors = load_file(source / "model.safetensors")
    tensors |= {name: change(tensor.clone()) for name, tensor in tensors.items() if re.search(pattern, name)}
    return write_checkpoint(folder / "changed", json.loads((source / "config.json").read_text()), tensors)


def found(folder):
    return [(each.name, each.found) for each in check_model(folder, weights=True, select="FFN52").findings]


def on_floats(change):
    return lambda tensor: change(tensor.float()).to(tensor.dtype)


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
def test_a_swap_shows_through_every_layout_and_only_where_it_is(tmp_path, layout):
    result = check_model(
        quantized(tmp_path, layout, [LAYERS[0], trained.swapped(LAYERS[1])]), weights=True, select="FFN52"
    )
    assert [(each.name, each.message.split(":")[0]) for each in result.findings] == [
        ("swapped-gate", "model.layers.1.mlp")
    ]
    assert result.skipped == ()


@pytest.mark.parametrize("name", WRITTEN)
def test_what_real_quantizers_wrote_raises_nothing_and_is_sampled_right(name):
    assert found(FOLDER / name) == []
    inspection = inspect_model(FOLDER / name)
    for ffn in [ffn for ffn in inspection.layer_ffns if ffn.is_stored and not ffn.unexplained][:1]:
        expert = 1 if ffn.experts else None
        sampler = Sampler(ffn.matrices(inspection.checkpoint, expert))
        first = np.arange(9, 27), np.arange(5, 21)
        last = np.arange(sampler.width)[-18:-2], np.arange(sampler.hidden)[-13:-1]
        for role, (channels, dimensions) in product(sampler.matrices, (first, last)):
            whole = ffn.matrices(inspection.checkpoint, expert)[role].values()
            expected = (whole.T if role == "down" else whole)[channels][:, dimensions]
            np.testing.assert_allclose(sampler.vectors(role, channels, dimensions), expected, atol=1e-5)


@pytest.mark.parametrize("layout", ["gptq", "awq", "packed_ct", "mlx", "mxfp4_ct", "nvfp4_modelopt", "bnb_nf4"])
def test_exchanged_nibbles_are_named(tmp_path, layout):
    def exchanged(tensor):
        codes = tensor.contiguous().view(torch.uint8)
        return (codes << 4 | codes >> 4).view(tensor.dtype)

    folder = changed(quantized(tmp_path, layout), tmp_path, r"(weight|weight_packed)$", exchanged)
    assert found(folder) == [("misordered-codes", "in gate, up and down, the two codes of each byte are exchanged")]


@pytest.mark.parametrize(("step", "word"), [(1, "high"), (-1, "low")])
@pytest.mark.parametrize("name", ["gptqmodel-symmetric", "autoround-gptq", "autoawq-gemm"])
def test_zero_points_that_are_off_by_one_are_named(tmp_path, name, step, word):
    folder = changed(FOLDER / name, tmp_path, r"mlp.*qzeros", lambda words: words + step * 0x11111111)
    ((rule, cause),) = found(folder)
    assert rule == "shifted-zero-points"
    assert cause.startswith(f"zero points are one too {word}")


@pytest.mark.parametrize("layout", ["fp8_channel", "fp8_block", "int8_ct", "gptq", "nvfp4_ct", "bnb_int8", "mlx"])
def test_negative_scales_are_named(tmp_path, layout):
    folder = changed(quantized(tmp_path, layout), tmp_path, rf"\.1\..*{SCALES}", on_floats(torch.neg))
    assert found(folder) == [
        ("wrong-scales", "scales have the wrong sign" if layout == "mlx" else "scales are negative")
    ]


@pytest.mark.parametrize(("layout", "scales"), [("fp8_block", SCALES), ("awq", SCALES), ("nvfp4_ct", "global_scale")])
def test_inverted_scales_are_named(tmp_path, layout, scales):
    ((rule, cause),) = found(changed(quantized(tmp_path, layout), tmp_path, scales, torch.reciprocal))
    assert rule == "wrong-scales"
    assert cause.endswith("scales are inverted")


@pytest.mark.parametrize("layout", ["fp8_channel", "packed_ct", "nvfp4_ct", "mxfp4_ct"])
def test_a_zero_scale_is_a_fault_only_in_a_live_channel(tmp_path, layout):
    erase = on_floats(lambda scales: scales.index_fill(0, torch.tensor(5), 0))
    live = changed(quantized(tmp_path, layout), tmp_path, "up_proj.weight_scale", erase)
    assert found(live) == [("wrong-scales", "the scale of a live channel is zero")]
    layers = [ffn | {"down": ffn["down"] * (np.arange(trained.WIDTH) != 5)} for ffn in LAYERS]
    assert found(changed(quantized(tmp_path, layout, layers), tmp_path, "up_proj.weight_scale", erase)) == []


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("llmcompressor-fp8-static", lambda scale: scale / 448, "input scales are far too small"),
        ("llmcompressor-nvfp4", torch.reciprocal, "input scales are inverted"),
    ],
)
def test_input_scales_that_cannot_suit_the_norm_are_named(tmp_path, name, change, cause):
    assert found(changed(FOLDER / name, tmp_path, r"mlp.*input_\w*scale", change)) == [("wrong-scales", cause)]
