"""What headers show, what cannot be compared, and the command's own promises."""

import subprocess
import sys

import pytest
import torch

from fixtures.pairs import dense_name, expert_name, llama, mixtral, router_name
from fixtures.quantized import quantize_checkpoint


def differences(report):
    return {(found["what"], found["a"], found["b"]) for found in report["structure"] if found["finding"]}


def without(tensors, word):
    return {name: tensor for name, tensor in tensors.items() if word not in name}


def test_another_activation_differs_though_the_weights_do_not(diff):
    config, tensors = llama()
    report = diff((config, tensors), (config | {"hidden_act": "gelu"}, tensors))
    assert (report.code, differences(report)) == (1, {("form", "swiglu", "geglu:gelu")})
    assert report["output_errors"][0]["error"] > 0.05


def test_a_vision_tower_that_lost_its_activation_key(diff, load):
    config, tensors = load("llava")
    source = config | {"vision_config": config["vision_config"] | {"hidden_act": "gelu"}}
    copy = config | {"vision_config": without(config["vision_config"], "hidden_act")}
    report = diff((source, tensors), (copy, tensors), "--headers-only")
    assert differences(report) == {("form", "plain:gelu", "plain:quick_gelu")}
    assert {change["tower"] for change in report.findings} == {"vision"}


def test_towers_match_under_other_prefixes(diff, load):
    config, tensors = load("llava")
    text = {"model.layers" + n.partition(".layers")[2]: t for n, t in tensors.items() if "language" in n and "mlp" in n}
    report = diff((config, tensors), (config["text_config"], text))
    assert {(c["tower"], c["relation"]) for c in report["changes"]} == {("text", "identical"), ("vision", "missing")}


def test_encoder_and_decoder_are_not_confused(diff, load):
    config, tensors = load("t5")
    report = diff((config, tensors), (config, {f"model.{name}": tensor for name, tensor in tensors.items()}))
    assert (report.code, report.relations) == (0, {"identical"})


def test_constants_and_routing(diff, load):
    config, tensors = load("deepseek_v4")
    copy = config | {"swiglu_limit": 3.0, "routed_scaling_factor": 7.0}
    report = diff((config, tensors), (copy, tensors), "--headers-only")
    assert {what for what, _, _ in differences(report)} == {"form", "routing"}
    assert "limit=3" in report.text


def test_sizes_biases_and_layers(diff):
    config, tensors = llama(biases=True)
    assert differences(diff(llama(), llama(width=96))) == {("width", "64", "96")}
    assert diff(llama(), llama(width=96, seed=1)).relations == {"reshaped"}
    assert diff((config, tensors), (config, without(tensors, "bias"))).found == {
        (n, "biases", "missing") for n in (0, 1)
    }
    assert diff((config, tensors), (config, without(tensors, "layers.1."))).found == {(1, "all", "missing")}


@pytest.mark.parametrize("options", [(), ("--headers-only",)])
@pytest.mark.parametrize(
    ("lost", "part", "experts"),
    [
        (expert_name(1, 10, "up"), "all", [10]),
        ("layers.1.block_sparse_moe.experts.3.", "all", [3]),
        (router_name(1), "router", []),
    ],
)
def test_lost_tensors_are_missing(diff, lost, part, experts, options):
    config, tensors = mixtral()
    report = diff((config, tensors), (config, without(tensors, lost)), *options)
    assert [(c["layer"], c["part"], c["experts"]) for c in report.findings if c["relation"] == "missing"] == [
        (1, part, experts)
    ]


def test_headers_only_never_says_same(diff):
    config, tensors = llama(seed=1)
    report = diff(llama(), (config, {name: tensor.half() for name, tensor in tensors.items()}), "--headers-only")
    assert (report.code, report["status"], report["changes"]) == (0, "same_structure", [])
    assert "stored as F32 F16" in report.text
    assert "no values were compared" in report.text


def test_a_config_alone_confirms_no_values(diff):
    config, tensors = llama()
    assert diff((config, tensors), (config, {})).code == 2
    assert diff((config, tensors), (config, {}), "--headers-only").code == 0
    assert diff((config, tensors), (config | {"intermediate_size": 8}, {})).code == 1
    assert diff((config, tensors), (config | {"num_hidden_layers": 1}, {})).found == {(1, "all", "missing")}


def test_an_unknown_form_is_the_same_only_under_the_same_config(diff):
    config, tensors = llama()
    assert diff((None, tensors), (None, tensors)).code == 0
    novel = {"model_type": "novel", "architectures": ["NovelModel"]}
    assert diff((novel, tensors), (novel | {"architectures": ["NovelForCausalLM"]}, tensors)).code == 0
    report = diff((config, tensors), (None, tensors))
    assert (report.code, report.relations) == (2, {"identical"})


def test_unrecognised_tensors_are_never_passed_over(diff):
    config, tensors = llama()
    name = "model.layers.0.mlp.mystery.weight"
    source = config, tensors | {name: torch.ones(5, 7)}
    assert diff(source, source).code == 2
    assert diff(source, (config, tensors | {name: torch.full((5, 7), 2.0)})).found == {(0, "mystery.weight", "changed")}
    report = diff(source, (config, tensors))
    assert (report.code, report["status"]) == (2, "unconfirmed")
    assert "mlp.mystery.weight" in report.text


