"""What size keys usually mean, for FFNs that the catalog has no sizes for."""

from collections.abc import Iterable

from msgspec.structs import replace

from ffn_inspect.detect.catalog.sizes import Sizes
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, HIDDEN_SIZE_KEYS, LAYER_COUNT_KEYS, Config, lookup
from ffn_inspect.detect.form_keys import ACTIVATION_KEYS, ruling_key
from ffn_inspect.detect.from_config.layers import LAYER_KEYS
from ffn_inspect.detect.layer_ffn import Role

WIDTH_KEYS = (
    "intermediate_size",
    "ffn_hidden_size",
    "ffn_config.ffn_hidden_size",
    "ffn_dim",
    "d_ff",
    "n_inner",
    "d_inner",
    "mlp_dim",
    "ff_intermediate_size",
    "inner_hidden_size",
    "vt_intermediate_size",
)
_RATIO_KEYS = ("mlp_ratio", "expansion_ratio")
_EXPERT_WIDTH_KEYS = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "expert_size")
_SHARED_WIDTH_KEYS = (
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
_GATE_SWITCHES = ("is_gated_act", "gated_mlp", "use_gated_mlp", "gated_linear_unit", "use_swiglu_ffn", "use_glu")
_GATE_CONSTANTS = ("swiglu_limit", "swiglu_limits", "swiglu_alpha", "activation_situ_beta")


def usual_sizes(part: Config, at: str, role: Role) -> Sizes | None:
    """`None` if the config shows no sign of such an FFN."""

    def declared(keys: Iterable[str]) -> str:
        return next((key for key in keys if lookup(part, key)), "")

    side = "decoder" if "decoder" in at else "encoder"
    hidden_size = declared((*HIDDEN_SIZE_KEYS, "vt_hidden_size"))
    width = declared((f"{side}_ffn_dim", *WIDTH_KEYS))
    ratio = declared(_RATIO_KEYS)
    if not width and hidden_size and ratio:
        width = f"{ratio} * {hidden_size}"
    experts = declared(EXPERT_COUNT_KEYS) if part.get("use_moe", part.get("enable_moe_block")) is not False else ""
    width = declared(("dense_intermediate_size",) if role == "dense" else _EXPERT_WIDTH_KEYS) or width
    if role == "shared_experts":
        count = declared(SHARED_COUNT_KEYS)
        width = declared(_SHARED_WIDTH_KEYS) or (count and width and f"{count} * {width}")
    if role != "dense" and not (experts and (width or role == "routed_experts")):
        return None
    layer_keys = tuple(key for key in LAYER_KEYS if part.get(key) is not None and _applies(key, part[key], side))
    is_mixed = bool(experts) or bool({"hybrid_override_pattern", "layers_block_type"} & set(layer_keys))
    row = Sizes(
        at=at,
        hidden_size=hidden_size,
        intermediate_size=width,
        experts=experts if role == "routed_experts" else None,
        depth=declared((f"{side}_layers", f"num_{side}_layers", *LAYER_COUNT_KEYS, "vt_num_hidden_layers")),
        on="dense" if role == "dense" else "sparse",
        layer_keys=layer_keys,
        defaults={} if layer_keys else {"first_k_dense_replace": "0"},
    )
    is_in_all_layers = not is_mixed or (role != "dense" and not layer_keys)
    return replace(row, on="all") if is_in_all_layers else row


def _applies(key: str, value: object, side: str) -> bool:
    if key == "layers_block_type":  # more often it tells attention from state-space layers, which all have an FFN
        return isinstance(value, list) and ("mlp" in value or "moe" in value)
    return key != "encoder_sparse_step" or side == "encoder"


def gate_key(part: Config) -> tuple[bool | None, str | None]:
    """Whether a key says that there is a gate, and which. The name of an activation says nothing either way."""
    for switch in _GATE_SWITCHES:
        if isinstance(part.get(switch), bool):
            return part[switch], switch
    key = ruling_key(part, ACTIVATION_KEYS)
    name = lookup(part, key) if key else None
    if isinstance(name, str):
        if "glu" in name.lower() or name.startswith("gated") or name == "situ":
            return True, key
        if key == "feed_forward_proj":
            return False, key
    key = next((key for key in _GATE_CONSTANTS if part.get(key)), None)
    return (True, key) if key else (None, None)
