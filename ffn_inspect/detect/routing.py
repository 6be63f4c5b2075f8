"""The router's rule, from the keys that configs usually have."""

from typing import Any

from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.detect.config import Config, dotted, is_number, lookup, quoted
from ffn_inspect.detect.mixture import Routing, Score

_KEYS = {
    "top_k": "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts ffn_config.moe_top_k",
    "score": "scoring_func score_func moe_router_activation_func moe_router_activation expert_selection_fn",
    "groups": "n_group num_expert_group",
    "groups_kept": "topk_group",
    "renormalize": "norm_topk_prob moe_renormalize norm_expert_weight",
    "scale": "routed_scaling_factor moe_router_scaling_factor router_scaling_factor route_scale",
}
_SCORES: dict[str, Score] = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def by_rules(config: Config, ffn: Ffn, layer: int, roles: frozenset[str] | None) -> tuple[Routing, tuple[str, ...]]:
    values: dict[str, Any] = {}
    evidence = []
    for field, names in _KEYS.items():
        own = ["dspark_num_experts_per_tok"] if ffn.mtp and field == "top_k" else []
        keys = (dotted(ffn.scope, name) for name in (*own, *names.split()))
        if key := next((key for key in keys if lookup(config, key) is not None), None):
            values[field] = lookup(config, key)
            evidence.append(quoted(config, key))
    sizes = {field: n for field, n in values.items() if type(n) is int and is_number(n) and n > 0}
    biased = "selection_bias" in roles if roles else lookup(config, dotted(ffn.scope, "topk_method")) == "noaux_tc"
    grouped = sizes.get("groups_kept", 1) < sizes.get("groups", 1)
    return Routing(
        score=_SCORES.get(str(values.get("score", "sigmoid" if biased else "softmax"))),
        top_k=sizes.get("top_k"),
        selection_bias=biased,
        groups=sizes["groups"] if grouped else 1,
        groups_kept=sizes.get("groups_kept", 1) if grouped else 1,
        group_score="top2_sum" if biased and grouped else "max",
        renormalize=bool(values.get("renormalize", True)),
        scale=float(values["scale"]) if is_number(values.get("scale")) else 1.0,
        hashed="hash_table" in (roles or ()),
    ), tuple(evidence)
