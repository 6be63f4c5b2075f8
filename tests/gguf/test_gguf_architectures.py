"""Architectures without a converted fixture, under the names that llama.cpp's converter gives their tensors."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import T5Config, T5Model

from ffn_inspect import check_model, diff_models, inspect_model, verify_model
from fixtures.gguf import finish, model, rewritten


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("arcee", "nemotron_h"),
        ("phi3", "chatglm"),
        ("gemma2", "gemma3n"),
        ("gemma2", "gemma4"),
        ("llama", "lfm2"),
        ("llama", "llama4"),
        ("mixtral", "jamba"),
        ("mixtral", "minimax-01"),
        ("qwen3_moe", "mellum"),
        ("qwen3_moe", "gemma4"),
    ],
)
def test_twins(tmp_path, name, architecture):
    def add_router_scales(tensors):
        if (name, architecture) == ("qwen3_moe", "gemma4"):
            for part, length in (("gate_inp", 16), ("down_exps", 4)):
                scale = np.linspace(0.5, 1.5, length, dtype=np.float32)
                tensors[f"blk.0.ffn_{part}.scale"] = scale, gguf.GGMLQuantizationType.F32

    stored = inspect_model(model(name))
    keys = {"general.architecture": architecture}
    for key in ("expert_used_count", "attention.layer_norm_rms_epsilon"):
        keys[f"{architecture}.{key}"] = stored.checkpoint.config.get(f"{stored.model_type}.{key}")
    verification = verify_model(rewritten(name, tmp_path / "m.gguf", keys, add_router_scales))
    assert [verdict.reason for verdict in verification.blocks if verdict.reason] == []
    assert verification.status == "verified"


def test_gemma3n_cuts_off_by_the_sample_deviation(tmp_path):
    ffn = inspect_model(rewritten("gemma2", tmp_path / "m.gguf", {"general.architecture": "gemma3n"})).layer_ffns[0]
    gate, normal = torch.arange(float(ffn.intermediate_size)), torch.distributions.Normal(0, 1)
    ours = normal.icdf(torch.tensor(ffn.extras[0].values["share"])) * gate.std(correction=0)
    torch.testing.assert_close(ours, normal.icdf(torch.tensor(0.95)) * gate.std(correction=1))


def converted_t5(source, path):
    names = {"wi": "up", "wi_0": "gate", "wi_1": "up", "wo": "down"}
    config = inspect_model(source).checkpoint.config
    writer = gguf.GGUFWriter(path, "t5")
    writer.add_block_count(config["num_layers"])
    writer.add_decoder_block_count(config["num_decoder_layers"])
    writer.add_embedding_length(config["d_model"])
    writer.add_feed_forward_length(config["d_ff"])
    for name, tensor in load_file(source / "model.safetensors").items():
        words = name.split(".")
        if "DenseReluDense" in words:
            writer.add_tensor(f"{name[:3]}.blk.{words[2]}.ffn_{names[words[-2]]}.weight", tensor.float().numpy())
    finish(writer)
    return path


@pytest.mark.parametrize(
    ("form", "decoder_depth", "status"), [("relu", 2, "same"), ("gated-gelu", 2, "same"), ("relu", 3, "unconfirmed")]
)
def test_t5(tmp_path, form, decoder_depth, status):
    sizes = {"vocab_size": 16, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_layers": 2}
    config = T5Config(**sizes, num_decoder_layers=decoder_depth, feed_forward_proj=form)
    T5Model(config).save_pretrained(tmp_path / "source")
    path = converted_t5(tmp_path / "source", tmp_path / "m.gguf")
    assert diff_models(tmp_path / "source", path).status == status
    assert check_model(path).status == "passed"
