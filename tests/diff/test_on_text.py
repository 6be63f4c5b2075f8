"""`diff --text` against hooks on both models, each loaded by transformers itself."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file

from ffn_inspect import diff_models
from fixtures import gguf
from fixtures.readers import with_tokenizer
from fixtures.written import Written

# The list of layers, the norm before the FFN, and the block.
PLACES = {
    "llama": ("model.layers", "post_attention_layernorm", "mlp"),
    "gemma2": ("model.layers", "pre_feedforward_layernorm", "mlp"),
    "gpt2": ("transformer.h", "ln_2", "mlp"),
    "mixtral": ("model.layers", "post_attention_layernorm", "mlp"),
    "qwen2_moe": ("model.layers", "post_attention_layernorm", "mlp"),
    "deepseek_v3": ("model.layers", "post_attention_layernorm", "mlp"),
    "gpt_oss": ("model.layers", "post_attention_layernorm", "mlp"),
}


@pytest.fixture
def text(tmp_path):
    """Two whole windows, which run as a batch, and a short one. These bytes have low ids."""
    file = tmp_path / "sums.txt"
    file.write_text("".join(f"{a}*{a + 7}={a * (a + 7)};" for a in range(110)))
    return file


@pytest.fixture
def source(tiny, tmp_path):
    return lambda model_type: with_tokenizer(tiny(model_type), tmp_path / "a")


def changed(a, change):
    """A copy in which each tensor is `change(name, values)`."""
    b = shutil.copytree(a, a.with_name("b"))
    tensors = {name: change(name, values.clone()) for name, values in load_file(a / "model.safetensors").items()}
    save_file(tensors, b / "model.safetensors", {"format": "pt"})
    return b


def with_noise(a):
    """In every weight: routers, norms and attention too."""
    generator = torch.Generator().manual_seed(0)
    return changed(a, lambda _, values: values + 0.05 * values.std() * torch.randn(values.shape, generator=generator))


@torch.no_grad()
def errors_by_hooks(a, b, text, context, stack, norm, block):
    models = [transformers.AutoModelForCausalLM.from_pretrained(side, dtype=torch.float32) for side in (a, b)]
    ids = transformers.AutoTokenizer.from_pretrained(a).encode(text.read_text(), add_special_tokens=False)
    streams = [[] for _ in models[0].get_submodule(stack)]
    hooks = [
        layer.get_submodule(norm).register_forward_pre_hook(lambda _, args, stream=stream: stream.append(args[0]))
        for layer, stream in zip(models[0].get_submodule(stack), streams, strict=True)
    ]
    for start in range(0, len(ids), context - 2):
        models[0](torch.tensor([[1, *ids[start : start + context - 2], 2]]))
    for hook in hooks:
        hook.remove()
    errors = {}
    for number, stream in enumerate(streams):
        layers = [model.get_submodule(f"{stack}.{number}") for model in models]
        outputs = [layer.get_submodule(block)(layer.get_submodule(norm)(torch.cat(stream, 1))) for layer in layers]
        ours, theirs = (output[0] if isinstance(output, tuple) else output for output in outputs)
        by_token = (theirs - ours).norm(dim=-1) / ours.norm(dim=-1)
        errors[number] = approx([by_token.mean().item(), ((theirs - ours).norm() / ours.norm()).item()], rel=2e-3)
    return errors


@pytest.mark.parametrize("model_type", PLACES)
def test_errors_are_those_of_hooks(model_type, source, text):
    a = source(model_type)
    b = with_noise(a)
    found = diff_models(a, b, text=text).text
    expected = errors_by_hooks(a, b, text, found.context, *PLACES[model_type])
    assert found.not_measured == ()
    assert {each.place.layer: [each.error, each.pooled_error] for each in found.errors} == expected
    assert [each.error for each in found.errors] == sorted((each.error for each in found.errors), reverse=True)


@pytest.mark.parametrize("router_follows", [True, False])
def test_a_scale_that_moved_out_of_the_norm_costs_nothing_if_all_readers_follow(router_follows, source, text):
    readers = (".w1.weight", ".w3.weight", *([".gate.weight"] if router_follows else []))

    def smoothed(name, values):
        factors = 2.0 ** (torch.arange(values.shape[-1]) % 5 - 2)
        if "post_attention_layernorm" in name:
            return values / factors
        return values * factors if name.endswith(readers) else values

    a = source("mixtral")
    errors = diff_models(a, changed(a, smoothed), text=text, tokens=100).text.errors
    assert {each.place.role for each in errors} == {"mixture"}
    assert {(each.error < 1e-5, each.rerouted == 0) for each in errors} == {(router_follows, router_follows)}


@pytest.mark.parametrize("name", ["llmcompressor-awq", "llmcompressor-smoothquant-w8a8", "llmcompressor-qwen3_moe-fp8"])
def test_what_a_quantizer_rescaled_is_not_ranked_as_broken(name, text, tmp_path):
    a = with_tokenizer(Written(name).source.folder, tmp_path / "a")
    assert 0 < diff_models(a, Written(name).folder, text=text, tokens=100).text.mean_error < 0.25


def test_a_rotated_residual_stream_is_followed(source, text):
    a = source("llama")
    tensors = load_file(a / "model.safetensors")
    size = len(tensors["model.norm.weight"])
    rotation = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0))).Q

    def rotated(name, values):
        """As QuaRot does it, but for attention, which plays no part."""
        norm = name.partition("mlp")[0] + "post_attention_layernorm.weight"
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            return values * tensors[norm] @ rotation
        if name.endswith("down_proj.weight"):
            return (1.25 if "layers.1." in name else 1) * rotation.T @ values
        if "embed_tokens" in name:
            return values @ rotation
        return torch.ones_like(values) if "post_attention_layernorm" in name else values

    found = diff_models(a, changed(a, rotated), text=text, tokens=100).text
    assert {each.place.layer: each.error for each in found.errors} == approx({0: 0, 1: 0.25}, abs=1e-3)


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "deepseek_v3"])
def test_a_gguf_file_has_no_error_against_its_source(name, text, tmp_path):
    """Gemma's stores its norms with 1 added."""
    a = with_tokenizer(gguf.source(name), tmp_path / "a")
    text.write_text("(!)*+,#$%&")  # its vocabulary has 16 tokens
    found = diff_models(a, gguf.model(name), text=text).text
    assert (found.not_measured, found.mean_error) == ((), approx(0, abs=1e-3))


