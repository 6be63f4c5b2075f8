"""Parts, active counts, and the ways in which other counters went wrong."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from ffn_inspect import InspectError, count_params, equal_budget_width
from fixtures.checkpoints import write_checkpoint, write_safetensors
from fixtures.tiny import build, tiny_config

LLAMA = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
MLP = "model.layers.0.mlp"


def mlp(path, hidden=64, width=128, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (width, hidden), (width, hidden), (hidden, width)
    return {f"{path}.{name}.weight": ("BF16", shape) for name, shape in zip(names, shapes, strict=True)}


def size(model, *words):
    return sum(p.numel() for name, p in model.named_parameters() if any(word in name for word in words))


def test_parts_are_those_of_the_modules(tiny):
    model, report = build(tiny_config("qwen2_moe"), device="meta"), count_params(tiny("qwen2_moe"))
    assert report.parts["embeddings"] == size(model, "embed_tokens", "lm_head")
    assert report.parts["attention"] == size(model, "self_attn")
    assert report.parts["routed_experts"] == size(model, "mlp.experts")
    assert report.parts["shared_experts"] == size(model, "shared_expert.")
    assert report.parts["routers"] == size(model, "mlp.gate.", "shared_expert_gate")
    assert report.parts["norms"] == size(model, "norm")
    assert report.ffn == size(model, ".mlp.")


def test_towers(tiny):
    model, towers = build(tiny_config("llava"), device="meta"), count_params(tiny("llava")).towers
    assert {tower: sum(parts.values()) for tower, parts in towers.items()} == {
        "text": size(model, "language_model", "lm_head"),
        "vision": size(model, "vision_tower"),
        "other": size(model, "projector"),
    }


def test_a_hybrid_is_counted_layer_by_layer(tiny):
    layers = build(tiny_config("nemotron_h"), device="meta").base_model.layers
    counted = count_params(tiny("nemotron_h")).layers
    assert [sum(layer.parts.values()) for layer in counted] == [size(layer, "") for layer in layers]


def test_flops_are_those_that_torch_counts(tiny):
    model = build(tiny_config("llama"))
    with FlopCounterMode(display=False) as counter:
        for layer in model.model.layers:
            layer.mlp(torch.zeros(1, model.config.hidden_size))
    assert count_params(tiny("llama")).ffn_flops == counter.get_total_flops()


def test_mixtral_has_its_published_sizes(tmp_path):
    config = {"model_type": "mixtral", "hidden_size": 4096, "num_local_experts": 8, "num_experts_per_tok": 2}
    tensors = dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), ("BF16", (32000, 4096)))
    for path in (f"model.layers.{layer}" for layer in range(32)):
        for name, outputs in zip("qkvo", (4096, 1024, 1024, 4096), strict=True):
            tensors[f"{path}.self_attn.{name}_proj.weight"] = "BF16", (outputs, 4096)
        tensors[f"{path}.block_sparse_moe.gate.weight"] = "BF16", (8, 4096)
        for expert in range(8):
            tensors |= mlp(f"{path}.block_sparse_moe.experts.{expert}", 4096, 14336, ("w1", "w3", "w2"))
    report = count_params(write_checkpoint(tmp_path, config, tensors))
    assert (round(report.total / 1e9, 1), round(report.active / 1e9, 1)) == (46.7, 12.9)


def moe_with_mtp(folder, **keys):
    config = LLAMA | {"model_type": "unheard_of", "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    tensors = mlp(MLP)
    for layer in (1, 2):
        path = f"model.layers.{layer}.mlp"
        tensors |= mlp(f"{path}.shared_experts", width=32) | {f"{path}.gate.weight": ("BF16", (12, 64))}
        for expert in range(12):
            tensors |= mlp(f"{path}.experts.{expert}", width=32)
    return write_checkpoint(folder, config | {"n_routed_experts": 12} | keys, tensors)


def test_total_active_and_mtp_are_apart(tmp_path):
    report = count_params(moe_with_mtp(tmp_path, num_experts_per_tok=3))
    dense, expert, router = 3 * 64 * 128, 3 * 64 * 32, 12 * 64
    assert report.total == dense + 13 * expert + router
    assert report.active == dense + 4 * expert + router
    assert report.mtp == 13 * expert + router
    assert report.ffn_flops == 2 * (dense + 4 * expert)


def test_no_active_count_without_the_experts_per_token(tmp_path):
    report = count_params(moe_with_mtp(tmp_path))
    assert (report.active, report.ffn_flops) == (None, None)
    assert "not known" in report.notes[0]


def test_mlx_modules_have_their_own_bit_widths(tmp_path):
    scheme = {"bits": 8, "group_size": 32, f"{MLP}.down_proj": {"bits": 4, "group_size": 32}}
    tensors = {}
    for name, (_, (outputs, inputs)) in mlp(MLP).items():
        stem, bits = name.removesuffix("weight"), 4 if "down" in name else 8
        tensors[name] = "U32", (outputs, inputs * bits // 32)
        tensors[f"{stem}scales"] = tensors[f"{stem}biases"] = "F16", (outputs, inputs // 32)
    report = count_params(write_checkpoint(tmp_path, LLAMA | {"quantization": scheme}, tensors))
    assert report.total == 3 * 64 * 128
    assert report.bits_per_weight == pytest.approx((8 + 8 + 4) / 3 + 2 * 16 / 32)


def test_a_nested_scheme_is_found(tmp_path):
    group = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    tensors = {}
    for name, (_, (outputs, inputs)) in mlp(MLP).items():
        tensors[f"{name}_packed"] = "I32", (outputs, inputs // 8)
        tensors[f"{name}_scale"] = "BF16", (outputs, inputs // 32)
    config = {"model_type": "unheard_of", "text_config": LLAMA | {"quantization_config": scheme}}
    assert count_params(write_checkpoint(tmp_path, config, tensors)).total == 3 * 64 * 128


@pytest.mark.parametrize("name", ["experts.gate_up_proj_packed", "extra.weight"])
def test_an_unknown_packing_gives_no_total(tmp_path, name):
    report = count_params(write_checkpoint(tmp_path, LLAMA, mlp(MLP) | {f"{MLP}.{name}": ("I32", (64, 8))}))
    assert report.total is None
    assert name in report.notes[0]


def test_a_second_set_of_files_is_not_added(tmp_path):
    write_checkpoint(tmp_path, LLAMA, mlp(MLP), shards=2)
    write_safetensors(tmp_path / "consolidated.safetensors", mlp("layers.0.feed_forward", names=("w1", "w3", "w2")))
    report = count_params(tmp_path)
    assert report.total == 3 * 64 * 128
    assert any("consolidated" in note for note in report.inspection.notes)


def test_one_shard_is_labelled(tmp_path):
    write_checkpoint(tmp_path, LLAMA, mlp(MLP) | mlp("model.layers.1.mlp"), shards=2)
    report = count_params(tmp_path / "model-00001-of-00002.safetensors")
    assert (report.basis, report.total, report.active) == ("one_shard", 3 * 64 * 128, None)


@pytest.mark.parametrize("nest", [lambda c: c, lambda c: {"model_type": "unheard_of", "llm_config": c}])
def test_a_config_gives_the_ffns_and_no_total(tmp_path, nest):
    config = LLAMA | {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "hidden_act": "silu"}
    write_checkpoint(tmp_path, nest(config), {})
    report = count_params(tmp_path)
    assert (report.basis, report.total, report.active, report.ffn) == ("config", None, None, 4_328_521_728)
    assert (report.budgets[0].intermediate_size, report.budgets[0].equal_budget_width) == (11008, 10923)


def test_a_config_without_sizes_gives_no_count(tmp_path):
    report = count_params(write_checkpoint(tmp_path, {"model_type": "unheard_of", "hidden_act": "silu"}, {}))
    assert (report.total, report.ffn, report.parts) == (None, None, {})


def test_a_pipeline_asks_for_a_subfolder(tmp_path):
    (tmp_path / "model_index.json").write_text('{"transformer": ["diffusers", "Model"]}')
    write_checkpoint(tmp_path / "transformer", LLAMA, mlp(MLP))
    with pytest.raises(InspectError) as raised:
        count_params(tmp_path)
    assert "--subfolder" in raised.value.hint
    assert count_params(tmp_path, subfolder="transformer").total == 3 * 64 * 128


@pytest.mark.parametrize(("hidden", "width"), [(4096, 11008), (5120, 13824), (6656, 17920), (8192, 22016)])
def test_equal_budget_widths_are_those_of_llama_1(hidden, width):
    assert equal_budget_width(hidden, multiple_of=256) == width


@given(st.integers(1, 10**6), st.integers(1, 1024), st.booleans())
def test_an_equal_budget_width_is_the_nearest_that_holds_the_budget(hidden, multiple, gated):
    exact = 8 * hidden / (3 if gated else 2)
    width = equal_budget_width(hidden, gated=gated, multiple_of=multiple)
    assert width % multiple == 0
    assert math.floor(exact) <= width < exact + multiple
