"""Wrong shardings and packings, each made here as a converter would make it, are named by `diff`."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import inspect_model
from ffn_inspect.checkpoint.rearrangements import rearrangements
from ffn_inspect.diff.group_scales import Groups, wrong_scales
from fixtures.pairs import dense_name, llama
from fixtures.quantized import quantize_checkpoint
from fixtures.written import FOLDER, UNREAD, names

GATE, UP, DOWN = (dense_name(1, role) for role in ("gate", "up", "down"))
SHARDS = "tensor-parallel shards"


def split_by_shard(tensors, shards):
    halves = [shard.chunk(2) for shard in torch.cat([tensors[GATE], tensors[UP]]).chunk(shards)]
    return {GATE: torch.cat([gate for gate, _ in halves]), UP: torch.cat([up for _, up in halves])}


def joined_by_shard(tensors, shards, first=GATE, second=UP):
    ranks = zip(tensors[first].chunk(shards), tensors[second].chunk(shards), strict=True)
    return dict(zip((first, second), torch.cat([torch.cat(rank) for rank in ranks]).chunk(2), strict=True))


def gathered(tensors, name, order):
    axis = int(name == DOWN)
    shards = [*tensors[name].chunk(len(order), axis)]
    return {name: torch.cat([0 * shards[0] if at is None else shards[at] for at in order], axis)}


def along(tensors, name, cut, joined):
    return {name: torch.cat(tensors[name].chunk(4, cut), joined).reshape(tensors[name].shape)}


SHARDINGS = {
    f"gate and up lay in two halves, but were split as 4 {SHARDS}": lambda t: split_by_shard(t, 4),
    f"rows were joined from 2 {SHARDS}": lambda t: joined_by_shard(t, 2),
    f"rows were joined from 8 {SHARDS}": lambda t: joined_by_shard(t, 8),
    f"rows were joined from 4 {SHARDS} (up first)": lambda t: joined_by_shard(t, 4, UP, GATE),
    f"4 {SHARDS} were gathered in the order 2, 0, 3, 1": lambda t: gathered(t, DOWN, [2, 0, 3, 1]),
    f"2 {SHARDS} were gathered in the order 1, 0": lambda t: gathered(t, UP, [1, 0]),
    f"all 4 {SHARDS} are copies of shard 0": lambda t: gathered(t, GATE, [0, 0, 0, 0]),
    f"of 4 {SHARDS}, shard 3 is a copy of shard 2": lambda t: gathered(t, DOWN, [0, 1, 2, 2]),
    f"of 8 {SHARDS}, shard 5 is missing": lambda t: gathered(t, DOWN, [0, 1, 2, 3, 4, None, 6, 7]),
    f"of 4 {SHARDS}, all but shard 0 are missing": lambda t: gathered(t, UP, [0, None, None, None]),
    f"4 {SHARDS} were joined along the wrong axis": lambda t: along(t, DOWN, 1, 0) | along(t, UP, 0, 1),
}


def named(report):
    return {(change["relation"], change["detail"]) for change in report.findings}


@pytest.mark.parametrize("text", SHARDINGS)
def test_a_wrong_sharding_is_named_through_quantization(diff, save, tmp_path, text):
    config, tensors = llama(hidden=64, width=96)
    wrong = SHARDINGS[text](tensors)
    quantize_checkpoint(save(config, tensors | wrong), tmp_path / "int4", "packed_ct")
    report = diff((config, tensors), tmp_path / "int4")
    assert (report.code, named(report)) == (1, {("missharded", text)})
    assert {dense_name(change["layer"], change["part"]) for change in report.findings} == set(wrong)


@pytest.mark.parametrize("text", SHARDINGS)
def test_the_catalogue_gives_the_matrix_that_the_mistake_gives(save, text):
    config, tensors = llama(hidden=64, width=96)
    inspection = inspect_model(save(config, tensors))
    matrices = inspection.layer_ffns[1].matrices(inspection.checkpoint)
    [entry] = [entry for entry in rearrangements(matrices) if entry.text == text]
    wrong = SHARDINGS[text](tensors)
    for role in matrices:
        if dense_name(1, role) in wrong:
            assert np.array_equal(entry.apply(matrices, role), wrong[dense_name(1, role)].numpy())


def test_a_fault_that_only_resembles_a_lost_shard_is_not_named(diff):
    config, tensors = llama(hidden=64, width=96)
    cut = tensors[UP].clone()
    cut[41:] = 0
    assert diff((config, tensors), (config, tensors | {UP: cut})).found == {(1, "up", "changed")}


def stored(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def altered(tensors, ending, change):
    names = [name for name in tensors if ".mlp." in name and name.endswith(ending)]
    assert names
    return tensors | {name: change(tensors[name]).contiguous() for name in names}


def nibbles(order):
    def change(words):
        codes = torch.stack([words.long() >> 4 * place & 15 for place in order], -1)
        return (codes << 4 * torch.arange(8)).sum(-1).to(torch.int32)

    return change


def on_bytes(change):
    return lambda tensor: change(tensor.view(torch.uint8)).view(tensor.dtype)


V2_AS_V1 = "zero points are one too high, as when GPTQ v2 is labelled v1"
PACKINGS = [
    ("gptqmodel-symmetric", "qzeros", lambda words: words + 0x11111111, V2_AS_V1),
    ("gptqmodel-symmetric", "qweight", nibbles([0, 2, 4, 6, 1, 3, 5, 7]), "codes are packed in AWQ's order"),
    ("llmcompressor-w4a16", "weight_packed", nibbles(range(7, -1, -1)), "the codes of each word are reversed"),
    ("llmcompressor-w4a16", "weight_packed", on_bytes(lambda b: b ^ 0x88), "signed and unsigned codes are mixed up"),
    ("llmcompressor-nvfp4", "weight_global_scale", torch.reciprocal, "global scales are inverted"),
    ("modelopt-nvfp4", "weight", on_bytes(lambda b: b << 4 | b >> 4), "the two codes of each byte are exchanged"),
    ("modelopt-nvfp4", "weight_scale", lambda s: s.T.reshape(s.shape), "scales are transposed"),
    ("llmcompressor-fp8-dynamic", "weight_scale", torch.reciprocal, "scales are inverted"),
    (
        "llmcompressor-nvfp4",
        "weight_scale",
        on_bytes(lambda b: b.roll(1, 1)),
        "each group has the scale of the one before it",
    ),
]


@pytest.mark.parametrize(("name", "ending", "change", "text"), PACKINGS, ids=[case[3] for case in PACKINGS])
def test_a_wrong_packing_of_a_real_quantizers_output_is_named(diff, name, ending, change, text):
    config, tensors = stored(FOLDER / name)
    source = FOLDER / json.loads((FOLDER / name / "provenance.json").read_text())["source"]
    for a in (source, FOLDER / name):
        report = diff(a, (config, altered(tensors, ending, change)))
        assert (report.code, named(report)) == (1, {("misread", text)})


def test_awq_packed_in_sequence(diff):
    config, tensors = stored(FOLDER / "autoawq-gemm")
    wrong = altered(tensors, ("qweight", "qzeros"), nibbles([0, 4, 1, 5, 2, 6, 3, 7]))
    report = diff((config, tensors), (config, wrong))
    assert named(report) == {("misread", "codes are packed in sequence, not in AWQ's order")}


def test_a_lost_group_index(diff):
    config, tensors = stored(FOLDER / "gptqmodel-actorder")
    report = diff((config, tensors), (config, altered(tensors, "g_idx", lambda index: index.sort().values)))
    assert named(report) == {("misread", "the group index is ignored")}


def test_a_dequantizer_that_ignores_the_zero_points(diff, save, tmp_path):
    config, tensors = llama()
    right = quantize_checkpoint(save(config, tensors), tmp_path / "int4", "packed_ct")
    _, packed = stored(tmp_path / "int4")
    wrong = {}
    for name, values in right.items():
        scales = packed[f"{name}_scale"].float()
        wrong[name] = values + 8 * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
    assert named(diff(tmp_path / "int4", (config, wrong))) == {("misread", "zero points are ignored")}


def test_a_wrong_order_of_codes_shows_after_dequantization(diff):
    config, tensors = llama()
    wrong = tensors[DOWN].unflatten(1, (-1, 2)).flip(2).flatten(1)
    report = diff((config, tensors), (config, tensors | {DOWN: wrong}))
    assert named(report) == {("misread", "the two codes of each byte are exchanged")}


def test_a_conversion_that_drops_the_run_time_transforms(diff):
    config, tensors = stored(FOLDER / "llmcompressor-quip-random-matrix-unquantized")
    bare = {key: value for key, value in config.items() if key != "quantization_config"}
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(("_input.weight", "_output.weight"))}
    assert named(diff((config, tensors), (bare, plain))) == {("misread", "run-time transforms are skipped")}


@pytest.mark.parametrize("name", [name for name in names() if name not in UNREAD])
def test_every_entry_can_be_applied_to_every_real_layout(name):
    inspection = inspect_model(FOLDER / name)
    ffn = inspection.layer_ffns[0]
    matrices = ffn.matrices(inspection.checkpoint, 1 if ffn.experts else None)
    entries = rearrangements(matrices)
    assert len({entry.text for entry in entries}) == len(entries)
    for entry in entries[:: 1 if name.startswith("source") else 7] + entries[-30:]:
        for role in {role for roles in entry.choices(matrices) for role in roles}:
            assert entry.apply(matrices, role).shape == matrices[role].shape


def test_faults_are_named_through_the_scales_of_awq(diff, save, tmp_path):
    config, tensors = llama(hidden=64, width=96)
    generator = torch.Generator().manual_seed(0)
    inputs, channels = (torch.randn(size, generator=generator).mul(0.7).exp() for size in (64, 96))
    scaled = tensors | {GATE: tensors[GATE] * inputs, UP: tensors[UP] * inputs / channels[:, None]}
    report = diff((config, tensors), (config, scaled | joined_by_shard(scaled, 4)))
    assert named(report) == {("missharded", f"rows were joined from 4 {SHARDS}")}


def test_a_fault_within_what_gptq_may_cost_is_still_named(diff, save, tmp_path):
    config, tensors = llama(hidden=64, width=128)
    wrong = gathered(tensors, DOWN, [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, None])
    quantize_checkpoint(save(config, tensors | wrong), tmp_path / "gptq", "gptq")
    assert named(diff((config, tensors), tmp_path / "gptq")) == {("missharded", f"of 16 {SHARDS}, shard 15 is missing")}


@pytest.mark.parametrize("factor", [0, 0.5, 2, -1])
@pytest.mark.parametrize(
    ("name", "ending"),
    [("gptqmodel-symmetric", "scales"), ("gptqmodel-actorder", "scales"), ("llmcompressor-w4a16", "weight_scale")],
)
def test_one_wrong_scale_in_a_real_quantizers_output(diff, name, ending, factor):
    config, tensors = stored(FOLDER / name)
    source = FOLDER / json.loads((FOLDER / name / "provenance.json").read_text())["source"]
    tensors[f"model.layers.0.mlp.down_proj.{ending}"][1, 1] *= factor
    [finding] = diff(source, (config, tensors)).findings
    assert float(finding["detail"].split("a scale is ")[1].split()[0]) == pytest.approx(factor, abs=0.15)


def test_one_wrong_scale_does_not_hide_in_a_long_row(diff, save, tmp_path):
    config, tensors = llama(hidden=64, width=4096)
    wrong = tensors[DOWN].clone()
    wrong[7, 128:160] *= 1.6
    quantize_checkpoint(save(config, tensors | {DOWN: wrong}), tmp_path / "int4", "packed_ct")
    [finding] = diff((config, tensors), tmp_path / "int4").findings
    assert finding["detail"].startswith("row 7: a scale is 1.")


def test_a_group_whose_range_was_narrowed_has_no_wrong_scale():
    ours = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    assert not wrong_scales(ours, ours.clip(-0.7, 0.7) - ours, Groups(64), first_row=0)
    assert [round(group.factor, 2) for group in wrong_scales(ours[:1], -ours[:1] / 2, Groups(64), 0)] == [0.5]
