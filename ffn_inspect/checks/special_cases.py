"""What single model families do unlike the others. No rule names a family itself."""

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.detect.config import Config, model_type_of, size_of

_QWEN4_TEXT = ("qwen4_text", "qwen4_moe_text", "qwen4_exp_text")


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
    """Without `output_gate_type`, Qwen4 also gates its linear attention by `hidden_act`, and takes only two there."""
    if model_type_of(part) not in _QWEN4_TEXT or part.get("output_gate_type"):
        return False
    return part.get("hidden_act", "silu") not in ("silu", "sigmoid")
