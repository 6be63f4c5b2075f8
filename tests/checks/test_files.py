import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect import InspectError, check_model
from fixtures.checkpoints import write_safetensors
from fixtures.small_models import ffn, fp8, llama, moe, normal

INDEX, SECOND = "model.safetensors.index.json", "model-00002-of-00003.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def remap(folder, change):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": change(index["weight_map"])}))


@pytest.fixture
def sharded(tmp_path):
    """The second shard begins within layer 1's experts and ends within layer 2's."""
    return fp8(moe(layers=4)).save(tmp_path / "sharded", shards=3)


def test_a_missing_shard_is_one_finding_with_file_and_layers(sharded, only, check):
    (sharded / SECOND).unlink()
    only(sharded, "FFN101", "error", SECOND, "model.layers.{1-2}", weights=True)
    result = check(sharded, weights=True)
    assert not {"FFN201", "FFN223", "FFN501"} & set(result.passed)


def test_the_other_layers_are_still_checked_beside_a_missing_shard(tmp_path, check):
    folder = moe(layers=4).drop("layers.3.mlp.experts.7.").save(tmp_path, shards=3)
    (folder / "model-00001-of-00003.safetensors").unlink()
    assert [(f.code, f.experts) for f in check(folder).findings] == [("FFN101", ()), ("FFN223", (7,))]


def test_a_missing_shard_without_an_index_gives_no_cascade(sharded, check):
    (sharded / SECOND).unlink()
    (sharded / INDEX).unlink()
    assert [finding.code for finding in check(sharded).findings] == ["FFN101", "FFN108"]


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda data: data[:-100], "FFN102", "100 bytes"),
        (lambda data: data[:50], "FFN102", "truncated"),
        (lambda data: data + b"x", "FFN102", "after its last tensor"),
        (lambda data: POINTER, "FFN103", "git lfs pull"),
        (lambda data: data[:8] + b"[" + data[9:], "FFN104", "broken header"),
    ],
)
def test_a_damaged_shard_is_one_finding(sharded, only, damage, code, words):
    (sharded / SECOND).write_bytes(damage((sharded / SECOND).read_bytes()))
    finding = only(sharded, code, "error", SECOND, words, weights=True)
    assert finding.tensors or "after" in words


def test_a_lone_pointer_fails(tmp_path, only):
    (llama().save(tmp_path) / "model.safetensors").write_bytes(POINTER)
    only(tmp_path, "FFN103", "error", "git lfs pull")


