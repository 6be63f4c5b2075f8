import numpy as np
import pytest
import torch
from torch.testing import assert_close

from ffn_inspect.checkpoint import RawTensor, open_checkpoint
from ffn_inspect.compute.dequantize import TORCH_DTYPES, dequantize
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.dtypes import floats, limits, rounded
from ffn_inspect.layouts.values import dequantized
from fixtures.checkpoints import write_checkpoint
from fixtures.quantized import LAYOUTS, gptq, pack, quantize_checkpoint

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    tensors = {f"layers.0.mlp.experts.{expert}.up_proj.weight": torch.randn(40, 96) for expert in range(12)}
    tensors |= {"layers.1.mlp.up_proj.weight": torch.randn(72, 64), "layers.1.norm.weight": torch.ones(64)}
    tensors |= {"layers.2.mlp.experts.down_proj": torch.randn(3, 64, 40)}
    return write_checkpoint(tmp_path_factory.mktemp("original"), {"model_type": "any"}, tensors), tensors


def only_weight(folder, scheme, tensors):
    checkpoint = open_checkpoint(write_checkpoint(folder, {"quantization_config": scheme} if scheme else {}, tensors))
    (weight,) = checkpoint.weights
    return checkpoint, weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_original_shapes_and_nearly_its_values(original, tmp_path, layout, device):
    folder, tensors = original
    expected = quantize_checkpoint(folder, tmp_path, layout, shards=3)
    checkpoint = open_checkpoint(tmp_path)
    shapes = {(weight.name, weight.shape, weight.count) for weight in checkpoint.weights}
    assert shapes == {(weight.name, weight.shape, weight.count) for weight in open_checkpoint(folder).weights}
    for weight in checkpoint.weights:
        name = weight.name.replace("*", "10")
        found = dequantize(checkpoint.read_weight(weight, 10 if weight.per_expert else None), device)
        assert (found.device.type, weight.layout is not None) == (device, name in expected)
        assert_close(found.cpu(), expected.get(name, tensors[name]))
        assert (found.cpu() - tensors[name]).norm() < 0.15 * tensors[name].norm()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_expert_of_a_stack_is_its_slice(original, tmp_path, layout):
    expected = quantize_checkpoint(original[0], tmp_path, layout)
    checkpoint = open_checkpoint(tmp_path)
    weight = next(weight for weight in checkpoint.weights if weight.layout and not weight.per_expert)
    assert_close(dequantize(checkpoint.read_weight(weight, 2, 3)), expected[weight.name].chunk(3)[2])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_run_of_rows_is_those_rows_of_the_whole(original, tmp_path, layout):
    expected = original[1] | quantize_checkpoint(original[0], tmp_path, layout)
    checkpoint = open_checkpoint(tmp_path)
    for weight in checkpoint.weights:
        raw = checkpoint.read_weight(weight, 3 if weight.per_expert else None)
        whole = expected[weight.name.replace("*", "3")].reshape(-1, weight.shape[-1])
        for start, stop in [(0, 1), (7, 7), (3, 37), (17, None), (33, 150), (0, 10**6)]:
            assert_close(torch.from_numpy(dequantized(raw, start, stop)), whole[start:stop])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2, torch.int64])
def test_plain_dtypes(tmp_path, dtype):
    stored = (torch.arange(12.0).reshape(3, 4) - 5).to(dtype)
    checkpoint, weight = only_weight(tmp_path, None, {"up.weight": stored})
    assert_close(dequantize(checkpoint.read_weight(weight)), stored.float())


def test_stacked_fp8_reads_only_the_experts_own_bytes(tmp_path):
    values, scale = torch.randn(3, 6, 4).to(torch.float8_e4m3fn), torch.rand(3, 2, 1)
    scheme = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    checkpoint, weight = only_weight(tmp_path, scheme, {"e.down_proj": values, "e.down_proj_scale_inv": scale})
    raw = checkpoint.read_weight(weight, 1)
    assert len(raw.values.data) == 24
    assert_close(dequantize(raw)[0], values[1].float() * scale[1, [0, 0, 0, 0, 1, 1]])


@pytest.mark.parametrize("scale_shape", [(2, 1, 2, 1), (2, 2)])
def test_an_undeclared_block_is_a_power_of_two(tmp_path, scale_shape):
    tensors = {"up.weight": torch.ones(192, 256).to(torch.float8_e4m3fn)}
    tensors["up.weight_scale"] = torch.tensor([1.0, 2, 3, 4]).reshape(scale_shape)
    checkpoint, weight = only_weight(tmp_path, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, tensors)
    assert dequantize(checkpoint.read_weight(weight))[127:129, 127:129].tolist() == [[1, 2], [3, 4]]


