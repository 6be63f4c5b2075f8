"""Work grows no faster than the number of tensors, and absurd counts are refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from ffn_inspect import InspectError, check_model, count_params, diff_models, inspect_model, verify_model
from ffn_inspect.formats.safetensors import header
from fixtures.checkpoints import write_checkpoint
from fixtures.small_models import EXPERT_WIDTH, EXPERTS, HIDDEN, ffn, moe
from fixtures.work import superlinear_lines

MLP = "model.layers.0.mlp"


def of_many_widths(folder, count):
    model = moe(layers=1, num_experts=count).drop(".mlp.").add({f"{MLP}.gate.weight": ("F32", (count, HIDDEN))})
    for number in range(count):
        path, width = f"{MLP}.experts.{number}", HIDDEN + 1 + number
        model.add(ffn(path, width))
        model.add({f"{path}.up_proj.bias": ("F32", (width,)), f"{path}.down_proj.bias": ("F32", (HIDDEN,))})
    return model.save(folder / str(count))


@pytest.mark.parametrize("command", ["show", "params", "check", "check --weights", "diff"])
def test_experts_of_many_widths_cost_in_proportion(cli, tmp_path, command):
    def job(count):
        folder = of_many_widths(tmp_path, count)
        return lambda: cli(*command.split(), folder, *([folder] if command == "diff" else []))

    assert superlinear_lines(job, 20) == {}


def test_diff_parses_each_header_a_fixed_number_of_times(tmp_path, monkeypatch):
    folder = moe(layers=1, num_experts=EXPERTS).save(tmp_path, shards=30)
    parsed, read_header = [], header.read_header
    monkeypatch.setattr(header, "read_header", lambda source, file: parsed.append(file) or read_header(source, file))
    assert diff_models(folder, folder).status == "same"
    assert max(map(parsed.count, parsed)) == 4  # each side, to open it and to find its tensors


def test_a_plain_expert_of_twice_the_width_is_not_taken_for_a_fused_one(tmp_path):
    model = moe(layers=1, num_experts=2).drop(".experts.")
    model.config["model_type"] = "unheard_of"
    for number, width in enumerate((48, 96)):
        model.add(ffn(f"{MLP}.experts.{number}", width, names=("up_proj", "down_proj")))
    found = inspect_model(model.save(tmp_path)).ffns
    assert sorted((entry.intermediate_size, entry.fused) for entry in found) == [(48, None), (96, None)]


@pytest.mark.parametrize("command", [inspect_model, check_model, lambda folder: diff_models(folder, folder)])
def test_a_billion_stacked_experts_are_refused(tmp_path, command):
    shapes = {"gate_up_proj": (10**9, 2, 2), "down_proj": (10**9, 2, 2)}
    model = moe(layers=1, stacked=True).add({f"{MLP}.experts.{name}": ("F16", shape) for name, shape in shapes.items()})
    with pytest.raises(InspectError, match="the limit is 65,536"):
        command(model.save(tmp_path))


@pytest.mark.parametrize("matrix", ["gate_proj", "up_proj", "down_proj"])
def test_one_expert_in_another_dtype_is_still_an_expert(tmp_path, matrix):
    sound, mixed, name = moe(), moe(), f"{MLP}.experts.3.{matrix}.weight"
    mixed.tensors[name] = mixed.tensors[name].astype(np.float16)
    sound, mixed = sound.save(tmp_path / "sound"), mixed.save(tmp_path / "mixed")
    assert [finding.name for finding in check_model(mixed, weights=True).findings] == ["mixed-dtypes"]
    assert [(entry.experts, entry.intermediate_size) for entry in inspect_model(mixed).ffns] == [
        (EXPERTS, EXPERT_WIDTH)
    ]
    counts = [(report.total, report.active, report.ffn_flops) for report in map(count_params, (sound, mixed))]
    assert counts[0] == counts[1]
    diff = diff_models(sound, mixed)
    assert (diff.status, [change.experts for change in diff.changes if change.relation == "close"]) == ("same", [(3,)])


def test_a_mixture_with_one_expert_in_another_dtype_verifies(tiny, tmp_path):
    source = tiny("mixtral")
    tensors, name = load_file(source / "model.safetensors"), "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    tensors[name] = tensors[name].astype(np.float16)
    folder = write_checkpoint(tmp_path, json.loads((source / "config.json").read_text()), tensors)
    verification = verify_model(folder, layers=[0], all_experts=True)
    assert verification.status == "verified"
    assert all(1 in verdict.experts for verdict in verification.blocks if verdict.part == "routed_experts")
