"""The projections that a forward made, each with the steps and factors that are a part of it."""

from ffn_inspect.detect.from_code.compositions import take_in_biases
from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.describe import ffn_ending_in
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import Term, Value
from ffn_inspect.detect.from_code.preparations import pass_over_unknown_preparations, take_in_preparations
from ffn_inspect.detect.from_code.products import Uses, with_products_joined, without_first_halves
from ffn_inspect.groups import by_key


def projection_uses(machine: Machine, contents: Contents, trace: list[Term], result: Value) -> Uses:
    """Those by the matrices in `contents`. The terms of the trace are changed in place."""

    def read(own: list[Term]) -> Held | None:
        return ffn_ending_in(machine, own, contents, result)

    projections = (term for term in trace if term.op == "project" and term.args[1].parameter in contents.matrices)
    uses = by_key(projections, lambda term: term.args[1].parameter)
    for own in uses.values():
        take_in_preparations(machine, own, contents)
    pass_over_unknown_preparations(machine, (use for own in uses.values() for use in own))
    uses = with_products_joined(machine, uses, contents, read, result)
    for own in uses.values():
        take_in_biases(machine, own, trace)
    return without_first_halves(uses, contents, read)
