"""A block-diagonal matrix: the channels are split into groups, each meets its own block, and they are joined again."""

import re

from msgspec.structs import replace

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.pairs import FIRST_SIZES
from ffn_inspect.detect.from_code.interpreter.projections import Matrix
from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, is_term

_SPLIT = re.compile(r"([\w. ]+)\( *(?P<group>\w+) +(\w+) *\) *-> *\1 *(?P=group) +\3 *")
_JOIN = re.compile(r"([\w. ]+) (\w+) +(\w+) *-> *\1 +\( *\2 +\3 *\) *")


def joined_blocks(machine: Machine, term: Term) -> Term | None:
    """One projection, if the term joins the groups that the matrices of a stack gave."""
    if term.op not in ("view", "reshape", "flatten", "einops.rearrange"):
        return None
    is_turned = _swaps_first_axes(term.args[0])
    product = term.args[0].args[0] if is_turned else term.args[0]
    if not is_term(product, "project") or product.named:
        return None
    groups, stack = product.args
    if is_turned and stack.stack_axis == 0 and _swaps_first_axes(groups):
        groups = groups.args[0]
        if not is_term(groups, "view", "reshape") or len(groups.args) != 4 or is_term(groups.args[1], FIRST_SIZES):
            return None  # with more than three axes, the second would not be that of the groups
    elif is_turned or stack.stack_axis != -2:
        return None
    inputs, outputs = stack.experts * stack.inputs, stack.experts * stack.outputs
    if not _splits(groups, stack) or not _joins(term, groups, outputs):
        return None
    x = _without_idle_padding(groups.args[0], inputs)
    if getattr(x, "width", None) not in (None, inputs):
        return None
    if machine.trace and product in machine.trace:
        machine.spend(len(machine.trace))
        machine.trace.remove(product)  # it would pass for the use of a stack of experts
    whole = replace(stack, inputs=inputs, outputs=outputs, transposed=False, experts=None, made_of=(stack,))
    return machine.term("project", x, whole, width=outputs)


def _swaps_first_axes(value: Value) -> bool:
    return is_term(value, "transpose") and value.args[1:] in ((0, 1), (1, 0))


def _sizes(reshape: Term) -> tuple[Value, ...]:
    sizes = reshape.args[1:]
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _splits(term: Value, stack: Matrix) -> bool:
    """Whether it makes of the last axis one run of neighbouring channels for each block."""
    if is_term(term, "einops.rearrange"):
        found = _matched(_SPLIT, term)
        return found is not None and term.named.get(found["group"]) == stack.experts
    if is_term(term, "unflatten") and term.argument(1, "dim") == -1:
        sizes = term.argument(2, "sizes")
    elif is_term(term, "view", "reshape"):
        sizes = _sizes(term)[-2:]
    else:
        return False
    fitting = ((stack.experts, stack.inputs), (stack.experts, -1), (-1, stack.inputs))
    return isinstance(sizes, tuple | list) and tuple(sizes) in fitting


def _joins(term: Term, split: Term, outputs: int) -> bool:
    if term.op == "einops.rearrange":
        return _matched(_JOIN, term) is not None
    if term.op == "flatten":
        return (term.argument(1, "start_dim"), term.argument(2, "end_dim", -1)) == (-2, -1)
    sizes = _sizes(term)
    if sizes[-1:] != (-1,):
        return sizes[-1:] == (outputs,)
    return is_term(sizes[0], FIRST_SIZES) or (is_term(split, "view", "reshape") and sizes[:-1] == _sizes(split)[:-2])


def _matched(expected: re.Pattern[str], rearrangement: Term) -> re.Match[str] | None:
    pattern = rearrangement.argument(1, "pattern")
    return expected.fullmatch(pattern) if isinstance(pattern, str) and len(pattern) < 200 else None


def _without_idle_padding(x: Value, inputs: int) -> Value:
    """Code may fill its input up to a multiple of the blocks. That does nothing in an FFN whose sizes chain up."""
    match x:
        case Either(options=(Term("pad", (padded, (0, Term("sub", (width, _)))), named=named), other)):
            return other if padded is other and width == inputs and not named else x
    return x
