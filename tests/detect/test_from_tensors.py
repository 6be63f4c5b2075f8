"""Detection from tensors, on the kinds of checkpoint that transformers does not write by default."""

import json
import shutil
from copy import deepcopy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ffn_inspect import inspect_model
from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.detect import detect
from fixtures.checkpoints import write_checkpoint
from tools.census.trials import changed, leaves

D, I = 16, 40  # noqa: E741 - the usual letters
GATED = {"gate_proj": (I, D), "up_proj": (I, D), "down_proj": (D, I)}
PLAIN = {"up_proj": (I, D), "down_proj": (D, I)}


def layers(matrices, path="model.layers.{}.mlp", numbers=(0, 1)):
    return {f"{path.format(n)}.{name}.weight": ("BF16", shape) for n in numbers for name, shape in matrices.items()}


@pytest.fixture
def inspect(tmp_path):
    def inspect(tensors, model_type="unheard_of", **config):
        return inspect_model(write_checkpoint(tmp_path, {"model_type": model_type, "hidden_size": D} | config, tensors))

    return inspect


def test_silu_alone_does_not_make_a_gate(inspect):
    (ffn,) = inspect(layers(PLAIN), hidden_act="silu").ffns
    assert (ffn.form.spec, ffn.basis) == ("plain:silu", "inferred")


def test_squared_relu_with_a_gate_is_not_swiglu(inspect):
    (ffn,) = inspect(layers(GATED), "llama", hidden_act="relu2").ffns
    assert (ffn.form.spec, ffn.basis) == ("gated:relu2", "catalog")


@pytest.mark.parametrize("missing", ["gate_proj", "up_proj"])
def test_a_llama_that_lost_a_matrix_is_not_called_plain(inspect, missing):
    (ffn,) = inspect(layers({name: shape for name, shape in GATED.items() if name != missing}), "llama").ffns
    assert (ffn.form.name, ffn.basis) == ("unknown", "unknown")
    assert "no gate" in ffn.doubts[0]


def test_a_misshapen_gate_is_not_overlooked(inspect):
    inspection = inspect(layers(GATED | {"gate_proj": (8, D)}), hidden_act="silu")
    assert inspection.ffns == ()
    assert len(inspection.unrecognised) == 6


@pytest.mark.parametrize("value", ["swoosh", 3, ["silu"], {"name": "silu"}, "situ"])
@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
def test_an_activation_that_cannot_be_read_is_unknown(inspect, model_type, value):
    (ffn,) = inspect(layers(GATED), model_type, hidden_act=value).ffns
    assert (ffn.form.name, ffn.basis) == ("unknown", "unknown")
    assert ffn.doubts


def test_gemma_reads_gelu_as_the_tanh_form_and_says_so(inspect):
    (ffn,) = inspect(layers(GATED), "gemma", hidden_act="gelu").ffns
    assert ffn.form.spec == "geglu:gelu_tanh"
    assert 'hidden_act = "gelu", which gemma takes to mean gelu_tanh' in ffn.evidence


def test_the_key_that_wins_is_named(inspect):
    (ffn,) = inspect(layers(GATED), "gemma2", hidden_act="gelu", hidden_activation="gelu_pytorch_tanh").ffns
    assert (ffn.form.activation, ffn.activation_key) == ("gelu_tanh", "hidden_activation")
    assert ffn.ignored_keys == ("hidden_act",)


def test_a_limit_that_the_code_ignores(inspect):
    (ffn,) = inspect(layers(GATED), "llama", hidden_act="silu", swiglu_limit=10).ffns
    assert (ffn.form.spec, ffn.ignored_keys) == ("swiglu", ("swiglu_limit",))


@pytest.mark.parametrize(
    ("config", "spec", "basis"),
    [
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "swiglu", "inferred"),
        ({"auto_map": {"AutoModel": "m.M"}, "swiglu_limit": 9}, "clamped_swiglu,limit=9,clamp=before", "inferred"),
        ({"auto_map": {"AutoTokenizer": ["mine.Tokenizer", None]}}, "swiglu", "catalog"),
    ],
)
def test_a_known_type_with_code_of_its_own(inspect, config, spec, basis):
    (ffn,) = inspect(layers(GATED), "llama", hidden_act="silu", **config).ffns
    assert (ffn.form.spec, ffn.basis) == (spec, basis)


