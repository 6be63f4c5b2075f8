"""Which norm a repository's own class is, by its values on short vectors."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from ffn_inspect.detect.catalog import Norm, Setting
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import Either, Instance, Term, Value, is_term, terms_in
from ffn_inspect.detect.from_code.scalars import FUNCTIONS

Vector = tuple[float, ...]

_INPUT = (0.7, -1.9, 3.1)
_SCALES = (1.0, 1e-2, 1e-4, 1e3)  # eps shows at the small ones
_WEIGHT, _BIAS = (1.3, 0.6, -0.8), (0.2, -0.5, 0.9)
_MOST_OPERATIONS = 40


def identified_norm(machine: Machine, module: Instance) -> Norm:
    """Of the type `other` unless it is exactly a LayerNorm or an RMSNorm."""
    x = machine.term("the input of a norm")
    result = machine.tried(lambda: machine.call_with(machine.attribute(module, "forward"), x))
    terms = list(terms_in(result))
    machine.spend_on(terms)
    weight, bias = _parameter(module, "weight", "gamma", "scale"), _parameter(module, "bias", "beta")
    factors = _WEIGHT if weight else None
    shifts = _BIAS if bias else None
    inputs = [tuple(scale * value for value in _INPUT) for scale in _SCALES]
    if len(terms) <= _MOST_OPERATIONS:
        with suppress(ArithmeticError, LookupError, TypeError, ValueError):
            found = [_value(result, {id(x): each, id(weight): _WEIGHT, id(bias): _BIAS}) for each in inputs]
            for eps in _small_constants(terms):
                if _are_close(found, [_normed(each, False, factors, None, eps) for each in inputs]):
                    return Norm("rms", Setting(default=eps))
                if _are_close(found, [_normed(each, True, factors, shifts, eps) for each in inputs]):
                    return Norm("layer", Setting(default=eps))
    return Norm("other", None)


def _parameter(module: Instance, *names: str) -> Term | None:
    return next((module.names[name] for name in names if is_term(module.names.get(name), "parameter")), None)


def _small_constants(terms: list[Term]) -> Iterator[float]:
    for term in terms:
        yield from (float(arg) for arg in (*term.args, *term.named.values()) if isinstance(arg, float) and 0 < arg < 1)


def _normed(x: Vector, is_centred: bool, weight: Vector | None, bias: Vector | None, eps: float) -> Vector:
    mean = sum(x) / len(x) if is_centred else 0
    deviation = math.sqrt(sum((value - mean) ** 2 for value in x) / len(x) + eps)
    channels = zip(x, weight or _spread(1), bias or _spread(0), strict=True)
    return tuple((value - mean) / deviation * factor + shift for value, factor, shift in channels)


def _are_close(first: list[Vector], second: list[Vector]) -> bool:
    return all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(chain(*first), chain(*second), strict=True))


def _spread(value: Value) -> Vector:
    return value if isinstance(value, tuple) else (value,) * len(_INPUT)


def _value(value: Value, known: dict[int, Value]) -> Value:
    """An operation that is not known raises a `LookupError`."""
    if not isinstance(value, (Term, Either)):
        return value
    if id(value) not in known:
        if isinstance(value, Either):
            (known[id(value)],) = {_value(option, known) for option in value.options}  # all ways have to agree
        else:
            known[id(value)] = _computed(value, known)
    return known[id(value)]


def _computed(term: Term, known: dict[int, Value]) -> Vector:
    def argument(position: int, name: str, default: Value = None) -> Value:
        return _value(term.argument(position, name, default), known)

    x = _spread(argument(0, "input"))
    if term.op == "layer_norm":
        return _normed(x, True, argument(2, "weight"), argument(3, "bias"), argument(4, "eps", 1e-5))
    if term.op == "rms_norm":
        return _normed(x, False, argument(2, "weight"), None, argument(3, "eps"))
    if term.op == "mean" and argument(1, "dim") == -1 and argument(2, "keepdim") is True:
        return _spread(sum(x) / len(x))
    if term.op == "rsqrt":
        return tuple(1 / math.sqrt(value) for value in x)
    function, others = FUNCTIONS[term.op], [_spread(_value(arg, known)) for arg in term.args[1:]]
    return tuple(function(*channel, **term.named) for channel in zip(x, *others, strict=True))
