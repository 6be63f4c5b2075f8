"""What a forward does to an FFN's input before the widening projections, and to the down projection's output."""

from collections.abc import Iterator

from ffn_inspect.detect.from_code.factors import factor_in
from ffn_inspect.detect.from_code.interpreter.machine import MANY
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, TRANSPOSES, is_argument
from ffn_inspect.detect.from_code.interpreter.tensors import ELEMENTWISE
from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, is_term, terms_in

MOVES = (*RESHAPES, *TRANSPOSES, "clone", "expand")
# What hands tokens to experts, and what puts their outputs together.
PICKS = (*MOVES, "getitem", "index_select", "gather", "repeat", "repeat_interleave", "split", "chunk", "unbind")
SUMS = (
    *PICKS,
    "add",
    "sum",
    "setitem",
    "index_add",
    "index_put",
    "scatter_add",
    "scatter_reduce",
    "cat",
    "stack",
    MANY,
)
BLANKS = ("attribute", "filled", "zeros_like", "empty_like", "new_zeros", "new_empty", "zeros", "empty")
NORMS = ("norm", "layer_norm", "rms_norm")  # a module's, and torch's functions
_BENDS = ELEMENTWISE - {"add", "sub", "mul", "multiply", "div", "masked_fill", "where", "tensor", *MOVES, *BLANKS}


def origins(value: Value, through: tuple[str, ...]) -> list[Term]:
    """The terms that a value is made from by these operations alone, however each open branch is taken."""
    found, seen, waiting = [], set(), [value]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Either):
            waiting += value.options
        elif is_term(value, MANY):
            waiting += value.args
        elif is_term(value, *through) and value.args:
            waiting.append(value.args[0])
        elif isinstance(value, Term):
            found.append(value)
    return found


def constant_in(term: Term) -> float | None:
    return next((arg for arg in term.args[:2] if isinstance(arg, int | float)), None)


def doubts_in_own_forward(ups: list[Term], downs: list[Term], result: Value, output_scale: float) -> Iterator[str]:
    """For a module that is only an FFN. It may have a norm, a residual and weights for its output, and nothing else."""
    inputs = [term for up in ups for term in origins(up.args[0], PICKS)]
    yield from (_before(term) for term in inputs if not is_argument(term) and term.op not in NORMS)
    after = resting_on(downs, result)
    for term in after:
        if term in downs or term.op == "norm":
            continue
        if term.op in ("mul", "div", "add") and constant_in(term) is not None:
            is_fine = constant_in(term) == (0 if term.op == "add" else 1) or (term.op != "add" and output_scale != 1)
        elif term.op == "mul":
            factors = [origins(arg, PICKS) for arg in term.args]
            is_fine = any(all(each not in after and each not in inputs for each in factor) for factor in factors)
        elif term.op == "expand_as":  # a bias may take its shape from the output
            is_fine = term.args[0] not in after
        else:
            is_fine = term.op in SUMS and "alpha" not in term.named
        if not is_fine:
            yield _after(term)


def doubts_in_any_forward(ups: list[Term], downs: list[Term], trace: list[Term]) -> Iterator[str]:
    """A layer may scale and add as it likes. A function that bends the FFN's very input or output is part of it."""
    for up in ups:
        yield from (_before(term) for term in origins(up.args[0], PICKS) if term.op in _BENDS)
    for term in trace:
        if term.op in _BENDS and term.args and any(each in downs for each in origins(term.args[0], MOVES)):
            yield _after(term)


def doubts_beside_experts(ups: list[Term], downs: list[Term], result: Value, output_scale: float) -> Iterator[str]:
    """A shared expert is taken to be added as it is, or by a gate."""
    after = resting_on(downs, result)
    # If it is built as the routed experts are, its uses include theirs, which take only some of the tokens.
    if not after or all(term.op in PICKS for up in ups for term in origins(up.args[0], MOVES)):
        yield "the forward of the mixture around it does not use it"
    scale = 1.0
    for term in after:
        constant = constant_in(term) if term.op in ("mul", "div") else None
        if constant is not None and all(each in after for each in terms_in(term, ends_a_way) if each.op == "project"):
            scale *= constant if term.op == "mul" else 1 / (constant or 1)
            last = term
    if scale not in (1, output_scale):
        yield _after(last)


def doubts_about_a_factor(downs: list[Term], trace: list[Term]) -> Iterator[str]:
    """For an FFN that is written into its layer, and whose widening projections have factors."""
    for term in trace:
        if factor_in(term) and any(each in downs for arg in term.args for each in origins(arg, MOVES)):
            yield f"{term.place} has a factor on the output, which may be the down projection's or the layer's"


def doubts_about_bias(bias: Term, uses: list[Term], trace: list[Term], result: Value) -> Iterator[str]:
    """`uses` are the projections by its matrix. A module may also return the bias, for its owner to add."""
    steps = {term.op: term for term in trace if any(each is bias for each in _operands(term))}
    if not steps and bias not in terms_in(result):
        yield f"{uses[0].place} does not add the bias that is stored"
    elif odd := next((steps[op] for op in ("mul", "div", "sub", "neg") if op in steps), None):
        yield f"{odd.place} changes a bias before it is added, which no form has"
    elif "project" in steps and "add" in steps:
        yield f"{steps['add'].place} adds a bias a second time, which no form has"


def _operands(term: Term) -> Iterator[Value]:
    for operand in (*term.args, *term.named.values()):
        yield from operand if isinstance(operand, list | tuple) else (operand,)


def ends_a_way(term: Term) -> bool:
    """A projection begins anew, and a blank takes only its shape from what it is made of."""
    is_data = term.op == "attribute" and term.args[1] in ("data", "values", "indices")
    return term.op in ("project", *BLANKS) and not is_data


def resting_on(downs: list[Term], result: Value) -> dict[Term, None]:
    """The terms on the ways from the down projections to the result, in their order."""
    found: dict[Term, None] = {}
    known: dict[int, bool] = {}

    def rests(value: Value) -> bool:
        if id(value) not in known:
            known[id(value)] = False
            parts: Value = value if isinstance(value, tuple | list) else ()
            if isinstance(value, Either):
                parts = value.options
            elif isinstance(value, Term) and not ends_a_way(value):
                parts = (*value.args, *value.named.values())
            resting = [part for part in parts if rests(part)]
            known[id(value)] = bool(resting) or any(value is down for down in downs)
            if known[id(value)] and isinstance(value, Term):
                found[value] = None
        return known[id(value)]

    rests(result)
    return found


def _before(term: Term) -> str:
    return f"{term.place} has {term.op[:80]} before the widening projection, which no form has"


def _after(term: Term) -> str:
    return f"{term.place} has {term.op[:80]} after the down projection, which no form has"
