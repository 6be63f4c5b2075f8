"""Steps between an FFN's projections that no form has, and what each leaves to be said of the form."""

import re

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import Matrix, is_argument
from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, terms_in
from ffn_inspect.detect.from_code.surroundings import BLANKS, SUMS

_BESIDE_THE_FORM = re.compile(r"(\w+_)?norm|conv\dd|pad|dropout|einops\.rearrange|a call of torch\.nn\.\w+Norm\w*")
_OF_TORCH = re.compile(r"[a-z][a-z0-9_]*")  # the name of another library's function has dots or spaces


def past_side_step(machine: Machine, term: Term, down: Matrix) -> Value:
    """The operand of a norm, a convolution or a mask. The activation is still the FFN's if they are left out."""
    if term.args and _BESIDE_THE_FORM.fullmatch(term.op):
        return term.args[0]
    if term.op == "mul" and len(term.args) == 2:
        for operand, factor in (term.args, term.args[::-1]):
            if _weighs_tokens(machine, factor, down):
                return operand
    return None


def _weighs_tokens(machine: Machine, factor: Value, down: Matrix) -> bool:
    """Whether it is a mask or a routing weight: it depends on the call, and on neither gate nor up."""
    if not isinstance(factor, Term | Either) or getattr(factor, "width", None) in (down.inputs, 2 * down.inputs):
        return False
    terms = list(terms_in(factor, lambda term: term.op == "project"))
    machine.spend_on(terms)
    if any(term.op == "parameter" and not term.args[0] for term in terms):  # of unknown shape, so it may be the gate
        return False
    widths = {term.args[1].outputs for term in terms if term.op == "project"}
    return widths.isdisjoint((down.inputs, 2 * down.inputs)) and (bool(widths) or any(map(is_argument, terms)))


def changes_values(term: Term) -> bool:
    """Whether it is arithmetic of torch's, or a learned constant. A kernel, in contrast, may compute any known form."""
    is_arrangement = term.op in (*SUMS, *BLANKS, "concat", "tensor_split", "narrow", "part", "t", "einsum")
    return _OF_TORCH.fullmatch(term.op) is not None and not is_arrangement and not _BESIDE_THE_FORM.fullmatch(term.op)
