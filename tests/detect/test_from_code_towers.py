"""Towers whose config or code the model's folder does not hold. Their neighbour's `hidden_act` is not theirs."""

import pytest
import torch
from safetensors.torch import save_file

from ffn_inspect import check_model, inspect_model
from fixtures.own_source import FOLLOWED, build, source, write

TOP = """
import eyes, open_clip
from funasr.models.sanm.encoder import SANMEncoder
from transformers import AutoModel, ViTConfig, ViTModel
"""
OF_CLIP = "encoder.layers.{}.mlp.fc1", "encoder.layers.{}.mlp.fc2"
OF_BERT = "encoder.layer.{}.intermediate.dense", "encoder.layer.{}.output.dense"
OF_OPEN_CLIP = "transformer.resblocks.{}.mlp.c_fc", "transformer.resblocks.{}.mlp.c_proj"
OF_CONVNEXT = "trunk.stages.0.blocks.{}.mlp.fc1", "trunk.stages.0.blocks.{}.mlp.fc2"
OF_FUNASR = "encoders.{}.feed_forward.w_1", "encoders.{}.feed_forward.w_2"


def with_a_tower(folder, expression, names, before=""):
    tensors = build(folder, source(*FOLLOWED["glu"])).state_dict()
    text = f"{source(*FOLLOWED['glu'], TOP)}        {before}\n        self.vision_tower = {expression}"
    write(folder, text, hidden_act="silu")
    for layer in range(2):
        for name, shape in zip(names, ((20, 12), (12, 20)), strict=True):
            tensors[f"vision_tower.{name.format(layer)}.weight"] = torch.randn(shape)
            tensors[f"vision_tower.{name.format(layer)}.bias"] = torch.randn(shape[0])
    save_file(tensors, folder / "model.safetensors")
    return folder


def answers(folder):
    ffns = inspect_model(folder).layer_ffns
    return [(ffn.basis, ffn.form.activation) for ffn in ffns if ffn.path.startswith("vision_tower.")]


@pytest.mark.parametrize(
    ("expression", "names", "activation"),
    [
        ("AutoModel.from_pretrained('org/siglip-base').vision_model", OF_CLIP, "gelu_tanh"),
        ("AutoModel.from_pretrained('org/clip-vit-base').vision_model", OF_CLIP, "quick_gelu"),
        ("AutoModel.from_pretrained('laion/CLIP-ViT-H-14').vision_model", OF_CLIP, "gelu"),
        ("ViTModel(ViTConfig(hidden_act='relu', num_hidden_layers=2))", OF_BERT, "relu"),
        ("open_clip.create_model('ViT-B-32').visual", OF_OPEN_CLIP, "gelu"),
        ("open_clip.create_model('ViT-B-32-quickgelu').visual", OF_OPEN_CLIP, "quick_gelu"),
        ("open_clip.create_model_and_transforms('convnext_base')[0].visual", OF_CONVNEXT, "gelu"),
    ],
)
def test_a_tower_has_its_usual_activation_as_a_guess(tmp_path, expression, names, activation):
    assert answers(with_a_tower(tmp_path, expression, names)) == [("inferred", activation)] * 2
    assert not check_model(tmp_path).findings


@pytest.mark.parametrize(
    ("expression", "names"),
    [
        ("AutoModel.from_pretrained('org/tower').vision_model", OF_CLIP),
        ("AutoModel.from_pretrained('org/siglip-base', hidden_act='relu')", OF_CLIP),
        ("open_clip.create_model('ViT-B-32', pretrained='openai').visual", OF_OPEN_CLIP),
        ("open_clip.create_model(eyes.name()).visual", OF_OPEN_CLIP),
        ("eyes.build()", OF_CLIP),
    ],
)
def test_a_tower_of_which_too_little_is_known(tmp_path, expression, names):
    assert answers(with_a_tower(tmp_path, expression, names)) == [("unknown", None)] * 2
    assert not check_model(tmp_path).findings


def test_a_config_that_is_changed_after_it_is_loaded_gives_no_default(tmp_path):
    before = "keys = ViTConfig.from_pretrained('org/vit'); keys.hidden_act = 'relu'"
    assert answers(with_a_tower(tmp_path, "ViTModel(keys)", OF_BERT, before)) == [("unknown", None)] * 2


def test_many_small_modules_from_a_package_do_not_crowd_out_a_tower(tmp_path):
    before = "self.norms = nn.ModuleList([eyes.Norm() for _ in range(40)])"
    with_a_tower(tmp_path, "open_clip.create_model('ViT-B-32').visual", OF_OPEN_CLIP, before)
    assert answers(tmp_path) == [("inferred", "gelu")] * 2


def test_an_installed_package_is_not_read(tmp_path, monkeypatch):
    (tmp_path / "eyes").mkdir()
    (tmp_path / "eyes/__init__.py").write_text(source(*FOLLOWED["spelled out"]))
    monkeypatch.syspath_prepend(tmp_path)
    folder = with_a_tower(tmp_path / "model", "eyes.Model(config)", ("layers.{}.mlp.a", "layers.{}.mlp.b"))
    assert answers(folder) == [("unknown", None)] * 2


def test_funasrs_encoder_is_described(tmp_path):
    with_a_tower(tmp_path, "SANMEncoder(4, output_size=12, linear_units=20, num_blocks=3)", OF_FUNASR)
    assert answers(tmp_path) == [("code", "relu")] * 2


def test_a_resampler_does_not_hide_that_its_tower_is_left_out(tmp_path):
    parts = "self.vision_encoder = eyes.build(); self.vision_tokenizer = nn.ModuleList([Layer(config, 0)]); self.head ="
    write(tmp_path, source(*FOLLOWED["glu"], TOP).replace("self.head =", parts))
    assert "any FFNs of the vision tower are left out" in inspect_model(tmp_path).notes[-1]


def test_no_default_is_taken_if_an_update_sets_the_activation(tmp_path):
    before = "c = ViTConfig.from_pretrained('org/tower'); c.update({'hidden_act': 'relu'})"
    assert answers(with_a_tower(tmp_path, "ViTModel(c)", OF_BERT, before)) == [("unknown", None)] * 2