def test_limits_by_layer_and_by_role(inspect):
    tensors = layers(GATED, "model.layers.{}.mlp.shared_experts", range(4))
    for expert in range(12):
        tensors |= layers(GATED, f"model.layers.{{}}.mlp.experts.{expert}", range(4))
    limits = {"expert_swiglu_limit_list": [0, 0, 0, 4], "share_expert_swiglu_limit_list": [0, 0, 5, 5]}
    ffns = inspect(tensors, "bailing_hybrid", **limits).ffns
    assert {(ffn.role, ffn.layers, ffn.experts, ffn.form.spec) for ffn in ffns} == {
        ("routed_experts", (0, 1, 2), 12, "swiglu"),
        ("routed_experts", (3,), 12, "clamped_swiglu,limit=4,clamp=after"),
        ("shared_experts", (0, 1), None, "swiglu"),
        ("shared_experts", (2, 3), None, "clamped_swiglu,limit=5,clamp=after"),
    }


def test_layers_of_other_widths_and_without_an_ffn(inspect):
    narrow = {"gate_proj": (8, D), "up_proj": (8, D), "down_proj": (D, 8)}
    attention = {"model.layers.1.self_attn.q_proj.weight": ("BF16", (D, D))}
    inspection = inspect(layers(GATED, numbers=[0, 3]) | layers(narrow, numbers=[2]) | attention, "llama")
    assert [(ffn.layers, ffn.intermediate_size) for ffn in inspection.ffns] == [((0, 3), I), ((2,), 8)]
    assert inspection.stacks[0].layers == (0, 1, 2, 3)


def test_biases_are_listed(inspect):
    biases = {f"model.layers.0.mlp.{name}.bias": ("BF16", shape[:1]) for name, shape in GATED.items()}
    (ffn,) = inspect(layers(GATED, numbers=[0]) | biases, "llama", mlp_bias=True).ffns
    assert ffn.biases == ("gate", "up", "down")


def test_down_is_found_by_shape_and_the_gate_left_open(inspect):
    (ffn,) = inspect(layers({"w1": (I, D), "w2": (I, D), "w3": (D, I)}), hidden_act="silu").ffns
    assert ffn.blocks[0].down.weight.name.endswith("w3.weight")
    assert any("which of w1 and w2 is the gate" in doubt for doubt in ffn.doubts)


@pytest.mark.parametrize(("up", "down", "order"), [("fc1", "fc2", "gate_first"), ("net.0.proj", "net.2", "up_first")])
def test_the_fused_order_of_an_unknown_type_is_a_stated_guess(inspect, up, down, order):
    (ffn,) = inspect(layers({up: (2 * I, D), down: (D, I)}, "blocks.{}.ff"), activation_fn="geglu").ffns
    assert (ffn.form.spec, ffn.fused, ffn.basis, ffn.intermediate_size) == ("geglu:gelu", order, "inferred", I)
    assert any("cannot be seen in shapes" in doubt for doubt in ffn.doubts)


def test_conv1d_orientation_of_an_unknown_type(inspect):
    (ffn,) = inspect(layers({"c_fc": (D, I), "c_proj": (I, D)}), activation_function="gelu_new").ffns
    assert (ffn.hidden_size, ffn.intermediate_size, ffn.blocks[0].up.transposed) == (D, I, True)


@pytest.mark.parametrize(("up", "down"), [((2 * I, D), (D, I)), ((D, 2 * I), (I, D))])
def test_qwen3_vl_moe_stores_experts_either_way_round(inspect, up, down):
    path = "model.language_model.layers.0.mlp.experts"
    tensors = {f"{path}.gate_up_proj": ("BF16", (12, *up)), f"{path}.down_proj": ("BF16", (12, *down))}
    (ffn,) = inspect(tensors, "qwen3_vl_moe", text_config={"hidden_size": D}).ffns
    assert (ffn.basis, ffn.hidden_size, ffn.intermediate_size, ffn.experts) == ("catalog", D, I, 12)


def test_foreign_names_forfeit_the_catalog(inspect):
    (ffn,) = inspect(layers(GATED, "model.layers.{}.feed_forward"), "lfm2").ffns
    assert (ffn.form.spec, ffn.basis) == ("swiglu", "inferred")
    assert "lfm2 calls these matrices w1, w3, w2" in ffn.doubts


