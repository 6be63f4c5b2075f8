"""Logical shapes from headers alone. The sound case of every layout is tested with its dequantizer."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.compute.dequantize import dequantize
from ffn_inspect.errors import InspectError
from fixtures import written
from fixtures.checkpoints import write_checkpoint
from fixtures.quantized import LAYOUTS


def weights_of(folder, layout, tensors):
    config = {"text_config": {"quantization_config": LAYOUTS[layout][2]}} if layout else {}
    return open_checkpoint(write_checkpoint(folder, config, tensors)).weights


@pytest.mark.parametrize(
    ("layout", "name", "dtype", "shape"),
    [
        ("fp8_block", "weight", "F8_E4M3", (16, 64)),
        ("mxfp4_deepseek", "weight", "I8", (16, 32)),
        ("mxfp4_ct", "weight_packed", "U8", (16, 32)),
        ("nvfp4_modelopt", "weight", "U8", (16, 32)),
        ("packed_ct", "weight_packed", "I32", (16, 8)),
        ("gptq", "qweight", "I32", (8, 16)),
        ("awq", "qweight", "I32", (64, 2)),
        ("bnb_int8", "weight", "I8", (16, 64)),
        ("mlx", "weight", "U32", (16, 8)),
    ],
)
def test_a_weight_without_scales_keeps_its_shape_and_says_so(tmp_path, layout, name, dtype, shape):
    (weight,) = weights_of(tmp_path, layout, {f"experts.0.up.{name}": (dtype, shape)})
    assert (weight.name, weight.shape, weight.fault) == ("experts.*.up.weight", (16, 64), "has no scale tensor")


def test_parameters_that_are_called_scale(tmp_path):
    tensors = {
        "router.weight": ("BF16", (4, 8)),
        "router.scale": ("BF16", (8,)),
        "layer": ("F32", (8,)),
        "layer_scale": ("F32", (8,)),
        "attn.bias": ("U8", (1, 1, 8, 8)),
    }
    weights = weights_of(tmp_path, "fp8_block", tensors)
    assert [(weight.name, weight.layout) for weight in weights] == [(name, None) for name in tensors]


def test_experts_that_differ_keep_their_own_scales(tmp_path):
    tensors = {f"experts.{e}.up.weight": ("BF16" if e == 3 else "F8_E4M3", (32, 16)) for e in range(12)}
    tensors |= {f"experts.{e}.up.weight_scale_inv": ("F32", (2, 1)) for e in range(11) if e != 3}
    quantized, plain = weights_of(tmp_path, "fp8_block", tensors)
    assert (quantized.count, quantized.fault) == (11, "has no scale tensor in 1 of 11 experts")
    assert (plain.count, plain.layout, plain.companions) == (1, None, ())


SPARSE = {"compressed": ("BF16", (16, 32)), "bitmask": ("U8", (16, 8)), "shape": ("I64", (2, 1))}
MARLIN_24 = {"weight_packed": ("I32", (2, 32)), "scale_packed": ("F16", (1, 16)), "meta": ("I16", (2, 32))}
LUT_B = {"weight_packed": ("U8", (16, 24)), "weight_codebook": ("F8_E4M3", (2, 1, 8))}
LLM_AWQ = {"qweight": ("I16", (4, 64)), "scales": ("F16", (8, 16)), "scaled_zeros": ("F16", (8, 16))}
STACKED_FP8 = {"weight": ("F8_E4M3", (4, 64, 16)), "weight_scale": ("F32", (4, 16))}
AWQ = {"qweight": ("I32", (64, 2)), "qzeros": ("I32", (1, 2)), "scales": ("F16", (1, 16))}


@pytest.mark.parametrize(
    ("method", "tensors", "packing"),
    [
        ("w4afp8", {"weight": ("I8", (16, 128)), "weight_scale_inv": ("F32", (16, 2))}, "w4afp8"),
        ("bitnet", {"weight": ("U8", (4, 64)), "weight_scale": ("BF16", (1,))}, "bitnet"),
        ("quark", {"weight": ("F8_E4M3", (4, 64)), "weight_scale": ("BF16", (64,))}, "quark"),
        ("exl3", {"trellis": ("I16", (4, 1, 64)), "suh": ("F16", (64,)), "svh": ("F16", (16,))}, "exl3"),
        ("hqq", {"W_q": ("U8", (8, 64)), "scale": ("F16", (16, 1)), "nbits": ("I32", ())}, "HQQ"),
        ("paroquant", AWQ | {"theta": ("F16", (8, 32)), "pairs": ("I16", (8, 64))}, "ParoQuant"),
        ("compressed-tensors", SPARSE, "compressed-tensors sparse-24-bitmask"),
        ("compressed-tensors", SPARSE | {"row_offsets": ("I64", (16,))}, "compressed-tensors sparse-bitmask"),
        ("compressed-tensors", MARLIN_24, "compressed-tensors marlin-24"),
        ("compressed-tensors", LUT_B, "compressed-tensors lut-b"),
        ("modelopt", STACKED_FP8, "ModelOpt FP8 stacked experts"),
    ],
)
def test_another_packing_is_one_weight_that_names_it(tmp_path, method, tensors, packing):
    stored = {f"experts.{expert}.up.{suffix}": tensor for suffix, tensor in tensors.items() for expert in range(2)}
    stored["experts.0.up.bias"] = ("F32", (16,))
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, {"quantization_config": {"quant_method": method}}, stored))
    (weight,) = [weight for weight in checkpoint.weights if not weight.name.endswith("bias")]
    assert (weight.name, weight.layout, weight.packing) == ("experts.*.up.weight", "unknown", packing)
    assert (len(checkpoint.weights), weight.count, len(weight.companions)) == (2, 2, len(tensors) - 1)
    assert packing in weight.fault
    assert "not known" in checkpoint.notes[0]


@pytest.mark.parametrize("tensors", [AWQ, LLM_AWQ])
def test_llm_awq_is_not_taken_for_autoawq(tmp_path, tensors):
    scheme = {"quant_method": "awq", "backend": "llm-awq", "version": "gemm", "bits": 4, "group_size": 64}
    stored = {f"up.{suffix}": tensor for suffix, tensor in tensors.items()}
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, {"quantization_config": scheme}, stored))
    (weight,) = checkpoint.weights
    assert (weight.name, weight.layout, weight.packing) == ("up.weight", "unknown", "llm-awq")
    with pytest.raises(InspectError, match="llm-awq"):
        dequantize(checkpoint.read_weight(weight))


def test_showing_an_unquantized_checkpoint_imports_no_layout():
    folder = Path(written.__file__).parent / "source-llama"
    command = [sys.executable, "-X", "importtime", "-m", "ffn_inspect", "show", folder]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "layouts.scheme" in imported
    assert [name for name in ("layouts.table", "layouts.gptq", "layouts.known_keys") if name in imported] == []


def test_opening_a_quantized_checkpoint_imports_no_numpy(tmp_path):
    write_checkpoint(tmp_path, {"quantization_config": {"quant_method": "awq"}}, {f"up.{k}": v for k, v in AWQ.items()})
    code = (
        "import sys, ffn_inspect.layouts, ffn_inspect.checkpoint as c; raw = c.open_checkpoint(sys.argv[1]);"
        "assert 'numpy' not in sys.modules; from ffn_inspect.layouts.values import effective;"
        "print(effective(raw.read_weight(raw.weights[0])).shape, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).strip() == "(16, 64) False"


def test_a_scheme_in_a_file_of_its_own(tmp_path):
    declared = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (write_checkpoint(tmp_path, {}, {}) / "hf_quant_config.json").write_text(json.dumps(declared))
    scheme = open_checkpoint(tmp_path).quantization
    assert (scheme.method, scheme.format, scheme.ignore) == ("modelopt", "nvfp4", ("lm_head",))


shapes = st.lists(st.sampled_from([0, 1, 1, 2, 4, 8, 16]), max_size=3).map(tuple)
stored = st.tuples(st.sampled_from(["U8", "I8", "I32", "U32", "F8_E4M3", "F8_E8M0", "F32"]), shapes)
values = st.sampled_from([".weight", ".qweight", ".weight_packed", "_blocks"])
companions = st.sampled_from(
    [".scales", "_scales", ".qzeros", ".g_idx", ".biases", ".weight_shape", ".weight_scale_2", ".weight.quant_map"]
)
junk = st.dictionaries(
    st.sampled_from(["bits", "group_size", "weight_block_size", "config_groups", "quant_method", "format", "up"]),
    st.sampled_from([None, 0, -1, 99, 1.5, True, "x", [], [0, 0], [[]], {"a": {"weights": {"num_bits": []}}}]),
    max_size=2,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=500)
@given(st.sampled_from(list(LAYOUTS)), junk, values, stored, st.dictionaries(companions, stored, max_size=3))
def test_any_mixture_of_tensors_is_accounted_for_and_dequantizes_or_says_why(tmp_path, layout, junk, name, own, more):
    tensors = {f"up{suffix}": tensor for suffix, tensor in ({name: own} | more).items()}
    config = {"quantization_config": LAYOUTS[layout][2] | junk}
    checkpoint = open_checkpoint(write_checkpoint(tmp_path, config, tensors))
    assert {part.name for weight in checkpoint.weights for part in (weight.values, *weight.companions)} == set(tensors)
    for weight in checkpoint.weights:
        with suppress(InspectError):
            assert dequantize(checkpoint.read_weight(weight)).shape == weight.shape


def test_four_bit_integers_in_whole_bytes_are_not_unpacked(tmp_path):
    groups = {"group_0": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}}
    scheme = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups}
    tensors = {"up.weight": ("I8", (16, 64)), "up.weight_scale": ("BF16", (16, 2))}
    (weight,) = open_checkpoint(write_checkpoint(tmp_path, {"quantization_config": scheme}, tensors)).weights
    assert (weight.shape, weight.bits, weight.block, weight.fault) == ((16, 64), 4, (1, 32), None)
