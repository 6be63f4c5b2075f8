"""The tensors of a norm that lies in an FFN's own module and feeds it, whatever they are called."""

from ffn_inspect.detect.from_code.interpreter.values import Instance, Term, Value, is_module, is_term
from ffn_inspect.detect.from_code.surroundings import NORMS, PICKS, origins
from ffn_inspect.detect.from_code.wiring import tensors_under

_DEEPEST = 2  # the norm may lie in a `Sequential`


def feeders_in(module: Instance, ups: list[Term], trace: list[Term]) -> list[str]:
    """Their names within the module. `ups` are the widening projections. A tensor with a further use is none."""
    norms = {term for up in ups for term in origins(up.args[0], PICKS) if term.op in NORMS}
    if not norms:
        return []
    feeding = {tensor for norm in norms for tensor in _tensors_of(norm)}
    feeding -= {tensor for term in trace if term not in norms for tensor in _tensors_of(term)}
    return [name for name, tensor in tensors_under(module, "", "", _DEEPEST) if tensor in feeding]


def _tensors_of(term: Term) -> list[Term]:
    operands: list[Value] = [*term.args, *term.named.values()]
    if term.op == "norm":
        operands += [member for norm in term.args if is_module(norm) for member in norm.children.values()]
    return [operand for operand in operands if is_term(operand, "parameter") and len(operand.args[0]) < 2]
