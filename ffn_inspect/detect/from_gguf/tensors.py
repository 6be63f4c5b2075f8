"""The FFNs among a GGUF file's tensors. llama.cpp gives their matrices the same names in every architecture."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.detect.layer_ffn import Role

ENDINGS: dict[Role, str] = {"dense": "", "routed_experts": "_exps", "shared_experts": "_shexp"}
_IN_A_LAYER = re.compile(r"((?:\w+\.)?blk)\.(0|[1-9][0-9]{0,5})\.((?:ffn[_.]|exp_probs).*)", re.DOTALL)

Parts = dict[str, Weight]
"""A layer's tensors that are named for its FFNs, by what follows the layer number."""


class Block(Struct, frozen=True):
    role: Role
    projections: dict[str, Projection]
    is_fused: bool
    experts: int | None

    @property
    def is_gated(self) -> bool:
        return self.is_fused or "gate" in self.projections

    @property
    def shapes_text(self) -> str:
        texts = {role: f"{p.weight.name.split('.')[-2]} {list(p.weight.shape)}" for role, p in self.projections.items()}
        if self.is_fused:
            return f"gated: {texts['up']} is twice as wide as {texts['down']}"
        return f"{'gated:' if self.is_gated else 'no gate: only'} {', '.join(texts.values())}"


def parts_by_layer(weights: Iterable[Weight]) -> dict[tuple[str, int], Parts]:
    layers: dict[tuple[str, int], Parts] = defaultdict(dict)
    for weight in weights:
        if found := _IN_A_LAYER.fullmatch(weight.name):
            layers[found[1], int(found[2])][found[3]] = weight
    return layers


def block_of(parts: Parts, role: Role, with_biases: bool) -> Block | None:
    """`None` unless the matrices of this role are there, and chain up."""
    names = {matrix: f"ffn_{matrix}{ENDINGS[role]}" for matrix in ("gate", "up", "down")}
    if role == "routed_experts" and "ffn_gate_up_exps.weight" in parts:
        names["up"] = "ffn_gate_up_exps"
    matrices = {matrix: parts[f"{name}.weight"] for matrix, name in names.items() if f"{name}.weight" in parts}
    if "up" not in matrices or "down" not in matrices:
        return None
    down = matrices["down"].shape
    if len(down) != (3 if role == "routed_experts" else 2) or not all(down):
        return None
    *stack, hidden_size, width = down
    is_fused = "gate" not in matrices and matrices["up"].shape == (*stack, 2 * width, hidden_size)
    widening = [weight for matrix, weight in matrices.items() if matrix != "down"]
    if not is_fused and any(weight.shape != (*stack, width, hidden_size) for weight in widening):
        return None
    projections = {}
    for matrix, weight in matrices.items():
        bias = parts.get(f"{names[matrix]}.bias") if with_biases else None
        projections[matrix] = Projection(weight, bias, inputs=weight.shape[-1], outputs=weight.shape[-2])
    return Block(role, projections, is_fused, experts=stack[0] if stack else None)
