"""What single model families do their own way, and no row of the catalog's tables can say.

Each case names the code that it was read in. That is transformers 5.27.1's, unless it says otherwise.
"""

import math

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.detect.config import Config, lookup, model_type_of, size_of

# configuration_clip.py and its copies: a `text_config_dict` that is not null replaces the whole `text_config`, and so
# for the other towers.
HEEDING_OLD_DICTS = ("altclip", "chinese_clip", "clip", "clipseg", "flava", "groupvit", "metaclip_2", "xclip")

# modeling_granitemoehybrid.py: the dense FFN has this name, whether or not there are experts to share a layer with.
GRANITE_DENSE_MODULE = "shared_mlp"

# Kolibri's checkpoints store the selection bias under this module, and the rest of the mixture under `mlp`.
KOLIBRI_BIAS_MODULE = "moe"

# DeepSeek-V4.1's checkpoints: it takes the selection bias's place for image tokens, and so plays no part in text.
DEEPSEEK_IMAGE_BIAS = "gate.bias_vl"

# modeling_ernie4_5_vl_moe.py: its two mixtures in memory. On disk they are one list of experts, those for text first,
# and `moe_intermediate_size` has their widths in this order.
ERNIE_MODULES = {"text": "text_moe", "image": "vision_moe"}

# conversion_mapping.py: Ergo's router is stored as [hidden, experts] under this name, as ERNIE-4.5-VL's two are.
TURNED_ROUTER_ENDING = ".gate_kernel"

# modeling_nllb_moe.py takes the router's mask for a list of experts, and so runs experts 0 and 1 for every token.
MAY_IGNORE_ITS_ROUTER = ("nllb-moe",)

# Of the routers whose row has `output_norm`: that norm is stored beside the module that applies it.
OUTPUT_NORM_MODULE = "post_mlp_layernorm"

# Modules within an FFN that act on its output, and what each does.
AFTER_DOWN = {
    "post_expert_norm": "a norm on each expert's output",  # modeling_muse_spark.py
    "expert_output_norm": "a norm on each expert's output",  # Ergo's name for it on disk
    "receptance": "a sigmoid gate on the output",  # modeling_rwkv.py
}

# The convolutions, adapters and modules of `AFTER_DOWN` that a type's FFNs hold, as patterns of their tensors' names.
# The other types of the catalog have none but the norms of steps.toml.
_DEPTHWISE = r"dwconv\.dwconv\.(weight|bias)"
FURTHER_TENSORS = {
    "glpn": _DEPTHWISE,
    "pvt_v2": _DEPTHWISE,
    "rwkv": r"receptance\.weight",
    "segformer": _DEPTHWISE,
    "zamba2": r"gate_up_proj_adapter_list\.\d+\.[01]\.weight",
}

# modeling_pp_lcnet_v4.py: where a stage widens the image's channels, the FFN with this up projection does it.
RESIZING_UP = "channel_conv1.convolution"

# modeling_gemma4.py: a projection that can clip is a module around its matrix, and holds the bounds.
CLIPPABLE_ENDING = ".linear.weight"

# activations.py and torch.nn.PReLU: the tensors of each learned activation.
LEARNED_TENSORS = {"xielu": "alpha_p|alpha_n|beta|eps", "prelu": "weight"}


def t5_is_gated(config: Config, key: str) -> bool | None:
    """configuration_t5.py derives `is_gated_act`, whose path is `key`, and only newer configs store it."""
    projection = lookup(config, key.replace("is_gated_act", "feed_forward_proj"))
    return projection.startswith("gated") if isinstance(projection, str) else None


def gemma3n_sparsity(layer: int, depth: int | None) -> float:
    """configuration_gemma3n.py, without a pattern: ten layers are sparse if there are more (35 by default)."""
    return 0.95 if layer < 10 < (depth or 35) else 0.0


def zamba2_adapter(config: Config, layer: int) -> str | None:
    """modeling_zamba2.py: the hybrid layers share their FFNs, and each has an adapter, numbered in their order."""
    kinds = config.get("layers_block_type")
    if not isinstance(kinds, list) or kinds[layer : layer + 1] != ["hybrid"]:
        return None
    return f"gate_up_proj_adapter_list.{kinds[:layer].count('hybrid')}"


def lfm2_width(declared: int, multiple: int) -> int:
    """modeling_lfm2.py takes two thirds of a plain FFN's width, and rounds up."""
    return math.ceil(2 * declared // 3 / multiple) * multiple


def nemotron_nas_width(multiplier: float, hidden_size: int) -> int:
    """Nemotron-NAS, whose source written.toml names: 2/3·multiplier·hidden, rounded up to a multiple of 256."""
    return math.ceil(int(2 * multiplier * hidden_size / 3) / 256) * 256


def idle_experts(part: Config) -> int:
    """LongCat routes to experts that do nothing, and some releases of transformers save a matrix for each."""
    return size_of(part, ("zero_expert_num",)) or 0


def spare_router_rows(part: Config) -> set[int]:
    """How many rows a router may have beyond the routed experts. Inkling also routes to its shared ones."""
    return {0, idle_experts(part), size_of(part, ("n_shared_experts",)) or 0}


def is_kept_in_float32(weight: Weight) -> bool:
    """transformers neither casts nor quantizes the down projection of the T5 family."""
    return weight.name.endswith(".wo.weight") and weight.values.dtype == "F32"


def predicts_further(checkpoint: Checkpoint, layer_path: str) -> bool:
    """DeepSeek's kind of multi-token-prediction layer, which loaders pass over whether or not it is declared."""
    return any(weight.name.startswith(f"{layer_path}.eh_proj") for weight in checkpoint.weights)


def refuses_activation(part: Config) -> bool:
    """configuration_qwen4.py: without `output_gate_type`, `hidden_act` also gates the linear attention."""
    if model_type_of(part) not in ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text") or part.get("output_gate_type"):
        return False
    return part.get("hidden_act", "silu") not in ("silu", "sigmoid")
