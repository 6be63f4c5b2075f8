"""The config keys that speak of routing, and what their values mean."""

from typing import Any

from ffn_inspect.detect.config import Config, is_number, lookup, part_of

# By field of `Routing`. A bare `top_k` is a sampling setting.
USUAL_KEYS = {
    field: tuple(keys.split())
    for field, keys in {
        "score": "scoring_func score_func score_function moe_router_activation_func moe_router_activation"
        " expert_selection_fn",
        "top_k": "num_experts_per_tok num_experts_per_token experts_per_token n_activated_experts moe_topk moe_top_k"
        " moe_k top_k_experts num_selected_experts ffn_config.moe_top_k moe.num_experts_per_tok",
        "selection_bias": "use_expert_bias use_routing_bias use_moe_router_bias moe_router_enable_expert_bias",
        "groups": "n_group num_expert_group n_expert_groups moe.num_expert_groups",
        "groups_kept": "topk_group n_limited_groups moe.num_expert_groups_per_tok",
        "renormalize": "norm_topk_prob moe_renormalize norm_expert_weight route_norm",
        "scale": "routed_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor router_scaling_factor"
        " route_scale moe.routed_scale",
        "logit_cap": "moe_router_logit_softcapping",
    }.items()
}
MTP_TOP_K_KEY = "dspark_num_experts_per_tok"

_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def meaning(field: str, value: Any) -> Any:
    """The value as that field of `Routing` holds it, or `None` if it cannot be one."""
    if field == "score":
        return _SCORES.get(value.lower().replace("_", "")) if isinstance(value, str) else None
    if field in ("selection_bias", "renormalize"):
        return bool(value) if value in (0, 1) else None
    if field == "zero_experts" and value == 0:
        return 0
    if field in ("top_k", "groups", "groups_kept", "zero_experts", "scored_shared", "capacity"):
        return value if type(value) is int and is_number(value) and value > 0 else None
    return float(value) if is_number(value) else None


def first_present(part: Config, keys: tuple[str, ...]) -> str | None:
    """A key that holds null is present."""
    return next((key for key in keys if key.rpartition(".")[2] in part_of(part, tuple(key.split(".")[:-1]))), None)


def varies_by_layer(part: Config) -> bool:
    return "per_layer_config" in part or any(isinstance(lookup(part, key), list) for key in USUAL_KEYS["top_k"])


def for_layer(part: Config, layer: int) -> Config:
    """The part as one layer sees it."""
    seen = dict(part)
    for key in USUAL_KEYS["top_k"]:
        values = part.get(key)
        if isinstance(values, list) and layer < len(values):
            seen[key] = values[layer]
    overrides = part_of(part, ("per_layer_config",))
    # Layer numbers are padded with zeros, to a width that depends on the largest.
    for number in (str(layer).zfill(width) for width in range(1, 5)):
        if number in overrides:
            return seen | part_of(overrides, (number,))
    return seen


def hashing_key(part: Config, layer: int, default_layers: int) -> tuple[bool, str | None]:
    """Whether the config has this layer routed by token id, and the key that says so."""
    kinds = part.get("mlp_layer_types")
    if isinstance(kinds, list):
        return kinds[layer : layer + 1] == ["hash_moe"], "mlp_layer_types"
    for key in ("num_hash_layers", "n_hash_layers"):
        if type(part.get(key)) is int:
            return layer < part[key], key
    return layer < default_layers, None
