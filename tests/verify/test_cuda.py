import pytest
import torch
from safetensors.torch import load_file

from ffn_inspect import verify_model
from fixtures.engine import Engine
from fixtures.quantized import quantize_checkpoint

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    "model_type",
    [
        "gemma",
        "bert",
        "gemma3n_text",
        "segformer",
        "deepseek_v4",
        "llama4_text",
        "zaya",
        "longcat_flash",
        "ernie4_5_vl_moe",
        "inkling_text",
        "vits",
    ],
)
def test_cuda_is_the_default(tiny, model_type):
    verification = verify_model(tiny(model_type), all_experts=True)
    assert verification.device.startswith("cuda:")
    assert verification.status == "verified"


def test_tf32_is_off_even_if_the_caller_allows_it(tiny):
    torch.set_float32_matmul_precision("high")
    try:
        (verdict,) = verify_model(tiny("gemma"), claim="geglu:gelu").blocks
    finally:
        torch.set_float32_matmul_precision("highest")
    assert verdict.fits == "geglu:gelu_tanh"


def test_weights_are_dequantized_there(tiny, tmp_path):
    quantize_checkpoint(tiny("deepseek_v4", moe_intermediate_size=64), tmp_path, "mxfp4_deepseek", only="ffn")
    assert verify_model(tmp_path, device="cuda").status == "verified"


def test_vectors_from_a_gpu_suit_an_engine_on_a_cpu(tiny, tmp_path):
    folder = tiny("mixtral")
    verify_model(folder, device="cuda", export=tmp_path / "vectors.safetensors")
    engine = Engine(load_file(folder / "model.safetensors"), names=("w1", "w3", "w2"))
    answers = engine.answer(tmp_path / "vectors.safetensors", tmp_path / "answers.safetensors", parts=True)
    assert [verify_model(folder, device=device, against=answers).status for device in ("cuda", "cpu")] == [
        "verified"
    ] * 2
