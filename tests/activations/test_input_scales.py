"""Static input scales as real quantizers wrote them, sound and broken, against hooks and the libraries' definitions."""

import json
from collections import defaultdict

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file, save_file

from ffn_inspect import inspect_model, measure_activations
from ffn_inspect.activations.loading import load_model
from ffn_inspect.compute.model_code.classes import model_code
from ffn_inspect.progress import no_progress
from fixtures.readers import END, START, byte_tokenizer, with_tokenizer
from fixtures.written import Written

# The peak that a stored number stands for, from compressed-tensors' `calculate_qparams` and `generate_gparam`, and
# ModelOpt's `get_activation_scaling_factor`.
RANGES = {
    "llmcompressor-fp8-static": lambda stored: 448 * stored,
    "llmcompressor-nvfp4": lambda stored: 448 * 6 / stored,
    "modelopt-fp8": lambda stored: 448 * stored,
    "modelopt-nvfp4": lambda stored: 448 * 6 * stored,
    "modelopt-qwen3_moe-nvfp4": lambda stored: 448 * 6 * stored,
    "modelopt-gpt_oss-nvfp4": lambda stored: 448 * 6 * stored,
}


@pytest.fixture
def sums(tmp_path):
    """Not what the fixtures were calibrated on. Their vocabulary is small, and these bytes have low ids."""
    file = tmp_path / "sums.txt"
    file.write_text("".join(f"{a}*{a + 7}={a * (a + 7)};" for a in range(13)))
    return file


@pytest.fixture
def written(tmp_path):
    def copy(name, change=None, only=""):
        folder = with_tokenizer(Written(name).folder, tmp_path / name)
        if change:
            tensors = stored_tensors(folder)
            chosen = [key for key in tensors if key.endswith(("input_scale", "input_global_scale")) and only in key]
            save_file(tensors | {key: change(tensors[key]) for key in chosen}, folder / "model.safetensors")
        return folder

    return copy


def stored_tensors(folder):
    return {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}


