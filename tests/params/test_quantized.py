"""A quantizer does not change how many parameters a model has."""

import json

import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import count_params, inspect_model
from ffn_inspect.params import count
from fixtures.checkpoints import write_checkpoint
from fixtures.written import Written, names

NOT_READ = ("hqq", "quanto", "torchao", "sparse24", "mxfp6", "modelopt-gpt_oss", "modelopt-int4-awq")


@pytest.mark.parametrize("name", [name for name in names() if not any(word in name for word in NOT_READ)])
def test_the_counts_are_those_of_the_source(name):
    ours, source = count_params(Written(name).folder), count_params(Written(name).source.folder)
    assert (ours.total, ours.active, ours.parts) == (source.total, source.active, source.parts)


def as_autogptq_stores_it(target, real):
    """Every quantized matrix gets a bias, which is zero unless the matrix is among `real`."""
    folder = Written("gptqmodel-symmetric").folder
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".scales")]:
        module = name.removesuffix(".scales")
        tensors[f"{module}.bias"] = torch.full(tensors[name].shape[1:], float(module.endswith(real)))
    return write_checkpoint(target, json.loads((folder / "config.json").read_text()), tensors)


@pytest.mark.parametrize(("real", "their_size"), [((), 0), (("q_proj", "k_proj", "v_proj"), 64 + 32 + 32)])
def test_only_real_biases_count(tmp_path, real, their_size):
    report = count_params(as_autogptq_stores_it(tmp_path, real))
    source = count_params(Written("gptqmodel-symmetric").source.folder)
    assert (report.total, report.ffn) == (source.total + their_size, source.ffn)
    assert sum(step.count for step in report.reconciliation) == report.total
    [ffn] = report.inspection.ffns
    assert (ffn.basis, ffn.biases) == ("catalog", ())
    assert "biases of zeros" in ffn.extras[0]


def test_biases_that_cannot_be_read_count_with_a_note(tmp_path):
    inspection = inspect_model(as_autogptq_stores_it(tmp_path, ()))
    (tmp_path / "model.safetensors").write_bytes(b"")
    report = count(inspection)
    assert report.total == count_params(Written("gptqmodel-symmetric").source.folder).total + 64 + 32 + 32 + 64
    assert "could not be read" in report.notes[0]


def test_experts_of_several_widths_count_their_own_biases(cli, tmp_path):
    hidden, widths = 8, [16, 16, 24]
    tensors = {}
    for expert, width in enumerate(widths):
        for name, shape in {"up_proj": (width, hidden), "down_proj": (hidden, width)}.items():
            tensors[f"model.layers.0.mlp.experts.{expert}.{name}.weight"] = "F32", shape
            tensors[f"model.layers.0.mlp.experts.{expert}.{name}.bias"] = "F32", shape[:1]
    folder = write_checkpoint(tmp_path, {"hidden_size": hidden, "hidden_act": "gelu"}, tensors)
    shown = cli("show", folder, "--json").json
    expected = {width: widths.count(width) * (2 * hidden * width + width + hidden) for width in widths}
    assert {entry["intermediate_size"]: entry["parameters"] for entry in shown["ffns"]} == expected
    assert shown["params"]["ffn"] == sum(expected.values())


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_gptq_biases_of_either_zero_are_no_parameters(cli, tmp_path, zero):
    source = Written("gptqmodel-symmetric").folder
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.full_like(tensors[name][0], zero)
    folder = write_checkpoint(tmp_path, json.loads((source / "config.json").read_text()), tensors)
    totals = [cli("show", model, "--json").json["params"]["total"] for model in (source, folder)]
    assert totals[0] == totals[1]
