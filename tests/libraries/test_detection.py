"""diffusers and timm from headers alone, with the names and shapes of published checkpoints. Neither is imported."""

import json

import pytest

from ffn_inspect import check_model, count_params, inspect_model
from fixtures.checkpoints import write_checkpoint


def linear(name, outputs, inputs, *kernel):
    return {f"{name}.weight": ("BF16", (outputs, inputs, *kernel)), f"{name}.bias": ("BF16", (outputs,))}


SD_FF = "mid_block.attentions.0.transformer_blocks.0.ff"
SD = linear(f"{SD_FF}.net.0.proj", 10240, 1280) | linear(f"{SD_FF}.net.2", 1280, 5120)
UNET = {"_class_name": "UNet2DConditionModel", "act_fn": "silu"}
SINGLE = "single_transformer_blocks.0"
FLUX = linear(f"{SINGLE}.proj_mlp", 12288, 3072) | linear(f"{SINGLE}.proj_out", 3072, 15360)
VIT = linear("blocks.0.mlp.fc1", 3072, 768) | linear("blocks.0.mlp.fc2", 768, 3072)


def timm(architecture, **model_args):
    return {"architecture": architecture, "pretrained_cfg": {}, "model_args": model_args}


def described(folder, config, tensors):
    return [(ffn.form.spec, ffn.basis) for ffn in inspect_model(write_checkpoint(folder, config, tensors)).ffns]


@pytest.mark.parametrize(
    ("config", "tensors", "expected"),
    [
        (UNET, SD, ("geglu:gelu", "catalog")),
        (UNET | {"auto_map": {"AutoModel": "own.UNet"}}, SD, ("geglu:gelu", "inferred")),
        (UNET | {"_class_name": "UnheardOfUNet"}, SD, ("unknown", "unknown")),
        (timm("vit_base_patch16_224.augreg_in21k"), VIT, ("plain:gelu", "catalog")),
        (timm("vit_base_patch16_224", act_layer="gelu_tanh", img_size=384), VIT, ("plain:gelu_tanh", "catalog")),
        (timm("vit_base_patch16_224", act_layer="mish"), VIT, ("unknown", "unknown")),
        (timm("vit_base_patch16_224", unheard_of=1), VIT, ("plain:gelu", "inferred")),
        (timm("vit_base_patch16_224", act_layer=[{}]), VIT, ("unknown", "unknown")),
        (timm("unheard_of"), VIT, ("unknown", "unknown")),
    ],
)
def test_only_what_was_measured_has_the_basis_catalog(tmp_path, config, tensors, expected):
    assert described(tmp_path, config, tensors) == [expected]


def test_a_config_alone_gives_the_form_and_no_sizes(tmp_path):
    ffns = inspect_model(write_checkpoint(tmp_path, UNET, {})).ffns
    assert {(ffn.form.spec, ffn.fused, ffn.intermediate_size) for ffn in ffns} == {("geglu:gelu", "up_first", None)}


def test_a_shared_matrix_is_divided_between_the_ffn_and_attention(tmp_path):
    report = count_params(write_checkpoint(tmp_path, {"_class_name": "FluxTransformer2DModel"}, FLUX))
    assert [(ffn.hidden_size, ffn.intermediate_size) for ffn in report.inspection.ffns] == [(3072, 12288)]
    assert report.parts == {"attention": 3072 * 3072, "dense": 2 * 3072 * 12288 + 12288 + 3072}
    assert report.layers[0].parts == report.parts
    assert report.ffn_flops == 2 * 2 * 3072 * 12288


def test_such_a_block_of_an_unknown_class_is_unrecognised_and_no_error(tmp_path):
    write_checkpoint(tmp_path, {"_class_name": "UnheardOfTransformer"}, FLUX)
    assert [weight.name for weight in inspect_model(tmp_path).unrecognised] == [f"{SINGLE}.proj_mlp.weight"]
    assert [finding for finding in check_model(tmp_path).findings if finding.severity == "error"] == []


def test_a_missing_matrix_is_an_error(tmp_path, cli):
    outcome = cli("check", write_checkpoint(tmp_path, UNET, linear(f"{SD_FF}.net.0.proj", 10240, 1280)))
    assert outcome.code == 1
    assert "FFN211" in outcome.out


def test_a_tensor_that_the_census_did_not_see_is_unexplained(tmp_path):
    assert described(tmp_path, UNET, SD | {f"{SD_FF}.net.1.scale": ("F32", (5120,))}) == [("geglu:gelu", "inferred")]


@pytest.mark.parametrize("command", ["show", "params"])
def test_a_pipeline_stands_for_its_components(tmp_path, cli, command):
    components = {"unet": ["diffusers", "UNet2DConditionModel"], "vae": ["diffusers", "AutoencoderKL"]}
    (tmp_path / "model_index.json").write_text(json.dumps(components | {"safety_checker": [None, None]}))
    write_checkpoint(tmp_path / "unet", UNET, SD)
    write_checkpoint(tmp_path / "unet_old", UNET, SD)
    write_checkpoint(tmp_path / "vae", {"_class_name": "AutoencoderKL"}, linear("encoder.conv_in", 128, 3, 3, 3))
    outcome = cli(command, tmp_path, "--json")
    assert outcome.code == 0
    assert [json.loads(line)["model"] for line in outcome.out.splitlines()] == [f"{tmp_path}/{c}" for c in components]
    (tmp_path / "unet" / "config.json").write_text("{")
    outcome = cli(command, tmp_path, "--json")
    assert (outcome.code, outcome.json["model"]) == (2, f"{tmp_path}/vae")
