"""`diff adapter merged` proves a merge, or names what went wrong."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("peft")

from ffn_inspect import diff_models
from fixtures.adapters import load, write_merged

MLP = ["gate_proj", "up_proj", "down_proj"]
# The update is about half a percent of the weights, which is less than bfloat16 allows a single value.
SMALL = {"target_modules": MLP, "size": 0.0005, "r": 16, "lora_alpha": 16}


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    load(tiny("llama", hidden_size=128, intermediate_size=256), torch.bfloat16).save_pretrained(folder)
    return folder


def details(a, b, **options):
    diff = diff_models(a, b, **options)
    return diff.status, {change.detail for change in diff.changes if change.relation != "identical"}


def assert_named(a, b, words, **options):
    status, found = details(a, b, **options)
    assert status == "different"
    assert all(words in detail for detail in found), found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("is_dora", [False, True])
def test_a_sound_merge_passes_in_any_dtype(dtype, is_dora, base, adapter_of, tmp_path):
    adapter = adapter_of(base, **SMALL, use_rslora=True, use_dora=is_dora)
    write_merged(base, adapter, tmp_path, dtype)
    assert diff_models(adapter, tmp_path).status == "same"
    assert diff_models(tmp_path, adapter).status == "same"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("trained", "merged_as", "words"),
    [
        ({"use_rslora": True}, {"use_rslora": False}, "scaled by 0.25, as when use_rslora is ignored"),
        ({}, {"use_rslora": True}, "scaled by 4, as if the adapter were rsLoRA"),
        ({"lora_alpha": 128}, {"lora_alpha": 16}, "scaled by 0.125, as when lora_alpha is ignored"),
        ({"use_rslora": True}, {"lora_alpha": 11.2}, "scaled by 0.7"),
        ({"use_rslora": True}, {"lora_alpha": 0}, "was not applied"),
    ],
)
def test_a_wrong_scale_is_named(dtype, trained, merged_as, words, base, adapter_of, edited, tmp_path):
    adapter = adapter_of(base, **SMALL | trained)
    write_merged(base, edited(adapter, **merged_as), tmp_path, dtype)
    assert_named(adapter, tmp_path, words)


def test_a_tolerance_does_not_hide_a_missing_update(base, adapter_of):
    assert_named(adapter_of(base, **SMALL), base, "was not applied", tolerance=0.1)


def test_merging_twice(base, adapter_of, tmp_path):
    adapter = adapter_of(base, **SMALL, use_rslora=True)
    write_merged(base, adapter, tmp_path / "once", torch.bfloat16)
    write_merged(tmp_path / "once", adapter, tmp_path / "twice", torch.bfloat16)
    assert_named(adapter, tmp_path / "twice", "applied twice")


def test_dora_merged_as_lora(base, adapter_of, edited, tmp_path):
    adapter = adapter_of(base, target_modules=MLP, use_dora=True)
    plain = edited(adapter, lambda old: {n: t for n, t in old.items() if "magnitude" not in n}, use_dora=False)
    write_merged(base, plain, tmp_path, torch.bfloat16)
    assert_named(adapter, tmp_path, "DoRA's magnitudes were not applied")


def test_an_update_that_rounding_swallows(base, adapter_of, tmp_path):
    adapter = adapter_of(base, **SMALL | {"size": 0.00005})
    write_merged(base, adapter, tmp_path / "narrow", torch.bfloat16)
    write_merged(base, adapter, tmp_path / "wide", torch.float32)
    assert_named(adapter, tmp_path / "narrow", "lost in rounding to BF16")
    assert diff_models(adapter, tmp_path / "wide").status == "same"


def test_an_untrained_adapter_is_its_base(base, adapter_of):
    assert diff_models(adapter_of(base, target_modules=MLP, size=0), base).status == "same"


def test_one_damaged_value_is_no_merge(base, adapter_of, tmp_path):
    adapter = adapter_of(base, **SMALL, use_rslora=True)
    write_merged(base, adapter, tmp_path, torch.bfloat16)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 7] += 0.01
    save_file(tensors, tmp_path / "model.safetensors")
    (change,) = [change for change in diff_models(adapter, tmp_path).changes if change.relation == "changed"]
    assert (change.place.layer, change.part) == (1, "up")
    assert "scaled" not in change.detail


def test_a_merge_that_missed_the_experts(tiny, adapter_of):
    base = tiny("mixtral")
    assert_named(adapter_of(base, target_modules=["w1", "w2", "w3"]), base, "missed the experts")


def test_what_an_adapter_changes(base, adapter_of):
    diff = diff_models(base, adapter_of(base, **SMALL | {"target_modules": ["down_proj"]}))
    changed = {(change.part, change.detail) for change in diff.changes if change.relation != "identical"}
    assert changed == {("down", "by the adapter's update of rank 16")}


def test_two_adapters_are_told_apart(base, adapter_of, edited):
    adapter = adapter_of(base, **SMALL)
    assert diff_models(adapter, edited(adapter)).status == "same"
    assert_named(adapter, edited(adapter, lora_alpha=8), "scaled by 0.5")


def as_int8(source, folder, levels=127):
    """Rounded to the nearest under one scale a row, as compressed-tensors stores W8A16."""
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if ".mlp." in name]:
        scale = tensors[name].float().abs().amax(1, keepdim=True) / levels
        tensors |= {name: (tensors[name] / scale).round().to(torch.int8), f"{name}_scale": scale}
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors")
    weights = {"num_bits": 8, "type": "int", "strategy": "channel", "symmetric": True}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": {"targets": ["re:.*mlp.*"], "weights": weights}},
    }
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_an_update_is_found_beneath_the_error_of_quantization(base, adapter_of, edited, tmp_path):
    adapter = adapter_of(base, **SMALL, use_rslora=True)
    write_merged(base, adapter, tmp_path / "sound")
    write_merged(base, edited(adapter, use_rslora=False), tmp_path / "weak")
    assert diff_models(adapter, as_int8(tmp_path / "sound", tmp_path / "sound8")).status == "same"
    assert_named(adapter, as_int8(tmp_path / "weak", tmp_path / "weak8"), "scaled by 0.25")
    assert_named(adapter, as_int8(base, tmp_path / "base8"), "was not applied")


def test_an_update_too_small_to_find_is_not_confirmed(base, adapter_of, tmp_path):
    adapter = adapter_of(base, **SMALL | {"size": 0.00001})
    write_merged(base, adapter, tmp_path / "sound")
    assert diff_models(adapter, as_int8(tmp_path / "sound", tmp_path / "sound8")).status == "unconfirmed"


def test_requantizing_a_merge_loses_a_small_update(base, adapter_of, tmp_path):
    adapter = adapter_of(base, **SMALL)
    quantized = as_int8(base, tmp_path / "base8")
    tensors = load_file(quantized / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_scale")]:
        tensors[name[:-6]] = tensors[name[:-6]] * tensors.pop(name)
    shutil.copytree(base, tmp_path / "dequantized")
    save_file(tensors, tmp_path / "dequantized" / "model.safetensors", {"format": "pt"})
    write_merged(tmp_path / "dequantized", adapter, tmp_path / "merged")
    assert diff_models(adapter, tmp_path / "merged", base=quantized).status == "same"
    assert_named(adapter, as_int8(tmp_path / "merged", tmp_path / "merged8"), "lost in requantization", base=quantized)


def test_a_small_change_of_a_saved_norm_is_not_taken_for_rounding(base, adapter_of, tmp_path):
    adapter = adapter_of(base, target_modules=["q_proj"], modules_to_save=["post_attention_layernorm"], size=0.005)
    write_merged(base, adapter, tmp_path)
    assert diff_models(adapter, tmp_path).status == "same"
    assert diff_models(adapter, base).status == "different"


def test_the_merge_of_an_adapter_that_is_not_computed_is_no_finding(base, adapter_of, edited, cli, tmp_path):
    adapter = adapter_of(base, target_modules=MLP)
    write_merged(base, adapter, tmp_path)
    assert cli("diff", edited(adapter, init_lora_weights="pissa"), tmp_path).code == 2


@pytest.fixture(scope="module")
def biased(tiny):
    return tiny("llama", hidden_size=128, intermediate_size=256, mlp_bias=True)


@pytest.mark.parametrize("loaded_as", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_dora", [False, True])
def test_a_base_that_was_loaded_narrower_than_the_sum(loaded_as, is_dora, biased, adapter_of, edited, tmp_path):
    """peft 0.15 writes such a merge of any DoRA that is loaded in half precision."""
    adapter = adapter_of(biased, **SMALL, use_rslora=True, use_dora=is_dora)
    load(biased, loaded_as).save_pretrained(tmp_path / "narrow")
    write_merged(tmp_path / "narrow", adapter, tmp_path / "sound")
    write_merged(tmp_path / "narrow", edited(adapter, use_rslora=False), tmp_path / "weak")
    assert diff_models(adapter, tmp_path / "sound").status == "same"
    faults = [change for change in diff_models(adapter, tmp_path / "weak").changes if not change.is_same]
    assert faults and all("scaled by 0.25" in change.detail for change in faults)


def test_the_bias_of_an_adapted_matrix_is_judged_value_by_value(biased, adapter_of, tmp_path):
    adapter = adapter_of(biased, target_modules=MLP)
    write_merged(biased, adapter, tmp_path, torch.bfloat16)
    tensors = load_file(tmp_path / "model.safetensors")
    bias = tensors["model.layers.1.mlp.up_proj.bias"]
    bias[bias.abs().argmax()] *= 1.02
    save_file(tensors, tmp_path / "model.safetensors")
    faults = [change for change in diff_models(adapter, tmp_path).changes if not change.is_same]
    assert [(change.place.layer, change.part) for change in faults] == [(1, "up_bias")]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "cannot tell whether it was merged"),
        ({"target_modules": ["q_proj", "up_proj"]}, "adapter's 4 tensors outside the FFNs"),
        ({"target_modules": MLP, "modules_to_save": ["post_attention_layernorm"]}, None),
    ],
)
def test_the_part_of_an_adapter_that_is_not_compared_is_stated(options, words, base, adapter_of):
    notes = diff_models(adapter_of(base, **options), base).notes[1:]
    assert [words in note for note in notes] == ([True] if words else [])
