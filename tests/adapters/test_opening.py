"""Finding an adapter's base, what the commands say of it, and what is refused."""

import json
import shutil

import pytest
import torch

pytest.importorskip("peft")

from ffn_inspect import InspectError, count_params, diff_models, inspect_model, verify_model
from fixtures.adapters import write_adapter, write_merged
from fixtures.hub_fixture import hub  # noqa: F401

MLP = ["gate_proj", "up_proj", "down_proj"]
UP = "base_model.model.model.layers.1.mlp.up_proj"


@pytest.fixture
def adapter(tiny, adapter_of):
    return adapter_of(tiny("llama"), target_modules=[*MLP, "q_proj"])


def test_counts_are_those_of_peft(tiny, tmp_path, cli):
    model = write_adapter(tiny("llama"), tmp_path, target_modules="all-linear", use_dora=True)
    trained = {name: tensor.numel() for name, tensor in model.named_parameters() if tensor.requires_grad}
    of_adapter, of_both = model.get_nb_trainable_parameters()
    report = count_params(tmp_path)
    assert (report.adapter.total, report.total) == (of_adapter, of_both - of_adapter)
    assert report.adapter.ffn == sum(size for name, size in trained.items() if ".mlp." in name)
    assert cli("params", tmp_path, "--json").json["params"]["adapter"]["share"] == of_adapter / report.total
    assert f"{of_adapter:,}" in cli("params", tmp_path).out


def test_show_says_what_is_applied(adapter, tiny, cli):
    assert "rank 4, scale 1.5 in 0–1" in cli(adapter).out.replace("-", "–")
    record = cli(adapter, "--json").json["adapter"]
    assert (record["method"], record["base"], record["not_applied"]) == ("LoRA", str(tiny("llama")), [])
    assert {update["part"] for update in record["updates"]} == {"gate", "up", "down"}


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_either_file_stands_for_the_adapter(adapter, file):
    assert inspect_model(adapter / file).checkpoint.adapter.terms


@pytest.mark.parametrize("name", ["/no/such/folder", "", None, 7, "x" * 5000, "a\0b", "~nobody-at-all/x"])
def test_a_base_that_is_not_here_is_given_with_an_option(name, adapter, edited, tiny, cli):
    moved = edited(adapter, base_model_name_or_path=name)
    outcome = cli(moved)
    assert outcome.code == 2 and "--base" in outcome.err
    assert cli("check", moved, tiny("gpt2"), "--base", tiny("llama")).code == 0
    assert cli("diff", adapter, moved, "--base", tiny("llama")).code == 0


@pytest.mark.parametrize("command", ["show", "params", "check", "verify", "activations", "diff"])
def test_a_base_needs_an_adapter(command, tiny, cli):
    models = [tiny("llama"), tiny("llama")] if command == "diff" else [tiny("llama")]
    outcome = cli(command, *models, "--base", tiny("llama"))
    assert outcome.code == 2 and "--base is for a PEFT adapter" in outcome.err


def test_a_base_of_other_sizes_is_refused(adapter, tiny):
    with pytest.raises(InspectError, match="does not fit"):
        inspect_model(adapter, base=tiny("llama", hidden_size=128, intermediate_size=256))


def test_a_base_on_the_hub_is_read_at_its_revision(adapter, edited, tiny, hub, tmp_path):  # noqa: F811
    write_merged(tiny("llama"), adapter, tmp_path)
    hub.add("org/base", tiny("llama"), revisions=("v1",), commit="1" * 40)
    hub.add("org/adapter", edited(adapter, base_model_name_or_path="org/base", revision="v1"))
    assert inspect_model("org/adapter").checkpoint.adapter.base_revision == "1" * 40
    assert diff_models("org/adapter", tmp_path).status == "same"


def test_an_adapter_on_the_hub_does_not_choose_a_local_base(adapter, tiny, hub):  # noqa: F811
    hub.add("org/adapter", adapter)
    with pytest.raises(InspectError, match="names the local path"):
        inspect_model("org/adapter")
    assert inspect_model("org/adapter", base=tiny("llama")).checkpoint.adapter.terms


