"""Experts that are stored as one slice for each tensor-parallel rank."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from ffn_inspect import InspectError, check_model, count_params, diff_models, verify_model
from ffn_inspect.checkpoint import open_checkpoint
from fixtures.written import Written

SOURCE = Written("source-qwen3_moe").folder
RANKS = 4


@pytest.fixture
def sliced(tmp_path):
    tensors = load_file(SOURCE / "model.safetensors")
    experts = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name}
    shutil.copy(SOURCE / "config.json", tmp_path)
    save_file(tensors, tmp_path / "pytorch_model-00000-TP-common.safetensors")
    for rank in range(RANKS):
        own = {name: whole.chunk(RANKS, dim=int("down" in name))[rank].contiguous() for name, whole in experts.items()}
        save_file(own, tmp_path / f"pytorch_model-00001-TP-{rank:03}.safetensors", {"rank": "x" * 8 * rank})
    return tmp_path


def test_every_command_sees_the_whole_matrices(sliced):
    assert count_params(sliced).total == count_params(SOURCE).total
    assert diff_models(SOURCE, sliced, tolerance=0).status == "same"
    assert [finding for finding in check_model(sliced, weights=True).findings if finding.severity != "note"] == []
    assert verify_model(sliced).status == "verified"


def test_any_range_of_bytes_is_that_of_the_source(sliced):
    ours, source, generator = open_checkpoint(sliced), open_checkpoint(SOURCE), random.Random(0)
    for _ in range(200):
        name = f"model.layers.0.mlp.experts.{generator.randrange(4)}.{generator.choice(['up', 'down'])}_proj.weight"
        start, stop = sorted(generator.choices(range(source.tensor(name).nbytes + 1), k=2))
        assert ours.read(ours.tensor(name), start, stop) == source.read(source.tensor(name), start, stop)


def test_a_missing_rank_is_named(sliced):
    (sliced / "pytorch_model-00001-TP-002.safetensors").unlink()
    with pytest.raises(InspectError, match=r"TP-002\.safetensors is missing"):
        count_params(sliced)


def test_a_missing_last_rank_fails_check(sliced):
    (sliced / "pytorch_model-00001-TP-003.safetensors").unlink()
    assert "FFN201" in {finding.code for finding in check_model(sliced).findings}


def test_a_slice_of_unknown_cut_is_no_fault(sliced, cli):
    for file in sliced.glob("*-TP-0*"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors | {"model.layers.0.mlp.experts.0.up_proj.bias": torch.ones(4)}, file)
    outcome = cli("check", sliced)
    assert outcome.code == 2
    assert "up_proj.bias" in outcome.err
