"""What counts as the same, and what must not hide."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from ffn_inspect import diff_models
from ffn_inspect.checkpoint import matrices
from ffn_inspect.diff.member import probes
from fixtures.pairs import EXPERTS, dense_name, expert_name, llama, mixtral, router_name
from fixtures.quantized import LAYOUTS, quantize_checkpoint

UP = dense_name(1, "up")


def cast(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def noisy(tensor, share):
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(9))
    return (tensor.float() + noise * share * tensor.float().std()).to(tensor.dtype)


def test_a_copy_in_other_shards_is_identical(diff, save):
    report = diff(mixtral(), save(*mixtral(), shards=3))
    assert (report.code, report["status"], report.relations) == (0, "same", {"identical"})
    assert "0 of 24 experts changed" in report.text


def test_a_merge_that_missed_the_experts(diff, load):
    config, tensors = load("mixtral", num_local_experts=12)
    merged = {name: noisy(tensor, 0.1) if "attn" in name else tensor for name, tensor in tensors.items()}
    report = diff((config, tensors), (config, merged))
    assert f"0 of {12 * config['num_hidden_layers']} experts changed" in report["summary"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_is_close_with_its_error(diff, dtype):
    config, tensors = llama()
    report = diff((config, tensors), (config, cast(tensors, dtype)))
    assert (report.code, report.relations) == (0, {"close"})
    expected = (tensors[UP].to(dtype).float() - tensors[UP]).norm() / tensors[UP].norm()
    [change] = [change for change in report["changes"] if (change["layer"], change["part"]) == (1, "up")]
    assert change["error"] == pytest.approx(float(expected), rel=1e-4)
    assert diff((config, tensors), (config, cast(tensors, dtype)), "--tolerance", 0).code == 1


def test_other_roundings_are_close_too(diff):
    config, tensors = llama()
    cut_off = {name: (tensor.view(torch.int32) & -65536).view(torch.float32) for name, tensor in tensors.items()}
    half = cast(tensors, torch.bfloat16)
    for a, b in (
        (tensors, cast(cut_off, torch.bfloat16)),
        (tensors, cast(half, torch.float32)),
        (cast(tensors, torch.float16), half),
    ):
        assert diff((config, a), (config, b)).relations == {"close"}
    assert diff((config, half), (config, cast(half, torch.float32))).relations == {"identical"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_step_in_one_value_is_a_change_even_through_a_cast(diff, dtype):
    config, tensors = llama()
    source = cast(tensors, torch.bfloat16)
    tuned = source[UP].clone()
    tuned.view(torch.int16)[5, 7] += 1
    report = diff((config, source), (config, cast(source | {UP: tuned}, dtype)))
    assert (report.code, report.found) == (1, {(1, "up", "changed")})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_change_that_would_round_away_still_counts(diff, dtype):
    config, tensors = llama()
    source = cast(cast(tensors, torch.bfloat16), dtype)
    tuned = source[UP].float().clone()
    tuned[3] *= 1.0001
    assert diff((config, source), (config, source | {UP: tuned})).found == {(1, "up", "changed")}


def test_one_row_of_one_expert_is_named(diff):
    config, tensors = mixtral()
    tuned = tensors[name := expert_name(1, 10, "down")].clone()
    tuned[3] *= 1.0001
    report = diff((config, tensors), (config, tensors | {name: tuned}))
    [change] = report.findings
    assert (change["layer"], change["part"], change["experts"], change["detail"]) == (1, "down", [10], "only row 3")
    assert f"1 of {2 * EXPERTS} experts changed" in report.text


def test_the_tolerance_applies_to_each_matrix(diff):
    config, tensors = llama()
    pair = (config, tensors), (config, tensors | {UP: noisy(tensors[UP], 0.02)})
    assert [diff(*pair, "--tolerance", tolerance).code for tolerance in (0.015, 0.025)] == [1, 0]


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "mxfp4_gpt_oss"])
def test_quantization_is_close_but_hides_no_ruined_row(save, tmp_path, layout):
    config, tensors = llama(hidden=64, width=512)
    source = save(config, tensors)
    stood_for = quantize_checkpoint(source, tmp_path / "sound", layout)
    sound = diff_models(source, tmp_path / "sound")
    assert sound.status == "same"
    [change] = [change for change in sound.changes if (change.place.layer, change.part) == (1, "up")]
    assert change.error == pytest.approx(float((stood_for[UP] - tensors[UP]).norm() / tensors[UP].norm()), rel=1e-3)
    assert diff_models(tmp_path / "sound", source).status == "same"
    ruined = tensors[UP].clone()
    ruined[100] = ruined[101]
    quantize_checkpoint(save(config, tensors | {UP: ruined}), tmp_path / "ruined", layout)
    for a in (source, tmp_path / "sound"):
        changes = diff_models(a, tmp_path / "ruined").changes
        assert [(c.place.layer, c.part) for c in changes if c.relation == "changed"] == [(1, "up")]


@pytest.mark.parametrize("layout", ["int8_ct", "fp8_tensor", "packed_ct", "mxfp4_ct", "bnb_nf4"])
def test_outliers_do_not_make_a_quantization_look_changed(save, tmp_path, layout):
    config, tensors = llama(hidden=256, width=512)
    tensors[UP][7, 9] *= 200
    tensors[UP][:, 30] *= 20
    tensors[UP][40] *= 1e-4
    source = save(config, tensors)
    quantize_checkpoint(source, tmp_path / "quantized", layout)
    assert diff_models(source, tmp_path / "quantized").status == "same"


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (lambda matrix: matrix * 1.15, "scaled by about 1.1"),
        (lambda matrix: matrix + matrix.std() / 8, "shifted"),
        (lambda matrix: matrix.index_fill(1, torch.tensor([9]), 0), "column 9"),
        (lambda matrix: noisy(matrix, 0.4), "more than quantization explains"),
    ],
)
def test_faults_are_told_from_four_bit_noise(diff, save, tmp_path, spoil, detail):
    config, tensors = llama(hidden=256, width=128)
    quantize_checkpoint(save(config, tensors | {UP: spoil(tensors[UP])}), tmp_path / "int4", "packed_ct")
    [change] = diff((config, tensors), tmp_path / "int4").findings
    assert change["detail"].startswith(detail)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout != "mxfp4_gpt_oss"])
def test_quantized_matrices_read_in_bands_have_their_values(save, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(matrices, "SLAB", 700)
    config, tensors = llama(hidden=64, width=96)
    stood_for = quantize_checkpoint(save(config, tensors), tmp_path / "quantized", layout)
    assert diff_models(save(config, stood_for), tmp_path / "quantized", tolerance=1e-6).status == "same"


def test_blas_gets_its_threads_back(save):
    with threadpool_limits(2, user_api="blas"):
        before = threadpool_info()
        diff_models(save(*llama()), save(*llama(seed=1)))
        assert threadpool_info() == before


def test_two_quantizations_and_a_fine_tune(save, tmp_path):
    config, tensors = llama()
    source, tuned = save(config, tensors), save(config, tensors | {UP: noisy(tensors[UP], 0.005)})
    for name, folder, layout in (("a", source, "fp8_block"), ("b", source, "gptq"), ("c", tuned, "fp8_block")):
        quantize_checkpoint(folder, tmp_path / name, layout)
    assert [diff_models(tmp_path / "a", tmp_path / name).status for name in "abc"] == ["same", "same", "different"]


def test_the_same_bytes_under_another_zero_point_rule_differ(diff, save, tmp_path):
    for name in "ab":
        quantize_checkpoint(save(*llama()), tmp_path / name, "gptq")
    config = tmp_path / "b" / "config.json"
    config.write_text(config.read_text().replace('"bits"', '"checkpoint_format": "gptq_v2", "bits"'))
    assert diff(tmp_path / "a", tmp_path / "b").relations == {"misread"}


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (torch.zeros_like, "all zero in B"),
        (lambda tensor: tensor * 2.5, "scaled by 2.5"),
        (lambda tensor: tensor.index_fill(0, torch.tensor([2]), torch.nan), "NaN or infinite values: 0 in A, 32 in B"),
        (lambda tensor: tensor.index_fill(0, torch.tensor([2]), 1e37), "only row 2"),
    ],
)
def test_damage_is_described(diff, spoil, detail):
    config, tensors = llama()
    report = diff((config, tensors), (config, tensors | {UP: spoil(tensors[UP])}), "--tolerance", 0.5)
    assert [(change["relation"], change["detail"]) for change in report.findings] == [("changed", detail)]


def test_a_nan_on_both_sides_hides_nothing(diff):
    config, tensors = llama()
    tensors[UP][0, 0] = torch.nan
    assert diff((config, tensors), (config, tensors | {UP: tensors[UP] * 1.1})).found == {(1, "up", "changed")}
    assert "1 value is NaN or infinite in both" in diff((config, tensors), (config, cast(tensors, torch.half))).text


@pytest.mark.parametrize(("dtype", "scale", "factor"), [(torch.float32, 1e-25, 2), (torch.float64, 1, 1 + 1e-14)])
def test_differences_too_small_for_float32_sums_still_count(diff, dtype, scale, factor):
    config, tensors = llama()
    tensors[UP] = tensors[UP].bfloat16().to(dtype) * scale
    assert diff((config, tensors), (config, tensors | {UP: tensors[UP] * factor})).found == {(1, "up", "changed")}


def test_biases_and_routers_count(diff):
    config, tensors = llama(biases=True)
    name = dense_name(0, "down", "bias")
    report = diff((config, tensors), (config, tensors | {name: noisy(tensors[name], 0.01)}))
    assert report.found == {(0, "down_bias", "changed")}
    config, tensors = mixtral()
    report = diff((config, tensors), (config, tensors | {router_name(1): noisy(tensors[router_name(1)], 0.01)}))
    assert report.found == {(1, "router", "changed")}
    assert "1 MoE layer changed" in report.text


def test_the_weights_of_an_inner_norm_count(diff, load):
    config, tensors = load("bitnet")
    name = "model.layers.1.mlp.ffn_sub_norm.weight"
    report = diff((config, tensors), (config, tensors | {name: tensors[name] * 1.5}))
    assert report.found == {(1, "norm.weight", "changed")}
    assert report["output_errors"][0]["error"] == pytest.approx(0.5, rel=1e-3)


def test_a_selection_bias_cast_to_bfloat16_loses_precision(diff, load):
    config, tensors = load("deepseek_v3")
    name = next(name for name in tensors if name.endswith("e_score_correction_bias"))
    count = len(tensors[name])
    for low, high, code in ((6.82, 7.06, 1), (-0.3, 0.3, 0)):
        tensors[name] = torch.linspace(low, high, count)
        report = diff((config, tensors), (config, cast(tensors, torch.bfloat16)))
        assert (report.code, {change["part"] for change in report.findings}) == (
            code,
            {"selection_bias"} if code else set(),
        )
        assert "precision lost: F32 → BF16" in report.text


def test_uninitialised_experts_are_unrelated(diff):
    config, tensors = mixtral()
    fresh = {name: tensor for name, tensor in mixtral(seed=1)[1].items() if "experts" in name}
    report = diff((config, tensors), (config, tensors | fresh))
    assert report.found == {(layer, part, "unrelated") for layer in (0, 1) for part in ("gate", "up", "down")}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "phi3"])
def test_output_errors_are_those_of_the_transformers_modules(save, tiny, load, model_type):
    from transformers import AutoModelForCausalLM

    config, tensors = load(model_type)
    shares = {".0.mlp": 0.01, ".1.mlp": 0.2}
    tuned = {n: noisy(t, next((s for key, s in shares.items() if key in n), 0)) for n, t in tensors.items()}
    folders = tiny(model_type), save(config, tuned)
    ranked = diff_models(*folders).output_errors
    assert [found.place.layer for found in ranked[:2]] == [1, 0]
    mlps = [AutoModelForCausalLM.from_pretrained(f).get_submodule(f"{ranked[0].place.stack}.1.mlp") for f in folders]
    x = torch.from_numpy(probes(config.get("hidden_size") or config["n_embd"]))
    with torch.no_grad():
        expected, found = (mlp(x) for mlp in mlps)
    assert ranked[0].error == pytest.approx(float((found - expected).norm() / expected.norm()), rel=1e-3)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 3000), st.integers(0, 63), st.integers(0, 31))
def test_a_change_is_found_wherever_the_slabs_end(save, monkeypatch, slab, row, column):
    monkeypatch.setattr(matrices, "SLAB", slab)
    config, tensors = llama()
    tuned = tensors[UP].clone()
    tuned[row, column] += 1
    changes = diff_models(save(config, tensors), save(config, tensors | {UP: tuned})).changes
    [change] = [change for change in changes if change.relation != "identical"]
    assert (change.detail, change.error) == (f"only row {row}", pytest.approx(1 / float(tensors[UP].norm()), rel=1e-4))


def test_float32_arithmetic_is_rounding(diff):
    """As when an adapter is merged and taken out again."""
    config, tensors = llama()
    report = diff((config, tensors), (config, {name: (tensor + 0.1) - 0.1 for name, tensor in tensors.items()}))
    assert (report.code, report.relations) == (0, {"close"})


def test_a_quantized_gate_of_one_row_is_close(diff, load):
    config, tensors = load("qwen2_moe")
    name = next(name for name in tensors if "shared_expert_gate" in name).removesuffix("weight")
    row = tensors[name + "weight"]
    quantize, _, scheme = LAYOUTS["int8_ct"]
    copy = tensors | {name + suffix: part for suffix, part in quantize(row)[0].items()}
    report = diff((config, tensors), (config | {"quantization_config": scheme}, copy))
    assert (report.code, report.relations) == (0, {"identical", "close"})
