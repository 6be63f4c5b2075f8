"""What follows from the sizes of an FFN: its parameters, and how they compare with a plain FFN's."""

from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.errors import InspectError


def equal_budget_width(hidden_size: int, *, gated: bool = True, multiple_of: int = 1) -> int:
    """The width at which an FFN has the 8d² weights of a plain one that is 4d wide: 8d/3 with a gate.

    It is rounded to the nearest integer, or up to a larger `multiple_of` as Llama does.
    """
    if hidden_size < 1 or multiple_of < 1:
        raise InspectError("the hidden size and the multiple must be positive")
    width = (8 * hidden_size + 1) // 3 if gated else 4 * hidden_size
    if gated and multiple_of > 1:
        width = 8 * hidden_size // 3
    return -(-width // multiple_of) * multiple_of


def matrix_size(ffn: Ffn) -> int | None:
    """The weights in the matrices of one layer's FFN, or of one expert."""
    if ffn.blocks:
        return sum(p.weight.elements for p in ffn.blocks[0].projections.values()) // (ffn.experts or 1)
    if ffn.form.gated is None or ffn.hidden_size is None or ffn.intermediate_size is None:
        return None
    return (3 if ffn.form.gated else 2) * ffn.hidden_size * ffn.intermediate_size


def entry_size(ffn: Ffn) -> int | None:
    """The parameters of all layers and experts of an entry."""
    if ffn.blocks:
        return sum(weight.elements for block in ffn.blocks for weight in block.weights)
    size = matrix_size(ffn)
    if size is None or not ffn.layers or (ffn.role == "routed_experts" and not ffn.experts):
        return None
    biases = sum((ffn.hidden_size if name == "down" else ffn.intermediate_size) or 0 for name in ffn.biases)
    if ffn.fused and "up" in ffn.biases and "gate" not in ffn.biases:
        biases += ffn.intermediate_size or 0
    return (size + biases) * (ffn.experts or 1) * len(ffn.layers)