def set_inputs(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = {"dynamic": False, "strategy": "tensor"} | settings
    (folder / "config.json").write_text(json.dumps(config))


def inputs_by_hooks(folder, text):
    """By module, what each `Linear` and each module of experts received."""
    inspection = inspect_model(folder)
    model = load_model(inspection, *model_code(inspection.checkpoint, False), torch.float32, False, no_progress)
    calls = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith("experts"):
            module.register_forward_pre_hook(lambda _, args, name=name: calls[name].append(args))
    ids = byte_tokenizer().encode(text.read_text(), add_special_tokens=False)
    with torch.no_grad():
        for window in torch.tensor(ids).split(model.config.max_position_embeddings - 2):
            model(torch.tensor([[START, *window, END]]))
    return {name: [torch.cat(parts, -2) for parts in zip(*args, strict=True)] for name, args in calls.items()}


@pytest.mark.parametrize("name", RANGES)
def test_a_sound_calibration_covers_about_the_peaks_of_another_text(name, written, sums):
    folder = written(name)
    found, tensors = measure_activations(folder, text=sums).input_scales, stored_tensors(folder)
    assert {scale.tensor for scale in found.scales} == {key for key in tensors if "mlp" in key and "input_" in key}
    assert (found.faulty, found.unread, found.cause) == ([], (), None)
    for scale in found.scales:
        assert scale.high == -scale.low == approx(RANGES[name](tensors[scale.tensor].item()))
        assert scale.verdict == "unknown" or 0.2 < scale.peak / scale.high < 5


def test_peaks_and_clipped_shares_are_those_of_hooks(written, sums):
    folder = written("llmcompressor-fp8-static", lambda scale: scale / 4)
    seen, found = inputs_by_hooks(folder, sums), measure_activations(folder, text=sums).input_scales
    assert {scale.verdict for scale in found.scales} == {"clips"}
    for scale in found.scales:
        sizes = seen[scale.tensor.removesuffix(".input_scale")][0].abs()
        assert scale.peak == approx(sizes.max().item())
        assert scale.clipped == approx((sizes / scale.value > 448).float().mean().item(), abs=1e-4)


def test_each_expert_is_set_against_its_own_tokens(written, sums):
    folder = written("modelopt-qwen3_moe-nvfp4", lambda scale: scale / 448, only="layers.0.mlp.experts.2.")
    x, chosen, _ = inputs_by_hooks(folder, sums)["model.layers.0.mlp.experts"]
    found = measure_activations(folder, text=sums).input_scales
    assert {(scale.layer, scale.expert, scale.verdict) for scale in found.faulty} == {(0, 2, "too_small")}
    gates = [scale for scale in found.scales if (scale.layer, scale.projection) == (0, "gate")]
    assert len(gates) == 4
    for scale in gates:
        own = x[(chosen == scale.expert).any(-1)]
        assert (scale.tokens, scale.peak) == (len(own), approx(own.abs().max().item()))


@pytest.mark.parametrize(
    ("name", "change", "verdict", "cause"),
    [
        ("llmcompressor-fp8-static", lambda scale: scale / 448, "too_small", "divided_twice"),
        ("llmcompressor-fp8-static", lambda scale: scale * 448, "too_large", "not_divided"),
        ("llmcompressor-fp8-static", torch.reciprocal, "too_large", "inverted"),
        ("llmcompressor-nvfp4", torch.reciprocal, "too_large", "inverted"),
        ("modelopt-nvfp4", torch.reciprocal, "too_large", "inverted"),
        ("modelopt-nvfp4", lambda scale: scale * 448, "too_large", "not_divided"),
        ("llmcompressor-nvfp4", lambda scale: scale * 448, "too_small", "divided_twice"),
        ("modelopt-gpt_oss-nvfp4", torch.reciprocal, "too_large", "inverted"),
        ("modelopt-fp8", lambda scale: scale / 50, "too_small", None),
        ("modelopt-fp8", torch.neg, "invalid", None),
        ("modelopt-fp8", lambda scale: scale * torch.nan, "invalid", None),
        ("llmcompressor-nvfp4", torch.zeros_like, "invalid", None),
    ],
)
def test_a_broken_scale_is_named(name, change, verdict, cause, written, sums, cli):
    folder = written(name, change)
    outcome = cli("activations", folder, "--text", sums, "--json")
    found = json.loads(outcome.out)["input_scales"]
    assert (outcome.code, {scale["verdict"] for scale in found["scales"]}, found["cause"]) == (1, {verdict}, cause)


@pytest.mark.parametrize("format", ["text", "html"])
def test_the_views_say_it_plainly(format, written, sums, cli):
    folder = written("llmcompressor-fp8-static", torch.reciprocal)
    words = " ".join(cli("activations", folder, "--text", sums, "--format", format).out.split())
    assert all(part in words for part in ("range h", "are far too large", "the scales are inverted"))


@pytest.mark.parametrize(
    ("change", "only"),
    [(torch.ones_like, ""), (lambda scale: scale * 1000, "layers.0.mlp.down_proj")],
    ids=["no calibration", "a huge activation that only the calibration met"],
)
def test_a_wide_range_alone_is_no_fault(change, only, written, sums):
    found = measure_activations(written("modelopt-nvfp4", change, only), text=sums).input_scales
    assert found.faulty == []
    assert any(scale.verdict == "unused_range" for scale in found.scales)


def test_a_few_tokens_judge_nothing(written, sums):
    found = measure_activations(written("modelopt-fp8", torch.reciprocal), text=sums, tokens=8).input_scales
    assert {scale.verdict for scale in found.scales} == {"unknown"}


def test_int8_has_its_zero_point(written, sums):
    folder, down = written("llmcompressor-smoothquant-w8a8"), "model.layers.0.mlp.down_proj"
    set_inputs(folder, type="int", num_bits=8, symmetric=False)
    scale, zero = torch.tensor([0.01]), torch.tensor([-100], dtype=torch.int8)
    tensors = stored_tensors(folder) | {f"{down}.input_scale": scale, f"{down}.input_zero_point": zero}
    save_file(tensors, folder / "model.safetensors")
    (found,) = measure_activations(folder, text=sums).input_scales.scales
    codes = inputs_by_hooks(folder, sums)[down][0] / scale + zero
    assert (found.format, found.low, found.high) == ("int8", approx(-0.28), approx(2.27))
    assert found.clipped == approx(((codes < -128) | (codes > 127)).float().mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "verdict", "cause"),
    [
        (lambda scale: scale * 2, "fits", None),
        (lambda scale: scale * 20, "too_large", None),
        (torch.ones_like, "too_large", "uncalibrated"),
    ],
)
def test_int8_has_few_steps_to_spare(change, verdict, cause, written, sums):
    folder = written("llmcompressor-smoothquant-w8a8")
    set_inputs(folder, type="int", num_bits=8)
    seen = {name: args[0] for name, args in inputs_by_hooks(folder, sums).items() if ".mlp." in name}
    scales = {f"{name}.input_scale": change(x.abs().max().reshape(1) / 127) for name, x in seen.items()}
    save_file(stored_tensors(folder) | scales, folder / "model.safetensors")
    found = measure_activations(folder, text=sums).input_scales
    assert ({scale.verdict for scale in found.scales}, found.cause) == ({verdict}, cause)


def test_scales_off_by_a_factor_are_not_called_inverted(written, sums):
    """This factor makes the middle scale the reciprocal of what it was."""
    tensors = stored_tensors(Written("modelopt-fp8").folder)
    middle = torch.stack([tensors[key] for key in tensors if "mlp" in key and "input_scale" in key]).median()
    found = measure_activations(written("modelopt-fp8", lambda scale: scale / middle**2), text=sums).input_scales
    assert found.faulty and found.cause is None


def test_a_scale_is_set_against_the_rotated_inputs(written, sums):
    folder, down = written("llmcompressor-spinquant-r4-w4a16"), "model.layers.0.mlp.down_proj"
    set_inputs(folder, type="float", num_bits=8)
    tensors = stored_tensors(folder) | {f"{down}.input_scale": torch.tensor([0.01])}
    save_file(tensors, folder / "model.safetensors")
    (hadamard,) = (values.float() for key, values in tensors.items() if key.endswith("R4_input.weight"))
    rotated = inputs_by_hooks(folder, sums)[down][0].reshape(-1, len(hadamard)) @ hadamard / len(hadamard) ** 0.5
    (found,) = measure_activations(folder, text=sums).input_scales.scales
    assert found.peak == approx(rotated.abs().max().item(), rel=1e-4)


def test_scales_that_are_unused_or_not_understood_get_no_verdict(written, sums):
    folder = written("llmcompressor-fp8-static", torch.reciprocal)
    set_inputs(folder, type="float", num_bits=8, dynamic=True)
    assert measure_activations(folder, text=sums).input_scales is None
    set_inputs(folder, type="float", num_bits=6)
    found = measure_activations(folder, text=sums).input_scales
    assert found.scales == ()
    assert {scale.reason for scale in found.unread} == {"the scheme does not give its inputs one known format"}
