"""The form that llama.cpp gives an FFN, after `build_ffn` and `build_moe_ffn` in its `llama-graph.cpp`."""

from collections.abc import Collection
from typing import Any

from ffn_inspect.detect.config import is_number
from ffn_inspect.detect.evidence import Decision, Evidence
from ffn_inspect.detect.from_gguf.keys import Keys
from ffn_inspect.detect.from_gguf.tensors import Block
from ffn_inspect.detect.layer_ffn import Role
from ffn_inspect.forms import Form

_SMALLEST_LIMIT = 1e-6  # llama.cpp takes anything less for no limit


def decide_form(keys: Keys, block: Block, layer: int) -> Decision[Form]:
    graph, unknown = keys.graph, Form(block.is_gated, None)
    if not graph:
        return Decision(unknown, doubts=(f"the activation is unknown: {keys.why_unknown}",))
    if departure := departure_of(keys, block.role, block.projections, block.is_fused):
        return Decision(unknown, doubts=(departure,))
    constants: dict[str, Any] = dict(graph.constants)
    activation = graph.activation
    if block.is_gated and graph.activation_with_gate:
        activation = graph.activation_with_gate
    evidence = [Evidence("catalog", f"llama.cpp hard-codes {activation} for {keys.architecture}")]
    if keys.has("hidden_activation"):
        evidence.append(keys.ignored("hidden_activation"))
    key = "swiglu_clamp_exp" if block.role == "routed_experts" else "swiglu_clamp_shexp"  # also for dense layers
    # The clamp is in the branch for a gate that is a tensor of its own.
    if graph.clamp and "limit" not in constants and not block.is_fused:
        limit = keys.get(key, layer) if keys.has(key) else 0
        if not is_number(limit):
            return Decision(unknown, doubts=(f"the limit is unknown: {keys.quoted(key)}",))
        if limit > _SMALLEST_LIMIT:
            constants["limit"] = float(limit)
        absent = Evidence("default", f"no {keys.path(key)}, so no clamp", keys.path(key))
        evidence.append(keys.evidence(key) if keys.has(key) else absent)
    elif keys.has(key):
        evidence.append(keys.ignored(key))
    if "limit" in constants:
        constants["clamp"] = graph.clamp
    evidence.append(Evidence("catalog", f"{keys.architecture}: {graph.source}"))
    return Decision(Form(block.is_gated, activation, **constants), tuple(evidence))


def departure_of(keys: Keys, role: Role, matrices: Collection[str], is_fused: bool) -> str | None:
    """How the tensors differ from all that the architecture's graph takes."""
    graph = keys.graph
    if not graph:
        return None
    has_role = {"dense": graph.dense, "routed_experts": graph.routing is not None, "shared_experts": graph.shared}
    if not has_role[role]:
        noun = "dense FFN" if role == "dense" else role.replace("_", " ")
        return f"llama.cpp's {keys.architecture} runs no {noun}"
    gate = "separate" if "gate" in matrices else "none"
    if is_fused:
        gate = "fused"
    expected = {graph.gate}
    if role == "routed_experts" and graph.gate != "none":
        expected = {"separate", "fused"} if graph.fused_experts else {"separate"}
    if gate in expected or (gate == "separate" and graph.activation_with_gate):
        return None
    words = {"separate": "a separate gate", "fused": "a fused gate", "none": "no gate"}
    return f"the tensors have {words[gate]}, but llama.cpp's {keys.architecture} has {words[max(expected)]}"
