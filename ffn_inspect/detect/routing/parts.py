"""The weights around a layer's experts: the role of each, and whether together they make a layer that can run."""

import re
from collections.abc import Collection, Iterator
from functools import cache

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.catalog.special_cases import DEEPSEEK_IMAGE_BIAS, KOLIBRI_BIAS_MODULE
from ffn_inspect.detect.layer_ffn import Description
from ffn_inspect.detect.names import bias_name
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.routing.rule import NORM_STEPS, UNUSED, Routing

ROUTER_MODULES = ("gate.", "router.")
_ROLES = {
    "router": r"(gate|router)(\.(gate|layer|wg|proj|classifier|linear))?\.weight|gate_(kernel|weight)",
    # Ming's routers for the tokens of other media, which text never reaches.
    "image_router": r"image_gate\.weight",
    "audio_router": r"audio_gate\.weight",
    "router_bias": r"router(\.classifier)?\.bias",
    "router_scale": r"router\.scale",
    # DeepSeek's and Inkling's `gate.bias` is never added to the logits.
    "selection_bias": r"(.*\.)?(e_score_correction_bias|expert_bias|router_bias|balancing_biases)|gate\.bias",
    "hash_table": r"gate\.tid2eid",
    "expert_scale": r"router\.per_expert_scale",
    "shared_gate": r"shared_expert_gate\.weight",
    "latent_down": r"(routed_expert_down_proj|fc1_latent_proj|pre_expert_proj)\.weight",
    "latent_down_bias": r"fc1_latent_proj\.bias",
    "latent_norm": r"routed_expert_norm\.weight",
    "latent_up": r"(routed_expert_up_proj|fc2_latent_proj|post_expert_proj)\.weight",
    "latent_up_bias": r"fc2_latent_proj\.bias",
    "output_bias": r"(experts\.)?bias",
    "output_norm": r"post_mlp_layernorm\.weight",
}


def module_of(ffn: Description) -> str:
    """Where within a layer its router and experts lie. Empty if they are in no module of their own."""
    return re.sub(
        r"(^|\.)((calculator\.)?experts(\.mlp|\.switch_glu|\.deepspeed_experts)?|switch_mlp)$", "", ffn.module
    )


def find_parts(
    layer_path: str, module: str, neighbours: Neighbours, claimed: set[str], roles: dict[str, str]
) -> dict[str, Weight]:
    """`roles` are those that the model's code shows, by the names within the module."""
    parts: dict[str, Weight] = {}
    for path in dict.fromkeys([f"{layer_path}.{module}".rstrip("."), f"{layer_path}.{KOLIBRI_BIAS_MODULE}"]):
        for weight in neighbours.under(path):
            if weight.name in claimed:
                continue
            name = weight.name[len(path) + 1 :]
            if role := roles.get(name) or _role(name, axes=len(weight.shape), in_own_module=path != layer_path):
                parts[name if role in parts else role] = weight
    return parts


def with_biases_as_ruled(parts: dict[str, Weight], rule: Routing) -> dict[str, Weight]:
    """Names do not tell the bias of the logits from one that only chooses, but a rule that was read from code does."""
    router = parts["router"]
    own = next((role for role, weight in parts.items() if weight.name == bias_name(router.name)), None)
    renamed = {}
    if own and not (rule.selection_bias and own == "selection_bias"):
        renamed[own] = "router_bias"
    if rule.selection_bias and "selection_bias" not in parts:
        vectors = [role for role in without_role(parts, renamed) if parts[role].shape == router.shape[:1]]
        renamed |= dict.fromkeys(vectors if len(vectors) == 1 else (), "selection_bias")
    return {renamed.get(role, role): weight for role, weight in parts.items()}


def with_unused_parts(
    parts: dict[str, Weight], unused: dict[str, Weight], has_a_role: Collection[str], experts: int
) -> dict[str, Weight]:
    """`unused` are by name. A router's noise and its statistics have a value or a row for each expert, or just one."""
    explained = [parts[role] for role in parts.keys() - without_role(parts, has_a_role)]
    idle = {
        f"{UNUSED}{name}": weight
        for name, weight in unused.items()
        if weight not in explained and (experts in weight.shape or weight.elements == 1)
    }
    return {role: weight for role, weight in parts.items() if weight not in idle.values()} | idle


@cache
def _role(name: str, axes: int, in_own_module: bool) -> str | None:
    """`None` for what is no part of the mixture, and for stray matrices, which have to show as unrecognised."""
    if not in_own_module and not name.startswith(ROUTER_MODULES):
        return None
    for role, pattern in _ROLES.items():
        if re.fullmatch(pattern, name):
            return role
    if name.startswith(ROUTER_MODULES) or re.search(r"(^|_)expert_\w*norm", name):
        return name
    return None if axes > 1 or "*" in name or "_proj" in name else name


def faults_of_rule(routing: Routing, experts: int | None) -> Iterator[str]:
    """Why no router over so many experts can follow this rule."""
    if experts is None or routing.top_k is None:
        return
    eligible = experts // routing.groups * routing.groups_kept + routing.spare_choices
    if experts % routing.groups or (routing.group_score == "top2_sum" and experts < 2 * routing.groups):
        yield f"{experts} experts cannot form {routing.groups} groups"
    elif routing.top_k > eligible:
        yield f"{routing.top_k} experts are to be chosen from {eligible}"


def fault_of_router(parts: dict[str, Weight], experts: int | None, spare: int = 0, role: str = "router") -> str | None:
    if role not in parts:
        return "no router was found among the tensors"
    shape = list(parts[role].shape)
    if len(shape) == 2 and experts is not None and experts + spare in shape:
        return None
    further = f" and {spare} further logits" if spare else ""
    return f"the router is {shape}, but there are {experts} experts{further}"


def faults_of_parts(routing: Routing, parts: dict[str, Weight], experts: int | None, layer: int) -> Iterator[str]:
    """Where the tensors depart from what the rule needs."""
    for position, step in enumerate(routing.network):
        role = f"router_{position}"
        is_spared = step in NORM_STEPS or (step == "carried" and layer == 0)  # a norm need not have a weight
        if role in routing.network_roles and role not in parts and not is_spared:
            yield f"step {position + 1} of the router's MLP has no stored weight"
    if fault := fault_of_router(parts, experts, routing.spare_logits, routing.matrix_roles[-1]):
        yield fault
    for role, is_needed in (("selection_bias", routing.selection_bias), ("hash_table", routing.hashed)):
        name = role.replace("_", " ")
        if is_needed and role not in parts:
            yield f"the rule needs a {name}, but none is stored"
        elif role in parts and not is_needed and not routing.hashed:
            yield f"a {name} is stored, but the rule has none"
    choices = (experts or 0) + routing.spare_choices
    routers = 2 if routing.by_modality and "image_router" in parts else 1
    for role in ("router_bias", "selection_bias", "expert_scale"):
        if role in parts and parts[role].elements != choices * routers:
            yield f"{parts[role].name} has {parts[role].elements} values, but there are {experts} experts"
    if "hash_table" in parts and parts["hash_table"].shape[1:] != (routing.top_k,):
        yield f"the hash table is {list(parts['hash_table'].shape)}, but a token has {routing.top_k} experts"
    if ("latent_down" in parts) != ("latent_up" in parts):
        yield "only one of the two latent projections is stored"


def without_role(parts: dict[str, Weight], catalogued: Collection[str]) -> list[str]:
    """`catalogued` are the further roles that the model's type has."""
    known = {*_ROLES, *catalogued, DEEPSEEK_IMAGE_BIAS}
    return [name for name in parts if name not in known and not name.startswith(UNUSED)]
