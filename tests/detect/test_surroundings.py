"""The norm that feeds an FFN, and the tensors under it that act outside its function."""

import json
import shutil
import tomllib
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from ffn_inspect import inspect_model
from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.catalog import data_file, entries_for, measured
from ffn_inspect.detect.catalog.surroundings import measured_around, written_around
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.surroundings import find_surroundings, own_paths
from tools.census.surroundings import measure


def around(folder, path):
    """The paths of the block at `path`, its input norm, and what acts outside it."""
    inspection = inspect_model(folder)
    config = json.loads((folder / "config.json").read_text())
    ffn, block = next((ffn, block) for ffn in inspection.ffns for block in ffn.blocks if block.path == path)
    neighbours = Neighbours(inspection.checkpoint.weights)
    paths = own_paths(path, [each.weight.name for each in block.projections.values()], neighbours)
    found = find_surroundings(
        known=next(iter(architecture_of(config).nearest(pattern_of(path))[1]), None),
        config=config,
        path=path,
        layer_path=f"{ffn.stack}.{block.layer}",
        hidden_size=ffn.hidden_size,
        own_paths=paths,
        neighbours=neighbours,
    )
    return paths, [weight.name for weight in found.input_norm], {weight.name for weight in found.outside}


def edited(source, target, config=None, rename=lambda name: name, add=()):
    """A copy with other config values or names, and with more vectors of the hidden size."""
    shutil.copytree(source, target, dirs_exist_ok=True)
    values = json.loads((source / "config.json").read_text()) | (config or {})
    (target / "config.json").write_text(json.dumps(values))
    tensors = {rename(name): tensor for name, tensor in load_file(source / "model.safetensors").items()}
    save_file(tensors | {name: torch.ones(values["hidden_size"]) for name in add}, target / "model.safetensors")
    return target


def norm_seen_by_hooks(folder, reader):
    """The tensors of the norm whose output a module is given, in a run of the whole model."""
    model = AutoModel.from_pretrained(folder)
    prefix = f"{model.base_model_prefix}."
    outputs, inputs = {}, []
    for name, module in model.named_modules():
        if "Norm" in type(module).__name__:
            module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output.clone()}))
    model.get_submodule(reader.removeprefix(prefix)).register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    with torch.no_grad():
        model(input_ids=torch.arange(3, 9)[None], use_cache=False)
    norms = [name for name, output in outputs.items() if torch.equal(output.flatten(), inputs[0].flatten())]
    return [f"{prefix}{norm}.{part}" for norm in norms for part, _ in model.get_submodule(norm).named_parameters()]


@pytest.mark.parametrize(
    ("model_type", "overrides", "path", "reader"),
    [
        ("llama", {}, "model.layers.1.mlp", "up_proj"),
        ("gemma2", {}, "model.layers.1.mlp", "up_proj"),
        ("olmo2", {}, "model.layers.1.mlp", "up_proj"),
        ("cohere", {}, "model.layers.1.mlp", "up_proj"),
        ("gpt2", {}, "transformer.h.1.mlp", "c_fc"),
        ("bert", {}, "bert.encoder.layer.1", "intermediate.dense"),
        ("bart", {}, "model.decoder.layers.1", "fc1"),
        ("opt", {}, "model.decoder.layers.1", "fc1"),
        ("opt", {"do_layer_norm_before": False}, "model.decoder.layers.1", "fc1"),
        ("falcon", {"parallel_attn": False}, "transformer.h.1.mlp", "dense_h_to_4h"),
        ("falcon", {"new_decoder_architecture": True}, "transformer.h.1.mlp", "dense_h_to_4h"),
        (
            "falcon",
            {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1},
            "transformer.h.1.mlp",
            "dense_h_to_4h",
        ),
        ("mobilebert", {"num_feedforward_networks": 4}, "mobilebert.encoder.layer.1", "intermediate.dense"),
        ("gpt_oss", {}, "model.layers.1.mlp.experts", ""),
    ],
)
def test_the_input_norm_is_the_one_that_hooks_see(tiny, model_type, overrides, path, reader):
    folder = tiny(model_type, **overrides)
    expected = norm_seen_by_hooks(folder, f"{path}.{reader}".rstrip("."))
    assert bool(expected) == (model_type != "olmo2")
    assert sorted(around(folder, path)[1]) == sorted(expected)


def test_loose_matrices_own_their_modules_and_an_activation_but_not_attention(tiny, tmp_path):
    layer = "model.decoder.layers.0"
    folder = edited(tiny("opt"), tmp_path, add=[f"{layer}.activation_fn.scales"])
    assert around(folder, layer)[0] == (f"{layer}.fc1", f"{layer}.fc2", f"{layer}.activation_fn")


def test_old_names_of_a_layer_norm_count(tiny, tmp_path):
    def old(name):
        return name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    layer = "bert.encoder.layer.0"
    assert around(edited(tiny("bert"), tmp_path, rename=old), layer) == (
        (f"{layer}.intermediate", f"{layer}.output"),
        [f"{layer}.attention.output.LayerNorm.gamma", f"{layer}.attention.output.LayerNorm.beta"],
        {f"{layer}.output.LayerNorm.gamma", f"{layer}.output.LayerNorm.beta"},
    )


def test_adapters_of_any_language_act_outside(tiny):
    folder = tiny("xmod", languages=["de_DE"], default_language="de_DE")
    outside = around(folder, "roberta.encoder.layer.0")[2]
    assert "roberta.encoder.layer.0.output.adapter_modules.de_DE.dense1.weight" in outside


def test_integer_buffers_act_outside_only_while_they_are_unused(tiny, tmp_path):
    layer = "ibert.encoder.layer.0"
    assert f"{layer}.output.dense.weight_integer" in around(tiny("ibert"), layer)[2]
    assert around(edited(tiny("ibert"), tmp_path, {"quant_mode": True}), layer)[2] == set()


@pytest.mark.parametrize(
    ("config", "is_outside"),
    [({}, False), ({"model_type": "new"}, True), ({"auto_map": {"AutoModel": "own.Model"}}, True)],
)
def test_an_added_norm_is_excused_only_where_the_catalog_has_not_seen_the_code(tiny, tmp_path, config, is_outside):
    norm, scales = "model.layers.0.mlp.post_norm.weight", "model.layers.0.mlp.act.scales"
    folder = edited(tiny("llama"), tmp_path, config, add=[norm, scales])
    assert around(folder, "model.layers.0.mlp")[2] == ({norm} if is_outside else set())


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("llama", ["model.layers.0.post_attention_layernorm.weight"]),
        ("gemma2", ["model.layers.0.pre_feedforward_layernorm.weight"]),
        ("olmo2", []),
    ],
)
def test_an_unknown_type_has_an_input_norm_only_where_its_norms_tell(tiny, tmp_path, model_type, expected):
    assert around(edited(tiny(model_type), tmp_path, {"model_type": "new"}), "model.layers.0.mlp")[1] == expected


def test_every_written_row_is_at_a_site():
    for model_type in tomllib.loads(data_file("surroundings.toml").decode()):
        places = {site.at for entry in entries_for(model_type) for site in entry.sites}
        assert set() < {row.at for row in written_around(model_type)} <= places


@pytest.mark.parametrize("model_type", ["bert", "bart", "opt", "mixtral", "rwkv", "vit"])
def test_measuring_again_gives_the_committed_row(model_type):
    if version("transformers") not in measured("surroundings.json").source:
        pytest.skip("the catalog was measured in another release, whose layouts may differ")
    assert tuple(measure(model_type)) == measured_around(model_type)
