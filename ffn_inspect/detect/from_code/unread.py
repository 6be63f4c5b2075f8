"""What can still be said of matrices that chain up, where the way between them is not followed."""

from ffn_inspect.detect.from_code.contents import Contents
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, Matrix, is_argument
from ffn_inspect.detect.from_code.interpreter.values import Term, terms_in
from ffn_inspect.detect.from_code.scalars import FUNCTIONS
from ffn_inspect.detect.from_code.surroundings import ends_a_way


def is_part_of_a_projection(down: Matrix, ups: list[Matrix], feeding: list[Matrix], contents: Contents) -> bool:
    """Corrections to a larger matrix, whether low-rank or experts, chain up with those to the next projection."""
    is_listed = "*" in contents.matrices[down.parameter]
    others = [m for m in feeding if m.outputs == down.inputs and m.parameter in contents.matrices]
    is_small = any(other.inputs > ups[0].inputs for other in others)
    return is_small or (is_listed and any("*" not in contents.matrices[other.parameter] for other in others))


def is_channelwise(upstream: list[Term]) -> bool:
    """Whether each channel goes its own way from the projections, as in no attention or mixer."""
    return all(term.op in FUNCTIONS or term.op in ("project", "part", *RESHAPES) for term in upstream)


def odd_structure(down: Matrix, feeding: list[Matrix], upstream: list[Term], contents: Contents) -> str | None:
    """Why no key of the config can name its form."""
    if down.experts or "*" in contents.matrices[down.parameter]:
        return None
    if any("*" in contents.matrices.get(matrix.parameter, "") for matrix in feeding):
        return "its projections are mixtures of experts themselves"
    if any(_mixes_by_weights(term, down) for term in upstream):
        return "routing weights mix its channels, as when experts are made of shared parts"
    # The second factor of a low-rank adapter only corrects a projection.
    outputs = {matrix.parameter: matrix.outputs for matrix in feeding if matrix.inputs >= down.outputs}
    if sum(outputs.values()) > 2 * down.inputs and is_channelwise(upstream):
        return "it combines more than two projections"
    return None


def _mixes_by_weights(term: Term, down: Matrix) -> bool:
    """Whether it sums over an axis, with an operand that comes from a router or from the module's caller."""
    if term.op != "einsum" or not isinstance(term.args[0], str):
        return False
    operands, _, result = term.args[0].partition("->")
    sums = any(axis.isalpha() and axis not in result for axis in operands)
    sources = list(terms_in(term, ends_a_way))
    widths = {source.args[1].outputs for source in sources if source.op == "project"}
    return sums and (any(map(is_argument, sources)) or not widths <= {down.inputs, 2 * down.inputs})
