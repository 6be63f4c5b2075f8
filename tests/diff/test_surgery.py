"""Layers that were dropped, repeated or reordered, and dense FFNs that were upcycled into experts."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ffn_inspect import diff_models
from ffn_inspect.sources.folder import Folder
from fixtures.pairs import LAYERS, PROJECTIONS, WIDTH, dense_name, expert_name, llama, mixtral, router_name
from fixtures.quantized import quantize_checkpoint


def deep(layers):
    """A Llama with the norms that feed its FFNs."""
    tensors = {}
    for layer in range(layers):
        config, own = llama(seed=layer)
        tensors |= {dense_name(layer, role): own[dense_name(0, role)] for role in PROJECTIONS}
        tensors[f"model.layers.{layer}.post_attention_layernorm.weight"] = 1 + own[dense_name(1, "up")][0]
    return config | {"num_hidden_layers": layers}, tensors


def restacked(model, order):
    config, tensors = model
    moved = {name: tensor for name, tensor in tensors.items() if ".layers." not in name}
    for layer, source in enumerate(order):
        own = {name: tensor for name, tensor in tensors.items() if f".layers.{source}." in name}
        moved |= {re.sub(r"layers\.\d+", f"layers.{layer}", name): tensor.clone() for name, tensor in own.items()}
    return config | {"num_hidden_layers": len(order)}, moved


def moves(report):
    return {change["layer"]: change["source_layer"] for change in report.findings if change["relation"] == "moved"}


def missing(report):
    return {(change["layer"], change["detail"]) for change in report.findings if change["relation"] == "missing"}


@pytest.mark.parametrize("seed", range(6))
def test_any_restacking_is_traced(diff, save, tmp_path, seed):
    generator, model = random.Random(seed), deep(6)
    order = generator.choices(range(6), k=generator.randint(3, 9))
    copy = save(*restacked(model, order))
    if seed % 2:
        quantize_checkpoint(copy, copy := tmp_path / "int4", "gptq")
    report = diff(model, copy)
    assert moves(report) == {layer: source for layer, source in enumerate(order) if layer != source}
    assert missing(report) == {(layer, "not in B") for layer in range(6) if layer not in order}
    assert report.code == 1
    assert {change["relation"] for change in report.findings} <= {"moved", "missing"}


def test_moves_are_shown_as_runs(diff):
    report = diff(deep(5), restacked(deep(5), [0, 1, 2, 1, 4, 2, 3, 4]))
    assert "B3←A1 B5-7←A2-4" in report.text
    assert "4 FFNs come from another layer (3 repeated)" in report["summary"]


def test_an_inserted_layer_is_not_from_a(diff):
    report = diff(deep(3), restacked(deep(4), [0, 3, 1, 2]))
    assert (moves(report), missing(report)) == ({2: 1, 3: 2}, {(1, "not in A")})


def test_equal_layers_within_a_have_not_moved(diff, save, tmp_path):
    doubled = save(*restacked(deep(3), [0, 1, 2, 1, 2]))
    assert diff(doubled, doubled).code == 0
    assert moves(diff(doubled, restacked(deep(3), [1, 2, 1, 2]))) == {0: 1, 1: 2, 2: 3, 3: 4}


def test_layers_of_experts_move_with_their_routers(diff):
    report = diff(mixtral(), restacked(mixtral(), [1, 0]))
    assert report.found == {(0, "all", "moved"), (1, "all", "moved")}


def test_reading_is_linear_in_the_layers(save, monkeypatch):
    model = deep(40)
    folders = save(*model), save(*restacked(model, range(39, -1, -1)))
    sizes, read = [], Folder.read_into
    monkeypatch.setattr(
        Folder, "read_into", lambda s, f, at, view, *more: sizes.append(len(view)) or read(s, f, at, view)
    )
    assert sum(change.relation == "moved" for change in diff_models(*folders).changes) == 40
    assert sum(sizes) <= 3 * 2 * sum(tensor.nbytes for tensor in model[1].values())


def upcycled(shares, top_k=2, factor=1):
    """A Mixtral whose experts hold these channels of the Llama."""
    (config, tensors), (_, dense) = mixtral(len(shares)), llama()
    for layer in range(LAYERS):
        for expert, channels in enumerate(shares):
            for role in PROJECTIONS:
                matrix = dense[dense_name(layer, role)]
                own = matrix[:, channels] * factor if role == "down" else matrix[channels]
                tensors[expert_name(layer, expert, role)] = own
    return config | {"intermediate_size": len(shares[0]), "num_experts_per_tok": top_k}, tensors


ALL = list(range(WIDTH))
RUNS = [ALL[start : start + 16] for start in range(0, WIDTH, 16)]
SHUFFLED = random.Random(0).sample(ALL, WIDTH)


@pytest.mark.parametrize(
    ("model", "code", "words"),
    [
        (upcycled([ALL] * 4), 0, "copies in 4 experts; their weights sum to 1"),
        (upcycled([ALL, SHUFFLED]), 0, "copies in 2 experts; their weights sum to 1"),
        (upcycled([ALL] * 4, factor=0.5), 1, "copies in 4 experts (down × 0.5); their weights sum to 0.5"),
        (upcycled(RUNS), 1, "slices of 16 of its 64 channels in 4 experts; a token meets at most 32 channels"),
        (upcycled(RUNS[:3]), 1, "16 channels are in no expert"),
        (upcycled([SHUFFLED[:32], SHUFFLED[32:]], top_k=1), 1, "scattered subsets of 32 of its 64 channels"),
        (upcycled(RUNS, top_k=4, factor=4), 2, "(down × 4); whether a token gets each channel once depends on the"),
    ],
    ids=range(7),
)
def test_upcycling_is_described(diff, model, code, words):
    report = diff(llama(), model)
    details = [change["detail"] for change in report["changes"] if change["relation"] == "upcycled"]
    assert len(details) == LAYERS
    assert words in details[0]
    assert (report.code, report.relations) == (code, {"upcycled", "identical"})


def test_upcycling_claims_no_more_than_is_known(diff):
    report = diff(llama(), upcycled(RUNS, top_k=4, factor=4))
    assert {change["keeps_function"] for change in report["changes"] if change["relation"] == "upcycled"} == {None}
    assert diff(llama(), upcycled([ALL] * 3), "--tolerance", 0).code == 1


def test_upcycling_shows_through_quantization_and_hides_no_fault(diff, save, tmp_path):
    config, tensors = upcycled([ALL] * 3)
    quantize_checkpoint(save(config, tensors), tmp_path / "int4", "packed_ct")
    assert diff(llama(), tmp_path / "int4").code == 0
    foreign = expert_name(1, 2, "down")
    report = diff(llama(), (config, tensors | {foreign: mixtral(3, seed=5)[1][foreign]}))
    assert report.code == 1
    assert [(c["layer"], c["experts"]) for c in report["changes"] if c["relation"] == "unrelated"] == [(1, [2])]


def test_experts_of_another_model_were_not_upcycled(diff):
    assert diff(llama(), mixtral(seed=1)).relations == {"missing"}


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_verdict_on_copies_is_that_of_transformers(diff, tiny, save, renormalize):
    source = tiny("qwen3")
    dense = load_file(source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    tensors = {name: tensor for name, tensor in dense.items() if ".mlp." not in name}
    for layer in range(config["num_hidden_layers"]):
        tensors[router_name(layer).replace("block_sparse_moe", "mlp")] = torch.randn(4, config["hidden_size"])
        for expert in range(4):
            for role in PROJECTIONS:
                name = dense_name(layer, role)
                tensors[name.replace("mlp", f"mlp.experts.{expert}")] = dense[name].clone()
    config |= {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": renormalize}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": config["intermediate_size"]}
    copy = save(config, tensors)
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp for folder in (source, copy))
    x = torch.randn(1, 8, config["hidden_size"])
    is_same = bool((theirs(x) - ours(x)).norm() < 1e-4 * ours(x).norm())
    assert (is_same, diff(source, copy).code) == (renormalize, 0 if renormalize else 1)


def test_a_norm_left_behind_by_a_moved_ffn_is_a_finding(diff):
    (_, tensors), (config, moved) = deep(3), restacked(deep(3), [0, 2, 1])
    norms = {name: tensor for name, tensor in tensors.items() if "layernorm" in name}
    assert diff(deep(3), (config, moved)).found == {(1, "all", "moved"), (2, "all", "moved")}
    report = diff(deep(3), (config, moved | norms))
    assert {change["layer"] for change in report.findings if change["relation"] != "moved"} == {1, 2}


def test_upcycled_copies_under_another_norm_differ(diff):
    (config, tensors), (moe_config, experts) = llama(), upcycled([ALL] * 3)
    moe_config["rms_norm_eps"] = 1e-6  # Llama's default
    norms = {name: tensor for name, tensor in deep(LAYERS)[1].items() if "layernorm" in name}
    assert diff((config, tensors | norms), (moe_config, experts | norms)).code == 0
    ones = {name: torch.ones_like(tensor) for name, tensor in norms.items()}
    assert diff((config, tensors | norms), (moe_config, experts | ones)).code == 1
