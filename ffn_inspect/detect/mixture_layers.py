"""Find each MoE layer's router and other parts, and give the layer its rule."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.detect.grouping import merged
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.detect.routing import by_rules
from ffn_inspect.detect.stored import Neighbours

_ROUTER = r"(gate|router)(\.(gate|layer|wg|proj|classifier))?"
_ROLES = {
    "router": rf"{_ROUTER}\.weight|gate_kernel",
    "router_bias": r"router(\.classifier)?\.bias",
    "selection_bias": r"(.*\.)?(e_score_correction_bias|expert_bias|router_bias|balancing_biases)|gate\.bias",
    "hash_table": r"gate\.tid2eid",
    "shared_gate": r"shared_expert_gate\.weight",
    "latent_down": r"(routed_expert_down_proj|fc1_latent_proj|pre_expert_proj)\.weight",
    "latent_norm": r"routed_expert_norm\.weight",
    "latent_up": r"(routed_expert_up_proj|fc2_latent_proj|post_expert_proj)\.weight",
}


def with_mixtures(
    ffns: Sequence[Ffn], neighbours: Neighbours, architecture: Architecture
) -> tuple[tuple[Ffn, ...], tuple[Mixture, ...]]:
    """The FFNs with their `experts_per_token`, and one mixture for each layer that has routed experts."""
    claimed = {id(weight) for ffn in ffns for block in ffn.blocks for weight in block.weights}
    mixtures: dict[tuple[str, int], Mixture] = {}
    entries = [ffn for ffn in ffns if ffn.role != "routed_experts"]
    for ffn in (ffn for ffn in ffns if ffn.role == "routed_experts"):
        by_top_k: dict[int | None, set[int]] = defaultdict(set)
        for layer in ffn.layers:
            if (ffn.stack, layer) not in mixtures:
                mixtures[ffn.stack, layer] = _mixture(ffn, layer, neighbours, claimed, architecture)
            by_top_k[mixtures[ffn.stack, layer].routing.top_k].add(layer)
        for top_k, layers in by_top_k.items():
            blocks = tuple(block for block in ffn.blocks if block.layer in layers)
            entries.append(replace(ffn, experts_per_token=top_k, layers=tuple(layers), blocks=blocks))
    stacks = list(dict.fromkeys(stack for stack, _ in mixtures))
    return merged(entries), tuple(sorted(mixtures.values(), key=lambda m: (stacks.index(m.stack), m.layer)))


def _mixture(ffn: Ffn, layer: int, neighbours: Neighbours, claimed: set[int], architecture: Architecture) -> Mixture:
    module = re.sub(r"(^|\.)experts(\.mlp)?$", "", ffn.module)
    path = f"{ffn.stack}.{layer}.{module}".rstrip(".")
    weights: dict[str, Weight] = {}
    for weight in neighbours.under(path):
        if id(weight) not in claimed and (role := _role(weight.name[len(path) + 1 :], len(weight.shape), bool(module))):
            weights[weight.name[len(path) + 1 :] if role in weights else role] = weight
    routing, evidence = by_rules(architecture.config, ffn, layer, frozenset(weights) if ffn.blocks else None)
    basis = "inferred" if routing.score else "unknown"
    return Mixture(
        stack=ffn.stack, layer=layer, path=path, routing=routing, basis=basis, evidence=evidence, weights=weights
    )  # type: ignore[arg-type]


@cache
def _role(name: str, axes: int, in_own_module: bool) -> str | None:
    """`None` for what is no part of the mixture, and for stray matrices, which have to show as unrecognised."""
    if role := next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), None):
        return role
    is_stray = axes > 1 or "*" in name or "_proj" in name
    return name if name.startswith(("gate.", "router.")) or (in_own_module and not is_stray) else None