def test_beside_full_weights_it_is_applied_to_them_as_in_transformers(adapter, edited, tiny, tmp_path):
    from transformers import AutoModelForCausalLM

    write_merged(tiny("llama"), adapter, tmp_path)
    both = shutil.copytree(tmp_path, edited(adapter), dirs_exist_ok=True)
    layer = AutoModelForCausalLM.from_pretrained(both).model.layers[0].mlp.up_proj
    inspection = inspect_model(both)
    found = torch.from_numpy(inspection.layer_ffns[0].matrices(inspection.checkpoint)["up"].values())
    torch.testing.assert_close(found, layer(torch.eye(found.shape[1])).T)
    assert any("full weights beside it" in note for note in inspection.notes)
    assert diff_models(adapter, both / "config.json").status == "same"


def test_an_adapter_does_not_choose_whose_code_runs(adapter, edited, tiny, tmp_path, cli):
    base, witness = shutil.copytree(tiny("llama"), tmp_path / "base"), tmp_path / "ran"
    (base / "own.py").write_text(f"open({str(witness)!r}, 'w')")
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (base / "config.json").write_text(json.dumps(config))
    lure = edited(adapter, base_model_name_or_path=str(base), auto_mapping={"parent_library": "own"})
    for command in ("verify", "activations"):
        cli(command, lure)
        outcome = cli(command, lure, "--trust-remote-code")
        assert outcome.code == 2 and "--base" in outcome.err
    assert not witness.exists()


def _without(ending):
    return lambda old: {name: tensor for name, tensor in old.items() if name != UP + ending}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"alora_invocation_tokens": [1, 2]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_novelty": True}, "use_novelty"),
        ({"r": 8}, "of rank 4"),
        ({"r": "four"}, "four"),
        ({"use_dora": True}, "use_dora"),
        ({"rank_pattern": {"(": 2}}, "pattern ("),
        ({"target_modules": ["q_proj", "down_proj"]}, "does not target"),
        ({"layers_to_transform": 0}, "does not target"),
        ({"tensors": _without(".lora_B.weight")}, "up_proj.lora_A"),
        ({"tensors": lambda old: old | {f"{UP}.lora_E": torch.ones(4)}}, "lora_E"),
        ({"tensors": lambda old: {n.replace("layers.1", "layers.9"): t for n, t in old.items()}}, "layers.9"),
    ],
)
def test_what_is_not_computed_is_named_and_never_passes(change, name, adapter, edited, cli):
    odd = edited(adapter, **change)
    assert name in " ".join(cli(odd).out.split())
    assert verify_model(odd).status == "unconfirmed"
    for arguments in (("check", odd), ("diff", odd, odd), ("activations", odd)):
        outcome = cli(*arguments)
        assert outcome.code == 2 and name in " ".join((outcome.out + outcome.err).split()), arguments


def test_every_key_that_peft_writes_is_known():
    from peft import LoraConfig

    from ffn_inspect.detect.adapter.settings import unexplained_keys

    assert list(unexplained_keys(json.loads(json.dumps(LoraConfig().to_dict())))) == []


def test_a_part_outside_the_ffns_stops_only_the_run_of_the_model(adapter, edited, cli):
    name = "base_model.model.model.embed_tokens.weight"
    grown = edited(adapter, lambda old: old | {name: torch.ones(5000, 64)})
    assert cli("diff", grown, adapter).code == 0
    outcome = cli("activations", grown)
    assert outcome.code == 2 and "embed_tokens" in outcome.err


def test_check_reads_the_adapter(adapter, edited, cli):
    name = f"{UP}.lora_B.weight"
    diverged = edited(adapter, lambda old: old | {name: old[name] * torch.nan})
    assert cli("check", adapter, "--weights").code == 0
    outcome = cli("check", diverged, "--weights")
    assert outcome.code == 1 and "NaN" in outcome.out
    file = diverged / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    for damaged in (diverged, edited(adapter, lambda _: {})):
        assert (cli("check", damaged).code, cli("show", damaged).code) == (1, 2)
