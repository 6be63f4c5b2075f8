"""The rule by which llama.cpp routes, after `build_moe_ffn` in its `llama-graph.cpp`."""

from typing import Any

from msgspec.structs import replace

from ffn_inspect.detect.config import is_number
from ffn_inspect.detect.evidence import Decision, Evidence
from ffn_inspect.detect.from_gguf.keys import Keys
from ffn_inspect.detect.from_gguf.tensors import Parts
from ffn_inspect.detect.routing.parts import faults_of_parts, faults_of_rule
from ffn_inspect.detect.routing.rule import Mixture, Routing

_FIELDS = {"expert_gating_func": "score", "expert_weights_norm": "renormalize", "expert_weights_scale": "scale"}
_EPSILON = "attention.layer_norm_rms_epsilon"
_SOFTMAX_OF_THE_CHOSEN = 3  # which is a softmax of all, renormalised
_SCORES = {1: "softmax", 2: "sigmoid", _SOFTMAX_OF_THE_CHOSEN: "softmax", 4: "sqrt_softplus"}
# Without a gating function, deepseek2 takes a model of one of these depths for GLM-4.7-Flash if its vocabulary fits.
_GLM_FLASH_DEPTHS = (47, 48)


def mixture_of(keys: Keys, stack: str, layer: int, parts: Parts, experts: int | None) -> Mixture:
    graph = keys.graph
    names = {"router": "ffn_gate_inp.weight"}
    if not graph or graph.biases:
        names["router_bias"] = "ffn_gate_inp.bias"
    if not graph or graph.selection_bias:
        names["selection_bias"] = "exp_probs_b.bias"
    if not graph or graph.shared_gate:
        names["shared_gate"] = "ffn_gate_inp_shexp.weight"
    if graph and graph.scaled_router:
        names |= {"router_scale": "ffn_gate_inp.scale", "expert_scale": "ffn_down_exps.scale"}
    weights = {role: parts[name] for role, name in names.items() if name in parts}
    if gate := weights.get("shared_gate"):  # ggml drops its axis of length 1
        weights["shared_gate"] = replace(gate, shape=(1, gate.elements))
    decision = decide_rule(keys, layer, has_bias="selection_bias" in weights)
    routing, doubts = decision.value.simplified(), decision.doubts
    if routing.is_known:
        doubts += (*faults_of_rule(routing, experts), *faults_of_parts(routing, weights, experts, layer))
    mixture = Mixture(
        stack=stack,
        layer=layer,
        path=f"{stack}.{layer}.ffn_moe",
        routing=routing,
        basis=replace(decision, doubts=doubts).basis,
        evidence=decision.evidence,
        doubts=doubts,
        weights=weights,
        obstacle=next(iter(doubts), None),
    )
    if "router_scale" in weights and routing.is_known:
        return replace(mixture, norm_eps=keys.get(_EPSILON))
    return mixture


def decide_rule(keys: Keys, layer: int, has_bias: bool) -> Decision[Routing]:
    graph, top_k = keys.graph, keys.count("expert_used_count", layer) or None
    if not top_k:
        return Decision(Routing(), doubts=(f"there is no usable {keys.path('expert_used_count')}",))
    evidence = [keys.evidence("expert_used_count")]

    def unknown(why: str) -> Decision[Routing]:
        return Decision(Routing(top_k=top_k), tuple(evidence), (f"the rule is unknown: {why}",))

    if not graph or not graph.routing:
        return unknown(f"llama.cpp's {keys.architecture} has no router" if graph else keys.why_unknown)
    if graph.scaled_router and not is_number(keys.get(_EPSILON)):
        return unknown(f"there is no usable {keys.path(_EPSILON)}")
    values: dict[str, Any] = {"top_k": top_k, "selection_bias": has_bias}
    for key, field in _FIELDS.items():
        default = getattr(graph.routing, field)
        value = _meaning(field, keys.get(key))
        is_unset = not keys.has(key) or (field == "score" and keys.get(key) == 0)
        if key not in graph.reads:
            if not is_unset and value != default:
                evidence.append(keys.ignored(key))
        elif is_unset:
            if default is None or (field == "score" and _may_be_glm_flash(keys)):
                return unknown(f"there is no {keys.path(key)}")
            text = f"no {keys.path(key)}, so {str(default).lower()} by default"
            evidence.append(Evidence("default", text, keys.path(key)))
        elif value is None:
            return unknown(f"{keys.quoted(key)} is not understood")
        else:
            values[field] = value
            evidence.append(keys.evidence(key))
    if "score" in values and keys.get("expert_gating_func") == _SOFTMAX_OF_THE_CHOSEN:
        values |= {"renormalize": True, "biases_logits": True}
    groups, kept = keys.count("expert_group_count") or 1, keys.count("expert_group_used_count")
    if groups > 1:
        if not kept:
            return unknown(f"there is no usable {keys.path('expert_group_used_count')}")
        values |= {"groups": groups, "groups_kept": kept, "group_score": "top2_sum"}
        evidence += [keys.evidence("expert_group_count"), keys.evidence("expert_group_used_count")]
    evidence.append(Evidence("catalog", f"{keys.architecture}: {graph.source}"))
    return Decision(replace(graph.routing, **values), tuple(evidence))


def _may_be_glm_flash(keys: Keys) -> bool:
    return keys.architecture in ("deepseek2", "mistral4") and keys.count("block_count") in _GLM_FLASH_DEPTHS


def _meaning(field: str, value: Any) -> Any:
    """The value as that field of `Routing` holds it, or `None` if it cannot be one."""
    if field == "score":
        return _SCORES.get(value) if type(value) is int else None
    if field == "renormalize":
        return value if type(value) is bool else None
    if not is_number(value):
        return None
    return float(value) or 1.0  # llama.cpp takes 0 for no scale
