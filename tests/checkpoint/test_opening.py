"""What MODEL can be, and which of a folder's files are read."""

import json
import shutil
import subprocess
import sys

import pytest

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.errors import InspectError
from fixtures.checkpoints import write_checkpoint, write_safetensors

INDEX, FIRST = "model.safetensors.index.json", "model-00001-of-00003.safetensors"
OTHER = {"other.weight": ("F32", (2,))}


def tensor_count(checkpoint):
    return sum(weight.count for weight in checkpoint.weights)


def test_experts_are_folded_across_shards_and_found_again(folder, tensors):
    checkpoint = open_checkpoint(folder)
    assert (len(checkpoint.weights), checkpoint.problems, checkpoint.notes) == (5, (), ())
    weight = next(weight for weight in checkpoint.weights if weight.name == "layers.0.mlp.experts.*.up.weight")
    assert checkpoint.expert_ids(weight) == tuple(range(12))
    members = checkpoint.tensors(weight.values)
    assert [member.name for member in members] == [weight.name.replace("*", str(e)) for e in range(12)]
    assert len({member.file for member in members}) == 2
    for member in members:
        assert checkpoint.read(member) == tensors[member.name].tobytes()
    assert checkpoint.tensor("layers.0.mlp.experts.12.up.weight") is None


def test_ranges_end_with_the_tensor(folder, tensors):
    checkpoint = open_checkpoint(folder)
    tensor, data, buffer = checkpoint.tensor("embed.weight"), tensors["embed.weight"].tobytes(), bytearray(100)
    assert checkpoint.read(tensor, 8, 999) == data[8:]
    assert (checkpoint.read_into(tensor, buffer, 100), buffer[:28]) == (28, data[100:])


@pytest.mark.parametrize(
    ("name", "folded"),
    [
        ("a.3.local_experts.10.w", "a.3.local_experts.*.w"),
        ("a.3.mlp.experts.expert_7.wi.weight", "a.3.mlp.experts.expert_*.wi.weight"),
        ("a.experts.4", "a.experts.*"),
        ("a.experts.4x.w", "a.experts.4x.w"),
        ("a.experts.04.w", "a.experts.04.w"),
        ("line\nbreak.experts.2.w", "line\nbreak.experts.*.w"),
    ],
)
def test_only_the_expert_number_is_folded(tmp_path, name, folded):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, {}, {name: ("F32", (1,))} | OTHER))
    assert [weight.name for weight in checkpoint.weights] == [folded, "other.weight"]
    assert checkpoint.tensor(name).name == name


@pytest.mark.parametrize("file", ["", "config.json", INDEX])
def test_folder_config_and_index_mean_the_whole_model(folder, tensors, file):
    checkpoint = open_checkpoint(folder / file)
    assert (tensor_count(checkpoint), checkpoint.config, checkpoint.partial) == (49, {"model_type": "any"}, False)


def test_a_renamed_index_is_not_taken_for_a_config(folder):
    checkpoint = open_checkpoint((folder / INDEX).rename(folder / "index (1).json"))
    assert (tensor_count(checkpoint), checkpoint.config_file) == (49, "config.json")


def test_one_shard_is_partial(folder):
    checkpoint = open_checkpoint(folder / FIRST, tolerant=True)
    assert (tensor_count(checkpoint), checkpoint.config_file, checkpoint.partial) == (16, "config.json", True)
    assert not checkpoint.problems


def test_cache_entry(folder, tmp_path):
    entry, commit = tmp_path / "models--org--name", "a" * 40
    (entry / "snapshots" / commit).mkdir(parents=True)
    (entry / "snapshots" / ("b" * 40)).mkdir()
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(commit)
    for file in folder.iterdir():
        (entry / "snapshots" / commit / file.name).symlink_to(file)
    checkpoint = open_checkpoint(entry)
    assert (checkpoint.name, checkpoint.revision, tensor_count(checkpoint)) == ("org/name", commit, 49)
    with pytest.raises(InspectError, match="no snapshot of v2"):
        open_checkpoint(entry, revision="v2")


def test_the_single_file_beats_the_index_and_the_config_beats_both(folder):
    write_safetensors(folder / "model.safetensors", OTHER)
    assert open_checkpoint(folder).files == ("model.safetensors",)
    (folder / "config.json").write_text(json.dumps({"transformers_weights": INDEX}))
    assert tensor_count(open_checkpoint(folder)) == 49


def test_mistral_files_are_read_only_in_place_of_the_others(folder):
    write_safetensors(folder / "consolidated.safetensors", OTHER)
    (folder / "params.json").write_text('{"dim": 8}')
    both = open_checkpoint(folder, tolerant=True)
    assert (tensor_count(both), both.config_file, both.problems) == (49, "config.json", ())
    assert "consolidated.safetensors" in both.notes[0]
    assert open_checkpoint(folder / "params.json").files == ("consolidated.safetensors",)
    for file in folder.glob("model*"):
        file.unlink()
    alone = open_checkpoint(folder)
    assert (tensor_count(alone), alone.config_file, alone.config) == (1, "params.json", {"dim": 8})


