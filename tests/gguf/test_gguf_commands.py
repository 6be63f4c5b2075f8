"""show, params, diff and check on what llama.cpp's converter and llama-quantize wrote."""

from functools import partial

import gguf
import numpy as np
import pytest

from ffn_inspect import check_model, count_params, diff_models, inspect_model
from ffn_inspect.detect.catalog.llama_cpp import architectures, graph_for
from fixtures.gguf import model, observed_names, rewritten, source

LOST = {"llama-relu2": "form", "qwen3_moe-raw": "routing", "gpt_oss-limit": "form"}
ALL = [*observed_names(), "wide"]


def faults(diff):
    changes = [change for change in diff.changes if change.relation not in ("identical", "close")]
    return {(change.place.layer, change.part, change.relation) for change in changes}


def codes(path, **options):
    return [finding.code for finding in check_model(path, **options).findings if finding.severity != "note"]


@pytest.mark.parametrize("name", ALL)
def test_conversion(name):
    assert count_params(model(name)).parts == count_params(source(name)).parts
    assert count_params(model(name)).active == count_params(source(name)).active
    assert {ffn.basis for ffn in inspect_model(model(name)).ffns} == {"catalog"}
    checked = check_model(model(name), weights=True, strict=True)
    assert checked.status == "passed"
    assert [skip for skip in checked.skipped if not skip.code.startswith("FFN52")] == []  # these models are untrained
    diff = diff_models(source(name), model(name))
    assert {part for _, part, _ in faults(diff)} == ({LOST[name]} if name in LOST else set())
    assert (diff.status == "same") == (name not in LOST)


def test_rows_say_whether_they_were_run():
    ran = {inspect_model(model(name)).model_type for name in observed_names()}
    for architecture in architectures():
        assert graph_for(architecture).source.startswith("only read") == (architecture not in ran)


def test_types_by_matrix_and_layer(cli):
    rows = cli("show", model("wide"), "--format", "json").json["stored_types"]
    ours = {f"blk.{layer}.ffn_{row['matrix']}.weight": row["type"] for row in rows for layer in row["layers"]}
    theirs = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(model("wide")).tensors}
    assert len(ours) == 21
    assert ours.items() <= theirs.items()
    assert "Q4_0 in 0; Q4_1 in 1" in cli("show", model("wide")).out


def test_architecture_without_a_row(cli, tmp_path):
    path = rewritten("mixtral", tmp_path / "new.gguf", {"general.architecture": "new", "new.expert_used_count": 2})
    (ffn,) = inspect_model(path).layer_ffns
    assert (ffn.basis, ffn.mixture.basis, ffn.experts, ffn.experts_per_token) == ("unknown", "unknown", 4, 2)
    assert "no row for llama.cpp's new" in ffn.doubts[0]
    assert cli("diff", source("mixtral"), path).code == 2
    assert codes(path) == []


@pytest.mark.parametrize(
    "key", ["expert_gating_func", "expert_weights_norm", "expert_weights_scale", "expert_group_count"]
)
def test_lost_routing_key(tmp_path, key):
    path = rewritten("deepseek_v3", tmp_path / "lost.gguf", {f"deepseek2.{key}": None})
    diff = diff_models(source("deepseek_v3"), path, headers_only=True)
    assert [found.what for found in diff.structure if found.finding] == ["routing"]


def test_clamp_is_by_layer_and_only_where_llama_cpp_reads_it(tmp_path):
    def limits(architecture):
        keys = {"general.architecture": architecture, f"{architecture}.swiglu_clamp_shexp": [0.0, 7.0]}
        ffns = inspect_model(rewritten("llama", tmp_path / "clamped.gguf", keys)).layer_ffns
        return [(ffn.form.limit, ffn.form.clamp) for ffn in ffns]

    assert limits("step35") == [(None, None), (7, "after")]
    assert limits("llama") == [(None, None), (None, None)]


def test_swapped_gate_and_up(tmp_path):
    def swap(tensors):
        gate, up = "blk.6.ffn_gate.weight", "blk.6.ffn_up.weight"
        tensors[gate], tensors[up] = tensors[up], tensors[gate]

    path = rewritten("wide", tmp_path / "swapped.gguf", edit=swap)
    assert faults(diff_models(source("wide"), path)) == {(6, "gate", "swapped"), (6, "up", "swapped")}


