"""Nothing under an FFN's path is passed over: it is understood, or it is named and lowers the basis."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file as load_tensors
from safetensors.torch import save_file as save_tensors

from ffn_inspect import inspect_model
from fixtures.checkpoints import write_checkpoint
from fixtures.written import UNREAD, Written

WORDS = ["act", "scales", "weight", "bias", "norm", "alpha", "mix", "gate", "extra", "scale", "proj"]


def with_tensors(source, target, added):
    checkpoint = inspect_model(source).checkpoint
    tensors = {t.name: (t.dtype, t.shape) for weight in checkpoint.weights for t in checkpoint.tensors(weight.values)}
    return write_checkpoint(
        target, checkpoint.config, tensors | {name: ("F32", shape) for name, shape in added.items()}
    )


def with_config(source, target, **values):
    shutil.copytree(source, target, dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | values))
    return target


def sizes(entries):
    fields = ("role", "layers", "gated", "hidden_size", "intermediate_size", "experts")
    return [[entry[field] for field in fields] for entry in entries]


@pytest.mark.parametrize(
    ("source", "name", "shape", "router_basis"),
    [
        ("source-llama", "mlp.mixer.weight", (64, 64), None),
        ("source-qwen3_moe", "mlp.gain", (64,), "catalog"),
        ("source-qwen3_moe", "mlp.gate.temperature", (1,), "inferred"),
    ],
)
def test_a_stray_tensor_is_named_once_and_lowers_the_basis(cli, tmp_path, source, name, shape, router_basis):
    folder = with_tensors(Written(source).folder, tmp_path, {f"model.layers.0.{name}": shape})
    [entry] = cli("show", folder, "--json").json["ffns"]
    assert (entry["basis"], entry["unexplained"]) == ("inferred", [{"kind": "tensor", "name": name}])
    assert (entry["router"] or {}).get("basis") == router_basis
    assert cli("show", folder).out.count(name) == 1


def test_an_unknown_key_of_the_scheme_is_named_once(cli, tmp_path):
    source = Written("gptqmodel-symmetric").folder
    scheme = json.loads((source / "config.json").read_text())["quantization_config"]
    folder = with_config(source, tmp_path, quantization_config=scheme | {"shuffle_rows": True})
    [entry] = cli("show", folder, "--json").json["ffns"]
    assert (entry["basis"], [item["kind"] for item in entry["unexplained"]]) == ("inferred", ["scheme"])
    assert cli("show", folder).out.count("shuffle_rows") == 1


def test_a_tensor_of_ffns_of_several_widths_is_named_once(cli, tiny, tmp_path):
    strays = {f"{ffn.path}.linear_up.stray": (ffn.hidden_size,) for ffn in inspect_model(tiny("levit")).layer_ffns}
    assert cli("show", with_tensors(tiny("levit"), tmp_path, strays)).out.count("linear_up.stray") == 1


@pytest.mark.parametrize("model_type", ["zaya", "inkling_text", "muse_spark_text", "ernie4_5_vl_moe"])
def test_the_catalog_explains_a_routers_further_tensors_and_no_others(tiny, tmp_path, model_type):
    inspection = inspect_model(tiny(model_type))
    assert [ffn.unexplained for ffn in inspection.layer_ffns if ffn.unexplained] == []
    assert not any(mixture.obstacle for mixture in inspection.mixtures)
    stray = f"{inspection.mixtures[0].path}.gate.stray"
    altered = inspect_model(with_tensors(tiny(model_type), tmp_path, {stray: (1,)}))
    assert {item.weight.name for ffn in altered.layer_ffns for item in ffn.unexplained} == {stray}


@pytest.mark.parametrize(
    ("name", "word"), [("autoawq-gpt_neox", "scale"), ("llmcompressor-spinquant-r4-w4a16", "hadamard")]
)
def test_what_a_quantizer_is_known_to_add_is_an_extra(cli, name, word):
    [entry] = cli("show", Written(name).folder, "--json").json["ffns"]
    assert (entry["basis"], entry["unexplained"]) == ("catalog", [])
    assert word in " ".join(entry["extras"]).lower()


@pytest.mark.parametrize("is_renamed", [False, True])
@pytest.mark.parametrize("name", UNREAD)
def test_a_packing_that_is_not_read_shows_the_ffns_of_the_config(cli, tmp_path, name, is_renamed):
    folder = Written(name).folder
    if is_renamed:
        folder = with_config(folder, tmp_path, model_type="novel", architectures=["NovelForCausalLM"])
    shown = cli("show", folder, "--json").json
    assert sizes(shown["ffns"]) == sizes(cli("show", Written(name).source.folder, "--json").json["ffns"])
    assert {entry["basis"] for entry in shown["ffns"]} == {"inferred"}
    assert UNREAD[name] in " ".join(shown["ffns"][0]["doubts"])
    assert shown["params"]["total"] is None
    assert "%" not in cli("show", folder).out


@pytest.mark.parametrize("source", ["llama", "gpt2", "gpt_neox", "qwen3_moe", "granitemoe", "gpt_oss"])
def test_every_tensor_under_an_ffn_has_one_owner(tmp_path, source):
    folder = Written(f"source-{source}").folder
    [original] = inspect_model(folder).layer_ffns
    path = original.mixture.path if original.mixture else original.path
    places = [path, original.path, original.up.weight.name.removesuffix(".weight").replace("*", "0")]
    chance = random.Random(source)
    for trial in range(40):
        added = {}
        for number in range(chance.randint(1, 12)):
            words = [
                chance.choice(places),
                f"{chance.choice(WORDS)}{number}",
                *chance.sample(WORDS, chance.randint(0, 2)),
            ]
            added[".".join(words)] = chance.choices([1, 3, 32, 64, 128], k=chance.randint(0, 3))
        inspection = inspect_model(with_tensors(folder, tmp_path / str(trial), added))
        owners = Counter(
            weight.name
            for ffn in inspection.layer_ffns
            for weight in (*ffn.inner_weights, *ffn.outside, *ffn.input_norm)
        )
        under = {weight.name for weight in inspection.checkpoint.weights if weight.name.startswith(f"{path}.")}
        assert {name: owners[name] for name in under} == dict.fromkeys(under, 1), added
        assert "catalog" not in {ffn.basis for ffn in inspection.layer_ffns}, added


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        ("llmcompressor-fp8-dynamic", "biases"),
        ("llmcompressor-fp8-dynamic", "weight_scale_inv"),
        ("llmcompressor-w4a16", "weight_scale_2"),
        ("gptqmodel-symmetric", "biases"),
        ("autoawq-gemm", "g_idx"),
        ("bitsandbytes-nf4", "weight_scale_2"),
        ("mlx-4bit", "g_idx"),
        ("source-llama", "weight_scale_inv"),
    ],
)
def test_a_companion_that_the_layout_does_not_use_is_unexplained(name, suffix, cli, tmp_path):
    folder = shutil.copytree(Written(name).folder, tmp_path / "model")
    tensors = {key: values.clone() for key, values in load_tensors(folder / "model.safetensors").items()}
    down = "model.layers.0.mlp.down_proj"
    scales = tensors.get(f"{down}.weight_scale", tensors.get(f"{down}.scales", torch.ones(64, 1)))
    extra = {"g_idx": torch.zeros(128, dtype=torch.int32), "weight_scale_2": torch.ones(1)}
    save_tensors(tensors | {f"{down}.{suffix}": extra.get(suffix, scales.clone())}, folder / "model.safetensors")
    assert inspect_model(folder).ffns[0].basis == "inferred"
    for arguments in (["verify", folder], ["diff", Written(name).folder, folder]):
        result = cli(*arguments)
        assert result.code == 2 and suffix in result.out + result.err


@pytest.mark.parametrize(
    ("model_type", "name", "shape"),
    [
        ("llama", "down_proj.lora_magnitude_vector", (64,)),
        ("llama", "down_proj.lora_A.weight", (2, 128)),
        ("llama", "down_proj.input_min", ()),
        ("llama", "dwconv.weight", (128, 1, 3)),
        ("llama", "receptance.weight", (64, 64)),
        ("llama", "post_expert_norm.weight", (64,)),
        ("apertus", "act_fn.gain", (1,)),
        ("bitnet", "ffn_sub_norm.bias", (128,)),
    ],
)
def test_a_tensor_of_another_model_type_is_unexplained(tiny, tmp_path, model_type, name, shape):
    name = f"model.layers.0.mlp.{name}"
    ffn = inspect_model(with_tensors(tiny(model_type), tmp_path, {name: shape})).layer_ffns[0]
    assert (ffn.basis, [item.weight.name for item in ffn.unexplained]) == ("inferred", [name])


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("llama", "down_proj.ia3_l"),
        ("llama", "gate_proj.weight_mask"),
        ("llama", "up_proj.lora_B.weight"),
        ("qwen3_moe", "experts.1.down_proj.weight_mask"),
        ("gpt_oss", "experts.down_proj_mask"),
    ],
)
def test_a_matrix_attached_to_a_projection_does_not_fail_check(cli, tmp_path, source, name):
    folder = with_tensors(Written(f"source-{source}").folder, tmp_path, {f"model.layers.0.mlp.{name}": (1, 128)})
    checked = cli("check", folder)
    assert (checked.code, "unexplained" in checked.out) == (0, True)


@pytest.mark.parametrize("name", ["gate.scale", "router.foo", "experts.foo", "foo"])
def test_a_stray_tensor_of_a_mixture_leaves_diff_undecided(cli, tmp_path, name):
    source = Written("source-qwen3_moe").folder
    plain = with_tensors(source, tmp_path / "plain", {})
    altered = with_tensors(source, tmp_path / "altered", {f"model.layers.0.mlp.{name}": (4,)})
    compared = cli("diff", plain, altered)
    assert (compared.code, name in compared.out) == (2, True)


@pytest.mark.parametrize("is_declared", [True, False])
def test_the_declared_biases_of_an_unknown_packing_are_explained(tmp_path, is_declared):
    source = Written("llmcompressor-mxfp6").folder
    config = json.loads((source / "config.json").read_text()) | {"mlp_bias": is_declared}
    sizes = {"gate": 128, "up": 128, "down": 64}
    biases = {f"model.layers.0.mlp.{role}_proj.bias": torch.ones(size) for role, size in sizes.items()}
    folder = write_checkpoint(tmp_path, config, load_tensors(source / "model.safetensors") | biases)
    [ffn] = inspect_model(folder).layer_ffns
    named = {item.weight.name for item in ffn.unexplained if item.weight}
    assert named & set(biases) == (set() if is_declared else set(biases))


def test_a_shared_gate_without_shared_experts_is_unexplained(tmp_path):
    source = Written("source-qwen3_moe").folder
    gate = {"model.layers.0.mlp.shared_expert_gate.weight": torch.ones(1, 64)}
    config = json.loads((source / "config.json").read_text())
    folder = write_checkpoint(tmp_path, config, load_tensors(source / "model.safetensors") | gate)
    [ffn] = inspect_model(folder).ffns
    assert (ffn.basis, [item.name for item in ffn.unexplained]) == ("inferred", ["mlp.shared_expert_gate.weight"])
