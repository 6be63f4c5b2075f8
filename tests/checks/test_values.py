import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect import InspectError
from ffn_inspect.checks.values import streaming
from ffn_inspect.checks.values.magnitudes import format_of, summarise
from fixtures.small_models import Model, deepseek, filled, fp8, llama, moe, normal, nvfp4

UP, STACK = "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.experts.gate_up_proj"
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def assert_as_torch_reads(data, dtype):
    values = torch.frombuffer(bytearray(data), dtype=DTYPES[dtype]).double()
    summary = summarise(memoryview(data), format_of(dtype))
    peak = values.nan_to_num(0, 0, 0).abs().max().item()
    peak = 0 if dtype == "F8_E8M0" and peak == 2**-127 else peak
    assert summary.negative_infinities == values.isneginf().sum()
    assert (summary.nans, summary.infinities, summary.peak) == (values.isnan().sum(), values.isinf().sum(), peak)


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.startswith("F8")])
def test_every_fp8_code(dtype):
    for code in range(256):
        assert_as_torch_reads(bytes([code]), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@given(words=st.lists(st.binary(min_size=8, max_size=8), min_size=1, max_size=5), repeats=st.sampled_from([1, 256]))
def test_any_bytes_read_as_in_torch(dtype, words, repeats):
    assert_as_torch_reads(b"".join(word * repeats for word in words), dtype)


@pytest.mark.parametrize(
    ("value", "code"), [(np.nan, "FFN501"), (-np.inf, "FFN502"), (1e37, "FFN505"), (-65504, "FFN505")]
)
@pytest.mark.parametrize("buffer", [24, 1000, 2**20])
def test_one_bad_value_is_traced_to_its_expert(only, monkeypatch, value, code, buffer):
    monkeypatch.setattr(streaming, "LOCAL_BUFFER", buffer * 8)
    model = moe(stacked=True)
    model.tensors[STACK][10, -1, -1] = value
    finding = only(model, code, "error", "expert 10", weights=True)
    assert (finding.tensors, finding.experts) == ((STACK,), (10,))


def test_values_are_skipped_unless_asked_for(check):
    result = check(llama().add({UP: np.full((64, 32), np.nan, np.float32)}))
    assert result.status == "passed"
    assert "FFN501" in {skip.code for skip in result.skipped} - set(result.passed)


def test_zeros(only, clean):
    only(llama().add({UP: -np.zeros((64, 32), np.float32)}), "FFN503", "error", UP, weights=True)
    model = moe(stacked=True)
    model.tensors[STACK][11] = 0
    assert only(model, "FFN503", "error", weights=True).experts == (11,)
    model = moe(stacked=True)
    model.tensors[STACK][2, 16:] = 0
    assert only(model, "FFN504", "warning", "50%", weights=True).experts == (2,)
    clean(deepseek(np.zeros(12, np.float32)), weights=True)
    clean(llama().add({UP: normal(64, 32)[::-1] * (np.arange(32) % 4 < 2)}), weights=True)


def test_a_fault_in_every_expert_is_one_finding(only):
    model = moe(layers=3)
    model.add({name: np.full_like(tensor, np.nan) for name, tensor in model.tensors.items() if "experts" in name})
    only(model, "FFN501", "error", f"{3 * 12 * 3 * 16 * 32:,} NaN", "experts 0-11", weights=True)


def test_routers_are_read(only):
    model = moe()
    model.tensors["model.layers.0.mlp.gate.weight"][3, 3] = np.nan
    only(model, "FFN501", "error", "mlp.gate.weight", weights=True)


def test_a_nan_byte_in_block_scales(only):
    name = "model.layers.1.mlp.experts.4.up_proj.weight_scale"
    model = nvfp4(moe()).add({name: ("F8_E4M3", (16, 2), b"\x38" * 31 + b"\x7f")})
    only(model, "FFN501", "error", "1 NaN value", "expert 4", weights=True)


def test_nan_in_stacked_scales(only):
    scales = np.full((12, 2, 2), 0.01, np.float32)
    scales[[3, 10], 1, 1] = np.nan
    model = moe(stacked=True, layers=2).add({STACK: filled("F8_E4M3", (12, 32, 32)), f"{STACK}_scale_inv": scales})
    finding = only(model, "FFN501", "error", weights=True, ignore="FFN408")
    assert finding.experts == (3, 10)


def test_dead_experts_only_warn(only):
    name = "model.layers.1.mlp.experts.7.up_proj.weight_scale_inv"
    only(fp8(moe()).add({name: np.full((1, 2), 1e-23, np.float32)}), "FFN506", "warning", "expert 7", weights=True)


def test_unequal_global_scales(only):
    model = nvfp4(moe()).add({"model.layers.1.mlp.experts.7.up_proj.weight_scale_2": np.array(0.1, np.float32)})
    only(model, "FFN507", "warning", "1 of 24 pairs", "10 times", weights=True)


def test_a_selection_bias_that_bfloat16_would_collapse(only):
    bias = np.linspace(6.82, 7.06, 256, dtype=np.float32)
    left = len(torch.from_numpy(bias).bfloat16().unique())
    only(deepseek(bias), "FFN508", "warning", f"256 distinct values into {left}", weights=True)


def test_layers_split_the_work(check):
    model = llama(layers=4).add({UP: np.full((64, 32), np.nan, np.float32)})
    whole, first, rest = (check(model, weights=True, layers=layers) for layers in (None, "0-1", "2-"))
    assert (first.status, rest.status) == ("failed", "passed")
    assert first.bytes_read + rest.bytes_read == whole.bytes_read == sum(t.nbytes for t in model.tensors.values())
    assert "FFN501" not in rest.passed
    for layers in ("9", "3-1", "x", ""):
        with pytest.raises(InspectError):
            check(model, weights=True, layers=layers)


def test_memory_does_not_grow_with_the_weights(check):
    model = llama(layers=1, hidden_size=2048, intermediate_size=8192)
    model.add({n: ("F32", (2048, 8192) if "down" in n else (8192, 2048)) for n in model.tensors if "mlp" in n})
    tracemalloc.start()
    result = check(model, weights=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.bytes_read > 200e6
    assert peak < 30e6


def test_remote_weights_are_streamed_with_progress_in_few_requests(hub, tmp_path, only):
    model = moe()
    model.tensors["model.layers.1.mlp.experts.11.down_proj.weight"][0, 0] = np.inf
    hub.add("org/name", model.save(tmp_path / "remote"))
    calls = []
    only(
        "org/name",
        "FFN502",
        "error",
        "expert 11",
        weights=True,
        ignore="FFN52",
        progress=lambda *call: calls.append(call),
    )
    total = sum(tensor.nbytes for tensor in model.tensors.values())
    assert calls[-1] == ("reading weights", total, total)
    assert len(hub.requests) < 15


def test_integers_have_no_magnitude(clean):
    table = {f"model.layers.{n}.mlp.gate.tid2eid": np.full((50, 2), 11, np.int32) for n in (0, 1)}
    assert "FFN505" in clean(moe().add(table), weights=True).passed


QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("name", [QUERY, "model.embed_tokens.weight", "model.norm.weight", "model.mask_token"])
@pytest.mark.parametrize(("value", "code"), [(np.nan, "FFN501"), (np.inf, "FFN502"), (-np.inf, "FFN502")])
def test_every_floating_tensor_must_be_finite(only, name, value, code):
    tensor = normal(50, 32).astype(np.float16)
    tensor[-1, -1] = value
    assert only(llama().add({name: tensor}), code, "error", weights=True).tensors == (name,)


def test_scales_outside_ffns_must_be_finite(only):
    def model():
        return llama().add({QUERY: normal(32, 32)})

    scales = np.full((2, 2), np.inf, np.float32)
    only(fp8(model()).add({f"{QUERY}_scale_inv": scales}), "FFN502", "error", "q_proj", weights=True)
    scales = filled("F8_E4M3", (32, 2), 0x7F)
    only(nvfp4(model()).add({f"{QUERY}_scale": scales}), "FFN501", "error", "q_proj", weights=True)


@pytest.mark.parametrize(
    ("name", "shape", "value"),
    [
        ("attn.bias", (1, 1, 4, 4), -np.inf),
        ("attn.masked_bias", (), -np.inf),
        ("causal_mask", (4, 4), -np.inf),
        ("q_proj.input_min", (), -np.inf),
        ("q_proj.output_max", (), np.inf),
        ("observer.min_val", (), np.inf),
        ("linear_attn.A_log", (4,), -np.inf),
        ("self_attn.sinks", (4,), -np.inf),
        ("final_logits_bias", (1, 50), -np.inf),
    ],
)
def test_some_tensors_may_be_infinite_but_never_nan(clean, only, name, shape, value):
    name = f"model.layers.0.{name}"
    clean(llama().add({name: np.full(shape, value, np.float32)}), weights=True)
    only(llama().add({name: np.full(shape, np.nan, np.float32)}), "FFN501", "error", weights=True)


def test_a_logarithm_may_not_be_positive_infinity(only):
    only(llama().add({"model.A_log": np.float32([np.inf, -np.inf])}), "FFN502", "error", "1 Inf", weights=True)


def test_the_other_value_rules_stay_with_ffns(clean):
    odd = {QUERY: np.zeros((32, 32), np.float32), "model.norm.weight": np.full(32, 1e30, np.float32)}
    clean(llama().add(odd), weights=True)


def test_a_model_without_ffns_is_searched_too(only):
    model = Model({"model_type": "mamba"}, {"backbone.layers.0.mixer.D": np.float32([np.nan])})
    only(model, "FFN501", "error", weights=True)
    only(model, "FFN501", "error", weights=True, layers="0")


def test_ranges_that_cover_the_layers_cover_every_tensor(check):
    model = llama().rename("layers.0", "layers.2").add({"head.blocks.40.weight": normal(4), QUERY: normal(32, 32)})
    jobs = [check(model, weights=True, layers=layers) for layers in ("1", "2")]
    assert sum(job.bytes_read for job in jobs) == sum(tensor.nbytes for tensor in model.tensors.values())


def test_a_lost_head_is_not_counted_as_finite(tmp_path, check):
    model = llama()
    folder = model.add({"lm_head.weight": normal(50, 32)}).save(tmp_path / "cut", shards=len(model.tensors))
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    (folder / index["weight_map"]["lm_head.weight"]).unlink()
    assert {"FFN501", "FFN503"} & set(check(folder, weights=True).passed) == {"FFN503"}