def test_damage_shows_in_every_type(tmp_path):
    def exchange_rows(tensors):
        for name, (values, _) in tensors.items():
            if "ffn" in name and values.ndim == 2:
                values[[0, 1]] = values[[1, 0]]

    path = rewritten("wide", tmp_path / "damaged.gguf", edit=exchange_rows)
    expected = {(layer, part, "changed") for layer in range(7) for part in ("gate", "up", "down")}
    assert faults(diff_models(source("wide"), path)) == expected


def test_nan_scale_in_every_type(tmp_path):
    def spoil(tensors):
        for name, (values, kind) in tensors.items():
            if "ffn" in name and values.ndim == 2:
                values[3, : gguf.GGML_QUANT_SIZES[kind][1]] = 0xFF

    (finding,) = check_model(rewritten("wide", tmp_path / "nan.gguf", edit=spoil), weights=True).findings
    assert (finding.code, len(finding.tensors)) == ("FFN501", 21)


def test_zeroed_expert(tmp_path):
    path = rewritten("mixtral", tmp_path / "zero.gguf", edit=lambda t: t["blk.0.ffn_up_exps.weight"][0][2].fill(0))
    assert [(found.code, found.experts) for found in check_model(path, weights=True).findings] == [("FFN503", (2,))]


@pytest.mark.parametrize(
    ("name", "keys", "code"),
    [
        ("llama", {"llama.feed_forward_length": 32}, "FFN250"),
        ("llama", {"llama.embedding_length": None}, "FFN250"),
        ("mixtral", {"llama.expert_count": 8}, "FFN250"),
        ("qwen3_moe", {"qwen3moe.expert_feed_forward_length": 9}, "FFN250"),
        ("llama", {"llama.block_count": 3}, "FFN251"),
        ("llama", {"llama.block_count": 1}, "FFN251"),
        ("mixtral", {"llama.expert_used_count": 5}, "FFN252"),
        ("mixtral", {"llama.expert_used_count": None}, "FFN252"),
        ("deepseek_v3", {"deepseek2.expert_group_count": 3}, "FFN252"),
    ],
)
def test_metadata_against_shapes(tmp_path, name, keys, code):
    assert codes(rewritten(name, tmp_path / "wrong.gguf", keys)) == [code]


@pytest.mark.parametrize(
    ("name", "dropped", "code"),
    [
        ("llama", "blk.1.ffn_gate.", "FFN251"),
        ("llama", "blk.1.ffn_down.", "FFN211"),
        ("llama", "blk.1.", "FFN251"),
        ("deepseek_v3", "_shexp", "FFN251"),
        ("mixtral", "ffn_gate_inp", "FFN224"),
    ],
)
def test_missing_tensors(tmp_path, name, dropped, code):
    def drop(tensors):
        for lost in [key for key in tensors if dropped in key]:
            del tensors[lost]

    assert codes(rewritten(name, tmp_path / "less.gguf", edit=drop)) == [code]


def test_tensor_that_the_graph_does_not_use_is_unexplained(cli, tmp_path):
    bias = np.ones(24, np.float32), gguf.GGMLQuantizationType.F32
    path = rewritten("qwen2", tmp_path / "more.gguf", edit=lambda tensors: tensors.update({"blk.0.ffn_up.bias": bias}))
    assert [item.name for item in inspect_model(path).ffns[0].unexplained] == ["ffn_up.bias"]
    assert cli("diff", source("qwen2"), path).code == 2


def test_expectations(cli, tmp_path):
    expected = tmp_path / "expected.toml"
    assert cli("check", model("deepseek_v3"), "--write-expect", expected).code == 0
    assert cli("check", model("deepseek_v3"), "--expect", expected, "--expect-form", "swiglu", "--tp", 2).code == 0
    changed = rewritten("deepseek_v3", tmp_path / "changed.gguf", {"deepseek2.expert_used_count": 3})
    assert cli("check", changed, "--expect", expected).code == 1


@pytest.mark.parametrize("dead", [slice(3, 5), slice(None)], ids=["rows", "matrix"])
def test_dead_weights_round_to_zero(tmp_path, dead):
    def store(tensors, kind):
        values = np.random.default_rng(0).normal(0, 0.02, (256, 32)).astype(np.float32)
        values[dead] *= 1e-12
        tensors["blk.0.ffn_down.weight"] = gguf.quantize(values, kind), kind

    kinds = gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q8_0
    a, b = (rewritten("wide", tmp_path / f"{kind.name}.gguf", edit=partial(store, kind=kind)) for kind in kinds)
    assert diff_models(a, b).status == "same"
