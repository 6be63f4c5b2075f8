import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, MTP_COUNT_KEYS
from ffn_inspect.detect.from_config import declared_ffns
from ffn_inspect.detect.from_config.layers import LAYER_KEYS, MOST_LAYERS
from ffn_inspect.errors import InspectError
from fixtures.catalog import model_types

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
EXPERTS = {"n_routed_experts": 12, "moe_intermediate_size": 16, "n_shared_experts": 2, "num_experts_per_tok": 2}


def declare(model_type, **keys):
    return declared_ffns(architecture_of({"model_type": model_type} | keys))


def only(model_type, **keys):
    [entry] = declare(model_type, **keys)
    return entry


def summary(entries):
    return {(e.role, e.layers, e.intermediate_size) for e in entries if not e.mtp}


@pytest.fixture
def show(cli, tmp_path):
    def run(config, *options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        outcome = cli(tmp_path, *options)
        assert outcome.code == 0, outcome.err
        return outcome.json["ffns"] if options else " ".join(outcome.out.split())

    return run


def test_a_size_names_its_key():
    entry = only("llama", **SIZES)
    assert (entry.stack, entry.module, entry.basis) == ("model.layers", "mlp", "catalog")
    assert (entry.hidden_size, entry.intermediate_size, entry.layers) == (32, 48, (0, 1, 2, 3))
    assert entry.origins.intermediate_size.keys == ("intermediate_size",)
    assert entry.origins.intermediate_size.certain
    assert not entry.origins.intermediate_size.default


def test_falcon_7b_is_plain_gelu_at_four_times_its_hidden_size():
    entry = only("falcon", hidden_size=4544, num_hidden_layers=32, bias=False)
    assert (entry.form.spec, entry.intermediate_size, entry.biases) == ("plain:gelu", 18176, ())
    assert entry.origins.intermediate_size.default
    assert "4 × hidden_size = 4544" in entry.origins.intermediate_size.text


@pytest.mark.parametrize(
    ("keys", "spec"), [({}, "plain:relu"), ({"feed_forward_proj": "gated-gelu"}, "geglu:gelu_tanh")]
)
def test_t5(keys, spec):
    entries = declare("t5", d_model=768, d_ff=2048, num_layers=3, **keys)
    assert {(e.stack, e.module, e.form.spec, e.layers) for e in entries} == {
        ("encoder.block", "layer.1.DenseReluDense", spec, (0, 1, 2)),
        ("decoder.block", "layer.2.DenseReluDense", spec, (0, 1, 2)),
    }
    assert only("t5", architectures=["T5EncoderModel"], **keys).stack == "encoder.block"


def test_dense_then_sparse_then_mtp():
    entries = declare("deepseek_v3", **SIZES, **EXPERTS, first_k_dense_replace=1, num_nextn_predict_layers=1)
    sparse = (1, 2, 3)
    assert summary(entries) == {("dense", (0,), 48), ("routed_experts", sparse, 16), ("shared_experts", sparse, 32)}
    assert {(e.layers, e.origins.layers.certain) for e in entries if e.mtp} == {((4,), False)}


@pytest.mark.parametrize("count", [0, None])
def test_no_shared_experts(count):
    entries = declare("deepseek_v3", **SIZES, **EXPERTS | {"n_shared_experts": count}, first_k_dense_replace=0)
    assert summary(entries) == {("routed_experts", (0, 1, 2, 3), 16)}


def test_qwen2_moe_keeps_three_widths_apart():
    keys = {"num_experts": 12, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24}
    assert summary(declare("qwen2_moe", **SIZES, **keys, decoder_sparse_step=2, mlp_only_layers=[1])) == {
        ("dense", (0, 1, 2), 48),
        ("routed_experts", (3,), 16),
        ("shared_experts", (3,), 24),
    }


def test_minimax_m3_lists_its_sparse_layers_under_an_older_key():
    keys = {"moe_layer_freq": [0, 1, 1, 1], "dense_intermediate_size": 64, "shared_intermediate_size": 24}
    assert summary(declare("minimax_m3_vl", text_config=SIZES | keys | {"num_local_experts": 12})) == {
        ("dense", (0,), 64),
        ("routed_experts", (1, 2, 3), 48),
        ("shared_experts", (1, 2, 3), 24),
    }


def test_a_hybrid_has_layers_without_an_ffn_and_ungated_experts():
    entries = declare("nemotron_h", **SIZES, **EXPERTS, hybrid_override_pattern="M-*E", mlp_hidden_act="relu2")
    assert {(e.role, e.layers, e.depth) for e in entries} == {
        ("dense", (1,), 4),
        ("routed_experts", (3,), 4),
        ("shared_experts", (3,), 4),
    }
    assert {e.form.spec for e in entries} == {"plain:relu2"}


def test_widths_by_layer():
    doubled = declare("gemma4_text", **SIZES, use_double_wide_mlp=True, num_kv_shared_layers=2)
    assert summary(doubled) == {("dense", (0, 1), 48), ("dense", (2, 3), 96)}
    listed = declare("gemma3n", text_config=SIZES | {"intermediate_size": [48, 48, 64, 48]})
    assert summary(listed) == {("dense", (0, 1, 3), 48), ("dense", (2,), 64)}
    assert all(entry.origins.intermediate_size.certain for entry in doubled + listed)


def test_aliases_that_disagree_give_no_value():
    entry = only("mixtral", **SIZES, num_experts=4, num_local_experts=128)
    assert entry.experts is None
    assert set(entry.origins.experts.keys) == {"num_experts", "num_local_experts"}


def test_own_code_is_never_certain_and_its_keys_beat_defaults():
    entry = only("llama", n_embd=32, intermediate_size=48, auto_map={"AutoModel": "a.B"})
    assert (entry.hidden_size, entry.basis) == (32, "inferred")
    assert not any(
        origin.certain for origin in (entry.origins.hidden_size, entry.origins.intermediate_size, entry.origins.layers)
    )


def test_silu_alone_proves_no_gate():
    ffn = only("unheard_of", **SIZES, hidden_act="silu")
    assert (ffn.form.gated, ffn.form.activation, ffn.basis, ffn.intermediate_size) == (None, "silu", "unknown", 48)


@pytest.mark.parametrize(
    ("keys", "spec"),
    [
        ({"hidden_act": "swiglu"}, "swiglu"),
        ({"hidden_act": "gelu", "gated_mlp": True}, "geglu:gelu"),
        ({"feed_forward_proj": "relu"}, "plain:relu"),
    ],
)
def test_a_key_may_say_gated_or_plain(keys, spec):
    ffn = only("unheard_of", **SIZES, **keys)
    assert (ffn.form.spec, ffn.basis) == (spec, "inferred")


@pytest.mark.parametrize("scope", [("llm_config",), ("thinker_config", "text_config")])
def test_nested_sizes_are_found_and_none_is_invented(scope):
    config = {"hidden_size": 32, "num_hidden_layers": 2}
    for key in reversed(scope):
        config = {key: config}
    ffn = only("unheard_of", **config)
    assert (ffn.scope, ffn.tower, ffn.hidden_size, ffn.intermediate_size) == (scope, "text", 32, None)


def test_a_known_tower_in_an_unknown_model():
    entry = only("unheard_of", llm_config=SIZES | {"model_type": "qwen2"})
    assert (entry.form.spec, entry.basis, entry.origins.layers.certain) == ("swiglu", "inferred", False)


@pytest.mark.parametrize("value", [0, -1, "48", True, 1.5, [], {}, 10**40, float("nan"), float("inf"), None])
def test_an_unusable_size_is_unknown_with_a_reason(value):
    entry = only("llama", **SIZES | {"intermediate_size": value, "num_hidden_layers": value})
    assert (entry.intermediate_size, entry.layers, entry.hidden_size) == (None, (), 32)
    assert not entry.origins.intermediate_size.certain
    assert any("intermediate_size" in doubt for doubt in entry.doubts)


def test_an_absurd_depth_is_not_laid_out():
    assert only("llama", **SIZES | {"num_hidden_layers": 10**9}).layers == ()


def test_too_many_towers_and_layers_are_refused():
    towers = {f"tower_{at}": SIZES | {"num_hidden_layers": MOST_LAYERS} for at in range(6)}
    with pytest.raises(InspectError, match="more than 10,000 FFNs"):
        declare("unheard_of", **towers)


ODD_VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, 5, -1, 2.5, 10**30, float("nan"), "", "E-M", "1,2", "sparse"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["ffn", "ffn_mult", "0"]), inner),
    max_leaves=6,
)
OTHER_KEYS = ["block_configs", "use_double_wide_mlp", "num_kv_shared_layers", "moe_latent_size", "mlp_bias", "moe"]
ODD_KEYS = st.sampled_from([*SIZES, *EXPERTS, *LAYER_KEYS, *EXPERT_COUNT_KEYS, *MTP_COUNT_KEYS, *OTHER_KEYS])


