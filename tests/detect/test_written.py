"""Each written row, on a config and on tensors that are shaped as its source says, or against transformers."""

import numpy as np
import pytest
from transformers import AutoModel
from transformers.activations import ACT2FN

from ffn_inspect import inspect_model, verify_model
from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.catalog import entries_for
from ffn_inspect.detect.catalog.sizes import sizes_for
from ffn_inspect.detect.from_config import declared_ffns
from fixtures.catalog import model_types
from fixtures.checkpoints import write_checkpoint

H, W, E = 16, 24, 12
SIZES = {"hidden_size": H, "intermediate_size": W, "num_hidden_layers": 1}
SILU = SIZES | {"hidden_act": "silu"}
MOE = {"moe_intermediate_size": 8, "first_k_dense_replace": 1, "moe_layer_freq": 1, "num_hidden_layers": 2}
OWN = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
MISTRAL = {"dim": H, "hidden_dim": W, "n_layers": 1, "n_heads": 2, "n_kv_heads": 2}
PROJ, W132 = "gate_proj up_proj down_proj", "w1 w3 w2"
CLAMPED = "clamped_swiglu,limit=10,clamp=before"
SITU = "situ,beta=4,linear_beta=25"


def ffn(path, names, width=W, hidden=H, fused=False, stacked=()):
    *widening, down = names.split()
    shapes = {f"{path}.{name}.weight": (*stacked, width * (1 + fused), hidden) for name in widening}
    return shapes | {f"{path}.{down}.weight": (*stacked, hidden, width)}


def experts(path, names, width=8, hidden=H, count=E):
    return {name: shape for at in range(count) for name, shape in ffn(f"{path}.{at}", names, width, hidden).items()}


def biased(shapes):
    return shapes | {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}


KIMI_K3 = SIZES | MOE | {"num_experts": E, "num_shared_experts": 2, "routed_expert_hidden_size": 4}
KIMI_K3 |= {"model_type": "kimi_linear", "hidden_act": "situ"} | OWN
KIMI_K3 |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
V41 = SILU | {"moe_intermediate_size": 8, "n_routed_experts": E, "n_shared_experts": 1, "swiglu_limit": 10.0}
STEP = {"num_hidden_layers": 2, "moe_layers_enum": "1", "moe_num_experts": E, "moe_intermediate_size": 8}

