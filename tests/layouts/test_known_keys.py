import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.layouts.known_keys import unexplained_keys
from fixtures.checkpoints import write_checkpoint
from fixtures.quantized import LAYOUTS, compressed_tensors


def unexplained(folder, config):
    return open_checkpoint(write_checkpoint(folder, config, {})).quantization.unexplained


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("GPTQConfig", {"bits": 4, "dataset": "c4"}),
        ("AwqConfig", {}),
        ("AutoRoundConfig", {}),
        ("BitsAndBytesConfig", {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}),
        ("FbgemmFp8Config", {}),
        ("FineGrainedFP8Config", {}),
        ("Mxfp4Config", {"dequantize": True}),
    ],
)
def test_what_transformers_saves_is_known(tmp_path, name, arguments):
    scheme = getattr(transformers, name)(**arguments).to_dict()
    assert unexplained(tmp_path, {"quantization_config": scheme}) == ()


FP8, GPTQ = LAYOUTS["fp8_block"][2], LAYOUTS["gptq"][2]


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (FP8 | {"a": None, "b": False, "c": {}, "d": [], "kv_cache_new": {"bits": 4}}, []),
        (FP8 | {"shift": 0, "scale_fmt": "log"}, ["shift", "scale_fmt=log"]),
        (GPTQ | {"dynamic": {"-:attn": {}, "+:mlp": {"bits": 8, "permute": True}}}, ["dynamic.+:mlp.permute"]),
        (GPTQ | {"adapter": {"rank": 8}, "meta": {"anything": 1}}, ["adapter"]),
        (compressed_tensors("int-quantized", 8, "int", "channel", twist=1), ["config_groups.group_0.weights.twist"]),
        ({"quant_method": "aqlm", "num_codebooks": 1}, ["quant_method=aqlm"]),
    ],
)
def test_keys_and_values_that_are_not_known_are_named(tmp_path, scheme, expected):
    found = unexplained(tmp_path, {"text_config": {"quantization_config": scheme}})
    assert list(found) == [f"text_config.quantization_config.{key}" for key in expected]


def test_mlx_overrides_are_settings_of_modules(tmp_path):
    scheme = {"bits": 4, "group_size": 64, "a.up": {"bits": 8}, "a.down": True, "a.gate": False, "rotate": True}
    assert unexplained(tmp_path, {"quantization": scheme, "quantization_config": scheme}) == ("quantization.rotate",)


def test_a_second_scheme_is_read_too(tmp_path):
    config = {"quantization_config": FP8, "vision_config": {"quantization_config": FP8 | {"twist": 1}}}
    assert unexplained(tmp_path, config) == ("vision_config.quantization_config.twist",)


keys = st.sampled_from(["config_groups", "weights", "format", "dynamic", "apply", "transform_config", "type", "x"])
scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=3)
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3))


@given(st.sampled_from(["compressed-tensors", "gptq", "fp8", "mlx"]), st.dictionaries(keys, values, max_size=3))
def test_a_new_key_is_found_among_any_others(method, scheme):
    assert unexplained_keys(method, scheme | {"new": 1}) == [*unexplained_keys(method, scheme), "new"]