@pytest.mark.parametrize(
    "family", ["any", "unheard_of", "deepseek_v3", "nemotron_h", "nemotron-nas", "gemma4", "jamba"]
)
@given(any_type=st.sampled_from(model_types()), odd=st.dictionaries(ODD_KEYS, ODD_VALUES, max_size=6))
def test_any_values_give_an_answer_that_holds_together(family, any_type, odd):
    part = SIZES | EXPERTS | odd
    for entry in declare(any_type if family == "any" else family, **part, text_config=part):
        assert len(entry.layers) <= MOST_LAYERS
        for field in ("hidden_size", "intermediate_size", "experts"):
            value = getattr(entry, field)
            assert not getattr(entry.origins, field).certain if value is None else type(value) is int and value > 0


def test_show_says_that_the_answer_is_from_the_config(show):
    assert "from the config alone" in show({"model_type": "llama"} | SIZES)


def test_show_gemma_overrides_its_key(show):
    [ffn] = show({"model_type": "gemma", "hidden_act": "gelu"} | SIZES, "--json")
    assert (ffn["form"], ffn["activation"]) == ("geglu", "gelu_tanh")
    assert any("takes to mean gelu_tanh" in line for line in ffn["evidence"])


def test_show_names_the_key_that_won(show):
    [ffn] = show({"model_type": "gemma2", "hidden_act": "silu", "hidden_activation": "relu"} | SIZES, "--json")
    assert ffn["form"] == "reglu"
    assert {'hidden_activation = "relu"', 'hidden_act = "silu" is ignored here'} <= set(ffn["evidence"])


