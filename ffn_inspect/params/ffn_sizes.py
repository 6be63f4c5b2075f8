"""What follows from the sizes of an FFN: its parameters, and how they compare with a plain FFN's."""

import math
from collections.abc import Iterable

from msgspec import Struct

from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.detect.layer_ffn import LayerFfn, Role
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.grids import ceil_div


def equal_budget_width(hidden_size: int, *, gated: bool = True, multiple_of: int = 1) -> int:
    """The width at which an FFN has the 8d² weights of a plain one that is 4d wide: 8d/3 with a gate.

    It is rounded to the nearest integer, or up to a larger `multiple_of` as Llama does.
    """
    if hidden_size < 1 or multiple_of < 1:
        raise InspectError("the hidden size and the multiple must be positive")
    matrices = 3 if gated else 2
    if multiple_of == 1:
        return round(8 * hidden_size / matrices)
    return ceil_div(8 * hidden_size // matrices, multiple_of) * multiple_of


def matrix_size(ffn: Ffn) -> int | None:
    """The weights in the matrices of one layer's FFN, or of one expert. It is their mean where ranks differ."""
    if ffn.blocks:
        projections = (projection for block in ffn.blocks for projection in block.projections.values())
        total = sum(w.elements - p.shared_elements(w) for p in projections for w in p.matrices)
        return total // len(ffn.blocks) // (ffn.experts or 1)
    if not ffn.is_countable or ffn.form.gated is None or ffn.hidden_size is None or ffn.intermediate_size is None:
        return None
    return (3 if ffn.form.gated else 2) * ffn.hidden_size * ffn.intermediate_size


def entry_size(ffn: Ffn) -> int | None:
    """The parameters of all layers and experts of an entry."""
    if ffn.blocks:
        return sum(map(_stored_size, ffn.blocks))
    size = matrix_size(ffn)
    if size is None or not ffn.layers or (ffn.role == "routed_experts" and not ffn.experts):
        return None
    biases = sum((ffn.hidden_size if name == "down" else ffn.intermediate_size) or 0 for name in ffn.biases)
    if ffn.fused and "up" in ffn.biases and "gate" not in ffn.biases:
        biases += ffn.intermediate_size or 0
    return (size + biases) * (ffn.experts or 1) * len(ffn.layers)


def _stored_size(ffn: LayerFfn) -> int:
    if not ffn.experts or not ffn.down.weight.per_expert:
        return sum(weight.elements - ffn.shared_elements(weight) for weight in ffn.weights)
    size = 0
    for variants in by_key(ffn.weights, lambda weight: weight.name).values():
        # Experts of several widths have down biases of one length, which are one weight that each record refers to.
        members = min(sum(weight.count for weight in variants), ffn.experts)
        size += math.prod(variants[0].shape) * members
    return size


class Budget(Struct, frozen=True):
    """One size of FFN, or of expert, set against a plain FFN of width 4d and its 8d² weights."""

    tower: str
    role: Role
    hidden_size: int
    intermediate_size: int
    width_ratio: float
    of_plain: float  # its weights over 8d²
    of_plain_per_token: float | None  # the same for all of them that a token meets in one layer
    equal_budget_width: int


def budgets(ffns: Iterable[Ffn]) -> list[Budget]:
    found = []
    for ffn in ffns:
        hidden_size, width, size = ffn.hidden_size, ffn.intermediate_size, matrix_size(ffn)
        if not (hidden_size and width and size) or ffn.mtp:
            continue
        used = ffn.experts_per_token if ffn.role == "routed_experts" else ffn.experts or 1
        gated = bool(ffn.form.gated or ffn.fused or any(block.gate for block in ffn.blocks))
        of_plain = size / (8 * hidden_size**2)
        budget = Budget(
            tower=ffn.tower,
            role=ffn.role,
            hidden_size=hidden_size,
            intermediate_size=width,
            width_ratio=width / hidden_size,
            of_plain=of_plain,
            of_plain_per_token=used * of_plain if used else None,
            equal_budget_width=equal_budget_width(hidden_size, gated=gated),
        )
        found.append(budget)
    return list(dict.fromkeys(found))
