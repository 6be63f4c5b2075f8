"""Constant factors on the output of a projection, which an FFN has besides its form."""

import math
from collections import defaultdict

from msgspec import Struct

from ffn_inspect.detect.from_code.interpreter.values import Term, Value
from ffn_inspect.detect.from_code.steps import Input, Step


class Scaled(Struct, frozen=True):
    """A widening projection, and the value that the form receives from it."""

    input: Input
    value: Input | Step
    factor: float = 1.0


def factor_in(step: Term | Step) -> float | None:
    """The constant by which a step multiplies its one other operand, if that is all that it does."""
    if step.op not in ("mul", "div") or len(step.args) != 2 or step.named:
        return None
    first, second = step.args[::-1] if step.op == "mul" and _is_constant(step.args[0]) else step.args
    if _is_constant(first) or not _is_constant(second):
        return None
    return float(second if step.op == "mul" else 1 / second)


def _is_constant(value: Value) -> bool:
    return isinstance(value, int | float) and 1e-30 < abs(value) < 1e30


def with_factors(top: Value, inputs: list[Input]) -> list[Scaled]:
    """A factor counts only if nothing uses the projection without it."""
    users = _users(top)
    found = []
    for each in inputs:
        value: Input | Step = each
        factors = []
        while len(users[id(value)]) == 1 and (factor := factor_in(users[id(value)][0])):
            value = users[id(value)][0]
            factors.append(factor)
        found.append(Scaled(each, value, math.prod(factors)))
    return found


def _users(top: Value) -> dict[int, list[Step]]:
    """By the id of a value, the steps that take it."""
    users: dict[int, list[Step]] = defaultdict(list)
    waiting = [top] if isinstance(top, Step) else []
    while waiting:
        step = waiting.pop()
        for operand in (*step.args, *step.named.values()):
            if isinstance(operand, Step) and id(operand) not in users:
                waiting.append(operand)
            users[id(operand)].append(step)
    return users
