"""Which norm a repository's own code computes, by its values on short vectors."""

from collections.abc import Iterable
from contextlib import suppress

from msgspec import Struct

from ffn_inspect.detect.catalog import Norm, Setting
from ffn_inspect.detect.from_code.grids import UNCOMPUTABLE, are_close, normed, sample, value_of
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import Instance, Term, Value, is_term, terms_in

_SCALES = (1.0, 1e-2, 1e-4, 1e3)  # eps shows at the small ones
_WEIGHT, _BIAS = (1.3, 0.6, -0.8, 2.1) * 2, (0.2, -0.5, 0.9, 0.4) * 2
_MOST_OPERATIONS = 40


class FoundNorm(Struct, frozen=True):
    is_centred: bool
    eps: float
    weight: Term | None
    bias: Term | None


def identified_norm(machine: Machine, module: Instance) -> Norm:
    """Of the type `other` unless it is exactly a LayerNorm or an RMSNorm, whose parameters have the usual names."""
    norm = _of_module(machine, module)
    weights = (None, *(module.names.get(name) for name in ("weight", "gamma", "scale")))
    if norm is None or norm.weight not in weights or norm.bias not in (None, *map(module.names.get, ("bias", "beta"))):
        return Norm("other", None)
    return Norm("layer" if norm.is_centred else "rms", Setting(default=norm.eps))


def norm_between(machine: Machine, x: Value, result: Value) -> FoundNorm | None:
    """If the result is exactly a LayerNorm or an RMSNorm of `x`, by a module or spelled out."""
    if is_term(result, "norm") and len(result.args) == 4 and result.args[0] is x:
        return _of_module(machine, result.args[3])
    terms = list(terms_in(result, stop=lambda term: term is x))
    machine.spend_on(terms)
    parameters = [term for term in terms if term.op == "parameter"]
    if len(terms) > _MOST_OPERATIONS or len(parameters) > 2:
        return None
    first, second, *_ = *parameters, None, None
    inputs = list(map(sample, _SCALES))
    for weight, bias in dict.fromkeys([(first, second), (second, first)]):
        factors, shifts = _WEIGHT if weight else None, _BIAS if bias else None
        with suppress(*UNCOMPUTABLE):
            found = [value_of(result, {id(x): each, id(weight): _WEIGHT, id(bias): _BIAS}) for each in inputs]
            for eps in small_constants(terms):
                for is_centred in (True,) if bias else (False, True):
                    expected = (normed(each, is_centred, factors, shifts, eps) for each in inputs)
                    if all(map(are_close, found, expected)):
                        return FoundNorm(is_centred, eps, weight, bias)
    return None


def _of_module(machine: Machine, module: Instance) -> FoundNorm | None:
    x = machine.term("the input of a norm")
    return norm_between(machine, x, machine.tried(lambda: machine.call_with(machine.attribute(module, "forward"), x)))


def small_constants(terms: Iterable[Term]) -> list[float]:
    operands = (operand for term in terms for operand in (*term.args, *term.named.values()))
    return list(dict.fromkeys(float(each) for each in operands if isinstance(each, float) and 0 < each < 1))
