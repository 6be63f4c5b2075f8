"""The seeded one-layer models that the tools are given, and the text that they calibrate on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 32
HIDDEN_SIZE = 64
SAMPLES = 16
SAMPLE_LENGTH = 64


@dataclass(frozen=True)
class Source:
    model_type: str
    ffn: str  # the path of layer 0's FFN in transformers
    settings: dict[str, Any]
    positive_rows: bool = False  # some rows of the FFN have no negative weight, so that their zero points are 0


_GATED = {"intermediate_size": 128, "num_key_value_heads": 1}
_ROUTED = {
    "intermediate_size": 32,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "head_dim": 32,
    "rope_theta": 1e4,
}
SOURCES = {
    "llama": Source("llama", "model.layers.0.mlp", _GATED),
    "llama-wide": Source("llama", "model.layers.0.mlp", _GATED | {"intermediate_size": 192}),  # quanto's groups of 96
    "llama-biased": Source("llama", "model.layers.0.mlp", _GATED | {"mlp_bias": True}),
    "llama-positive": Source("llama", "model.layers.0.mlp", _GATED, positive_rows=True),
    "qwen3_moe": Source("qwen3_moe", "model.layers.0.mlp", _ROUTED | {"moe_intermediate_size": 32, "num_experts": 4}),
    "granitemoe": Source("granitemoe", "model.layers.0.block_sparse_moe", _ROUTED | {"num_local_experts": 4}),
    # mlx-lm gives this type's down projections groups of 64, whatever it is asked.
    "granitemoe-wide": Source(
        "granitemoe", "model.layers.0.block_sparse_moe", _ROUTED | {"num_local_experts": 4, "intermediate_size": 64}
    ),
    "gpt_oss": Source("gpt_oss", "model.layers.0.mlp", _ROUTED | {"num_local_experts": 4}),
    "gpt2": Source("gpt2", "transformer.h.0.mlp", {"n_inner": 128}),
    "gpt_neox": Source("gpt_neox", "gpt_neox.layers.0.mlp", {"intermediate_size": 128}),
}


def write(source: Source, folder: Path) -> None:
    config = AutoConfig.for_model(
        source.model_type,
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN_SIZE,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=SAMPLE_LENGTH,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=1,
        **source.settings,
    )
    model = AutoModelForCausalLM.from_config(config)
    _randomize(model)
    if source.positive_rows:
        for weight in model.get_submodule(source.ffn).parameters():
            weight.data[::5].abs_()
    model.to(torch.bfloat16).save_pretrained(folder)
    # Published configs spell some keys as older releases of transformers did, and mlx-lm reads only those.
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | source.settings, indent=2, sort_keys=True) + "\n")
    _tokenizer().save_pretrained(folder)


def calibration_tokens() -> torch.Tensor:  # [samples, tokens]
    return torch.randint(2, VOCABULARY, (SAMPLES, SAMPLE_LENGTH), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def _randomize(model: torch.nn.Module) -> None:
    """Values large enough to bend the activation. Uneven norms give the smoothing methods something to move."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
        elif parameter.ndim == 1:
            parameter.log_normal_(mean=0, std=0.5)
        else:
            parameter.normal_(std=HIDDEN_SIZE**-0.5)


def _tokenizer() -> PreTrainedTokenizerFast:
    words = ["<pad>", "<end>", *(f"w{index}" for index in range(2, VOCABULARY))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>")
