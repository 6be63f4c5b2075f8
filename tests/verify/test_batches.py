"""Experts that go through together give what each gives alone, in bounded memory."""

import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.mixtral import modeling_mixtral

from ffn_inspect import verify_model
from ffn_inspect.compute import batches
from ffn_inspect.verify.loaded_case import LoadedCase
from fixtures.engine import Engine


@pytest.fixture
def batch_sizes(monkeypatch):
    """Of every batch that is loaded. A tiny Mixtral's have room for a few experts."""
    sizes = []

    def stacked(experts):
        sizes.append(len(experts))
        return batches.stacked(experts)

    monkeypatch.setitem(batches.BATCH_BYTES, "cpu", 500_000)
    monkeypatch.setattr("ffn_inspect.verify.loaded_case.stacked", stacked)
    return sizes


def test_tokens_that_go_unevenly_to_the_experts_of_several_batches(tiny, batch_sizes, tmp_path):
    folder, path = tiny("mixtral"), "model.layers.0.block_sparse_moe"
    engine = Engine(load_file(folder / "model.safetensors"), names=("w1", "w3", "w2"))
    x = torch.randn(60, 64, generator=torch.Generator().manual_seed(0))
    save_file({f"{path}.input": x, f"{path}.output": engine(path, x)}, tmp_path / "answers.safetensors")
    (verdict,) = verify_model(folder, against=tmp_path / "answers.safetensors", device="cpu").engine
    assert (verdict.status, verdict.experts) == ("verified", tuple(range(12)))
    assert 2 < max(batch_sizes) < 12


@pytest.mark.parametrize("wrong", [3, 8, 11])
def test_a_small_fault_of_one_expert_shows_wherever_it_lies_in_a_batch(tiny, batch_sizes, monkeypatch, wrong):
    folder, forward = tiny("mixtral"), modeling_mixtral.MixtralExperts.forward
    its_down = load_file(folder / "model.safetensors")[f"model.layers.0.block_sparse_moe.experts.{wrong}.w2.weight"]

    def slightly_wrong(experts, x, chosen, weights):
        return forward(experts, x, chosen, weights) * (1.0001 if experts.down_proj[0].equal(its_down) else 1)

    monkeypatch.setattr(modeling_mixtral.MixtralExperts, "forward", slightly_wrong)
    verdicts = verify_model(folder, layers=[0], all_experts=True, device="cpu").blocks
    (verdict,) = [verdict for verdict in verdicts if verdict.part == "routed_experts"]
    assert (verdict.status, verdict.notes) == ("mismatch", (f"this concerns only experts {wrong}",))


def test_no_layer_stays_in_memory_until_a_garbage_collection(tiny):
    folder = tiny("mixtral")
    gc.collect()
    gc.disable()
    try:
        verify_model(folder, all_layers=True, all_experts=True)
        assert not [each for each in gc.get_objects() if type(each) is LoadedCase]
    finally:
        gc.enable()
