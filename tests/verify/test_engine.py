"""Engines that are wrong on purpose, each as a public bug report describes."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import gelu, silu

from ffn_inspect import InspectError, verify_model
from fixtures import engine as formulas
from fixtures.checkpoints import write_checkpoint
from fixtures.engine import Engine, clamped_after, clamped_before, geglu_tanh, gpt_oss, situ, swiglu
from fixtures.quantized import quantize_checkpoint

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
W = ("w1", "w3", "w2")
STEP = {"text_config.swiglu_limits": [10.0, 10.0], "text_config.swiglu_limits_shared": [10.0, 10.0]}
# The model type, its settings, the layers to export, and the engine that is right for it.
MODELS = {
    "llama": ("llama", {}, [0], {}),
    "gemma": ("gemma", {}, [0], {"combine": geglu_tanh}),
    "step": ("step3p7", STEP, [0], {"combine": clamped_after}),
    "mixtral": ("mixtral", {}, [0], {"names": W}),
    "olmoe": ("olmoe", {"norm_topk_prob": False}, [0], {"top_k": 4, "renormalize": False}),
    "gpt_oss": ("gpt_oss", {}, [0], {"combine": gpt_oss, "top_k": 4}),
    "inkling": ("inkling2", {}, [0], {"combine": situ, "score": "sigmoid", "top_k": 4, "scale": 8}),
    "v3": ("deepseek_v3", {"n_group": 1, "topk_group": 1}, [1], {"score": "sigmoid", "top_k": 4, "scale": 2.5}),
    "v4": (
        "deepseek_v4",
        {"moe_intermediate_size": 64},
        [0, 1],
        {"combine": clamped_before, "names": W, "score": "sqrt", "top_k": 4, "scale": 1.5},
    ),
}


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    files = {}

    def export(folder, layers):
        if folder not in files:
            files[folder] = tmp_path_factory.mktemp("export") / "vectors.safetensors"
            assert verify_model(folder, layers=layers, export=files[folder]).status == "verified"
            # The engine has no vision tower.
            kept = {name: x for name, x in load_file(files[folder]).items() if "vis" not in name}
            save_file(kept, files[folder])
        return files[folder]

    return export


@pytest.fixture
def judged(tiny, exports, tmp_path):
    def judge(model, *, folder=None, weights=None, parts=False, **changes):
        model_type, settings, layers, right = MODELS[model]
        folder = folder or tiny(model_type, **settings)
        engine = Engine(weights or load_file(folder / "model.safetensors"), **right | changes)
        answers = engine.answer(exports(folder, layers), tmp_path / "answers.safetensors", parts)
        return verify_model(folder, against=answers)

    return judge


def mistakes(verification):
    assert verification.status == "mismatch"
    return {verdict.mistake for verdict in verification.engine if verdict.status == "mismatch"}


def hidden(verification):
    return {rival.name for verdict in verification.engine for rival in verdict.rivals if not rival.refuted}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("model", MODELS)
def test_a_right_engine_passes(judged, model, dtype):
    verification = judged(model, dtype=dtype, parts=True)
    assert verification.status == "verified", verification.engine
    assert {verdict.against for verdict in verification.engine} == {str(dtype).removeprefix("torch.")}


def test_exact_gelu_for_tanh_shows_only_in_float32(judged, tiny):
    folder = tiny("gemma", hidden_act="gelu")
    if (plain := verify_model(folder)).status == "mismatch":
        assert "another release of transformers" in plain.notes[0]
        pytest.skip("this transformers takes Gemma's gelu for the exact one")
    exact = partial(judged, "gemma", folder=folder, combine=lambda g, u: gelu(g) * u)
    assert mistakes(exact()) == {"wrong activation: gelu"}
    coarse = exact(dtype=torch.bfloat16)
    assert coarse.status == "verified"
    assert "wrong activation: gelu" in hidden(coarse)


def test_a_clamp_on_the_wrong_side_of_silu_shows_only_in_float32(judged):
    assert mistakes(judged("v4", combine=clamped_after)) == {"clamp misplaced: after the activation"}
    assert "clamp misplaced: after the activation" in hidden(judged("v4", dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model", "changes", "mistake"),
    [
        ("gemma", {"combine": swiglu}, "wrong activation: silu"),
        ("inkling", {"combine": swiglu}, "wrong activation: silu"),
        ("v4", {"combine_shared": swiglu}, "clamp missing, in the shared experts"),
        ("v4", {"combine": swiglu, "combine_shared": clamped_before}, "clamp missing, in the routed experts"),
        ("v4", {"combine": lambda g, u: silu(g.clamp(max=10)) * u}, "clamp misplaced: on the gate alone"),
        ("gpt_oss", {"combine": partial(gpt_oss, alpha=1, offset=0)}, "alpha and up_offset missing"),
        ("v3", {"scale": 2.5**2}, "routed scale applied twice"),
        ("olmoe", {"raw_logits": True}, "raw logits used as weights"),
        ("inkling", {"combine": lambda g, u: situ(u, g)}, "gate and up swapped"),
        ("llama", {"names": ("up_proj", "gate_proj", "down_proj")}, "gate and up swapped"),
        ("mixtral", {"combine": lambda g, u: swiglu(u, g)}, "gate and up swapped"),
        ("gpt_oss", {"interleaved": False}, "interleaving misread: alternating rows taken as halves"),
        (
            "mixtral",
            {"expert_order": sorted(range(12), key=str)},
            "wrong experts: experts are in string order (0, 1, 10, 11, …)",
        ),
    ],
)
def test_a_mistake_is_named_from_the_output_alone(judged, model, changes, mistake, dtype):
    assert mistakes(judged(model, dtype=dtype, **changes)) == {mistake}


def test_constants_that_no_rival_has_are_found(judged):
    assert mistakes(judged("llama", combine=partial(clamped_before, limit=6))) == {"clamp added at 6"}
    assert mistakes(judged("v4", combine=partial(clamped_before, limit=7))) == {"wrong limit: 7"}


def test_the_optional_parts_show_where_the_mistake_lies(judged):
    verification = judged("v4", combine_shared=swiglu, parts=True)
    statuses = {verdict.part: verdict.status for verdict in verification.engine}
    assert statuses == {"router": "verified", "routed_sum": "verified", "shared_experts": "mismatch", "sum": "mismatch"}
    assert mistakes(verification) == {"clamp missing", "clamp missing, in the shared experts"}


def test_choices_and_weights_are_compared_apart(judged):
    router = judged("olmoe", raw_logits=True, parts=True).engine[0]
    assert (router.part, router.reason, router.mistake) == (
        "router",
        "the weights differ",
        "raw logits used as weights",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_selection_bias_rounded_to_bfloat16(judged, tiny, altered, dtype):
    def crowd(tensors):
        name = "model.layers.1.mlp.gate.e_score_correction_bias"
        tensors[name] = 6.82 + 0.24 * torch.rand(256, generator=torch.Generator().manual_seed(0))

    sizes = {"n_routed_experts": 256, "moe_intermediate_size": 8, "hidden_size": 512}
    folder = altered(tiny("deepseek_v3", n_group=1, topk_group=1, **sizes), crowd)
    assert judged("v3", folder=folder, dtype=dtype, parts=True).status == "verified"
    router = judged("v3", folder=folder, dtype=dtype, bias_dtype=torch.bfloat16, parts=True).engine[0]
    assert (router.status, router.mistake) == ("mismatch", "selection bias rounded to bfloat16")
    assert "go to other experts" in router.reason


def test_a_quantized_backend_that_skips_the_clamp(judged, tiny, tmp_path):
    source = tiny("deepseek_v4", moe_intermediate_size=64)
    values = quantize_checkpoint(source, tmp_path / "fp4", "mxfp4_deepseek", only="ffn")
    judge = partial(judged, "v4", folder=tmp_path / "fp4", weights=load_file(source / "model.safetensors") | values)
    assert judge().status == "verified"
    assert mistakes(judge(combine=swiglu)) == {"clamp missing"}


@pytest.mark.parametrize(
    ("combine", "said"),
    [
        (lambda g, u: 3 * swiglu(g, u), "wrong scale: 3 times the right output"),
        (lambda g, u: swiglu(g, u) * torch.nan, "the output is not finite"),
        (lambda g, u: swiglu(g, u) * 0, "the output is zero"),
        (lambda g, u: swiglu(g, u).flip(-1), "no known mistake fits"),
        (lambda g, u: swiglu(g, u).bfloat16().float(), "no known mistake fits"),
    ],
)
def test_what_no_known_mistake_explains(judged, combine, said):
    (verdict,) = judged("llama", combine=combine).engine
    assert verdict.status == "mismatch"
    assert said in (verdict.mistake or verdict.reason)


def test_a_stated_precision_sets_the_tolerance(judged, tiny, tmp_path):
    judged("llama", combine=lambda g, u: swiglu(g, u).bfloat16().float())
    assert (
        verify_model(tiny("llama"), against=tmp_path / "answers.safetensors", precision="bfloat16").status == "verified"
    )


def test_tokens_that_overflow_float16_do_not_count_against_an_engine(judged, tiny, altered):
    folder = altered(tiny("llama"), lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(100))
    (verdict,) = judged("llama", folder=folder, dtype=torch.float16).engine
    assert verdict.status == "verified"
    assert "overflow in float16" in verdict.notes[0]


def test_an_engine_may_bring_its_own_inputs_with_a_batch_axis_and_widened_outputs(tiny, tmp_path):
    engine = Engine(load_file(tiny("llama") / "model.safetensors"), torch.bfloat16)
    x = torch.randn(2, 7, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    y = engine.ffn("model.layers.1.mlp", x, formulas.swiglu).float()
    save_file({"model.layers.1.mlp.input": x, "model.layers.1.mlp.output": y}, tmp_path / "own.safetensors")
    (verdict,) = verify_model(tiny("llama"), against=tmp_path / "own.safetensors").engine
    assert (verdict.status, verdict.layer, verdict.against) == ("verified", 1, "bfloat16")


def test_a_file_of_the_first_format_version_still_opens(tmp_path):
    """The model is made by a formula, so that it never changes."""
    waves = torch.arange(3 * 16 * 8, dtype=torch.float64).square().mul(0.37).sin().mul(64).round().div(128).float()
    gate, up, down = waves.reshape(3, 16, 8)
    names = (f"model.layers.0.mlp.{role}_proj.weight" for role in ("gate", "up", "down"))
    weights = dict(zip(names, (gate, up, down.T), strict=True))
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    folder = write_checkpoint(tmp_path / "model", {"model_type": "llama"} | sizes, weights)
    stored = Path(formulas.__file__).with_name("vectors-v1.safetensors")
    with pytest.raises(InspectError, match="holds no outputs"):
        verify_model(folder, against=stored)
    # Its header is kept and its expected outputs become the answers.
    content = stored.read_bytes().replace(b'.expected_output":', b'.output"         :')
    (tmp_path / "answers.safetensors").write_bytes(content)
    assert verify_model(folder, against=tmp_path / "answers.safetensors").status == "verified"
    answers = Engine(weights, combine=geglu_tanh).answer(stored, tmp_path / "wrong.safetensors")
    assert mistakes(verify_model(folder, against=answers)) == {"wrong activation: gelu_tanh"}


def resaved(file, change):
    save_file({name: x.clone() for name, x in change(load_file(file)).items()}, file)
    return file


def outputs_alone(tensors):
    return {name: x for name, x in tensors.items() if not name.endswith(("input", "token_ids"))}


def as_expected(tensors):
    return {re.sub(r"\.(output|routed|shared|router_[ew])", r".expected_\1", name): x for name, x in tensors.items()}


@pytest.mark.parametrize("change", [outputs_alone, as_expected])
@pytest.mark.parametrize("model", ["llama", "v4"])
def test_answers_without_inputs_or_in_place_of_the_expected_outputs(judged, tiny, tmp_path, model, change):
    folder = tiny(MODELS[model][0], **MODELS[model][1])
    for changes in ({}, {"dtype": torch.bfloat16}, {"combine": geglu_tanh}):
        usual = judged(model, parts=True, **changes)
        assert verify_model(folder, against=resaved(tmp_path / "answers.safetensors", change)).engine == usual.engine


def test_outputs_alone_that_fit_nothing_may_be_for_other_inputs(judged, tiny, tmp_path):
    judged("mixtral", parts=True)
    file = resaved(tmp_path / "answers.safetensors", lambda t: {n: x.flip(0) for n, x in outputs_alone(t).items()})
    verdicts = verify_model(tiny("mixtral"), against=file).engine
    assert [(v.status, v.reason.rpartition(".")[2]) for v in verdicts] == [
        ("unconfirmed", "router_input"),
        ("unconfirmed", "input"),
    ]


def test_expected_outputs_that_were_only_copied_are_no_answers(tiny, tmp_path):
    folder, file = tiny("qwen2_moe"), tmp_path / "vectors.safetensors"
    verify_model(folder, layers=[0], export=file)
    with pytest.raises(InspectError, match="holds no outputs"):
        verify_model(folder, against=resaved(file, lambda tensors: tensors))
    name = "model.layers.0.mlp.expected_shared"
    (verdict,) = verify_model(folder, against=resaved(file, lambda t: t | {name: 3 * t[name]})).engine
    assert (verdict.part, verdict.status) == ("shared_experts", "mismatch")


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_too_large_for_the_precision_do_not_count_against_an_engine(judged, tiny, dtype):
    """With as many experts as channels, large probes cannot avoid the router."""
    folder = tiny("mixtral", hidden_size=16, num_local_experts=16, num_experts_per_tok=4)
    assert judged("mixtral", folder=folder, top_k=4, dtype=dtype).status == "verified"
    assert judged("mixtral", folder=folder, top_k=4, dtype=dtype, renormalize=False).status == "mismatch"


def test_a_router_with_large_weights_does_not_make_another_order_of_summation_a_mismatch(judged, tiny, altered):
    name = "model.layers.0.block_sparse_moe.gate.weight"
    folder = altered(tiny("mixtral", hidden_size=512), lambda tensors: tensors[name].mul_(64))
    exact = partial(judged, "mixtral", folder=folder, dtype=torch.float64)
    assert exact().status == "verified"
    assert mistakes(exact(combine=clamped_before)) == {"clamp added at 10"}