# The config, its tensors, and the form of each FFN in reading order.
CASES = {
    "baichuan": (SILU, ffn("model.layers.0.mlp", PROJ), ["swiglu"]),
    "chatglm": (
        {"hidden_size": H, "ffn_hidden_size": W, "num_layers": 1, "add_bias_linear": False},
        ffn("transformer.encoder.layers.0.mlp", "dense_h_to_4h dense_4h_to_h", fused=True),
        ["swiglu"],
    ),
    "deepseek_v41": (
        {"text_config": V41 | {"num_nextn_predict_layers": 1, "dspark_n_routed_experts": 11}, "vision_config": SIZES},
        experts("layers.0.ffn.experts", W132)
        | ffn("layers.0.ffn.shared_experts", W132, 8)
        | experts("mtp.0.ffn.experts", W132, count=11)
        | ffn("mtp.0.ffn.shared_experts", W132, 8)
        | ffn("vision.blocks.0.mlp", "w1 w2", fused=True),
        [CLAMPED] * 4 + ["swiglu"],
    ),
    "internlm2": (SILU, ffn("model.layers.0.feed_forward", W132), ["swiglu"]),
    "internvl_chat": (
        {"llm_config": SILU | OWN | {"model_type": "internlm2"}, "vision_config": SIZES | {"hidden_act": "gelu"}},
        ffn("language_model.model.layers.0.feed_forward", W132)
        | biased(ffn("vision_model.encoder.layers.0.mlp", "fc1 fc2")),
        ["swiglu", "plain:gelu"],
    ),
    "kimi_k2": (
        SILU | MOE | {"n_routed_experts": E, "n_shared_experts": 1},
        ffn("model.layers.0.mlp", PROJ)
        | experts("model.layers.1.mlp.experts", PROJ)
        | ffn("model.layers.1.mlp.shared_experts", PROJ, 8),
        ["swiglu"] * 3,
    ),
    "kimi_k3": (
        {"text_config": KIMI_K3, "vision_config": {f"vt_{key}": value for key, value in SIZES.items()}},
        ffn("language_model.model.layers.0.mlp", PROJ)
        | experts("language_model.model.layers.1.block_sparse_moe.experts", W132, hidden=4)
        | ffn("language_model.model.layers.1.block_sparse_moe.shared_experts", PROJ, 16)
        | ffn("vision_tower.encoder.blocks.0.mlp", "fc0 fc1"),
        [SITU] * 3 + ["plain:gelu_tanh"],
    ),
    "minicpm": (SILU, ffn("model.layers.0.mlp", PROJ), ["swiglu"]),
    "phi3small": (
        {"hidden_size": H, "ff_intermediate_size": W, "num_hidden_layers": 1, "hidden_act": "gegelu"},
        biased(ffn("model.layers.0.mlp", "up_proj down_proj", fused=True)),
        ["clamped_swiglu,limit=20,clamp=before,alpha=1.702,up_offset=1"],
    ),
    "qwen": (SIZES | {"intermediate_size": 2 * W}, ffn("transformer.h.0.mlp", "w2 w1 c_proj"), ["swiglu"]),
    "step3p5": (
        SIZES | STEP | {"share_expert_dim": 8, "swiglu_limits": [0, 7], "swiglu_limits_shared": [0, 16]},
        ffn("model.layers.0.mlp", PROJ)
        | ffn("model.layers.1.moe", PROJ, 8, stacked=(E,))
        | ffn("model.layers.1.share_expert", PROJ, 8),
        ["swiglu", "clamped_swiglu,limit=7,clamp=after", "clamped_swiglu,limit=16,clamp=after"],
    ),
}
MISTRAL_CASES = {
    "dense": (MISTRAL, ffn("layers.0.feed_forward", W132), 1),
    "mixtral": (MISTRAL | {"moe": {"num_experts": E}}, experts("layers.0.feed_forward.experts", W132, W), 1),
    "pixtral": (
        MISTRAL | {"vision_encoder": SIZES},
        ffn("layers.0.feed_forward", W132) | ffn("vision_encoder.transformer.layers.0.feed_forward", W132),
        2,
    ),
    "large 3": (
        MISTRAL
        | {"n_layers": 2}
        | {"moe": {"num_experts": E, "expert_hidden_dim": 8, "num_shared_experts": 1, "first_k_dense_replace": 1}},
        ffn("layers.0.feed_forward", W132)
        | experts("layers.1.experts", W132)
        | ffn("layers.1.shared_experts", W132, 8),
        3,
    ),
}


