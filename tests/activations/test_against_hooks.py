"""Every figure against forward hooks on a model that transformers loaded by itself."""

from collections import defaultdict
from copy import deepcopy

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file, save_file
from torch.nn import functional

from ffn_inspect import inspect_model, measure_activations
from ffn_inspect.compute.dequantize import to_torch
from fixtures.checkpoints import write_checkpoint

LIMIT = 1.5
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def hooked(model, text, device="cpu", **options):
    """The model, and the arguments and output of each module's calls while it reads the text."""
    config = transformers.AutoConfig.from_pretrained(model)
    loaded = getattr(transformers, config.architectures[0]).from_pretrained(model, dtype=torch.float32, **options)
    ids = transformers.AutoTokenizer.from_pretrained(model)(text.read_text(), return_tensors="pt").input_ids.to(device)
    calls = defaultdict(list)
    for name, module in loaded.to(device).requires_grad_(False).named_modules():
        if not list(module.children()) or name.endswith("experts"):
            module.register_forward_hook(
                lambda _, args, output, name=name: calls[name].append(deepcopy((args, output)))
            )
    loaded(input_ids=ids, **({"labels": ids} if config.is_encoder_decoder else {}))
    return loaded, calls, ids.shape[1]


def through(calls, name):
    """What went into a projection and what came out, a row a token."""
    ((args, output),) = calls[name]
    return args[0].flatten(0, -2), output.flatten(0, -2)


def share(found):
    # A value at a threshold may fall either way when products are summed in another order.
    return approx(found.double().mean().item(), abs=max(2 / found.numel(), 1e-5))


def assert_agrees(layer, x, g, u, h, y, limit=LIMIT):
    assert layer.tokens == len(h)
    assert layer.zero == share(h == 0)
    assert layer.near_zero == share(h.abs() <= h.abs().max(dim=1, keepdim=True).values / 100)
    assert (layer.firing, layer.firing_means) == (share((u if g is None else g) > 0), "positive")
    assert layer.over_limit == share(u > limit if g is None else (g > limit) | (u > limit) | (u < -limit))
    assert layer.over_fp8 == share(h.abs() > 448)
    for name, values in {"input": x, "gate": g, "up": u, "hidden": h, "output": y}.items():
        assert getattr(layer.peaks, name) == (None if values is None else approx(values.abs().max().item(), rel=1e-3))


def assert_dense_agrees(layer, calls, gate, up, down, limit=LIMIT):
    x, u = through(calls, f"{layer.path}.{up}")
    g = through(calls, f"{layer.path}.{gate}")[1] if gate else None
    if gate == up:
        g, u = u.chunk(2, dim=-1)
    assert_agrees(layer, x, g, u, *through(calls, f"{layer.path}.{down}"), limit)
    assert (layer.channels, layer.never_fired) == (u.shape[1], ((u if g is None else g).amax(0) <= 0).sum())


def assert_experts_agree(layer, calls, experts, limit=LIMIT):
    """Hooks see which experts were chosen. What happens within them is worked out here."""
    (((x, chosen, _), _),) = calls[layer.path]
    parts, never = [], 0
    for expert in chosen.unique():
        inputs = x[(chosen == expert).any(-1)]
        g, u = functional.linear(inputs, experts.gate_up_proj[expert]).chunk(2, dim=-1)
        h = functional.silu(g) * u
        parts.append((inputs, g, u, h, functional.linear(h, experts.down_proj[expert])))
        never += (g.amax(0) <= 0).sum()
    assert_agrees(layer, *map(torch.cat, zip(*parts, strict=True)), limit)
    assert list(layer.expert_tokens) == chosen.flatten().bincount(minlength=len(experts.down_proj)).tolist()
    assert (layer.channels, layer.never_fired) == (len(parts) * g.shape[1], approx(int(never), abs=1))


def layers_of(result, role="dense"):
    layers = [layer for ffn in result.ffns if ffn.role == role for layer in ffn.layers]
    assert layers
    return layers


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "names"),
    [
        ("llama", ("gate_proj", "up_proj", "down_proj")),
        ("phi3", ("gate_up_proj", "gate_up_proj", "down_proj")),
        ("gpt2", (None, "c_fc", "c_proj")),
        ("bert", (None, "intermediate.dense", "output.dense")),
        ("t5", (None, "wi", "wo")),
        ("bart", (None, "fc1", "fc2")),
        ("gte", ("gate_proj", "up_proj", "down_proj")),  # split from one tensor as it loads
    ],
)
def test_dense(reader, text, device, model_type, names):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    folder = reader(model_type, decoder_start_token_id=0)
    result = measure_activations(folder, text=text, limit=LIMIT, device=device)
    _, calls, tokens = hooked(folder, text, device)
    assert (result.tokens, result.unexamined) == (tokens, ())
    assert result.device.startswith(device)
    for layer in layers_of(result):
        assert_dense_agrees(layer, calls, *names)


