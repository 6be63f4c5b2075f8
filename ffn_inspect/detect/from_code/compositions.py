"""Name the parameters of a projection that is a product of factors, or block-diagonal."""

from collections.abc import Iterator
from os.path import commonprefix

from msgspec.structs import replace

from ffn_inspect.detect.from_code.contents import Contents
from ffn_inspect.detect.from_code.formula import is_bias
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, Matrix
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_module, terms_in
from ffn_inspect.detect.from_code.projection_kinds import Composition, NamedFactor
from ffn_inspect.detect.from_code.surroundings import origins
from ffn_inspect.detect.from_code.wiring import tensors_under
from ffn_inspect.wording import printable


def logical_name(matrix: Matrix, contents: Contents) -> str:
    """Factors that have a module to themselves are named as the one matrix of that module would be."""
    module = own_module(matrix.made_of, contents) if len(matrix.made_of) > 1 else None
    return contents.matrices[matrix.parameter] if module is None else f"{module}weight"


def own_module(factors: tuple[Matrix, ...], contents: Contents) -> str | None:
    """What the names of these matrices begin with, and those of no others."""
    words = [contents.matrices[factor.parameter].split(".")[:-1] for factor in factors]
    module = "".join(f"{word}." for word in commonprefix(words))  # noqa: RUF071 - of words, not letters
    is_alone = sum(other.startswith(module) for other in contents.matrices.values()) == len(factors)
    return module if is_alone else None


def name_beside(parameter: Term, matrix: Matrix, contents: Contents) -> str | None:
    """Of a parameter that lies in the module of this matrix, in a module of that one's, or in one around it."""
    words = contents.matrices[matrix.parameter].split(".")[:-1]
    modules: list[tuple[list[str], Value]] = [(words, matrix.holder)]
    around: Value = contents.module
    for count in range(len(words) + 1):
        modules.append((words[:count], around))
        around = around.children.get(words[count]) if is_module(around) and count < len(words) else None
    for path, module in modules:
        tensors = tensors_under(module, "".join(f"{word}." for word in path), "", depth=1) if is_module(module) else ()
        if name := next((name for name, tensor in tensors if tensor is parameter), None):
            return name
    return None


def composition_of(role: str, matrix: Matrix, contents: Contents, prefix: str) -> Composition | None:
    """With names from `prefix` on. `None` if one of its parameters has no such name."""
    factors = []
    for factor in matrix.made_of:
        if factor.diagonal:
            factors.append(NamedFactor(name_beside(factor.diagonal, factor, contents) or "", transposed=False))
        factors.append(NamedFactor(contents.matrices[factor.parameter], factor.transposed))
    biases = [name_beside(bias, matrix, contents) or "" for bias in matrix.biases]
    names = (*(factor.name for factor in factors), *biases)
    if len(biases) > 1 or not all(name and name.startswith(prefix) for name in names):
        return None
    step = next((factor.follows for factor in matrix.made_of if factor.follows), None)
    return Composition(
        role=role,
        name=logical_name(matrix, contents).removeprefix(prefix),
        factors=tuple(replace(factor, name=factor.name.removeprefix(prefix)) for factor in factors),
        bias=biases[0].removeprefix(prefix) if biases else None,
        obstacle=step and printable(f"has {step} between its factors, so it is no product of them"),
    )


def take_in_biases(machine: Machine, uses: list[Term], trace: list[Term]) -> None:
    """No name tells which vector is the bias of a matrix that is made of others. It is the one that is added."""
    if not uses[0].args[1].made_of:
        return
    for use in uses:
        machine.spend_on(trace)
        x, matrix = use.args
        added = [*use.named.values(), *_added_to(use, trace)]
        terms = terms_in(added, stop=lambda term: term.op in ("project", "attribute"))
        use.args = x, replace(matrix, biases=tuple(term for term in terms if term.op == "parameter"))


def _added_to(use: Term, trace: list[Term]) -> Iterator[Value]:
    for term in trace:
        if term.op == "add" and any(origins(operand, RESHAPES) == [use] for operand in term.args):
            yield from (operand for operand in term.args if is_bias(operand, use.args[1]))
