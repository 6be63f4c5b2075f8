"""FFNs that do more than their form, stored as llama.cpp's converter stores them (`conversion/*.py`)."""

import gguf
import pytest
from safetensors.torch import load_file

from ffn_inspect import diff_models, inspect_model
from fixtures.gguf import finish

NAMES = {"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "ffn_sub_norm": "ffn_sub_norm"}


def converted(source, path, architecture, factors):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, tensor in load_file(source / "model.safetensors").items():
        words = name.split(".")
        if words[-2] in NAMES and words[-1] == "weight":
            values = tensor.float() * factors.get(words[-2], 1)
            writer.add_tensor(f"blk.{words[2]}.{NAMES[words[-2]]}.weight", values.numpy())
    finish(writer)
    return path


def faults(diff):
    return {change.part for change in diff.changes if change.relation not in ("identical", "close")}


@pytest.mark.parametrize(("up", "status"), [(1, "unconfirmed"), (0, "different")])
def test_folded_multipliers_are_no_difference(tiny, tmp_path, up, status):
    source = tiny("falcon_h1", mlp_multipliers=[0.5, 0.25])
    factors = {"gate_proj": 0.5, "down_proj": 0.25, "up_proj": up}
    path = converted(source, tmp_path / "m.gguf", "falcon-h1", factors)
    assert diff_models(source, path).status == diff_models(path, source).status == status


def test_constants_that_move_into_the_metadata_are_not_missed(tiny, tmp_path):
    source = tiny("apertus")
    assert diff_models(source, converted(source, tmp_path / "m.gguf", "apertus", {})).status == "unconfirmed"


@pytest.mark.parametrize(("factor", "parts"), [(1, {"form"}), (2, {"form", "norm.weight"})])
def test_bitnet_keeps_its_inner_norm_and_loses_its_activation(tiny, tmp_path, factor, parts):
    source = tiny("bitnet")
    path = converted(source, tmp_path / "m.gguf", "bitnet", {"ffn_sub_norm": factor})
    assert {ffn.basis for ffn in inspect_model(path).ffns} == {"catalog"}
    assert faults(diff_models(source, path)) == parts