def test_gptq_from_words_written_by_hand(tmp_path):
    # Column n holds the inputs 0 to 7, and has the stored zero point n + 8, of which 15 wraps round to 0.
    tensors = {
        "up.qweight": torch.full((1, 8), 0x76543210, dtype=torch.int32),
        "up.qzeros": torch.tensor([[0xFEDCBA98 - 2**32]], dtype=torch.int32),
        "up.scales": torch.full((1, 8), 0.5, dtype=torch.float16),
    }
    checkpoint, weight = only_weight(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": -1}, tensors)
    zeros = torch.tensor([9, 10, 11, 12, 13, 14, 15, 0])
    assert_close(dequantize(checkpoint.read_weight(weight)), (torch.arange(8) - zeros[:, None]) * 0.5)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_a_gptq_v1_zero_point_of_0_borrows_from_its_neighbour(tmp_path, bits):
    zeros = torch.arange(32)[None] % 3
    one_in_each = pack(torch.ones_like(zeros), bits)
    tensors = {
        "up.qweight": pack(torch.zeros(32, 32), bits).T,
        "up.qzeros": pack(zeros, bits) - one_in_each,  # as in GPTQModel's convert_gptq_v2_to_v1_format_module
        "up.scales": torch.ones(1, 32),
    }
    checkpoint, weight = only_weight(tmp_path, {"quant_method": "gptq", "bits": bits, "group_size": -1}, tensors)
    assert_close(dequantize(checkpoint.read_weight(weight)), -zeros.T.expand(32, 32).float())


@pytest.mark.parametrize(
    ("scheme", "suffix", "expected"),
    [
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_inv", 0.75),  # GPTQModel
        ({"quant_method": "fp8"}, "weight_scale_inv", 12),
        (None, "scale_weight", 12),  # ComfyUI
    ],
)
def test_which_fp8_scales_divide(tmp_path, scheme, suffix, expected):
    tensors = {"up.weight": torch.full((2, 2), 3.0).to(torch.float8_e4m3fn), f"up.{suffix}": torch.tensor(4.0)}
    checkpoint, weight = only_weight(tmp_path, scheme, tensors)
    assert dequantize(checkpoint.read_weight(weight)).unique().tolist() == [expected]


@pytest.mark.parametrize("dtype", ["F16", "BF16", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ"])
def test_narrow_floats_agree_with_torch(dtype):
    data = bytearray(np.arange(2**16, dtype=np.uint16).tobytes())
    stored = torch.frombuffer(data, dtype=TORCH_DTYPES[dtype])
    found = floats(RawTensor(dtype, tuple(stored.shape), data))
    assert_close(torch.from_numpy(found), stored.float(), rtol=0, atol=0, equal_nan=True)
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert torch.equal(torch.from_numpy(rounded(values.numpy(), dtype)), values.to(stored.dtype).float())
    assert limits(dtype).tiny == torch.finfo(stored.dtype).tiny


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_gptq_modules_may_differ_from_the_declared_bits(tmp_path, bits):
    parts, expected = gptq(torch.randn(32, 64), 1, bits)
    tensors = {f"up.{suffix}": part for suffix, part in parts.items()}
    checkpoint, weight = only_weight(tmp_path, LAYOUTS["gptq"][2], tensors)
    assert_close(dequantize(checkpoint.read_weight(weight)), expected)


GPTQ = {"up.qweight": ("I32", (2, 8)), "up.qzeros": ("I32", (2, 1)), "up.scales": ("F16", (2, 8))}
FP8 = {"up.weight": ("F8_E4M3", (32, 32))}


@pytest.mark.parametrize(
    ("scheme", "tensors", "message"),
    [
        (LAYOUTS["fp8_block"][2], FP8, "has no scale"),
        (LAYOUTS["fp8_block"][2], FP8 | {"up.weight_scale_inv": ("F32", (1, 4))}, r"needs \[2, 2\]"),
        (None, {"up.weight": ("U8", (8, 8))}, "not known"),
        (None, {"up.weight": ("C64", (8, 8))}, "dtype C64"),
        (None, GPTQ, "zero points"),
        (LAYOUTS["gptq"][2] | {"checkpoint_format": "gptq_p"}, GPTQ, "zero points"),
        (LAYOUTS["gptq"][2], GPTQ | {"up.g_idx": torch.arange(16, dtype=torch.int32)}, "group index"),
    ],
)
def test_what_cannot_be_dequantized_is_refused(tmp_path, scheme, tensors, message):
    checkpoint, weight = only_weight(tmp_path, scheme, tensors)
    with pytest.raises(InspectError, match=message):
        dequantize(checkpoint.read_weight(weight))
