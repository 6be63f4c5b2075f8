"""Small real models of diffusers and timm. The expected forms were read in their source, not taken from the census."""

import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file

from ffn_inspect import check_model, count_params, diff_models, inspect_model, verify_model
from ffn_inspect.detect.catalog.libraries import library_row
from fixtures.libraries import config_of, import_timm

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
FLUX = HEADS | {"num_single_layers": 2, "joint_attention_dim": 32}
UNET = {
    "block_out_channels": [32, 64],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 1,
    "cross_attention_dim": 32,
}
SANA = HEADS | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 16, "cross_attention_dim": 32}
VIT = {"embed_dim": 48, "depth": 2, "num_heads": 2, "img_size": 32, "num_classes": 3}
CONVNEXT = {"dims": [16, 32, 32, 32], "depths": [1, 1, 1, 1], "num_classes": 3}

MODELS = [
    ("diffusers", "UNet2DConditionModel", UNET | {"act_fn": "silu"}, {("geglu:gelu", "up_first")}),
    ("diffusers", "FluxTransformer2DModel", FLUX, {("plain:gelu_tanh", None)}),
    ("diffusers", "Flux2Transformer2DModel", FLUX, {("swiglu", "gate_first")}),
    (
        "diffusers",
        "HunyuanVideoTransformer3DModel",
        HEADS | {"num_single_layers": 1, "num_refiner_layers": 1, "text_embed_dim": 16},
        {("plain:gelu_tanh", None), ("plain:silu", None)},
    ),
    ("diffusers", "SanaTransformer2DModel", SANA, {("swiglu", "up_first")}),
    ("diffusers", "DiTTransformer2DModel", HEADS | {"activation_fn": "swiglu"}, {("swiglu", "up_first")}),
    ("timm", "vit_tiny_patch16_224", VIT, {("plain:gelu", None)}),
    ("timm", "vit_tiny_patch16_224", VIT | {"act_layer": "gelu_tanh"}, {("plain:gelu_tanh", None)}),
    ("timm", "vit_base_patch32_clip_quickgelu_224", VIT, {("plain:quick_gelu", None)}),
    ("timm", "vit_base_patch16_xp_224", VIT, {("plain:gelu", None)}),
    ("timm", "vit_base_patch16_siglip_224", VIT, {("plain:gelu", None)}),
    ("timm", "eva02_tiny_patch14_224", VIT, {("swiglu", "gate_first")}),
    ("timm", "eva02_base_patch14_224", VIT, {("swiglu", None)}),
    ("timm", "convnextv2_atto", CONVNEXT, {("plain:gelu", None)}),
    ("timm", "levit_128s", {"depth": [1, 1, 1]}, {("plain:hardswish", None)}),
]


def imported(library):
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    return import_timm() if library == "timm" else pytest.importorskip(library)


def save(library, name, arguments, folder):
    package = imported(library)
    torch.manual_seed(0)
    model = package.create_model(name, **arguments) if library == "timm" else getattr(package, name)(**arguments)
    for key, tensor in model.state_dict().items():  # some start as zeros or ones, which would hide a step
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if key.endswith("_var") else torch.randn_like(tensor) / 4)
    if library == "diffusers":
        model.save_pretrained(folder)
    else:
        save_file(model.state_dict(), folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config_of(library, name, arguments)))
    return model


@pytest.mark.parametrize(("library", "name", "arguments", "forms"), MODELS, ids=[model[1] for model in MODELS])
def test_a_model_is_described_counted_and_verified(tmp_path, library, name, arguments, forms):
    model = save(library, name, arguments, tmp_path)
    inspection = inspect_model(tmp_path)
    assert {(ffn.form.spec, ffn.fused) for ffn in inspection.ffns} == forms
    assert {ffn.basis for ffn in inspection.ffns} == {"catalog"}
    assert inspection.unrecognised == ()
    assert count_params(tmp_path).total == sum(parameter.numel() for parameter in model.parameters())
    assert [finding for finding in check_model(tmp_path, weights=True).findings if finding.severity != "note"] == []
    verification = verify_model(tmp_path, device="cpu")
    assert (verification.status, verification.reference.split()[0]) == ("verified", library)


def test_the_swiglu_that_act_fn_suggests_is_refuted(tmp_path):
    save("diffusers", "UNet2DConditionModel", UNET, tmp_path)
    verification = verify_model(tmp_path, claim="swiglu", device="cpu")
    assert {(block.status, block.fits) for block in verification.blocks} == {("mismatch", "geglu:gelu")}


def test_an_activation_that_was_not_measured_is_unknown_until_it_is_verified(tmp_path):
    save("timm", "vit_tiny_patch16_224", VIT | {"act_layer": "mish"}, tmp_path)
    assert [ffn.basis for ffn in inspect_model(tmp_path).ffns] == ["unknown"]
    assert [(block.form, block.origin) for block in verify_model(tmp_path).blocks] == [("plain:mish", "identified")]


def test_a_config_cannot_make_timm_load_anything(tmp_path):
    save("timm", "vit_tiny_patch16_224", VIT, tmp_path)
    loading = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(tmp_path / "absent.pt")}}
    (tmp_path / "config.json").write_text(json.dumps(config_of("timm", "vit_tiny_patch16_224", VIT | loading)))
    assert verify_model(tmp_path, device="cpu").status == "verified"


@pytest.mark.parametrize(("column", "is_the_ffns"), [(31, False), (32, True)])
def test_diff_compares_only_the_ffns_columns_of_a_shared_matrix(tmp_path, column, is_the_ffns):
    for side in "ab":
        save("diffusers", "FluxTransformer2DModel", FLUX, tmp_path / side)
    file = tmp_path / "b" / "diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["single_transformer_blocks.1.proj_out.weight"][:, column] += 1
    save_file(tensors, file)
    assert (diff_models(tmp_path / "a", tmp_path / "b").status == "same") != is_the_ffns


@pytest.mark.parametrize(
    ("library", "name"), [("diffusers", "Flux2Transformer2DModel"), ("timm", "convnextv2_atto"), ("timm", "pvt_v2_b0")]
)
def test_the_catalog_has_what_the_census_sees(library, name):
    imported(library)
    from tools.census.libraries.rows import usual_row

    assert usual_row(library, name).sites == library_row(library, name).sites