def test_an_odd_name_is_read_if_it_is_the_only_one(tmp_path):
    write_safetensors(tmp_path / "model.fp16.safetensors", OTHER)
    assert open_checkpoint(tmp_path).files == ("model.fp16.safetensors",)
    write_safetensors(tmp_path / "model.ema.safetensors", OTHER)
    with pytest.raises(InspectError, match="2 sets"):
        open_checkpoint(tmp_path)


def test_a_diffusers_pipeline_lists_its_components(tmp_path):
    (tmp_path / "model_index.json").write_text("{}")
    for part in ("transformer", "vae"):
        write_safetensors(write_checkpoint(tmp_path / part, {}, {}) / "diffusion_pytorch_model.safetensors", OTHER)
    with pytest.raises(InspectError, match="diffusers") as caught:
        open_checkpoint(tmp_path)
    assert caught.value.hint.endswith("--subfolder: transformer, vae")
    assert tensor_count(open_checkpoint(tmp_path, subfolder="./vae/")) == 1


def test_an_adapter_without_tensors_names_its_base(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    with pytest.raises(InspectError, match="adapter for org/base"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(("file", "word"), [("optimizer.pt", "not named like"), ("README", "no ")])
def test_without_weights_there_is_the_config_alone(tmp_path, file, word):
    (tmp_path / file).touch()
    with pytest.raises(InspectError, match=word):
        open_checkpoint(tmp_path)
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, {"a": 1}, {}))
    assert (checkpoint.weights, checkpoint.config) == ((), {"a": 1})
    assert word in checkpoint.notes[0]


def test_an_index_without_any_shard_leaves_the_config(folder):
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    assert "config alone" in open_checkpoint(folder).notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_as_editors_save_them(folder, encoding):
    (folder / "config.json").write_text('{\r\n "name": "é"\r\n}\r\n', encoding=encoding, newline="")
    (folder / INDEX).write_text((folder / INDEX).read_text(), encoding="utf-8-sig", newline="\r\n")
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.config, tensor_count(checkpoint)) == ({"name": "é"}, 49)


@pytest.mark.parametrize("typo", ["./nowhere", "/no/where", "~/nowhere", "a/b/c", "out/config.json", "my model", "a/"])
def test_what_cannot_be_an_id_is_a_missing_path(typo):
    with pytest.raises(InspectError, match="no such file or folder"):
        open_checkpoint(typo)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"revision": "v1"}, "local path"), ({"subfolder": "../x"}, "outside"), ({"subfolder": "x"}, "no folder x")],
)
def test_options_that_do_not_fit_a_folder(folder, options, message):
    with pytest.raises(InspectError, match=message):
        open_checkpoint(folder, **options)


@pytest.fixture
def large_index(tmp_path):
    tensors = {f"model.layers.{n // 100}.mlp.experts.{n % 100}.up_proj.weight": ("F32", (1,)) for n in range(4000)}
    return write_checkpoint(tmp_path / "large", {}, tensors, shards=3)


def test_a_large_index_still_decides_between_files(large_index):
    shutil.copy(large_index / FIRST, large_index / "model-00001-of-00009.safetensors")
    assert tensor_count(open_checkpoint(large_index)) == 4000
    (large_index / FIRST).unlink()
    (large_index / "model-00001-of-00009.safetensors").unlink()
    with pytest.raises(InspectError, match=f"{FIRST} is missing"):
        open_checkpoint(large_index)


def test_a_folder_needs_no_heavy_library(folder):
    heavy = "{'torch', 'numpy', 'huggingface_hub'} & set(sys.modules)"
    code = f"import sys, ffn_inspect.checkpoint as c; c.open_checkpoint(sys.argv[1]); assert not {heavy}"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.mark.parametrize(
    ("file", "renamed"),
    [("config.json", "config.JSON"), ("model.safetensors.index.json", "model.safetensors.index.Json")],
)
def test_a_json_suffix_may_have_any_case(folder, file, renamed):
    expected = open_checkpoint(folder)
    checkpoint = open_checkpoint((folder / file).rename(folder / renamed))
    assert (checkpoint.config, checkpoint.weights) == (expected.config, expected.weights)


def test_a_safetensors_suffix_may_have_any_case(tmp_path, tensors):
    expected = open_checkpoint(write_checkpoint(tmp_path, {}, tensors)).weights
    assert open_checkpoint((tmp_path / "model.safetensors").rename(tmp_path / "a.SafeTensors")).weights == expected
