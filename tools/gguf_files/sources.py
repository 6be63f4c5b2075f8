"""The seeded tiny models that the converter is given."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 16
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_DEEPSEEK = _ROUTED | {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.446,
    "num_nextn_predict_layers": 0,
}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}

# By name, a model type and its settings.
SOURCES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"num_hidden_layers": 2}),
    "llama-biased": ("llama", {"mlp_bias": True}),
    "llama-relu2": ("llama", {"hidden_act": "relu2"}),  # the conversion loses this activation
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gemma2": ("gemma2", {"num_hidden_layers": 2}),
    "phi3": ("phi3", {"original_max_position_embeddings": 64}),
    "gpt2": ("gpt2", {"n_inner": 64, "n_ctx": 64}),
    "arcee": ("arcee", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "granitemoe": ("granitemoe", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": ("qwen2_moe", _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 24}),
    "qwen3_moe": ("qwen3_moe", _ROUTED | {"num_experts": 4, "norm_topk_prob": True}),
    "qwen3_moe-raw": ("qwen3_moe", _ROUTED | {"num_experts": 4, "norm_topk_prob": False}),  # and this routing rule
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | _LATENT | {"scoring_func": "sigmoid"}),
    "glm4_moe": ("glm4_moe", _DEEPSEEK),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2}),
    "lfm2_moe": (
        "lfm2_moe",
        _ROUTED
        | {"num_experts": 4, "num_hidden_layers": 2, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    ),
    # K-quants need rows of 256.
    "wide": ("llama", {"hidden_size": 256, "intermediate_size": 32, "num_hidden_layers": 7, "head_dim": 2}),
}
SOURCES["gpt_oss-limit"] = ("gpt_oss", SOURCES["gpt_oss"][1] | {"swiglu_limit": 2.0})  # and this limit


@torch.no_grad()
def write(name: str, folder: Path) -> None:
    model_type, settings = SOURCES[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(_SMALL | settings)))
    for key, values in model.state_dict().items():
        if key.endswith("bias"):
            values.normal_(std=0.2)
        elif values.ndim == 1:
            values.uniform_(0.5, 1.5)
        else:
            values.normal_(std=0.05 if name == "wide" else 1.0)  # large enough to reach gpt-oss's limit
            if key.endswith(("gate.weight", "router.weight", "layer.weight")):
                values /= 4  # so that no score saturates
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