def test_show_gated_squared_relu_is_not_swiglu(show):
    [ffn] = show({"model_type": "llama", "hidden_act": "relu2"} | SIZES, "--json")
    assert (ffn["form"], ffn["activation"]) == ("gated", "relu2")


def test_biases_follow_their_flag():
    assert only("llama", **SIZES, mlp_bias=True).biases == ("gate", "up", "down")
    assert only("llama", **SIZES).origins.biases.default


def test_show_labels_defaults_in_each_tower(show):
    text, vision = show({"model_type": "gemma3", "text_config": SIZES, "vision_config": {"hidden_size": 64}}, "--json")
    assert (text["form"], vision["form"], vision["intermediate_size"]) == ("geglu", "plain", 3072)
    assert any("hidden_activation is not declared" in line for line in text["evidence"])
    assert any("default" in line and "vision_config.intermediate_size" in line for line in vision["evidence"])


def test_show_limits_by_layer_with_routed_and_shared_apart(show):
    limits = {"expert_swiglu_limit_list": [0, 0, 0, 4], "share_expert_swiglu_limit_list": [0, 0, 5, 7]}
    config = {"model_type": "bailing_hybrid", "first_k_dense_replace": 1, "num_experts": 12, "num_shared_experts": 1}
    ffns = show(config | SIZES | limits, "--json")
    assert {(f["role"], *f["layers"], f["constants"]["limit"]) for f in ffns if f["constants"]} == {
        ("routed_experts", 3, 4),
        ("shared_experts", 2, 5),
        ("shared_experts", 3, 7),
    }


def test_show_one_limit_is_two_functions_under_two_types(show):
    keys = SIZES | EXPERTS | {"swiglu_limit": 7, "swiglu_limits": [7] * 4, "moe_num_experts": 12}
    formulas = {
        model_type: next(f["formula"] for f in show({"model_type": model_type} | keys, "--json") if f["experts"])
        for model_type in ("deepseek_v4", "step3p5")
    }
    assert "silu(min(g, 7))" in formulas["deepseek_v4"]
    assert "min(silu(g), 7)" in formulas["step3p5"]


def test_show_keeps_experts_whose_layers_are_unknown(show):
    ffns = show({"model_type": "mixtral"} | SIZES | {"num_hidden_layers": "many"}, "--json")
    assert [(ffn["role"], ffn["layers"]) for ffn in ffns] == [("routed_experts", [])]


@pytest.mark.parametrize(
    ("config", "is_counted"),
    [
        ({"model_type": "convbert"}, True),
        ({"model_type": "convbert", "num_groups": 2}, False),
        ({"model_type": "vits"}, False),
    ],
)
def test_projections_that_are_not_full_matrices_get_no_count(cli, tmp_path, config, is_counted):
    (tmp_path / "config.json").write_text(json.dumps(config | SIZES))
    assert (cli("params", tmp_path, "--json").json["params"]["ffn"] is not None) == is_counted