def test_b_is_downloaded_once_for_any_number_of_batches(source, text, hub):
    a = source("llama")
    b = with_noise(a)
    assert diff_models(a, hub.add("org/b", b), text=text).text == diff_models(a, b, text=text).text
    assert hub.bytes_sent("safetensors") < 2.5 * (b / "model.safetensors").stat().st_size  # once more with its header


def test_a_norm_of_unknown_place_that_differs_gives_no_number(source, text):
    a = source("olmo2")
    b = changed(a, lambda name, values: 2 * values if "0.post_attention_layernorm" in name else values)
    found = diff_models(a, b, text=text, tokens=50).text
    assert [(gap.place.layer, "norms differ" in gap.reason) for gap in found.not_measured] == [(0, True)]
    assert {each.error for each in found.errors} == {0}


def test_another_residual_stream_gives_no_number(source, text):
    a = source("llama")
    b = changed(a, lambda name, values: values.flip(1) if "embed_tokens" in name else values)
    found = diff_models(a, b, text=text).text
    assert (found.errors, ["embeddings" in gap.reason for gap in found.not_measured]) == ((), [True])


def test_code_that_computes_another_form_gives_no_number(source, text, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.ACT2FN", {"silu": torch.nn.Sigmoid()})
    a = source("llama")
    found = diff_models(a, with_noise(a), text=text, tokens=50).text
    assert found.errors == ()
    assert {gap.reason for gap in found.not_measured} == {
        "the detected formula does not give the output of A's own code"
    }


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("inkling_text", "routing rule"), ("ernie4_5_vl_moe", "routing rule"), ("ergo", "own RMSNorm")],
)
def test_a_mixture_that_is_not_measured_is_named(model_type, reason, source, text):
    a = source(model_type)
    found = diff_models(a, with_noise(a), text=text, tokens=50).text
    assert found.errors
    assert any(reason in gap.reason for gap in found.not_measured)


def test_a_layer_that_gives_nan_comes_first_in_every_view(source, text, cli):
    a = source("llama")
    b = changed(a, lambda name, values: values * torch.nan if "1.mlp.up_proj" in name else values)
    arguments = "diff", a, b, "--text", text, "--tokens", 50
    found = json.loads(cli(*arguments, "--json").out)["text"]
    assert (found["tokens"], found["errors"][0]["layer"], found["errors"][0]["error"]) == (50, 1, None)
    assert "layer 1 ∞" in " ".join(cli(*arguments).out.split())
    assert "error on the text" in cli(*arguments, "--format", "html").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "absent.txt"], "cannot read absent.txt"),
        (["--text", "sums.txt", "--headers-only"], "--text needs the weights"),
        (["--text", "sums.txt", "--tokens", "0"], "--tokens must be a positive number"),
        (["--text", "sums.txt", "--device", "tpu"], "there is no device 'tpu'"),
        (["--device", "cpu"], "no effect without --text"),
    ],
)
def test_one_clear_error(arguments, message, source, text, cli, monkeypatch):
    monkeypatch.chdir(text.parent)
    a = source("llama")
    outcome = cli("diff", a, a, *arguments)
    assert (outcome.code, outcome.out, message in outcome.err) == (2, "", True)


def test_only_the_text_needs_torch(text):
    a = str(Written("source-llama").folder)
    script = f"""
import sys
sys.modules["torch"] = None
from ffn_inspect.cli.app import main
print(main(["diff", {a!r}, {a!r}]), main(["diff", {a!r}, {a!r}, "--text", {str(text)!r}]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8", check=True)
    assert done.stdout.endswith("0 2\n")
    assert "diff --text needs torch: install the verify extra" in done.stderr