@pytest.mark.parametrize("stack", ["layers", "model.layers", "_orig_mod.model.layers", "module.model.layers"])
def test_wrappers_do_not_matter(inspect, stack):
    (ffn,) = inspect(layers(GATED, stack + ".{}.mlp"), "llama").ffns
    assert (ffn.stack, ffn.basis) == (stack, "catalog")


def test_a_stack_that_the_type_does_not_have_is_not_from_the_catalog(inspect):
    ffns = inspect(layers(GATED) | layers(GATED, "mtp.layers.{}.mlp", [0]), "llama").ffns
    assert [(ffn.stack, ffn.mtp, ffn.basis) for ffn in ffns] == [
        ("model.layers", False, "catalog"),
        ("mtp.layers", True, "inferred"),
    ]


@pytest.mark.parametrize(
    ("text_config", "spec", "basis"),
    [
        ({}, "swiglu", "catalog"),
        ({"model_type": "gemma", "hidden_act": "gelu"}, "geglu:gelu_tanh", "catalog"),
        ({"model_type": "unheard_of", "hidden_act": "gelu"}, "geglu:gelu", "inferred"),
    ],
)
def test_a_tower_follows_its_own_type(inspect, text_config, spec, basis):
    tensors = layers(GATED, "language_model.model.layers.{}.mlp")
    tensors |= layers({"fc1": (24, 8), "fc2": (8, 24)}, "vision_tower.vision_model.encoder.layers.{}.mlp")
    text, vision = inspect(tensors, "llava", text_config=text_config, vision_config={"hidden_size": 8}).ffns
    assert (text.tower, text.form.spec, text.basis) == ("text", spec, basis)
    assert (vision.tower, vision.form.spec, vision.basis) == ("vision", "plain:quick_gelu", "catalog")
    assert any("default" in line and "not declared" in line for line in vision.evidence)


def test_a_flat_config_of_a_type_that_now_nests(inspect):
    (ffn,) = inspect(layers(GATED), "qwen2_vl", hidden_act="relu").ffns
    assert (ffn.tower, ffn.form.spec, ffn.basis) == ("text", "reglu", "catalog")


def test_t5_configs_from_before_the_derived_keys(inspect):
    matrices = {"wi_0": (I, D), "wi_1": (I, D), "wo": (D, I)}
    tensors = layers(matrices, "encoder.block.{}.layer.1.DenseReluDense")
    (ffn,) = inspect(tensors, "t5", feed_forward_proj="gated-gelu").ffns
    assert (ffn.stack, ffn.layers, ffn.form.spec, ffn.basis) == ("encoder.block", (0, 1), "geglu:gelu_tanh", "catalog")


@pytest.mark.parametrize(
    ("model_type", "overrides", "extra"),
    [
        ("bitnet", {}, "RMSNorm on h"),
        ("kosmos-2", {}, "LayerNorm on h"),
        ("falcon_h1", {"mlp_multipliers": [0.5, 0.25]}, "g × 0.5, output × 0.25"),
        ("gemma3n_text", {}, "zeroes 95% of g"),
        ("segformer", {}, "depthwise convolution"),
        ("zamba2", {}, "low-rank adapter"),
        ("apertus", {}, "xielu has learned constants"),
        ("rwkv", {}, "gate on the output"),
        ("gemma4_audio", {}, "clips its inputs"),
    ],
)
def test_extras(tiny, model_type, overrides, extra):
    (found,) = inspect_model(tiny(model_type, **overrides)).ffns[0].extras
    assert extra in found


