import pytest
import torch
from transformers.models.llama import modeling_llama

from ffn_inspect import InspectError, verify_model
from ffn_inspect.compute.device import true_float32
from fixtures.quantized import LAYOUTS, quantize_checkpoint

MLP = "model.layers.0.mlp"
STEP = {"text_config.swiglu_limits": [10.0, 10.0], "text_config.swiglu_limits_shared": [10.0, 10.0]}


def refuted(verdict):
    return {rival.name for rival in verdict.rivals if rival.refuted}


@pytest.mark.parametrize(
    ("model_type", "settings", "form"),
    [
        ("llama", {"hidden_act": "sigmoid"}, "glu"),
        ("llama", {"hidden_act": "relu"}, "reglu"),
        ("llama", {"hidden_act": "relu2", "mlp_bias": True}, "gated:relu2"),
        ("gemma", {}, "geglu:gelu_tanh"),
        ("modernbert", {}, "geglu:gelu"),
        ("phi3", {}, "swiglu"),
        ("gpt2", {}, "plain:gelu_tanh"),
        ("bert", {}, "plain:gelu"),
        ("opt", {}, "plain:relu"),
        ("bart", {}, "plain:gelu"),
        ("bloom", {}, "plain:gelu_tanh"),
        ("bitnet", {}, "gated:relu2"),
        ("apertus", {}, "plain:xielu"),
        ("dory", {}, "swiglu"),
        ("falcon_h1", {"mlp_multipliers": [0.5, 3.0]}, "swiglu"),
        ("gemma3n_text", {}, "geglu:gelu_tanh"),
        ("segformer", {}, "plain:gelu"),
        ("deepseek_v4", {}, "clamped_swiglu,limit=10,clamp=before"),
        ("step3p7", STEP, "clamped_swiglu,limit=10,clamp=after"),
        ("gpt_oss", {}, "clamped_swiglu,limit=7,clamp=before,alpha=1.702,up_offset=1"),
        ("inkling2", {}, "situ,beta=4,linear_beta=25"),
    ],
)
def test_each_form_agrees_with_transformers(tiny, model_type, settings, form):
    verification = verify_model(tiny(model_type, **settings))
    assert verification.status == "verified", [verdict.reason for verdict in verification.blocks]
    verdict = next(verdict for verdict in verification.blocks if verdict.form == form)
    assert max(verdict.errors.values()) < 3e-6
    assert len(refuted(verdict)) >= 5


@pytest.mark.parametrize(
    ("model_type", "settings", "claim", "fits"),
    [
        ("gemma", {}, "geglu:gelu", "geglu:gelu_tanh"),
        ("bert", {}, "plain:gelu_tanh", "plain:gelu"),
        ("bert", {}, "swiglu", "plain:gelu"),
        ("llama", {}, "plain:silu", "swiglu"),
        ("llama", {}, "clamped_swiglu,limit=10", "swiglu"),
        ("llama", {}, "clamped_swiglu,limit=1000", "swiglu"),
        ("llama", {}, "situ,beta=4,linear_beta=25", "swiglu"),
        ("llama", {}, "gated:xielu", "swiglu"),
        ("deepseek_v4", {}, "swiglu", "clamped_swiglu,limit=10,clamp=before"),
        ("deepseek_v4", {}, "clamped_swiglu,clamp=after", "clamped_swiglu,limit=10,clamp=before"),
        ("gpt_oss", {}, "clamped_swiglu", "clamped_swiglu,limit=7,clamp=before,alpha=1.702,up_offset=1"),
        ("inkling2", {}, "situ,beta=4", "situ,beta=4,linear_beta=25"),
    ],
)
def test_a_near_miss_fails_and_the_right_form_is_named(tiny, model_type, settings, claim, fits):
    verification = verify_model(tiny(model_type, **settings), claim=claim, layers=[0])
    assert verification.status == "mismatch"
    assert {verdict.fits for verdict in verification.blocks if verdict.origin == "claimed"} == {fits}


def test_a_claim_that_cannot_be_told_from_the_detected_form_is_not_verified(tiny):
    verification = verify_model(tiny("deepseek_v4", swiglu_limit=30.0), claim="clamped_swiglu,clamp=after", layers=[1])
    assert verification.status == "unconfirmed"
    assert "cannot be told from clamped_swiglu,limit=30,clamp=before" in verification.blocks[1].reason


@pytest.mark.parametrize(
    ("forward", "mistake"),
    [
        (lambda m, x: m.down_proj(m.act_fn(m.up_proj(x)) * m.gate_proj(x)), "gate and up swapped"),
        (
            lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x).clamp(max=5)) * m.up_proj(x).clamp(-5, 5)),
            "clamp added at 5",
        ),
        (lambda m, x: 2 * m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x)), None),
    ],
)
def test_the_reference_owes_nothing_to_detection(tiny, monkeypatch, forward, mistake):
    folder = tiny("llama")
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    (verdict,) = verify_model(folder).blocks
    assert (verdict.status, verdict.mistake) == ("mismatch", mistake)


def test_a_weight_that_only_the_reference_uses_is_never_made_up(tiny, altered):
    (verdict,) = verify_model(altered(tiny("llama"), mlp_bias=True)).blocks
    assert verdict.status == "unconfirmed"
    assert "also uses gate_proj.bias" in verdict.reason


