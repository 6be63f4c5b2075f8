"""Checkpoints with the shapes of published models. Weights are holes in sparse files unless a case reads them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fixtures.checkpoints import write_checkpoint

Tensors = dict[str, tuple[Any, ...]]
Stored = Callable[[str, int, int], Tensors]  # how a matrix [outputs, inputs] of this name is stored

LLAMA_NAMES = ("gate_proj", "up_proj", "down_proj")


def _bf16(name: str, outputs: int, inputs: int) -> Tensors:
    return {f"{name}.weight": ("BF16", (outputs, inputs))}


def _fp8(name: str, outputs: int, inputs: int) -> Tensors:
    scales = ("F32", (-(-outputs // 128), -(-inputs // 128)))
    return {f"{name}.weight": ("F8_E4M3", (outputs, inputs)), f"{name}.weight_scale_inv": scales}


def _mxfp4(name: str, outputs: int, inputs: int) -> Tensors:
    scales = ("U8", (outputs, inputs // 32))
    return {f"{name}.weight_packed": ("U8", (outputs, inputs // 2)), f"{name}.weight_scale": scales}


def _ffn(path: str, hidden: int, width: int, stored: Stored, names: tuple[str, ...] = LLAMA_NAMES) -> Tensors:
    gate, up, down = (f"{path}.{name}" for name in names)
    return stored(gate, width, hidden) | stored(up, width, hidden) | stored(down, hidden, width)


def _around_the_ffns(prefix: str, layers: int, hidden: int, vocabulary: int) -> Tensors:
    tensors = _bf16(f"{prefix}model.embed_tokens", vocabulary, hidden) | _bf16(f"{prefix}lm_head", vocabulary, hidden)
    norms = [f"{prefix}model.norm"]
    for layer in (f"{prefix}model.layers.{number}" for number in range(layers)):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        for projection in "qkvo":
            tensors |= _bf16(f"{layer}.self_attn.{projection}_proj", hidden, hidden)
    return tensors | {f"{norm}.weight": ("BF16", (hidden,)) for norm in norms}


def _router(path: str, experts: int, hidden: int) -> Tensors:
    return _bf16(f"{path}.gate", experts, hidden) | {f"{path}.gate.e_score_correction_bias": ("F32", (experts,))}


def _random(tensors: Tensors, only: str = "", noise: float = 0.0) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """Give values to the BF16 tensors with `only` in their name. `noise` makes a fine-tune of the same values."""
    for seed, (name, (dtype, shape)) in enumerate(tensors.items()):
        if only in name:
            values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(0.02)
            if noise:
                values += np.roll(values, 1) * np.float32(noise)
            yield name, (dtype, shape, (values.view(np.uint32) >> 16).astype(np.uint16).tobytes())


def _llama(hidden: int, width: int, layers: int, heads: int) -> tuple[dict[str, Any], Tensors]:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu", "vocab_size": 32000}
    config |= {"hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "dtype": "bfloat16"}
    tensors = _around_the_ffns("", layers, hidden, 32000)
    for layer in range(layers):
        tensors |= _ffn(f"model.layers.{layer}.mlp", hidden, width, _bf16)
    return config, tensors


def llama_2_7b(folder: Path) -> None:
    config, tensors = _llama(4096, 11008, 32, 32)
    write_checkpoint(folder, config, tensors | dict(_random(tensors, "layers.3.mlp")), shards=2)


def llama_405b(folder: Path) -> None:
    """Many shards with few tensors each, so that the time goes to requests and not to parsing."""
    write_checkpoint(folder, *_llama(16384, 53248, 126, 128), shards=163)


def llama_2_7b_pytorch(folder: Path) -> None:
    import torch

    config, tensors = _llama(4096, 11008, 32, 32)
    state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, (_, shape) in tensors.items()}
    with torch.serialization.skip_data():
        torch.save(state, write_checkpoint(folder, config, {}) / "pytorch_model.bin")


def dense_2gb(folder: Path, noise: float = 0.0) -> None:
    """TinyLlama's widths, in one file of 2.2 GB with random values throughout."""
    config, tensors = _llama(2048, 5632, 19, 32)
    write_checkpoint(folder, config, dict(_random(tensors, noise=noise)))


def dense_2gb_quantized(folder: Path, layout: str) -> None:
    from fixtures.quantized import quantize_checkpoint

    with TemporaryDirectory(dir=folder.parent) as source:
        dense_2gb(Path(source))
        quantize_checkpoint(Path(source), folder, layout)


