"""What real quantizers wrote is never called broken, and nothing unexplained passes without being named."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fixtures import tiny, written
from fixtures.small_models import llama


@pytest.mark.parametrize("name", written.names())
def test_what_a_quantizer_wrote_passes_or_names_its_packing(name, check):
    # transformers does not load these experts, as tests/verify/test_written.py shows.
    expected = [("FFN205", "warning")] if name == "llmcompressor-granitemoe-w4a16" else []
    result = check(written.FOLDER / name, weights=True, strict=not expected)
    assert [(finding.code, finding.severity) for finding in result.findings if finding.severity != "note"] == expected
    if name in written.UNREAD:
        assert result.status == "unchecked" and written.UNREAD[name] in result.unchecked
    else:
        assert result.status == "passed" and "unexplained" not in result.scope


def test_stacked_experts_that_bitsandbytes_passed_over(check):
    result = check(written.FOLDER / "bitsandbytes-granitemoe-nf4")
    [finding] = [finding for finding in result.findings if finding.code == "FFN404"]
    assert finding.severity == "note" and "block_sparse_moe is BF16" in finding.message


def assert_named(result, name):
    assert result.status == "passed" and name in result.scope and "FFN215" not in result.passed
    assert any(skip.code == "FFN215" and name in skip.reason for skip in result.skipped)


def test_an_unexplained_tensor_is_named(check):
    model = llama()
    model.add({"model.layers.1.mlp.mystery": np.ones(7, np.float32)})
    assert_named(check(model, strict=True), "mlp.mystery")


def test_an_unexplained_scheme_key_is_named(tmp_path, check):
    folder = shutil.copytree(written.FOLDER / "gptqmodel-symmetric", tmp_path / "model")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"quant_method"', '"twist": 3, "quant_method"'))
    assert_named(check(folder, strict=True), "quantization_config.twist")


def test_batch_norms_within_an_ffn_are_explained(tmp_path, check):
    tiny.save("levit", tmp_path)
    assert "FFN215" in check(tmp_path, strict=True).passed


def test_the_biases_of_autogptq_must_be_zero(tmp_path, clean, only):
    folder = shutil.copytree(written.FOLDER / "gptqmodel-symmetric", tmp_path / "model")
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros(tensors[name].shape[1], dtype=torch.float16)
    save_file(tensors, file)
    clean(folder, weights=True)
    tensors["model.layers.0.mlp.up_proj.bias"][3] = -0.5
    save_file(tensors, file)
    clean(folder)
    only(folder, "FFN509", "error", "up_proj.bias", "0.5", weights=True)