def test_a_bias_added_after_the_product_counts(reader, text):
    folder = reader("falcon", bias=True)
    _, calls, _ = hooked(folder, text)
    for layer in layers_of(measure_activations(folder, text=text, limit=LIMIT, device="cpu")):
        assert_dense_agrees(layer, calls, None, "dense_h_to_4h", "dense_4h_to_h")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "deepseek_v3"])
def test_stacked_experts(reader, text, device, model_type):
    folder = reader(model_type)
    result = measure_activations(folder, text=text, limit=LIMIT, device=device)
    model, calls, _ = hooked(folder, text, device, experts_implementation="eager")
    for layer in layers_of(result, "routed_experts"):
        assert_experts_agree(layer, calls, model.get_submodule(layer.path))


def test_clamp_of_interleaved_experts_with_biases(reader, text):
    folder = reader("gpt_oss", swiglu_limit=7.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers:
        layer.mlp.experts.gate_up_proj.data *= 4
        layer.mlp.experts.gate_up_proj_bias.data *= 20
    model.save_pretrained(folder)
    model, calls, _ = hooked(folder, text)
    for layer in layers_of(measure_activations(folder, text=text, device="cpu"), "routed_experts"):
        experts, (((x, chosen, _), _),) = model.get_submodule(layer.path), calls[layer.path]
        both = torch.einsum("td,tkdi->tki", x, experts.gate_up_proj[chosen]) + experts.gate_up_proj_bias[chosen]
        assert 0.01 < layer.clamped == share((both[..., ::2] > 7) | (both[..., 1::2].abs() > 7))
        assert layer.peaks.gate == approx(both[..., ::2].abs().max().item(), rel=1e-4)


def test_experts_that_all_run_count_only_their_own_tokens(reader, text):
    folder = reader("llama4_text")
    _, calls, _ = hooked(folder, text)
    for layer in layers_of(measure_activations(folder, text=text, device="cpu"), "routed_experts"):
        ((_, (scores, _)),) = calls[layer.path.replace("experts", "router")]
        assert list(layer.expert_tokens) == (scores > 0).sum(0).tolist()


@pytest.mark.parametrize("model_type", ["longcat_flash", "zaya"])
def test_a_zero_expert_or_a_skip_is_no_stored_experts_token(reader, text, model_type):
    model = reader(model_type)
    tensors = load_file(model / "model.safetensors")
    for name in (name for name in tensors if name.endswith(("balancing_biases", "correction_bias"))):
        tensors[name].fill_(-1.01)[-1] = -1  # so that some take the last choice, whose bias Zaya resets to -1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    _, calls, _ = hooked(model, text)
    ((_, chosen, weights), _), *_ = calls["model.layers.1.mlp.experts"]
    if weights.all():
        pytest.skip("this transformers gives those choices to no stored expert")
    found = layers_of(measure_activations(model, text=text), "routed_experts")[-1].expert_tokens
    assert list(found) == chosen[weights != 0].bincount(minlength=len(found)).tolist()


def test_nllb_is_said_to_run_other_experts_than_it_chose(reader, text):
    assert any("experts 0 and 1" in note for note in measure_activations(reader("nllb-moe"), text=text).notes)


def test_experts_that_are_modules(reader, text):
    folder = reader("switch_transformers", decoder_start_token_id=0)
    _, calls, _ = hooked(folder, text)
    for layer in layers_of(measure_activations(folder, text=text, device="cpu"), "routed_experts"):
        seen = [calls[f"{layer.path}.expert_{expert}.wo"] for expert in range(len(layer.expert_tokens))]
        assert list(layer.expert_tokens) == [sum(len(args[0]) for args, _ in own) for own in seen]
        assert layer.zero == share(torch.cat([args[0] for own in seen for args, _ in own]) == 0)


def test_saturation_of_a_sigmoid_gate(reader, text):
    folder = reader("llama", hidden_act="sigmoid")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.model.layers:
        layer.mlp.gate_proj.weight.data *= 5
    model.save_pretrained(folder)
    _, calls, _ = hooked(folder, text)
    for layer in layers_of(measure_activations(folder, text=text, device="cpu")):
        gate = through(calls, f"{layer.path}.act_fn")[1]
        assert 0.1 < layer.saturated == share((gate < 0.01) | (gate > 0.99))


def test_a_multiplier_on_the_gate_counts(reader, text):
    folder = reader("falcon_h1", mlp_multipliers=[3.0, 0.5])
    _, calls, _ = hooked(folder, text)
    for layer in layers_of(measure_activations(folder, text=text, device="cpu")):
        assert layer.peaks.gate == approx(through(calls, f"{layer.path}.act_fn")[0].abs().max().item(), rel=1e-4)


def test_a_model_that_also_hears_and_speaks_is_measured_where_it_reads(reader, text):
    folder = reader("qwen2_5_omni")
    result = measure_activations(folder, text=text, device="cpu")
    decoder = transformers.Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(folder).get_decoder()
    peaks = []
    for layer in decoder.layers:
        layer.mlp.register_forward_hook(lambda _, __, y: peaks.append(y.abs().max().item()))
    decoder(transformers.AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids)
    assert [layer.peaks.output for layer in layers_of(result)] == approx(peaks, rel=1e-3)
    assert any("talker" in part.stack for part in result.unexamined)


def test_windows_add_up(reader, text, tmp_path):
    """A text twice over, in two windows, has the shares and peaks of one."""
    folder, twice = reader("llama"), tmp_path / "twice.txt"
    twice.write_text(text.read_text() * 2)
    one = measure_activations(folder, text=text)
    two = measure_activations(folder, text=twice, context=one.tokens)
    for a, b in zip(layers_of(one), layers_of(two), strict=True):
        assert (2 * a.tokens, a.firing, a.near_zero, a.peaks) == (b.tokens, b.firing, b.near_zero, b.peaks)


def test_a_models_own_padding_does_not_count(reader, text):
    folder = reader("longformer", attention_window=[32, 32])
    result = measure_activations(folder, text=text, device="cpu")
    _, calls, tokens = hooked(folder, text)
    for layer in layers_of(result):
        u = through(calls, f"{layer.path}.intermediate.dense")[1]
        assert len(u) > tokens == layer.tokens
        assert layer.firing == share(u[:tokens] > 0)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_gives_nearly_the_same(reader, text, device):
    folder = reader("llama")
    wide, narrow = (measure_activations(folder, text=text, device=device, dtype=d) for d in ("float32", "bfloat16"))
    assert narrow.notes == ()
    for a, b in zip(layers_of(wide), layers_of(narrow), strict=True):
        assert (b.firing, b.peaks.hidden) == approx((a.firing, a.peaks.hidden), rel=0.05)
        assert b.peaks.hidden != a.peaks.hidden


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("google-t5/t5-small", (None, "wi", "wo")),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_published_dense_models(model, names, text):
    result = measure_activations(model, text=text, limit=10, device="cpu")
    _, calls, tokens = hooked(model, text)
    assert (result.tokens, len(result.revision)) == (tokens, 40)
    for layer in layers_of(result):
        assert_dense_agrees(layer, calls, *names, limit=10)


def first_layers(name, count, folder):
    """A published model cut short, so that only a part of it is downloaded."""
    checkpoint = inspect_model(name).checkpoint
    dropped = tuple(f"model.layers.{n}." for n in range(count, checkpoint.config["num_hidden_layers"]))
    kept = [weight for weight in checkpoint.weights if not weight.name.startswith(dropped)]
    tensors = {weight.name: to_torch(checkpoint.read_weight(weight).values) for weight in kept}
    write_checkpoint(folder, checkpoint.config | {"num_hidden_layers": count}, tensors)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.mark.hub
def test_published_mixture(text, tmp_path):
    folder = first_layers("ibm-granite/granite-3.1-1b-a400m-instruct", 2, tmp_path / "granite")
    result = measure_activations(folder, text=text, limit=10, device="cpu")
    model, calls, tokens = hooked(folder, text, experts_implementation="eager")
    layers = layers_of(result, "routed_experts")
    assert [(len(layer.expert_tokens), layer.tokens) for layer in layers] == [(32, 8 * tokens)] * 2
    for layer in layers:
        assert_experts_agree(layer, calls, model.get_submodule(layer.path), limit=10)
