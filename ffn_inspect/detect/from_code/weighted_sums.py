"""Whether a mixture hands its experts their tokens, and adds up their outputs, as any routing rule has it."""

from collections.abc import Collection

from ffn_inspect.detect.from_code.interpreter.tensors import ELEMENTWISE
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term, terms_in
from ffn_inspect.detect.from_code.surroundings import BLANKS, PICKS, SUMS, constant_in, ends_a_way, origins, resting_on

_ADDS_UP = ("sum", "index_add", "scatter_add", "scatter_reduce")


def has_changed_input(inputs: set[Term]) -> bool:
    """`inputs` are what the experts and the router read."""
    return any(term.op in (*ELEMENTWISE, "normalize") and term.op not in BLANKS for term in inputs)


def drops_tokens(trace: list[Term]) -> bool:
    """Whether only the first so many are kept of the tokens that chose an expert."""
    slices = (term.args for term in trace if term.op == "getitem" and isinstance(term.args[1], slice))
    cut = (tensor for tensor, part in slices if part.start is None and part.stop is not None)
    return any(term.op in ("where", "nonzero") for tensor in cut for term in origins(tensor, PICKS))


def has_changed_outputs(outputs: Value, inputs: set[Term], routed: set[Term]) -> bool:
    """Whether more is done to the experts' outputs, before they are weighted, than to gather them and add a bias."""
    projections = (term for term in terms_in(outputs, ends_a_way) if term.op == "project")
    downs = [term for term in projections if term.args[1].parameter in routed]
    for term in resting_on(downs, outputs):
        if term.op not in (*SUMS, "project", "expand_as"):
            return True
        if term.op == "add" and (_adds_an_input(term, inputs) or constant_in(term) is not None):
            return True
    return False


def residual_of_experts(trace: list[Term], inputs: set[Term], routed: set[Term]) -> Term | None:
    """The step that adds an expert's input to its output, as an adapter does."""
    for term in trace:
        if term.op == "add" and _adds_an_input(term, inputs):
            projections = (each for arg in term.args for each in origins(arg, PICKS) if each.op == "project")
            if any(each.args[1].parameter in routed for each in projections):
                return term
    return None


def _adds_an_input(addition: Term, inputs: set[Term]) -> bool:
    return any(not inputs.isdisjoint(origins(arg, PICKS)) for arg in addition.args)


def adds_an_unweighted_output(weighted: Collection[Term], result: Value, routed: set[Term]) -> bool:
    """As when a member of the list serves every token besides."""
    terms = terms_in(result, lambda term: term in weighted or ends_a_way(term))
    return any(term.op == "project" and term.args[1].parameter in routed for term in terms)


def adds_more_than_the_outputs(weighted: Collection[Term], result: Value) -> bool:
    """Whether a weighted output is added twice, or the sum does not start at zero."""
    for term in resting_on(list(weighted), result):
        if term.op not in ("add", *_ADDS_UP) or term.op == "sum" or len(term.args) < 2:
            continue
        operands = term.args[0], term.args[-1]
        if any(is_nonzero_fill(each) for operand in operands for each in origins(operand, PICKS)):
            return True
        first, second = (set(terms_in(operand, ends_a_way)) for operand in operands)
        if not (first & second).isdisjoint(weighted):
            return True
    return False


def is_nonzero_fill(term: Term) -> bool:
    if term.op in ("full_like", "new_full"):
        return bool(term.argument(1 if term.op == "full_like" else 2, "fill_value") != 0)
    return term.op in ("ones_like", "new_ones") or (term.op == "filled" and term.named.get("fill_value", 0) != 0)


def overwrites(weighted: Collection[Term], result: Value) -> bool:
    """Whether each expert's weighted output is assigned, so that it takes the place of the earlier ones."""
    after = resting_on(list(weighted), result)
    assigned = (each for term in after if term.op == "setitem" for each in origins(term.args[-1], PICKS))
    if not any(each in weighted for each in assigned):
        return False
    sums = (term for term in after if term.op == "add" and all(_rests(arg, after) for arg in term.args))
    return not any(sums) and not any(is_term(term, *_ADDS_UP) for term in after)


def _rests(value: Value, after: Collection[Term]) -> bool:
    return any(term in after for term in origins(value, ()))
