"""Our dequantized weights against those of each format's own library."""

import importlib
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.compute.dequantize import dequantize
from fixtures.checkpoints import write_checkpoint
from fixtures.quantized import LAYOUTS, compressed_tensors


@pytest.fixture
def ours(tmp_path):
    torch.manual_seed(0)

    def values(config, parts, prefix="layers.0.ffn.experts.0.w1."):
        tensors = {prefix + suffix: part for suffix, part in parts.items()}
        checkpoint = open_checkpoint(write_checkpoint(tmp_path, config, tensors))
        (weight,) = checkpoint.weights
        return dequantize(checkpoint.read_weight(weight, 0 if weight.per_expert else None))

    return values


def quantized(layout, *shape):
    quantize, _, scheme = LAYOUTS[layout]
    return {"quantization_config": scheme}, quantize(torch.randn(shape))[0]


def compressor_for(scheme):
    library = pytest.importorskip("compressed_tensors")
    group = library.quantization.QuantizationScheme(**scheme["config_groups"]["group_0"])
    return library.compressors.BaseCompressor.get_value_from_registry(scheme["format"]), group


@pytest.mark.parametrize("layout", [name for name, (_, _, scheme) in LAYOUTS.items() if "config_groups" in scheme])
def test_compressed_tensors_reads_the_same(ours, layout):
    config, parts = quantized(layout, 40, 96)
    compressor, group = compressor_for(config["quantization_config"])
    theirs = compressor.decompress(parts, group)["weight"]
    assert_close(ours(config, parts).to(theirs.dtype), theirs)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize(("inputs", "strategy"), [(48, {"group_size": 16}), (37, {})])
def test_compressed_tensors_packed_at_every_width(ours, bits, symmetric, inputs, strategy):
    kind = "group" if strategy else "channel"
    scheme = compressed_tensors("pack-quantized", bits, "int", kind, symmetric=symmetric, **strategy)
    compressor, group = compressor_for(scheme)
    scale = torch.rand(13, 3 if strategy else 1) / 2 ** (bits - 2) + 0.01
    zero = torch.randint(-2, 2, scale.shape, dtype=torch.int8) * (not symmetric)
    parts = compressor.compress(
        {"weight": torch.randn(13, inputs), "weight_scale": scale, "weight_zero_point": zero}, group
    )
    assert_close(ours({"quantization_config": scheme}, parts), compressor.decompress(parts, group)["weight"])


def test_int8_with_zero_points(ours):
    scheme = compressed_tensors("int-quantized", 8, "int", "channel", symmetric=False)
    compressor, group = compressor_for(scheme)
    zero = torch.randint(-9, 9, (8, 1), dtype=torch.int8)
    parts = compressor.compress(
        {"weight": torch.randn(8, 16), "weight_scale": torch.rand(8, 1) / 50, "weight_zero_point": zero}, group
    )
    assert_close(ours({"quantization_config": scheme}, parts), compressor.decompress(parts, group)["weight"])


def converters():
    return pytest.importorskip("compressed_tensors.entrypoints.convert.converters")


@pytest.mark.parametrize("shape", [(32, 48), (24, 48), (32, 41), (7, 9)])
def test_fp8_blocks_with_ragged_edges(ours, shape):
    config, parts = quantized("fp8_block", *shape)
    converter = converters().FP8BlockDequantizer(weight_block_size=(16, 16), dtype=torch.float32)
    assert_close(ours(config, parts), converter._create_dequantized_weight(parts["weight"], parts["weight_scale_inv"]))


@pytest.mark.parametrize(("layout", "packed_as"), [("awq", "packed_ct_asymmetric"), ("nvfp4_modelopt", "nvfp4_ct")])
def test_layouts_that_compressed_tensors_converts(ours, layout, packed_as):
    config, parts = quantized(layout, 40, 96)
    converter = (
        converters().AutoAWQConverter(group_size=8)
        if layout == "awq"
        else converters().ModelOptConverter(quant_algo="NVFP4", targets=["re:.*up$"])
    )
    converted = converter.process({f"mlp.up.{suffix}": part for suffix, part in parts.items()})
    compressor, group = compressor_for(LAYOUTS[packed_as][2])
    theirs = compressor.decompress({name.removeprefix("mlp.up."): part for name, part in converted.items()}, group)
    assert_close(ours(config, parts).to(theirs["weight"].dtype), theirs["weight"])


@pytest.mark.parametrize("layout", ["fp8_block", "fp8_ue8m0", "mxfp8", "mxfp4_deepseek"])
def test_transformers_fp8_family(ours, layout):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    config, parts = quantized(layout, 32, 64)
    if layout == "mxfp4_deepseek":
        exponents = torch.randint(120, 130, (32, 2), dtype=torch.uint8).view(torch.float8_e8m0fnu)
        parts = {"weight": torch.randint(-128, 128, (32, 32), dtype=torch.int8), "scale": exponents}
    assert_close(ours(config, parts), Fp8Dequantize(None)._dequantize_one(*parts.values(), torch.float32))


def test_transformers_gpt_oss(ours):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 10, 2), dtype=torch.uint8)
    found = ours({}, {"blocks": blocks, "scales": scales}, prefix="experts.down_proj_")
    assert_close(found, convert_moe_packed_tensors(blocks, scales).float())


@pytest.fixture
def bnb(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or its import may fetch a kernel from the Hub
    pytest.importorskip("bitsandbytes")
    return importlib.import_module("bitsandbytes.functional")


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("shape", "storage"), [((192, 128), torch.bfloat16), ((10, 22), torch.uint8)])
def test_bitsandbytes_4bit(ours, bnb, kind, nested, shape, storage):
    codes, state = bnb.quantize_4bit(
        torch.randn(shape), quant_type=kind, compress_statistics=nested, quant_storage=storage
    )
    parts = {"weight": codes} | {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    found = ours({"quantization_config": LAYOUTS[f"bnb_{kind}"][2]}, parts)
    assert_close(found, bnb.dequantize_4bit(codes, state), atol=1e-4, rtol=1e-4)


def test_bitsandbytes_int8(ours, bnb):
    config, parts = quantized("bnb_int8", 8, 24)
    assert_close(ours(config, parts), bnb.int8_vectorwise_dequant(parts["weight"], parts["SCB"]))


@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [*(("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8)), ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)],
)
@pytest.mark.parametrize("overridden", [False, True])
def test_mlx_stacked_experts(ours, mode, bits, group, overridden):
    mx = pytest.importorskip("mlx.core")
    setting = {"mode": mode, "bits": bits, "group_size": group}
    arrays = mx.quantize(mx.array(torch.randn(3, 8, 128).numpy()), **setting)
    parts = dict(zip(("weight", "scales", "biases"), map(np.array, arrays), strict=False))
    scheme = {"bits": 4, "group_size": 32, "switch_mlp.up_proj": setting} if overridden else setting
    theirs = np.array(mx.dequantize(*arrays, **setting).astype(mx.float32))
    assert_close(ours({"quantization": scheme}, parts, prefix="switch_mlp.up_proj."), torch.from_numpy(theirs))