def test_many_short_shards_are_one_finding(sharded, only):
    for shard in sharded.glob("*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-4])
    assert len(only(sharded, "FFN102", "error", "2 more files").tensors) == 3


def test_a_stale_index_is_no_incomplete_download(sharded, only, check):
    remap(sharded, lambda files: {name: file.replace("00003.", "00013.") for name, file in files.items()})
    only(sharded, "FFN108", "warning", "stale")
    assert "FFN223" in check(sharded).passed


def test_an_unindexed_shard_is_a_warning(tmp_path, only):
    folder = llama(mtp_num_hidden_layers=1).save(tmp_path, shards=3)
    write_safetensors(folder / "model-mtp-00001.safetensors", ffn("mtp.layers.0.mlp"))
    assert len(only(folder, "FFN109", "warning", "model-mtp-00001").tensors) == 3


def test_an_index_that_promises_absent_tensors(tmp_path, only):
    folder = llama().drop("layers.1.mlp.up_proj").save(tmp_path, shards=3)
    remap(folder, lambda files: files | {"model.layers.1.mlp.up_proj.weight": SECOND})
    only(folder, "FFN106", "error", "no shard holds")


def test_a_name_in_two_shards_names_both(tmp_path, only):
    folder = llama().save(tmp_path, shards=3)
    name = "model.layers.0.mlp.gate_proj.weight"
    write_safetensors(folder / "overlay.safetensors", {name: normal(64, 32)})
    remap(folder, lambda files: files | {name: "overlay.safetensors"})
    only(folder, "FFN110", "warning", "overlay.safetensors", "model-00001-of-00003", "depends on the loader")


def test_old_tensors_in_a_reused_shard_name_both_files(tmp_path, only):
    model = llama()
    folder, name = model.save(tmp_path, shards=3), "model.layers.0.mlp.gate_proj.weight"
    own = [tensor for tensor, file in json.loads((folder / INDEX).read_text())["weight_map"].items() if file == SECOND]
    write_safetensors(folder / SECOND, {tensor: model.tensors[tensor] for tensor in (*own, name)})
    assert only(folder, "FFN110", "warning", SECOND, "model-00001-of-00003").tensors == (name,)


def test_a_second_copy_in_another_layout_is_sound(sharded, clean):
    write_safetensors(sharded / "consolidated.safetensors", ffn("layers.0.feed_forward", names=("w1", "w3", "w2")))
    clean(sharded)


def test_a_leftover_adapter(sharded, only):
    (sharded / "adapter_config.json").write_text("{}")
    only(sharded, "FFN111", "warning", "adapter")


@pytest.mark.parametrize("name", ["../outside.safetensors", "a/../../outside.safetensors", "{tmp}/outside.safetensors"])
def test_an_index_cannot_lead_outside(sharded, tmp_path, only, check, name):
    (sharded / SECOND).rename(tmp_path / "outside.safetensors")
    name = name.format(tmp=tmp_path)
    remap(sharded, lambda files: {tensor: name if file == SECOND else file for tensor, file in files.items()})
    only(sharded, "FFN107", "error", "outside the model's folder", weights=True)
    assert name not in check(sharded).files


def test_new_and_unknown_dtypes_do_not_stop_the_check(only, check):
    model = llama().add({"a": ("F8_E8M0", (4,)), "model.layers.0.mlp.up_proj.weight": ("F3", (64, 32), b"123")})
    result = check(model, weights=True)
    assert result.status == "passed"
    assert "FFN105" in {finding.code for finding in result.findings}
    assert "FFN501" not in result.passed


def test_another_librarys_weights_are_not_checked(tmp_path, cli):
    (llama().drop("model").save(tmp_path) / "openvino_model.bin").write_bytes(b"x")
    outcome = cli("check", tmp_path)
    assert outcome.code == 2
    assert "not checked" in outcome.out
    assert "passed" not in outcome.out


def test_a_model_without_ffns_gets_the_file_rules(clean):
    model = llama().drop("mlp")
    model.config = {"model_type": "mamba"}
    result = clean(model)
    assert "FFN102" in result.passed
    assert "FFN201" in {skip.code for skip in result.skipped}


@pytest.mark.parametrize("config", [None, {"dim": 32}])
def test_ffns_that_may_have_been_overlooked_are_no_pass(check, config):
    model = llama().drop("mlp")
    model.config = config
    assert check(model).unchecked == "no FFN was found"
    assert check(model, select="FFN1").status == "passed"


def test_the_scope_of_a_model_without_ffns(tmp_path, clean):
    write_safetensors(tmp_path / "model.safetensors", {"backbone.layers.0.mixer.A_log": normal(4, 4)})
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    assert clean(tmp_path, weights=True).checked[-1] == "NaN and infinity in 1 tensor"


def test_one_shard_alone_raises_no_alarm(sharded, clean):
    assert "FFN223" not in clean(sharded / SECOND, weights=True).passed


def test_a_folder_needs_a_config_and_a_file_does_not(tmp_path, only, clean):
    (llama().save(tmp_path) / "config.json").unlink()
    only(tmp_path, "FFN308", "warning", "no config.json")
    clean(tmp_path / "model.safetensors", weights=True)


def test_a_broken_config_leaves_the_other_rules_running(sharded, only, check):
    (sharded / "config.json").write_text("{")
    only(sharded, "FFN301", "error", "not valid JSON")
    assert "FFN401" in check(sharded).passed


@pytest.mark.parametrize(
    ("file", "encoding", "code", "words"),
    [
        ("config.json", "utf-8-sig", "FFN301", "byte-order mark, which"),
        ("config.json", "utf-16", "FFN301", "UTF-16"),
        ("config.json", "utf-16-le", "FFN301", "UTF-16"),
        (INDEX, "utf-8-sig", "FFN106", "byte-order mark, which"),
    ],
)
def test_an_encoding_that_loaders_refuse(sharded, only, check, file, encoding, code, words):
    passed = set(check(sharded).passed)
    (sharded / file).write_text((sharded / file).read_text(), encoding=encoding)
    with pytest.raises(ValueError, match=r"BOM|codec|Expecting"):
        json.loads((sharded / file).read_text(encoding="utf-8"))  # as transformers reads both files
    only(sharded, code, "error", file, words)
    assert passed - set(check(sharded).passed) == {code}


@pytest.fixture(scope="module")
def victim(tmp_path_factory):
    return fp8(moe(), modules_to_not_convert=["lm_head"]).save(tmp_path_factory.mktemp("victim"), shards=3)


def outcome_with(file, content):
    before = file.read_bytes()
    file.write_bytes(content)
    try:
        return check_model(file.parent, weights=True, tp=1, expect_form="swiglu")
    except InspectError as error:
        assert error.message
    finally:
        file.write_bytes(before)


@given(st.sampled_from(["config.json", INDEX, SECOND]), st.floats(0, 1, exclude_max=True))
def test_any_cut_is_a_finding(victim, name, share):
    content = (victim / name).read_bytes()
    assert outcome_with(victim / name, content[: int(len(content) * share)]).status == "failed"


@given(st.sampled_from([INDEX, SECOND]), st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_any_changed_byte_of_a_header_or_index_is_noticed(victim, name, share, flip):
    content = bytearray((victim / name).read_bytes())
    start, stop = (content.index(b'"weight_map"'), len(content)) if name == INDEX else (0, content.index(b"]}}"))
    at = start + int((stop - start) * share)
    is_harmless = chr(content[at]).isspace() or (name != INDEX and b"__meta" in content[max(0, at - 30) : at])
    content[at] ^= flip
    result = outcome_with(victim / name, content)
    assert result is None or result.findings or is_harmless


SCALARS = st.none() | st.booleans() | st.integers() | st.sampled_from([10**9, 10**400]) | st.floats() | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2)
)
KEYS = [*moe().config, "hidden_act", "num_local_experts", "mlp_only_layers", "auto_map", "num_nextn_predict_layers"]
SCHEME_KEYS = ["quant_method", "ignore", "config_groups", "dynamic", "weight_block_size", "quantization_status", "bits"]


@given(
    st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3), st.dictionaries(st.sampled_from(SCHEME_KEYS), VALUES)
)
def test_any_value_in_the_config_gets_an_answer(victim, keys, scheme):
    config = json.loads((victim / "config.json").read_text())
    config["quantization_config"] |= scheme
    result = outcome_with(victim / "config.json", json.dumps(config | keys).encode())
    assert "FFN101" in result.passed
