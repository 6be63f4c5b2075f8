import json

import pytest
import torch
from transformers import AutoConfig

from fixtures import tiny

TOKENS = torch.arange(5, 13)[None]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "deepseek_v3", "gpt_oss", "gemma3", "jamba"])
def test_a_saved_model_reloads_and_computes_the_same(model_type, tmp_path):
    model = tiny.save(model_type, tmp_path)
    reloaded = tiny.model_class(model_type).from_pretrained(tmp_path)

    assert model.num_parameters() == reloaded.num_parameters() < 1_000_000
    torch.testing.assert_close(model(input_ids=TOKENS).logits, reloaded(input_ids=TOKENS).logits)


@pytest.mark.parametrize("model_type", ["t5", "llava", "mamba2"])
def test_a_config_is_parsed_as_auto_config_parses_it(model_type, tmp_path):
    config = tiny.tiny_config(model_type)
    (tmp_path / "config.json").write_text(json.dumps(config))

    expected = AutoConfig.from_pretrained(tmp_path).to_dict() | {"_name_or_path": ""}
    assert tiny.parse(config).to_dict() == expected


def test_the_seed_alone_decides_the_weights():
    config = tiny.tiny_config("deepseek_v3")
    global_state = torch.get_rng_state()
    first, again, other = (tiny.build(config, seed).state_dict() for seed in (0, 0, 1))

    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not any(torch.equal(first[name], other[name]) for name in first)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_a_meta_model_holds_no_weights():
    assert all(parameter.is_meta for parameter in tiny.build(tiny.tiny_config("llama"), device="meta").parameters())


def test_overrides_reach_towers_and_derived_fields():
    assert tiny.tiny_config("t5", feed_forward_proj="gated-silu")["dense_act_fn"] == "silu"
    assert tiny.tiny_config("llava", **{"text_config.hidden_act": "relu"})["text_config"]["hidden_act"] == "relu"
    assert len(tiny.tiny_config("gemma2", num_hidden_layers=5)["layer_types"]) == 5


def test_dense_routed_and_shared_widths_cannot_be_confused():
    dense, sparse = (layer.mlp for layer in tiny.build(tiny.tiny_config("deepseek_v3")).model.layers)
    widths = {
        dense.up_proj.out_features,
        sparse.experts.down_proj.shape[-1],
        sparse.shared_experts.up_proj.out_features,
    }

    assert len(widths) == 3
    assert widths.isdisjoint(2 * width for width in widths)


def test_hash_routing_picks_distinct_experts():
    model = tiny.build(tiny.tiny_config("deepseek_v4"))
    table = model.model.layers[0].mlp.gate.tid2eid

    assert all(len(set(row)) == len(row) for row in table.tolist())
    assert table.unique().tolist() == list(range(model.config.n_routed_experts))