def test_an_inner_norm_that_is_not_stored_is_never_skipped(tiny, altered):
    (verdict,) = verify_model(altered(tiny("bitnet"), lambda t: t.pop(f"{MLP}.ffn_sub_norm.weight")), layers=[0]).blocks
    assert verdict.status == "unconfirmed"
    assert "ffn_sub_norm.weight" in verdict.reason


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"intermediate_size": 32}, "by the config"),
        ({"model_type": "unheard_of"}, "no code for the model type unheard_of"),
        ({"num_hidden_layers": 10**9}, "the limit is 10,000"),
        ({"num_attention_heads": "many"}, "cannot use the config"),
    ],
)
def test_without_a_reference_the_layer_is_still_recomputed(tiny, altered, settings, reason):
    verification = verify_model(altered(tiny("llama"), **settings))
    (verdict,) = verification.blocks
    assert (verification.status, verification.reference, verdict.against) == ("unconfirmed", None, "float64")
    assert reason in verdict.reason
    assert 0 < max(verdict.errors.values()) < 3e-6


@pytest.mark.parametrize(("value", "reason"), [(0.0, "zero"), (torch.nan, "not finite")])
def test_useless_outputs_verify_nothing(tiny, altered, value, reason):
    folder = altered(tiny("llama"), lambda tensors: tensors[f"{MLP}.up_proj.weight"].fill_(value))
    (verdict,) = verify_model(folder).blocks
    assert verdict.status == "unconfirmed"
    assert reason in verdict.reason


def test_projections_that_clip(tiny, altered):
    def bound(tensors):
        for name in (name for name in tensors if name.endswith(("put_min", "put_max"))):
            tensors[name].fill_(-6.0 if name.endswith("min") else 9.0)

    verification = verify_model(altered(tiny("gemma4_audio"), bound))
    assert [extra.kind for extra in verification.inspection.ffns[0].blocks[0].extras] == ["clipping"]
    assert verification.status == "verified"


def test_an_output_that_is_only_a_bias_verifies_nothing(tiny, altered):
    folder = altered(tiny("gpt2"), lambda tensors: tensors["transformer.h.0.mlp.c_proj.weight"].zero_())
    (verdict,) = verify_model(folder).blocks
    assert (verdict.status, verdict.reason) == ("unconfirmed", "most wrong formulas give the same output here")


def test_an_unknown_form_is_identified_from_the_reference(tiny, altered, monkeypatch):
    monkeypatch.setitem(modeling_llama.ACT2FN, "novel", torch.nn.Mish)
    (verdict,) = verify_model(altered(tiny("llama"), hidden_act="novel")).blocks
    assert (verdict.status, verdict.origin, verdict.form) == ("verified", "identified", "gated:mish")


def test_a_form_is_not_identified_where_any_would_fit(tiny, altered, monkeypatch):
    monkeypatch.setitem(modeling_llama.ACT2FN, "novel", torch.nn.Mish)

    def only_a_bias(tensors):
        for name, tensor in tensors.items():
            if ".mlp." in name:
                tensor.fill_(1 if name.endswith("c_proj.bias") else 0)

    (verdict,) = verify_model(altered(tiny("gpt2"), only_a_bias, activation_function="novel")).blocks
    assert (verdict.status, verdict.origin, verdict.tested.is_known) == ("unconfirmed", "detected", False)
    assert "most formulas give the same output" in verdict.reason


@pytest.mark.parametrize("architectures", [None, ["LLaMAForCausalLM"], ["BertModel"], ["pipeline"], ["LlamaModel"]])
def test_odd_head_classes(tiny, altered, architectures):
    assert verify_model(altered(tiny("llama"), architectures=architectures)).status == "verified"


def test_a_file_without_the_base_models_prefix(tiny, altered):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)

    (verdict,) = verify_model(altered(tiny("gpt2"), strip)).blocks
    assert (verdict.name, verdict.status) == ("h.0.mlp", "verified")


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "mxfp4_gpt_oss"])
def test_quantized_weights(tiny, tmp_path, layout):
    quantize_checkpoint(tiny("llama", intermediate_size=128), tmp_path, layout)
    verification = verify_model(tmp_path)
    assert verification.status == "verified"
    assert "fed our dequantized weights" in verification.notes[0]


def test_coverage_is_stated(tiny):
    assert verify_model(tiny("llama")).not_covered == ("model.layers 1 (alike, but not read)",)
    every = verify_model(tiny("llama"), all_layers=True)
    assert ([verdict.layer for verdict in every.blocks], every.not_covered) == ([0, 1], ())
    with pytest.raises(InspectError, match="no FFN in layer 9"):
        verify_model(tiny("llama"), layers=[9])


def test_reduced_float32_precision_is_switched_off_and_restored(tiny):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            (verdict,) = verify_model(tiny("gemma"), device="cpu").blocks
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "wrong activation: gelu" in refuted(verdict)
    assert verdict.status == "verified"


def test_torchs_old_switches_can_still_be_read_in_true_float32():
    """Reading them raises if they disagree with the new ones."""
    torch.set_float32_matmul_precision("high")
    try:
        with true_float32(torch.device("cpu")):
            assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, False)
        assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (True, True)
    finally:
        torch.set_float32_matmul_precision("highest")
