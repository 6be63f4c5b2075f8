"""Evaluate a term on a small tensor of two rows, to tell by its values what it does along the last axis."""

import math
from collections.abc import Callable

from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, is_term
from ffn_inspect.detect.from_code.scalars import FUNCTIONS

Grid = tuple[float, ...]
"""Row after row. A vector or the result of a reduction is spread over all of it."""

WIDTH = 4
# Each row has values on both sides that are far above its mean magnitude, and the rows differ in size.
SAMPLE: Grid = (0.13, -2.9, 3.1, 0.47, -1.73, 0.21, 1.57, -0.09)
UNCOMPUTABLE = (ArithmeticError, LookupError, TypeError, ValueError)

_REDUCTIONS: dict[str, Callable[[Grid], float]] = {"mean": lambda row: sum(row) / len(row), "max": max, "amax": max}
_OF_ONE_NUMBER: dict[str, Callable[..., float]] = {
    **FUNCTIONS,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "round": lambda x: round(x),
}


def sample(scale: float) -> Grid:
    return tuple(scale * value for value in SAMPLE)


def spread(value: Value) -> Grid:
    return value if isinstance(value, tuple) else (value,) * len(SAMPLE)


def reduced(x: Grid, reduction: str, by_row: bool) -> Grid:
    size = WIDTH if by_row else len(x)
    results = (_REDUCTIONS[reduction](x[start : start + size]) for start in range(0, len(x), size))
    return tuple(result for result in results for _ in range(size))


def normed(x: Grid, is_centred: bool, weight: Grid | None, bias: Grid | None, eps: float) -> Grid:
    if is_centred:
        x = tuple(value - mean for value, mean in zip(x, reduced(x, "mean", by_row=True), strict=True))
    variances = reduced(tuple(value**2 for value in x), "mean", by_row=True)
    channels = zip(x, variances, weight or spread(1), bias or spread(0), strict=True)
    return tuple(value / math.sqrt(variance + eps) * factor + shift for value, variance, factor, shift in channels)


def are_close(first: Grid, second: Grid) -> bool:
    allowed = 1e-9 * max(map(abs, second))
    return all(abs(one - other) <= allowed for one, other in zip(first, second, strict=True))


def value_of(value: Value, known: dict[int, Value]) -> Value:
    """`known` has grids by the ids of terms. An operation that is not known raises a `LookupError`."""
    if not isinstance(value, (Term, Either)):
        return value
    if id(value) not in known:
        if isinstance(value, Either):
            (known[id(value)],) = {value_of(option, known) for option in value.options}  # all ways have to agree
        else:
            known[id(value)] = _computed(value, known)
    return known[id(value)]


def _computed(term: Term, known: dict[int, Value]) -> Grid:
    def argument(position: int, name: str, default: Value = None) -> Value:
        return value_of(term.argument(position, name, default), known)

    if term.op in ("attribute", "getitem") and is_term(term.args[0], "max") and term.args[1] in ("values", 0):
        return _reduction(term.args[0], known)
    if term.op in _REDUCTIONS and (term.op != "max" or term.argument(1, "dim") is None):
        return _reduction(term, known)
    if term.op == "layer_norm":
        return normed(argument(0, "input"), True, argument(2, "weight"), argument(3, "bias"), argument(4, "eps", 1e-5))
    if term.op == "rms_norm":
        return normed(argument(0, "input"), False, argument(2, "weight"), None, argument(3, "eps"))
    function, operands = _OF_ONE_NUMBER[term.op], [spread(value_of(arg, known)) for arg in term.args]
    return tuple(function(*numbers, **term.named) for numbers in zip(*operands, strict=True))


def _reduction(term: Term, known: dict[int, Value]) -> Grid:
    axis = term.argument(1, "dim")
    if axis is not None and (axis != -1 or term.argument(2, "keepdim") is not True):
        raise LookupError(axis)
    return reduced(spread(value_of(term.args[0], known)), term.op, by_row=axis is not None)
