"""Every command says of PyTorch files what it says of their conversion to safetensors."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

from ffn_inspect import check_model, count_params
from ffn_inspect.checkpoint import open_checkpoint
from fixtures import small_models
from fixtures.hub_fixture import hub  # noqa: F401
from fixtures.readers import byte_tokenizer
from fixtures.tiny import model_class


def column_major(tensor):
    axes = list(reversed(range(tensor.ndim)))
    return tensor.permute(axes).contiguous().permute(axes)


def as_pytorch(source, target, state=None, style="zipped"):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    state = state or load_file(source / "model.safetensors")
    if style == "strided":
        state = {name: column_major(tensor) for name, tensor in state.items()}
    if style == "sharded":
        size = sum(tensor.nbytes for tensor in state.values()) // 3
        save_torch_state_dict(state, target, safe_serialization=False, max_shard_size=size)
    else:
        torch.save(state, target / "pytorch_model.bin", _use_new_zipfile_serialization=style != "legacy")
    return target


def codes(model, **options):
    return [finding.code for finding in check_model(model, **options).findings]


@pytest.mark.parametrize("style", ["zipped", "legacy", "sharded", "strided"])
@pytest.mark.parametrize("model_type", ["gpt2", "mixtral", "gpt_oss"])
def test_a_conversion_is_the_same_model(tiny, tmp_path, cli, model_type, style):
    source = tiny(model_type)
    target = as_pytorch(source, tmp_path / "bin", style=style)
    assert cli("show", target, "--json").json["ffns"] == cli("show", source, "--json").json["ffns"]
    assert count_params(target).parts == count_params(source).parts
    ours, theirs = (check_model(folder, weights=True) for folder in (target, source))
    assert (ours.findings, ours.passed, ours.bytes_read) == (theirs.findings, theirs.passed, theirs.bytes_read)
    outcome = cli("diff", source, target)
    assert outcome.code == 0
    assert "identical" in outcome.out


@pytest.mark.parametrize("model_type", ["gpt2", "t5", "bert", "zamba"])
def test_tied_weights_count_once(tiny, tmp_path, cli, model_type):
    source = tiny(model_type)
    model = model_class(model_type).from_pretrained(source)
    target = as_pytorch(source, tmp_path / "bin", model.state_dict())
    assert open_checkpoint(target).aliases
    assert count_params(target).total == count_params(source).total == model.num_parameters()
    assert codes(target) == codes(source)
    assert cli("diff", source, target).code == 0


@pytest.mark.parametrize(("config", "total"), [({}, 12), ({"tie_word_embeddings": False}, 24)])
def test_shared_storage_is_a_tie_unless_the_config_denies_it(tmp_path, config, total):
    table = torch.ones(3, 4)
    torch.save({"table.weight": table, "lm_head.weight": table.detach()}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert count_params(tmp_path).total == total


def test_a_repeated_layer_counts_and_is_missed(tiny, tmp_path, cli):
    source = tiny("llama")
    state = load_file(source / "model.safetensors")
    state |= {name.replace("layers.0.", "layers.1."): tensor for name, tensor in state.items() if "layers.0." in name}
    merged = as_pytorch(source, tmp_path / "merged", state)
    assert count_params(merged).total == model_class("llama").from_pretrained(merged).num_parameters()
    without = {name: tensor for name, tensor in state.items() if "layers.1.mlp" not in name}
    assert cli("diff", merged, as_pytorch(source, tmp_path / "without", without)).code == 1


def test_verify_and_activations_never_unpickle(tiny, tmp_path, cli, monkeypatch):
    source = shutil.copytree(tiny("llama", vocab_size=300), tmp_path / "source")
    byte_tokenizer().save_pretrained(source)
    target = as_pytorch(source, tmp_path / "bin", style="strided")
    (tmp_path / "text.txt").write_text("The same text for both. " * 4)
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load was called"))
    assert cli("verify", target).code == 0
    ours, theirs = (cli("activations", f, "--text", tmp_path / "text.txt", "--json").json for f in (target, source))
    assert ours | {"model": ""} == theirs | {"model": ""}


def test_the_scan_names_the_expert_of_a_strided_stack(tmp_path):
    model = small_models.moe(stacked=True)
    stack = model.tensors["model.layers.1.mlp.experts.down_proj"]
    stack[3, 1, 2], stack[7] = float("nan"), 0
    source = model.save(tmp_path / "source")
    target = as_pytorch(source, tmp_path / "bin", style="strided")
    ours, theirs = ([f.message for f in check_model(folder, weights=True).findings] for folder in (target, source))
    assert ours == theirs
    assert ours[0] == "1 NaN value in model.layers.1.mlp.experts.down_proj (expert 3)"


@pytest.fixture
def sharded(tmp_path):
    return as_pytorch(small_models.llama().save(tmp_path / "source"), tmp_path / "bin", style="sharded")


def test_check_finds_a_truncated_and_a_missing_shard(sharded):
    assert codes(sharded) == []
    shard = sorted(sharded.glob("*.bin"))[1]
    shard.write_bytes(shard.read_bytes()[:-1000])
    assert codes(sharded) == ["FFN102"]
    shard.unlink()
    assert codes(sharded) == ["FFN101"]


def test_safetensors_win_unless_the_other_files_are_named(sharded, tmp_path):
    shutil.copy(tmp_path / "source" / "model.safetensors", sharded)
    shards = tuple(sorted(path.name for path in sharded.glob("*.bin")))
    assert (open_checkpoint(sharded).files, codes(sharded)) == (("model.safetensors",), [])
    index = sharded / "pytorch_model.bin.index.json"
    assert (open_checkpoint(index).files, codes(index)) == (shards, [])
    assert open_checkpoint(sharded / shards[0]).partial


def test_safetensors_that_are_not_named_like_a_model_do_not_win(sharded, tmp_path):
    for name in ("vectors.safetensors", "answers.safetensors"):
        shutil.copy(tmp_path / "source" / "model.safetensors", sharded / name)
    assert (open_checkpoint(sharded).index_file, codes(sharded)) == ("pytorch_model.bin.index.json", [])


def test_show_imports_neither_torch_nor_numpy(sharded):
    code = "import sys, ffn_inspect; ffn_inspect.inspect_model(sys.argv[1]); print({'torch', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code, sharded], text=True).strip() == "set()"


@pytest.mark.parametrize("style", ["zipped", "legacy", "strided"])
def test_the_hub_is_read_by_ranges(hub, tmp_path, cli, style):  # noqa: F811
    source = small_models.llama().save(tmp_path / "source")
    state = {"unread": torch.zeros(2_000_000)} | load_file(source / "model.safetensors")
    repo = hub.add("org/old", as_pytorch(source, tmp_path / "bin", state, style))
    assert cli("show", repo).code == 0
    assert len([request for request in hub.requests if request.origin == "cdn"]) <= 2
    hub.requests.clear()
    assert cli("show", f"hf://{repo}/pytorch_model.bin").code == 0
    assert len(hub.requests) == 1
    assert "identical" in cli("diff", source, repo).out
    assert hub.bytes_sent(r"\.bin") < 500_000


def test_a_model_pt_beside_a_config_is_read_only_if_named(sharded, tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    torch.save({"head.weight": torch.ones(3, 3)}, folder / "model.pt")
    assert open_checkpoint(folder).files == ("model.pt",)
    shutil.copy(sharded / "config.json", folder)
    assert open_checkpoint(folder).files == ()
    assert open_checkpoint(folder / "model.pt").files == ("model.pt",)
