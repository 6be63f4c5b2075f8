"""Routing from configs and tensor names. Expected rules are those of the models' published code."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ffn_inspect import inspect_model
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.detect import detect
from ffn_inspect.detect.evidence import Evidence
from ffn_inspect.detect.routing.keys import USUAL_KEYS
from fixtures.checkpoints import write_checkpoint

H, E = 32, 16
SIZES = {"hidden_size": H, "moe_intermediate_size": 8, "num_hidden_layers": 2, "n_routed_experts": E}
SIZES |= {"hidden_act": "silu", "first_k_dense_replace": 0}
V3 = SIZES | {"model_type": "deepseek_v3", "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
V3_RULE = "sigmoid, top 4 from 2 of 4 groups with selection bias, renormalised, × 2.5"
OWN = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
ROUTER = {"gate.weight": (E, H)}
BIASED = ROUTER | {"gate.e_score_correction_bias": (E,)}


def layer(path, parts, names="gate_proj up_proj down_proj", hidden=H):
    shapes = dict(zip(names.split(), [(8, hidden), (8, hidden), (hidden, 8)], strict=True))
    experts = {f"experts.{n}.{name}.weight": shape for n in range(E) for name, shape in shapes.items()}
    return {f"{path}.{name}": ("F32", shape) for name, shape in (experts | parts).items()}


@pytest.fixture
def inspect(tmp_path_factory):
    def run(config, parts=BIASED, tensors=None):
        tensors = layer("model.layers.0.mlp", parts) if tensors is None else tensors
        return inspect_model(write_checkpoint(tmp_path_factory.mktemp("model"), config, tensors))

    return run


def rules(inspection):
    return [(mixture.routing.text, mixture.basis) for mixture in inspection.mixtures]


def test_a_known_type_takes_its_defaults_and_says_so(inspect):
    inspection = inspect(V3)
    (mixture,) = inspection.mixtures
    assert rules(inspection) == [(V3_RULE, "catalog")]
    assert (mixture.path, mixture.obstacle, set(mixture.weights)) == (
        "model.layers.0.mlp",
        None,
        {"router", "selection_bias"},
    )
    assert "no routed_scaling_factor, so 2.5 by default" in [evidence.text for evidence in mixture.evidence]
    assert inspection.ffns[0].experts_per_token == 4
    assert inspection.unrecognised == ()


def test_a_config_alone_gives_the_rule_and_no_weights(inspect):
    inspection = inspect(V3 | {"num_nextn_predict_layers": 0}, tensors={})
    assert rules(inspection) == [(V3_RULE, "catalog")] * 2
    assert [mixture.weights for mixture in inspection.mixtures] == [{}, {}]


def test_a_key_that_transformers_ignores_rules_only_under_own_code(inspect):
    softmax = V3 | {"scoring_func": "softmax"}
    (built_in,), (own,) = inspect(softmax).mixtures, inspect(softmax | OWN).mixtures
    assert (built_in.routing.score, built_in.basis) == ("sigmoid", "catalog")
    assert Evidence("ignored_key", 'scoring_func = "softmax" is ignored here', "scoring_func") in built_in.evidence
    assert (own.routing, own.basis) == (replace(built_in.routing, score="softmax"), "inferred")


@pytest.mark.parametrize(
    ("wrapper", "basis"), [({"model_type": "llava"}, "catalog"), ({"model_type": "new_vl"}, "inferred")]
)
def test_a_nested_tower_follows_its_own_type(inspect, wrapper, basis):
    tensors = layer("language_model.model.layers.0.mlp", BIASED)
    assert rules(inspect(wrapper | {"text_config": V3}, tensors=tensors)) == [(V3_RULE, basis)]
    assert rules(inspect(wrapper | OWN | {"text_config": V3}, tensors=tensors)) == [(V3_RULE, "inferred")]


def test_an_unknown_type_is_read_by_the_usual_keys(inspect):
    config = V3 | {"model_type": "kimi_k9", "scoring_func": "sigmoid", "norm_topk_prob": True}
    assert rules(inspect(config | {"routed_scaling_factor": 2.5, "top_k": 50})) == [(V3_RULE, "inferred")]


def test_assumptions_are_spelled_out_and_a_linear_bias_is_no_selection_bias(inspect):
    (mixture,) = inspect(SIZES | {"model_type": "new", "moe_top_k": 2}, ROUTER | {"gate.bias": (E,)}).mixtures
    assert (mixture.routing.text, set(mixture.weights)) == ("softmax, top 2, renormalised", {"router", "router_bias"})
    assert sum(doubt.startswith("no key says so") for doubt in mixture.doubts) == 2


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        ({"top_k": 50}, ROUTER),
        ({"moe_top_k": 2, "scoring_func": "tanh"}, ROUTER),
        ({"moe_top_k": 2}, {"gate.weight": (E + 4, H)}),
        ({"moe_top_k": 2}, {}),
    ],
)
def test_what_cannot_be_told_is_unknown(inspect, keys, parts):
    (mixture,) = inspect(SIZES | {"model_type": "new"} | keys, parts).mixtures
    assert (mixture.basis, mixture.routing.top_k) == ("unknown", keys.get("moe_top_k"))
    assert mixture.obstacle


@pytest.mark.parametrize(
    ("keys", "parts", "obstacle"),
    [
        ({}, ROUTER, "the rule needs a selection bias, but none is stored"),
        ({"n_group": 3}, BIASED, "16 experts cannot form 3 groups"),
        ({"num_experts_per_tok": 9}, BIASED, "9 experts are to be chosen from 8"),
        ({}, BIASED | {"gate.weight": (4, H)}, "the router is [4, 32], but there are 16 experts"),
    ],
)
def test_a_layer_that_departs_from_its_type_forfeits_catalog(inspect, keys, parts, obstacle):
    (mixture,) = inspect(V3 | keys, parts).mixtures
    assert (mixture.basis, mixture.obstacle) == ("inferred", obstacle)


def test_a_stray_matrix_is_left_unrecognised_and_a_stray_vector_is_an_obstacle(inspect):
    inspection = inspect(V3, BIASED | {"experts.gate_up_proj_packed": (E, 4, 4), "temperature": (1,)})
    assert [weight.name for weight in inspection.unrecognised] == ["model.layers.0.mlp.experts.gate_up_proj_packed"]
    assert "temperature" in inspection.mixtures[0].obstacle


@pytest.mark.parametrize("keys", [{"moe_topk": [1, 3]}, {"moe_topk": 1, "per_layer_config": {"01": {"moe_topk": 3}}}])
def test_experts_per_token_may_differ_by_layer(inspect, keys):
    tensors = layer("model.layers.0.mlp", ROUTER) | layer("model.layers.1.mlp", ROUTER)
    inspection = inspect(SIZES | {"model_type": "hunyuan_v1_moe"} | keys, tensors=tensors)
    assert [(ffn.layers, ffn.experts_per_token) for ffn in inspection.ffns] == [((0,), 1), ((1,), 3)]


def test_hash_layers_come_first(inspect):
    tensors = layer("layers.0.ffn", ROUTER | {"gate.tid2eid": (100, 6)}, "w1 w3 w2")
    tensors |= layer("layers.1.ffn", ROUTER | {"gate.bias": (E,)}, "w1 w3 w2")
    config = SIZES | {"model_type": "deepseek_v4", "num_hash_layers": 1, "num_nextn_predict_layers": 0}
    expected = [
        ("sqrt-softplus, 6 by token id, renormalised, × 1.5", "catalog"),
        ("sqrt-softplus, top 6 with selection bias, renormalised, × 1.5", "catalog"),
    ]
    assert rules(inspect(config, tensors=tensors)) == rules(inspect(config, tensors={})) == expected


def test_deepseek_v41_gives_its_mtp_stack_a_top_k_of_its_own(inspect):
    text = SIZES | {"model_type": "deepseek_v41_text", "num_experts_per_tok": 6, "dspark_num_experts_per_tok": 3}
    text |= {"scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "routed_scaling_factor": 1.5}
    parts = ROUTER | {"gate.bias": (E,), "gate.bias_vl": (E,)}
    tensors = layer("layers.0.ffn", parts, "w1 w3 w2") | layer("mtp.0.ffn", parts, "w1 w3 w2")
    inspection = inspect({"model_type": "deepseek_v41", "text_config": text}, tensors=tensors)
    rule = "sqrt-softplus, top {} with selection bias, renormalised, × 1.5"
    assert rules(inspection) == [(rule.format(6), "catalog"), (rule.format(3), "catalog")]
    assert [mixture.obstacle for mixture in inspection.mixtures] == [None, None]


@pytest.mark.parametrize(("top_k", "ending"), [(2, ", renormalised"), (1, "")])
def test_kimi_k3_has_latent_experts(inspect, top_k, ending):
    text = (
        SIZES | OWN | {"model_type": "kimi_linear", "num_experts_per_token": top_k, "top_k": 50, "rms_norm_eps": 1e-5}
    )
    latent = {"routed_expert_down_proj": (12, H), "routed_expert_up_proj": (H, 12), "routed_expert_norm": (12,)}
    parts = BIASED | {f"{name}.weight": shape for name, shape in latent.items()}
    tensors = layer("language_model.model.layers.1.block_sparse_moe", parts, "w1 w3 w2", hidden=12)
    inspection = inspect(OWN | {"model_type": "kimi_k3", "text_config": text}, tensors=tensors)
    (mixture,) = inspection.mixtures
    assert rules(inspection) == [(f"sigmoid, top {top_k} with selection bias{ending}", "catalog")]
    assert set(mixture.weights) == {"router", "selection_bias", "latent_down", "latent_norm", "latent_up"}
    assert (mixture.norm_eps, mixture.obstacle) == (1e-5, None)


def test_step3p5_renormalises_whatever_its_key_says(inspect):
    config = SIZES | OWN | {"model_type": "step3p5", "moe_top_k": 8, "moe_router_scaling_factor": 3.0}
    config |= {"use_moe_router_bias": True, "norm_expert_weight": False}
    shapes = {"gate_proj.weight": (E, 8, H), "up_proj.weight": (E, 8, H), "down_proj.weight": (E, H, 8)}
    tensors = {
        f"model.layers.0.moe.{name}": ("F32", s) for name, s in (shapes | ROUTER | {"router_bias": (E,)}).items()
    }
    assert rules(inspect(config, tensors=tensors)) == [
        ("sigmoid, top 8 with selection bias, renormalised, × 3", "catalog")
    ]


KEYS = [key for keys in USUAL_KEYS.values() for key in keys]
KEYS += ["topk_method", "per_layer_config", "mlp_layer_types", "num_hash_layers", "rms_norm_eps", "ffn_config", "moe"]
scalars = st.one_of(st.none(), st.booleans(), st.integers(-2, 20), st.just(10**400), st.floats(), st.text(max_size=3))
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just("0"), scalars)
TYPES = ["deepseek_v3", "deepseek_v4", "cohere2_moe", "dbrx", "laguna", "new"]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(TYPES), st.dictionaries(st.sampled_from(KEYS), values, max_size=12))
def test_any_values_give_a_rule_that_can_run_or_an_obstacle(tmp_path, model_type, keys):
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, V3, layer("model.layers.0.mlp", BIASED)))
    (mixture,) = detect(replace(checkpoint, config=V3 | {"model_type": model_type} | keys)).mixtures
    rule = mixture.routing
    assert rule.text
    assert (mixture.basis == "catalog") == (not mixture.doubts)
    assert mixture.obstacle or (rule.score and 0 < rule.top_k <= E // rule.groups * rule.groups_kept)
