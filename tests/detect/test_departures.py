"""Configs and layouts that leave what the census builds, each against what transformers makes of it."""

import pytest
from msgspec.structs import replace
from transformers import DPTForDepthEstimation

from ffn_inspect import inspect_model
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.detect import detect
from ffn_inspect.forms import activation_named
from fixtures.checkpoints import write_checkpoint
from fixtures.tiny import build, parse, tiny_config
from tools.census.trials import DELETED, changed


def ffns_of(folder, config=None, with_tensors=True):
    checkpoint = open_checkpoint(folder)
    weights = checkpoint.weights if with_tensors else ()
    return detect(replace(checkpoint, config=config or checkpoint.config, weights=weights)).ffns


def sizes(ffns):
    return [(ffn.module, ffn.layers, ffn.form, ffn.hidden_size, ffn.intermediate_size, ffn.basis) for ffn in ffns]


@pytest.mark.parametrize("with_tensors", [True, False])
@pytest.mark.parametrize("model_type", ["clip", "xclip", "siglip"])
@pytest.mark.parametrize("old", ["relu", DELETED])
def test_an_old_config_dict_rules_where_transformers_heeds_it(tiny, model_type, old, with_tensors):
    config = tiny_config(model_type, **{"text_config.hidden_act": "mish"})
    config["text_config_dict"] = changed(config["text_config"], {"hidden_act": old})
    [ffn] = [ffn for ffn in ffns_of(tiny(model_type), config, with_tensors) if "text_model" in ffn.stack]
    assert (ffn.form.activation, ffn.basis) == (activation_named(parse(config).text_config.hidden_act), "catalog")


@pytest.mark.parametrize(("model_type", "is_heeded"), [("qwen2_vl", True), ("llava", False)])
def test_flat_keys_are_certain_only_where_transformers_reads_them(tiny, model_type, is_heeded):
    config = changed(tiny_config(model_type), {"text_config": DELETED, "hidden_act": "relu"})
    assert (parse(config).text_config.hidden_act == "relu") == is_heeded
    ffn = ffns_of(tiny(model_type), config)[0]
    assert (ffn.form.name, ffn.basis) == ("reglu", "catalog" if is_heeded else "inferred")


def test_a_missing_tower_is_a_doubt(tiny):
    ffn = ffns_of(tiny("llava"), changed(tiny_config("llava"), {"vision_config": DELETED}))[-1]
    assert ffn.basis == "inferred"
    assert "vision_config is missing" in ffn.doubts[0]


@pytest.mark.parametrize("with_tensors", [True, False])
def test_a_swapped_model_brings_its_own_towers(tmp_path, with_tensors):
    config = tiny_config("colqwen2") | {"vlm_config": tiny_config("qwen2_5_vl")}
    build(config).save_pretrained(tmp_path)
    ffns = ffns_of(tmp_path, config, with_tensors)
    # Qwen2-VL's vision FFN, which the census saw here, is plain.
    assert [(ffn.tower, ffn.form.name) for ffn in ffns] == [("text", "swiglu"), ("vision", "swiglu")]


@pytest.mark.parametrize("name", ["swigluoai", "geglu", "gated-gelu"])
def test_a_name_that_transformers_refuses_is_not_interpreted(tiny, name):
    config = tiny_config("llama") | {"hidden_act": name}
    with pytest.raises(Exception, match=name):
        build(config)
    assert [ffn.basis for ffn in ffns_of(tiny("llama"), config)] == ["unknown"]


@pytest.mark.parametrize(("model_type", "key"), [("ibert", "quant_mode"), ("pvt_v2", "linear_attention")])
def test_a_switch_that_no_form_describes_is_a_doubt(tiny, model_type, key):
    assert {ffn.basis for ffn in ffns_of(tiny(model_type))} == {"catalog"}
    ffn = ffns_of(tiny(model_type), tiny_config(model_type) | {key: True})[0]
    assert ffn.basis == "inferred"
    assert key in ffn.doubts[0]


@pytest.mark.parametrize(("model_type", "overrides"), [("convbert", {"num_groups": 4}), ("squeezebert", {})])
def test_groups_of_channels_are_not_experts(tiny, model_type, overrides):
    config = tiny_config(model_type, **overrides)
    [ffn] = ffns_of(tiny(model_type, **overrides))
    assert (ffn.role, ffn.hidden_size, ffn.intermediate_size) == ("dense", 64, config["intermediate_size"])
    assert "4 groups" in ffn.extras[0]


@pytest.mark.parametrize("model_type", ["mobilebert", "pegasus_x", "timesformer", "perceiver"])
def test_written_rows_of_built_in_types_fit_their_tensors(tiny, model_type):
    stored = ffns_of(tiny(model_type))
    assert {ffn.basis for ffn in stored} == {"catalog"}
    assert sizes(ffns_of(tiny(model_type), with_tensors=False)) == sizes(stored)


@pytest.mark.parametrize("depth", [10, 12])
def test_gemma3n_is_sparse_by_default(tmp_path, depth):
    config = {"model_type": "gemma3n_text", "num_hidden_layers": depth, "num_kv_shared_layers": 0}
    ffns = inspect_model(write_checkpoint(tmp_path, config, {})).ffns
    expected = [layer for layer, share in enumerate(parse(config).activation_sparsity_pattern) if share]
    assert [layer for ffn in ffns if ffn.extras for layer in ffn.layers] == expected


def test_deepseek_v4_keeps_its_mtp_layer_apart(tmp_path):
    config = {"model_type": "deepseek_v4", "num_nextn_predict_layers": 1}
    ffns = inspect_model(write_checkpoint(tmp_path, config, {})).ffns
    assert {(ffn.stack, ffn.layers) for ffn in ffns if ffn.mtp} == {("mtp", (0,))}


def test_a_flat_config_has_each_tower_once(tiny):
    nested = tiny_config("qwen2_5_vl")
    flat = nested["text_config"] | changed(nested, {"text_config": DELETED})
    assert sizes(ffns_of(tiny("qwen2_5_vl"), flat, with_tensors=False)) == sizes(ffns_of(tiny("qwen2_5_vl")))


@pytest.mark.parametrize("with_tensors", [True, False])
def test_a_backbone_takes_the_place_of_dpts_encoder(tmp_path, with_tensors):
    backbone = tiny_config("dinov2", use_swiglu_ffn=False, hidden_act="mish")
    config = tiny_config("dpt") | {"backbone_config": backbone}
    DPTForDepthEstimation(parse(config)).save_pretrained(tmp_path)
    [ffn] = ffns_of(tmp_path, config, with_tensors)
    assert (ffn.stack, ffn.form.spec, ffn.basis) == ("backbone.encoder.layer", "plain:mish", "catalog")