def glm_5_3(folder: Path) -> None:
    _fp8_mixture(folder, "glm_moe_dsa", hidden=6144, width=12288, layers=78, vocabulary=154880, shards=141)


def deepseek_v3(folder: Path) -> None:
    _fp8_mixture(folder, "deepseek_v3", hidden=7168, width=18432, layers=61, vocabulary=129280, shards=163)


def _fp8_mixture(
    folder: Path, model_type: str, *, hidden: int, width: int, layers: int, vocabulary: int, shards: int
) -> None:
    """Three dense layers, then 256 experts in each, and a further layer for multi-token prediction."""
    config = {"model_type": model_type, "hidden_act": "silu", "hidden_size": hidden, "num_hidden_layers": layers}
    config |= {"intermediate_size": width, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
    config |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
    config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    tensors = _around_the_ffns("", layers + 1, hidden, vocabulary)
    for layer in range(layers + 1):
        path = f"model.layers.{layer}.mlp"
        for number in range(5):
            tensors |= _fp8(f"model.layers.{layer}.self_attn.low_rank_{number}_proj", 2048, hidden)
        if layer < 3:
            tensors |= _ffn(path, hidden, width, _fp8)
            continue
        tensors |= _router(path, 256, hidden)
        for expert in ["shared_experts", *(f"experts.{number}" for number in range(256))]:
            tensors |= _ffn(f"{path}.{expert}", hidden, 2048, _fp8)
    write_checkpoint(folder, config, dict(sorted(tensors.items())), shards=shards)


def kimi_k3(folder: Path) -> None:
    text = {"model_type": "kimi_linear", "hidden_act": "situ", "hidden_size": 7168, "num_hidden_layers": 93}
    text |= {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0, "first_k_dense_replace": 1}
    text |= {"intermediate_size": 33792, "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584}
    text |= {"num_experts": 896, "num_experts_per_token": 16, "num_shared_experts": 2}
    text |= {"quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}}
    tensors = _around_the_ffns("language_model.", 93, 7168, 163840)
    tensors |= _ffn("language_model.model.layers.0.mlp", 7168, 33792, _bf16)
    for path in (f"language_model.model.layers.{layer}.block_sparse_moe" for layer in range(1, 93)):
        tensors |= _router(path, 896, 7168) | _ffn(f"{path}.shared_experts", 7168, 6144, _bf16)
        tensors |= _bf16(f"{path}.routed_expert_down_proj", 3584, 7168)
        tensors |= _bf16(f"{path}.routed_expert_up_proj", 7168, 3584)
        for expert in range(896):
            tensors |= _ffn(f"{path}.experts.{expert}", 3584, 3072, _mxfp4, ("w1", "w3", "w2"))
    write_checkpoint(folder, {"model_type": "kimi_k3", "text_config": text}, dict(sorted(tensors.items())), shards=96)


def qwen3_moe(folder: Path, layers: int = 48) -> None:
    """Qwen3-30B-A3B, or a deeper one."""
    config = {"model_type": "qwen3_moe", "hidden_act": "silu", "hidden_size": 2048, "num_hidden_layers": layers}
    config |= {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
    tensors = _around_the_ffns("", layers, 2048, 151936)
    for path in (f"model.layers.{layer}.mlp" for layer in range(layers)):
        tensors |= _bf16(f"{path}.gate", 128, 2048)
        for expert in range(128):
            tensors |= _ffn(f"{path}.experts.{expert}", 2048, 768, _bf16)
    write_checkpoint(folder, config, tensors, shards=layers // 3)


def own_code(folder: Path, layers: int) -> None:
    """A model of an unknown type that brings transformers' own source of Llama, which `show` has to read."""
    from transformers.models.llama import configuration_llama, modeling_llama

    config, tensors = _llama(4096, 11008, layers, 32)
    classes = {
        "AutoConfig": "configuration_llama.LlamaConfig",
        "AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM",
    }
    write_checkpoint(folder, config | {"model_type": "stranger", "auto_map": classes}, tensors)
    for module in (configuration_llama, modeling_llama):
        file = Path(module.__file__)
        source = file.read_text(encoding="utf-8").replace("from ...", "from transformers.")
        (folder / file.name).write_text(source.replace("transformers. import", "transformers import"), encoding="utf-8")