def test_other_weights_of_the_module_count(diff):
    config, tensors = llama()
    name = "model.layers.1.mlp.gain"
    source = config, tensors | {name: torch.tensor(6.0)}
    assert diff(source, (config, tensors | {name: torch.tensor(7.0)})).found == {(1, "gain", "changed")}
    assert diff(source, (config, tensors)).code == 2


def test_weights_without_their_scales_cannot_be_compared(diff):
    config, tensors = llama()
    scheme = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 16]}}
    report = diff((config, tensors), (config | scheme, {n: t.to(torch.float8_e4m3fn) for n, t in tensors.items()}))
    assert (report.code, report["changes"]) == (2, [])


def test_one_shard_does_not_make_the_rest_missing(diff, save):
    folder = save(*llama(), shards=2)
    report = diff(folder, folder / "model-00001-of-00002.safetensors")
    assert (report.code, report.relations) == (2, {"identical"})


def test_a_sample_says_what_it_left_out(diff):
    report = diff(mixtral(), mixtral(), "--sample", 1.5e-4)
    assert (report.code, report["counts"]["routed_experts"]) == (2, {"total": 24, "compared": 6, "changed": 0})
    assert "18 experts that a sample of 147.5 kB left out" in report.text
    assert diff(mixtral(), mixtral(), "--sample", 1.5e-4, "--all").code == 0
    assert "1 FFN that a sample" in diff(llama(), llama(), "--sample", 3e-5).text


def test_two_revisions_of_one_repository(diff, save, hub):
    config, tensors = mixtral()
    name = expert_name(0, 11, "gate")
    hub.add("org/model", save(config, tensors), revisions=("v1",), commit=(old := "a" * 40))
    hub.add("org/model", save(config, tensors | {name: tensors[name] + 0.01}))
    report = diff("org/model", "org/model", "--revision", "v1", "--revision-b", "main")
    assert (report.found, report["a"]["revision"]) == ({(0, "gate", "changed")}, old)
    assert diff("org/model", "org/model", "--revision", "v1").code == 0


def test_two_subfolders(diff, save, tmp_path):
    a, b = save(*llama()), save(*llama(seed=1))
    assert diff(tmp_path, tmp_path, "--subfolder", a.name, "--subfolder-b", b.name).relations == {"unrelated"}


@pytest.mark.parametrize("options", [("--tolerance", -1), ("--tolerance", "nan"), ("--sample", 0)])
def test_bad_options_get_one_error(cli, save, options):
    folder = save(*llama())
    code, out, err = cli("diff", folder, folder, *options)
    assert (code, out, err.count("error:")) == (2, "", 1)


def test_a_model_without_ffns_is_an_error(cli, save):
    outcome = cli("diff", save(*llama()), save({}, {"x": torch.ones(2)}))
    assert (outcome.code, "no FFN was found" in outcome.err) == (2, True)


def test_without_torch(save, tmp_path):
    config, tensors = llama()
    source, name = save(config, tensors), dense_name(0, "up")
    quantize_checkpoint(source, tmp_path / "gptq", "gptq")
    pairs = [(source, save(config, tensors)), (tmp_path / "gptq", tmp_path / "gptq"), (source, tmp_path / "gptq")]
    pairs.append((source, save(config, tensors | {name: tensors[name] * 2})))
    script = f"""
import sys
sys.modules["torch"] = None
from ffn_inspect.cli.app import main
print([main(["diff", *pair]) for pair in {[list(map(str, pair)) for pair in pairs]}])
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True).stdout
    assert out.endswith("[0, 0, 0, 1]\n")


def test_a_format_that_names_no_form_has_the_other_sides(diff):
    """As Mistral's consolidated weights, whose config has neither a model type nor an activation."""
    config, tensors = llama()
    names = {"gate": "w1", "up": "w3", "down": "w2"}
    consolidated = {
        f"layers.{layer}.feed_forward.{name}.weight": tensors[dense_name(layer, role)]
        for layer in (0, 1)
        for role, name in names.items()
    }
    source = {"dim": 32, "hidden_dim": 64, "n_layers": 2}, consolidated
    report = diff(source, (config, tensors))
    assert (report.code, report.relations) == (0, {"identical"})
    assert "A: its config names no form" in report.text
    report = diff(source, (config, tensors | {dense_name(1, "down"): tensors[dense_name(1, "down")] * 1.5}))
    assert report["output_errors"][0]["error"] == pytest.approx(0.5)


def test_an_assumed_routing_rule_is_no_difference(diff):
    config, tensors = mixtral()
    known = config | {"model_type": "olmoe", "num_experts": 12, "norm_topk_prob": False}
    report = diff((without(config, "model_type"), tensors), (known, tensors), "--headers-only")
    assert (report.code, report.findings) == (2, [])
