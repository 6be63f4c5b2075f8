import pytest
import torch
from safetensors.torch import load_file, save_file

from ffn_inspect import verify_model
from fixtures.engine import Engine
from fixtures.quantized import quantize_checkpoint
from fixtures.summing import with_one_accumulator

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


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "deepseek_v4"])
def test_probes_are_the_same_on_a_device_that_rounds_differently(gpu, tiny, tmp_path, model_type):
    gpu.multiply = with_one_accumulator
    folder, inputs = tiny(model_type, hidden_size=256), []
    for device in ("cpu", "cuda"):
        verify_model(folder, device=device, export=tmp_path / f"{device}.safetensors")
        exported = load_file(tmp_path / f"{device}.safetensors")
        inputs.append({name: values for name, values in exported.items() if name.endswith("input")})
    assert inputs[0]
    torch.testing.assert_close(*inputs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({}, "verified"),
        ({"shared_scale": 0.3}, "shared experts × 0.3"),
        ({"top_k": 3}, "top 3 instead of top 4"),
        ({"expert_order": [1, 0, *range(2, 11), 5]}, "no known mistake fits"),
    ],
)
def test_a_function_is_judged_there_even_if_it_makes_cuda_the_default(tiny, changes, cause):
    folder = tiny("deepseek_v3", n_group=1, topk_group=1)
    right = {"score": "sigmoid", "top_k": 4, "scale": 2.5}
    engine = Engine(load_file(folder / "model.safetensors"), **right | changes)
    with torch.device("cuda:0"):
        verification = verify_model(folder, against=engine, layers=[1], all_experts=True)
    assert verification.device.startswith("cuda:")
    assert cause in verification.summary


@pytest.mark.parametrize(("exported_on", "judged_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_outputs_alone_are_confirmed_on_the_other_device(tiny, tmp_path, exported_on, judged_on):
    folder = tiny("mixtral", hidden_size=256)
    verify_model(folder, device=exported_on, export=tmp_path / "vectors.safetensors")
    engine = Engine(load_file(folder / "model.safetensors"), names=("w1", "w3", "w2"))
    answers = load_file(engine.answer(tmp_path / "vectors.safetensors", tmp_path / "all.safetensors", parts=True))
    save_file({name: values for name, values in answers.items() if "input" not in name}, tmp_path / "few.safetensors")
    assert verify_model(folder, device=judged_on, against=tmp_path / "few.safetensors").status == "verified"
