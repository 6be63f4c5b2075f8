"""Put one weight in the place of the tensors that the code shows to be a matrix's factors or blocks."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.from_code.found import Code, CodeFfn, Shape
from ffn_inspect.detect.from_code.projection_kinds import Composition, NamedFactor
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.weight import Factor


def composed_weights(weights: Sequence[Weight], code: Code) -> Sequence[Weight]:
    """Factors that are missing or do not fit stay as they are."""
    wanted = [(ffn.path, composition) for ffn in code.ffns.values() for composition in ffn.compositions]
    if not wanted:
        return weights
    # Experts of several ranks are several weights of one name, and which of them go together is not kept.
    by_name = {name: alike[0] for name, alike in by_key(weights, lambda w: w.name).items() if len(alike) == 1}
    composed = [whole for path, composition in wanted if (whole := _composed(path, composition, by_name))]
    replaced = {part.name for whole in composed for part in (whole, *whole.parts)}
    return [*(weight for weight in weights if weight.name not in replaced), *composed]


def _composed(path: str, composition: Composition, by_name: dict[str, Weight]) -> Weight | None:
    factors = []
    for named in composition.factors:
        weight = by_name.get(f"{path}.{named.name}")
        if weight is None or weight.has_unknown_packing or len(weight.shape) not in (1, 2, 3) or 0 in weight.shape:
            return None
        factors.append(Factor(weight, named.transposed, is_assumed=composition.is_assumed))
    first, last = factors[0], factors[-1]
    if any(one.outputs != other.inputs for one, other in pairwise(factors)):
        return None
    if (len(factors) == 1) != (len(last.weight.shape) == 3):
        return None
    factors[-1] = replace(last, bias=by_name.get(f"{path}.{composition.bias}") if composition.bias else None)
    name, shape = f"{path}.{composition.name}", (last.outputs, first.inputs)
    return Weight(name, shape, first.weight.values, factors=tuple(factors), unexplained=composition.obstacle)


def with_replaced_matrices(code: Code, neighbours: Neighbours) -> Code:
    """Compressors build the original model and then swap its matrices for factors, in ways that are seldom followed."""

    def checked(ffn: CodeFfn) -> CodeFfn:
        if not ffn.decision.doubts or not ffn.shape or ffn.compositions or any(ffn.shape.transposed):
            return ffn
        found = tuple(_replacements(ffn, ffn.shape, neighbours))
        if not found:
            return ffn
        doubt = "two stored matrices are taken to be the factors of one, and what lies between them is not seen"
        return replace(ffn, compositions=found).doubted((doubt,))

    return replace(code, ffns={down: checked(ffn) for down, ffn in code.ffns.items()})


def _replacements(ffn: CodeFfn, shape: Shape, neighbours: Neighbours) -> Iterator[Composition]:
    hidden_size, width = shape.hidden_size.value, shape.width.value
    projections = {
        "gate": (ffn.names.gate, hidden_size, width),
        "up": (ffn.names.up, hidden_size, 2 * width if shape.fused else width),
        "down": (ffn.names.down, width, hidden_size),
    }
    for role, (name, inputs, outputs) in projections.items():
        held = {w.name.removeprefix(f"{ffn.path}."): w for w in neighbours.under(f"{ffn.path}.{name}")} if name else {}
        matrices = {own: weight.shape for own, weight in held.items() if len(weight.shape) == 2}
        if len(matrices) != 2 or f"{name}.weight" in held or inputs == outputs:
            continue
        first, last = sorted(matrices, key=lambda own: inputs not in matrices[own])
        rank = min(matrices[first])
        sides = sorted(matrices[first]), sorted(matrices[last])
        if sides == ([rank, inputs], [rank, outputs]) and rank < min(inputs, outputs):
            factors = NamedFactor(first, matrices[first][0] == inputs), NamedFactor(last, matrices[last][0] == rank)
            biases = [own for own, weight in held.items() if own.endswith(".bias") and weight.shape == (outputs,)]
            bias = next(iter(biases), None)
            yield Composition(role=role, name=f"{name}.weight", factors=factors, bias=bias, is_assumed=True)
