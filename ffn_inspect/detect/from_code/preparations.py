"""What a projection's own module does before it multiplies: it may norm and round its input, and round its weights."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product
from operator import mul, truediv
from typing import Literal

from msgspec.structs import replace

from ffn_inspect.detect.from_code.compositions import name_beside
from ffn_inspect.detect.from_code.contents import Contents
from ffn_inspect.detect.from_code.grids import UNCOMPUTABLE, Grid, are_close, reduced, sample, value_of
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import Matrix
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term, terms_in
from ffn_inspect.detect.from_code.norms import norm_between, small_constants
from ffn_inspect.detect.from_code.projection_kinds import InputNorm, Preparation
from ffn_inspect.forms.rounding import Rounding
from ffn_inspect.groups import by_key

_SCALES = (1.0, -0.37, 1e-3, 1e-6, 1e-9, 1e-13, 1e3, -1e6)  # the guard against a size of zero shows at the small ones
_MOST_OPERATIONS = 60
_MOST_CONSTANTS = 8
_CLAMPS = ("clamp", "clip")


def take_in_preparations(machine: Machine, uses: list[Term], contents: Contents) -> None:
    """Make those steps a part of the projections by one matrix, if they are known and the same for all."""
    matrix: Matrix = uses[0].args[1]
    is_changed = matrix.entry is not None or matrix.altered is not None
    if not is_changed or matrix.holder is None or matrix.experts or matrix.is_convolution or matrix.made_of:
        return
    if sum(member in contents.matrices for member in matrix.holder.names.values() if isinstance(member, Term)) > 1:
        return  # the module is more than a projection
    preparation, *others = (_preparation(machine, use, contents) for use in uses)
    if preparation is None or any(other != preparation for other in others):
        return
    for use in uses:
        x, own = use.args
        use.args = own.entry or x, replace(own, altered=None, entry=None, preparation=preparation)


def pass_over_unknown_preparations(machine: Machine, uses: Iterable[Term]) -> None:
    """Projections that alter their weights may treat their inputs in an unknown way too. The alteration leaves a doubt.

    Steps that projections of several widths all take are no activation, so the form is read without them.
    """

    def steps_of(use: Term) -> tuple[object, ...]:
        x, matrix = use.args
        terms = [term for term in terms_in(x, stop=lambda term: term is matrix.entry) if term is not matrix.entry]
        machine.spend_on(terms)
        # A size leaves such terms only where it is not known.
        return tuple((term.op, term.place) for term in terms if term.op not in ("attribute", "getitem"))

    unknown = (use for use in uses if use.args[1].altered and isinstance(use.args[1].entry, Term))
    for alike in by_key(unknown, steps_of).values():
        if len({use.args[1].inputs for use in alike}) > 1:
            for use in alike:
                matrix = use.args[1]
                use.args = matrix.entry, replace(matrix, entry=None)


def _preparation(machine: Machine, use: Term, contents: Contents) -> Preparation | None:
    x, matrix = use.args
    of_weights = _rounding_between(machine, matrix.parameter, matrix.altered) if matrix.altered else None
    if matrix.altered and not of_weights:
        return None
    if matrix.entry is None:
        return Preparation(of_weights=of_weights)
    for unrounded, of_inputs in _before_rounding(machine, matrix.entry, x):
        if unrounded is matrix.entry:
            return Preparation(None, of_inputs, of_weights)
        if norm := _named_norm(machine, unrounded, matrix, contents):
            return Preparation(norm, of_inputs, of_weights)
    return None


def _named_norm(machine: Machine, result: Value, matrix: Matrix, contents: Contents) -> InputNorm | None:
    norm = norm_between(machine, matrix.entry, result)
    if norm is None:
        return None
    weight, bias = (name_beside(each, matrix, contents) if each else None for each in (norm.weight, norm.bias))
    if (norm.weight and not weight) or (norm.bias and not bias):
        return None
    return InputNorm("layer" if norm.is_centred else "rms", norm.eps, weight, bias)


def _before_rounding(machine: Machine, entry: Value, result: Value) -> Iterator[tuple[Value, Rounding | None]]:
    """Each value of which the result is a rounding. One over all tokens would make them depend on one another."""
    terms = list(terms_in(result, stop=lambda term: term is entry))
    if not any(term.op == "round" for term in terms):
        yield result, None
    elif len(terms) <= _MOST_OPERATIONS:
        for x in dict.fromkeys([entry, *terms]):
            if (rounding := _rounding_between(machine, x, result)) and rounding.by_row:
                yield x, rounding


def _rounding_between(machine: Machine, x: Value, result: Value) -> Rounding | None:
    terms = [term for term in terms_in(result, stop=lambda term: term is x) if term is not x]
    machine.spend_on(terms)
    rounds = [term for term in terms if term.op == "round"]
    if len(rounds) != 1:
        return None
    after = [term for term in terms if term.op in _CLAMPS and term.args[0] is rounds[0]]
    clamp = after[0] if after else rounds[0].args[0]
    if not is_term(clamp, *_CLAMPS):
        return None
    # Rounding hides a small change to what is rounded, so that is compared too.
    steps = rounds[0].args[0] if after else clamp.args[0]
    samples = list(map(sample, _SCALES))
    with suppress(*UNCOMPUTABLE):
        found = [value_of(term, {id(x): each}) for each in samples for term in (steps, result)]
        for rounding in _candidates(terms, clamp):
            machine.spend(len(samples))
            expected = (grid for each in samples for grid in _steps_and_result(each, rounding))
            if all(map(are_close, found, expected)):
                return rounding
    return None


def _candidates(terms: list[Term], clamp: Term) -> Iterator[Rounding]:
    """The bounds are read from the clamp, as no short sample reaches all that they could be.

    For the same reason no other large constant may occur, as it could be a further bound.
    """
    low, high = float(clamp.argument(1, "min")), float(clamp.argument(2, "max"))
    operands = (operand for term in terms for operand in (*term.args, *term.named.values()))
    large = {float(each) for each in operands if isinstance(each, int | float) and abs(each) > 1}
    tops = [1.0, *sorted(each for each in large if each > 0)]
    small = small_constants(terms)
    if not (low.is_integer() and high.is_integer()) or len(tops) + len(small) > _MOST_CONSTANTS:
        return
    guards = [(0.0, 0.0), *((each, 0.0) for each in small), *((0.0, each) for each in small)]
    for is_max, by_row, top, (floor, eps) in product((True, False), (True, False), tops, guards):
        if large <= {low, high, top}:
            size: Literal["max", "mean"] = "max" if is_max else "mean"
            yield Rounding(size=size, by_row=by_row, top=top, low=low, high=high, floor=floor, eps=eps)


def _steps_and_result(x: Grid, rounding: Rounding) -> tuple[Grid, Grid]:
    sizes = reduced(tuple(map(abs, x)), rounding.size, rounding.by_row)
    scales = [rounding.top / (max(size, rounding.floor) + rounding.eps) for size in sizes]
    steps = tuple(map(mul, x, scales))
    whole = (min(max(round(step), rounding.low), rounding.high) for step in steps)
    return steps, tuple(map(truediv, whole, scales))