def test_a_config_with_a_byte_order_mark_and_crlf(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma"), tmp_path / "model")
    text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert inspect_model(folder).ffns == inspect_model(tiny("gemma")).ffns


JUNK = st.sampled_from([None, 0, -1, 1e400, float("nan"), 10**30, True, "", "\ud800", [], [None], [[1]], {}, {"a": 1}])


@pytest.mark.parametrize("model_type", ["deepseek_v4", "llava", "t5", "dbrx", "bailing_hybrid", "gemma3n_text"])
@pytest.mark.parametrize("with_tensors", [True, False])
@settings(suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_junk_in_any_key_still_gets_an_answer(tiny, model_type, with_tensors, data):
    checkpoint = open_checkpoint(tiny(model_type))
    keys = sorted({*(path for path, _ in leaves(checkpoint.config)), *checkpoint.config})
    config = changed(
        checkpoint.config, data.draw(st.dictionaries(st.sampled_from(keys), JUNK.map(deepcopy), max_size=25))
    )
    for ffn in detect(replace(checkpoint, config=config, weights=checkpoint.weights * with_tensors)).ffns:
        assert (ffn.form.name == "unknown") == (ffn.basis == "unknown")
        assert ffn.basis == "catalog" or ffn.doubts


def test_latent_experts_are_said_to_be(tiny):
    ffns = inspect_model(tiny("nemotron_h", moe_latent_size=32)).ffns
    (routed,) = (ffn for ffn in ffns if ffn.role == "routed_experts")
    assert routed.hidden_size == 32
    assert routed.extras == ("latent: the input is projected from 64 to 32, the experts' sum projected back",)


@pytest.mark.parametrize("limit", [0, None])
def test_a_limit_that_is_neither_given_nor_absent_is_a_doubt(inspect, limit):
    matrices = {"w1": (I, D), "w3": (I, D), "w2": (D, I)}
    (ffn,) = inspect(layers(matrices, "layers.{}.ffn.shared_experts"), "deepseek_v4", swiglu_limit=limit).ffns
    assert ffn.basis == "inferred"
    assert "swiglu_limit" in ffn.doubts[0]


def test_a_known_tower_in_an_unknown_model_keeps_its_rules(inspect):
    tower = {"model_type": "gemma", "hidden_act": "gelu"}
    (ffn,) = inspect(layers(GATED, "llm.model.layers.{}.mlp"), llm_config=tower).ffns
    assert (ffn.form.spec, ffn.basis) == ("geglu:gelu_tanh", "inferred")


@pytest.mark.parametrize(
    ("matrices", "activation", "fused"),
    [
        ({"ff_proj": (2 * I, D), "ff_out": (D, I)}, "swiglu", "up_first"),
        ({"ff_proj": (I, D), "up_proj": (I, D), "ff_out": (D, I)}, "silu", None),
        ({"ffn_gate": (I, D), "ffn_up": (I, D), "ffn_down": (D, I)}, "silu", None),
    ],
)
def test_matrices_that_lie_in_the_layer_itself(inspect, matrices, activation, fused):
    (ffn,) = inspect(layers(matrices, "blocks.{}"), activation_type=activation).ffns
    assert (ffn.form.spec, ffn.fused, ffn.intermediate_size, ffn.basis) == ("swiglu", fused, I, "inferred")


def test_an_ffn_without_a_layer_number_is_not_passed_over(inspect):
    assert len(inspect(layers(GATED, "midlayer.mlp", [0]), "llama").unrecognised) == 3


def test_mlx_experts_have_their_router(inspect):
    stacked = layers({name: (4, *shape) for name, shape in GATED.items()}, "model.layers.{}.mlp.switch_mlp")
    inspection = inspect(stacked | layers({"gate": (4, D)}), "qwen3_moe", num_experts_per_tok=2, hidden_act="silu")
    assert [(mixture.obstacle, *mixture.weights) for mixture in inspection.mixtures] == [(None, "router")] * 2


def test_hyper_connections_are_no_part_of_an_ffn(inspect):
    assert inspect(layers(GATED) | {"model.layers.0.ffn_hc.fn": ("F32", (24, 4 * D))}).unrecognised == ()


@pytest.mark.parametrize(("hidden_size", "activation"), [(D, "silu"), (2 * D, None)])
def test_the_language_models_key_says_nothing_of_a_tower_of_another_size(inspect, hidden_size, activation):
    tower = layers(PLAIN, "vit.layers.{}.mlp")
    (ffn,) = inspect(tower, hidden_act="silu", vocab_size=99, hidden_size=hidden_size).ffns
    assert ffn.form.activation == activation


def test_a_router_beside_two_stacks_is_no_third_projection(inspect):
    stacks = {"up_proj": (4, I, D), "down_proj": (4, D, I), "router_proj": (4, D)}
    inspection = inspect(layers(stacks), hidden_act="silu")
    assert [(ffn.experts, ffn.form.spec) for ffn in inspection.ffns] == [(4, "plain:silu")]
    assert not inspection.unrecognised


def test_the_router_of_a_deepspeed_mixture(inspect):
    experts = {f"experts.deepspeed_experts.{n}.{name}": shape for n in range(4) for name, shape in GATED.items()}
    inspection = inspect(layers(experts | {"gate.wg": (4, D)}, "model.layers.{}.mlp.deepspeed_moe"))
    assert all("router" in mixture.weights for mixture in inspection.mixtures)
    assert len(inspection.mixtures) == 2