def stored_and_declared(folder, config, shapes, mistral=False):
    write_checkpoint(folder, config, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    weights, config_file = folder / "model.safetensors", folder / "config.json"
    if mistral:
        weights = weights.rename(folder / "consolidated.safetensors")
        config_file.rename(folder / "params.json")
    stored = inspect_model(folder)
    weights.unlink()
    declared = inspect_model(folder)
    assert not stored.unrecognised
    assert {ffn.basis for ffn in stored.ffns + declared.ffns} == {"catalog"}
    fields = [
        "stack",
        "module",
        "tower",
        "scope",
        "layers",
        "role",
        "mtp",
        "form",
        "hidden_size",
        "intermediate_size",
        "experts",
        "fused",
        "biases",
    ]
    for field in fields:
        assert [getattr(ffn, field) for ffn in declared.ffns] == [getattr(ffn, field) for ffn in stored.ffns]
    assert declared.stacks == stored.stacks
    return stored.ffns


@pytest.mark.parametrize("model_type", CASES)
def test_tensors_and_config_give_the_published_form(tmp_path, model_type):
    config, shapes, specs = CASES[model_type]
    ffns = stored_and_declared(tmp_path, {"model_type": model_type} | OWN | config, shapes)
    assert [ffn.form.spec for ffn in ffns] == specs


@pytest.mark.parametrize("case", MISTRAL_CASES)
def test_mistrals_own_format(tmp_path, case):
    config, shapes, count = MISTRAL_CASES[case]
    assert [ffn.form.spec for ffn in stored_and_declared(tmp_path, config, shapes, mistral=True)] == ["swiglu"] * count


@pytest.mark.parametrize("model_type", ["dory", "mobilebert", "perceiver", "timesformer"])
def test_transformers_computes_what_a_written_row_says(tiny, model_type):
    verification = verify_model(tiny(model_type, hidden_act="mish"))
    assert {(ffn.form.activation, ffn.basis) for ffn in verification.inspection.ffns} == {("mish", "catalog")}
    assert verification.status == "verified", [verdict.reason for verdict in verification.blocks]


@pytest.mark.parametrize(
    ("model_type", "key", "module"),
    [
        ("pegasus_x", "activation_function", "encoder.layers.0.activation_fn"),
        ("squeezebert", "hidden_act", "encoder.layers.0.intermediate.act"),
        ("vits", "hidden_act", "text_encoder.encoder.layers.0.feed_forward.act_fn"),
    ],
)
def test_transformers_builds_the_activation_of_a_row_that_cannot_be_verified(tiny, model_type, key, module):
    folder = tiny(model_type, **{key: "mish"})
    assert {ffn.form.activation for ffn in inspect_model(folder).ffns} == {"mish"}
    assert isinstance(AutoModel.from_pretrained(folder).get_submodule(module), type(ACT2FN["mish"]))


@pytest.mark.parametrize(
    ("written", "scope", "measured"),
    [("gemma3n", "text_config", "gemma3n_text"), ("gemma3n", "audio_config", "gemma3n_audio")],
)
def test_a_written_tower_has_the_activation_that_was_measured_without_its_model(written, scope, measured):
    def activations(sites):
        return {(tuple(key.split(".")[-1] for key in s.activation.keys), s.activation.default) for s in sites}

    tower = [site for site in entries_for(written)[0].sites if site.scope == (scope,)]
    assert activations(tower) == activations(entries_for(measured)[0].sites)


def test_qwen_activates_w2(tmp_path):
    config, shapes, _ = CASES["qwen"]
    [stored] = stored_and_declared(tmp_path, {"model_type": "qwen"} | config, shapes)
    assert stored.blocks[0].gate.weight.name.endswith("w2.weight")


def test_nemotron_nas_sizes_each_layer():
    blocks = [{"ffn_mult": 5.25}, {"no_op": True}, {"ffn_mult": 1.0}, {"replace_with_linear": True}]
    config = {"model_type": "nemotron-nas", "hidden_size": 8192, "num_hidden_layers": 4, "hidden_act": "silu"}
    entries = declared_ffns(architecture_of(config | {"block_configs": [{"ffn": block} for block in blocks]}))
    # 5.25 gives the 28672 of its parent, Llama 3.3 70B.
    assert [(e.layers, e.intermediate_size) for e in entries] == [((0,), 28672), ((2,), 5632)]


def test_the_first_chatglm_is_not_taken_for_the_later_ones():
    config = {"model_type": "chatglm", "hidden_size": H, "inner_hidden_size": 4 * H, "num_layers": 2}
    [entry] = declared_ffns(architecture_of(config | {"position_encoding_2d": True}))
    assert (entry.basis, entry.intermediate_size) == ("unknown", 4 * H)


def test_every_row_of_sizes_belongs_to_a_site():
    for model_type in model_types():
        assert {row.at for row in sizes_for(model_type)} <= {s.at for e in entries_for(model_type) for s in e.sites}
