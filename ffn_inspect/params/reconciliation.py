"""Why the total differs from the sum of the stored elements, which is the number that the Hub shows."""

import math
from collections.abc import Iterable, Iterator, Mapping

from ffn_inspect.checkpoint import Stored, Weight
from ffn_inspect.params.parameter_kinds import ParameterKind
from ffn_inspect.params.parts import Placed
from ffn_inspect.params.report import Step
from ffn_inspect.wording import counted

_LEFT_OUT: dict[ParameterKind, str] = {
    "buffer": "buffers",
    "tied": "copies of tied weights",
    "unused": "weights that are not loaded",
    "mtp": "multi-token prediction",
}


def bytes_of(weight: Weight) -> int:
    """With its scales and other companions."""
    return _bytes((weight.values, *weight.companions))


def reconciliation(by_kind: Mapping[ParameterKind, list[Placed]], computed: dict[str, int]) -> Iterator[Step]:
    """Counts add up to the total, and bytes to those of the counted weights' values."""
    overhead = [placed.weight.values for placed in by_kind.get("bookkeeping", ())]
    weights = [placed for kind, group in by_kind.items() if kind != "bookkeeping" for placed in group]
    overhead += [companion for placed in weights for companion in placed.weight.companions]
    values = [placed.weight.values for placed in weights]
    stored = values + overhead
    tensors = counted(sum(tensor.count for tensor in stored), "tensor")
    yield Step("stored", f"stored in {tensors}", _elements(stored), _bytes(stored))
    if overhead:
        yield Step("scales", "scales and other quantization data", -_elements(overhead), -_bytes(overhead))
    if gain := sum(placed.size for placed in weights) - _elements(values):
        yield Step("unpacked", "packed weights, unpacked", gain, 0)
    for kind, text in _LEFT_OUT.items():
        if group := by_kind.get(kind):
            size, nbytes = sum(p.size for p in group), _bytes(p.weight.values for p in group)
            names = () if kind == "mtp" else tuple(dict.fromkeys(placed.pattern for placed in group))
            yield Step(kind, text, -size, -nbytes, names)
    if computed:
        yield Step("unstored", "computed on loading", sum(computed.values()), 0, tuple(computed))


def _elements(tensors: Iterable[Stored]) -> int:
    return sum(math.prod(tensor.shape) * tensor.count for tensor in tensors)


def _bytes(tensors: Iterable[Stored]) -> int:
    return sum(tensor.nbytes * tensor.count for tensor in tensors)
