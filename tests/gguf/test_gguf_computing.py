"""The catalog against llama.cpp itself, and verify."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ffn_inspect import InspectError, inspect_model, measure_activations, verify_model
from ffn_inspect.activations.gguf_copy import RUNNABLE, write_model
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.compute.mixture import choose, routed_output
from ffn_inspect.forms.formulas import hidden
from fixtures.gguf import model, observed_names, rewritten


def output_of(checkpoint, ffn, x, expert=None):
    parts = {role: torch.tensor(matrix.values()) for role, matrix in ffn.matrices(checkpoint, expert).items()}

    def project(role, inputs):
        return inputs @ parts[role].T + parts.get(f"{role}_bias", torch.zeros(1)).flatten()

    gate = project("gate", x) if "gate" in parts else None
    return project("down", hidden(ffn.form, gate, project("up", x), None))


def routed(checkpoint, ffn, x):
    weights = ffn.mixture.weights
    parts = {role: torch.tensor(open_weight(checkpoint, weight).stored.whole()) for role, weight in weights.items()}
    choice = choose(ffn.mixture, parts, x)
    return routed_output(ffn.mixture, parts, x, choice, lambda number, own: output_of(checkpoint, ffn, own, number))


@pytest.mark.parametrize("name", observed_names())
def test_llama_cpp_computes_what_show_says(name):
    inspection, observed = inspect_model(model(name)), load_file(model(name).with_name("observed.safetensors"))
    assert {ffn.path for ffn in inspection.layer_ffns} == {key for key in observed if not key.endswith("input")}
    for ffn in inspection.layer_ffns:
        compute = routed if ffn.mixture else output_of
        ours, theirs = compute(inspection.checkpoint, ffn, observed[f"blk.{ffn.layer}.input"]), observed[ffn.path]
        tolerance = 1e-3 if ffn.form.activation == "gelu_tanh" else 1e-5  # on a CPU, GELU is a table of float16
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("name", [*observed_names(), "wide"])
def test_verify(name):
    verification = verify_model(model(name), all_layers=True)
    assert [verdict.reason for verdict in verification.blocks if verdict.reason] == []
    assert verification.status == "verified"
    assert verification.notes[0].startswith("llama.cpp was not run")


def test_wrong_claim():
    assert verify_model(model("gemma2"), claim="swiglu").status == "mismatch"


def test_twin_that_differs_from_llama_cpp_proves_no_fault(tmp_path):
    path = rewritten("deepseek_v3", tmp_path / "softmax.gguf", {"deepseek2.expert_gating_func": 1})
    assert verify_model(path).status == "unconfirmed"


def test_vectors_need_no_twin(tmp_path):
    path = rewritten("llama", tmp_path / "plamo.gguf", {"general.architecture": "plamo"})
    verification = verify_model(path, export=tmp_path / "vectors.safetensors")
    assert (verification.status, verification.reference, verification.exported) == ("unconfirmed", None, ("blk.0.ffn",))
    assert "there is no reference for llama.cpp's plamo" in verification.blocks[0].reason


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_moe"])
def test_runnable_copy_gives_each_ffn_the_inputs_that_llama_cpp_does(tmp_path, name):
    inspection, observed = inspect_model(model(name)), load_file(model(name).with_name("observed.safetensors"))
    assert inspection.model_type in RUNNABLE
    write_model(inspection.checkpoint, model(name), tmp_path)
    copy, inputs = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"), []
    for path, module in copy.named_modules():
        if path.endswith(".mlp"):
            module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    copy(torch.arange(16)[None])
    theirs = observed[f"blk.{len(inputs) - 1}.input"]
    assert (inputs[-1] - theirs).norm() < 0.02 * theirs.norm()  # llama.cpp keeps keys and values in float16


def test_activations(capfd, tmp_path):
    vocabulary = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["t h", "th e"]}
    vocabulary["tokenizer.ggml.tokens"] = ["<s>", "</s>", "th", "the", *"thexaionsrd", "Ġ"]
    vocabulary["tokenizer.ggml.token_type"] = [3, 3, *[1] * 14]
    path = rewritten("qwen2", tmp_path / "words.gguf", vocabulary)
    found = measure_activations(path, tokens=32, context=16)
    assert (found.model, found.tokens, [len(ffn.layers) for ffn in found.ffns]) == (str(path), 32, [1])
    assert found.notes[0].startswith("llama.cpp was not run")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["deepseek_v3", "llama-biased", "mixtral"])
def test_activations_refuses_what_transformers_would_run_differently(name):
    with pytest.raises(InspectError) as refusal:
        measure_activations(model(name))
    assert refusal.value.hint.startswith("measure its source")
