"""Projections that are a product of low-rank factors, or block-diagonal: finding them in a trace, and naming them."""

from collections import Counter
from collections.abc import Callable, Iterator
from os.path import commonprefix

from msgspec.structs import replace

from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.formula import is_bias
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, Matrix
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_module, is_term, terms_in
from ffn_inspect.detect.from_code.projection_kinds import Composition, NamedFactor
from ffn_inspect.detect.from_code.surroundings import origins
from ffn_inspect.groups import by_key

Uses = dict[Term, list[Term]]
"""The projections by each parameter."""


def with_products_joined(uses: Uses, contents: Contents, read: Callable[[list[Term]], Held | None]) -> Uses:
    """Two matrices in a row become one projection, where that makes an FFN. `read` gives the one that a down ends."""
    taken = {parameter for held in contents.ffns if not held.ffn.compositions for parameter in held.parameters}
    readers = Counter(id(_first_factor(use.args[0])[0]) for own in uses.values() for use in own)
    products = {}
    for last, own in uses.items():
        product = _product_of(own, uses, readers)
        if product and taken.isdisjoint(factor.parameter for factor in product.made_of):
            products[last] = product
    if not products:
        return uses
    original = {use: use.args for last in products for use in uses[last]}
    for use, (inner, matrix) in original.items():
        use.args = _first_factor(inner)[0].args[0], products[matrix.parameter]
    firsts = {product.made_of[0].parameter for product in products.values()}
    joined = {parameter: own for parameter, own in uses.items() if parameter not in firsts}
    in_ffns: set[Term] = set()
    for own in joined.values():
        held, is_product = read(own), bool(own[0].args[1].made_of)
        if held and (held.ffn.shape or is_product) and not (is_product and _is_adapter(own[0], joined)):
            in_ffns.update(held.parameters)
    for use, arguments in original.items():
        if arguments[1].parameter not in in_ffns:
            use.args = arguments
    return {parameter: own for parameter, own in uses.items() if parameter not in firsts & in_ffns}


def without_first_halves(uses: Uses, contents: Contents, read: Callable[[list[Term]], Held | None]) -> Uses:
    """A projection may be a module of two matrices with more between them than a product has.

    The inner matrices of two such modules chain up like an FFN, whose hidden size would be their rank.
    """
    by_module = by_key(uses, lambda parameter: contents.matrices[parameter].removesuffix(".weight").rpartition(".")[0])
    halves = set()
    for module, parameters in by_module.items():
        if module and len(parameters) == 2:
            first, last = (uses[parameter][0].args[1] for parameter in parameters)
            if first.outputs == last.inputs < min(first.inputs, last.outputs) and first.inputs > last.outputs:
                halves.add(first.parameter)
    return {parameter: own for parameter, own in uses.items() if parameter not in halves or not read(own)}


def _product_of(own: list[Term], uses: Uses, readers: Counter[int]) -> Matrix | None:
    """If each of these projections takes what one other matrix gave, and no other does.

    `readers` has how many projections take a term, by its id.
    """
    last: Matrix = own[0].args[1]
    inner, diagonal = _first_factor(own[0].args[0])
    if not is_term(inner, "project"):
        return None
    first: Matrix = inner.args[1]
    if not all(matrix.is_plain for matrix in (first, last)) or first.outputs != last.inputs:
        return None
    if last.inputs >= min(first.inputs, last.outputs) or (diagonal and diagonal.args[0] != (last.inputs,)):
        return None
    inners = [_first_factor(use.args[0]) for use in own]
    if inners != [(use, diagonal) for use in uses.get(first.parameter, ())] or any(use.named for use, _ in inners):
        return None
    if any(readers[id(use)] > 1 for use, _ in inners):
        return None
    return replace(last, inputs=first.inputs, transposed=False, made_of=(first, last), diagonal=diagonal)


def _first_factor(value: Value) -> tuple[Value, Term | None]:
    """What lies before reshapes and a vector of singular values, and that vector."""
    diagonal = None
    while is_term(value, "mul", *RESHAPES) and value.args:
        if value.op != "mul":
            value = value.args[0]
            continue
        vectors = [arg for arg in value.args if is_term(arg, "parameter")]
        if diagonal or len(vectors) != 1 or len(value.args) != 2:
            break
        diagonal, value = vectors[0], next(arg for arg in value.args if arg is not vectors[0])
    return value, diagonal


def _is_adapter(down: Term, uses: Uses) -> bool:
    """One beside the down projection takes `h` too, and so seems to end an FFN of its own."""
    sizes = by_key((own[0].args[1] for own in uses.values()), lambda matrix: (matrix.inputs, matrix.outputs))
    return any(not matrix.made_of for matrix in sizes[down.args[1].inputs, down.args[1].outputs])


def logical_name(matrix: Matrix, contents: Contents) -> str:
    """Factors that have a module to themselves are named as the one matrix of that module would be."""
    name = contents.matrices[matrix.parameter]
    if len(matrix.made_of) < 2:
        return name
    words = [contents.matrices[factor.parameter].split(".")[:-1] for factor in matrix.made_of]
    module = "".join(f"{word}." for word in commonprefix(words))  # noqa: RUF071 - of words, not letters
    is_alone = sum(other.startswith(module) for other in contents.matrices.values()) == len(matrix.made_of)
    return f"{module}weight" if is_alone else name


def name_beside(parameter: Term, matrix: Matrix, contents: Contents) -> str | None:
    """Of a parameter that lies in the module of this matrix, or in a module of that one's."""
    module, dot, _ = contents.matrices[matrix.parameter].rpartition(".")
    for key, child in matrix.holder.children.items() if matrix.holder else ():
        if child is parameter:
            return f"{module}{dot}{key}"
        for inner_key, inner in child.names.items() if is_module(child) else ():
            if inner is parameter:
                return f"{module}{dot}{key}.{inner_key}"
    return None


def composition_of(role: str, matrix: Matrix, contents: Contents, prefix: str) -> Composition | None:
    """With names from `prefix` on. `None` if one of its parameters has no such name."""
    names = [contents.matrices[factor.parameter] for factor in matrix.made_of]
    vectors = [name_beside(vector, matrix, contents) for vector in (matrix.diagonal, *matrix.biases) if vector]
    if len(matrix.biases) > 1 or not all(name and name.startswith(prefix) for name in (*names, *vectors)):
        return None
    own = [str(name).removeprefix(prefix) for name in vectors]
    factors = [
        NamedFactor(name.removeprefix(prefix), factor.transposed)
        for name, factor in zip(names, matrix.made_of, strict=True)
    ]
    if matrix.diagonal:
        factors.insert(1, NamedFactor(own[0], transposed=False))
    name = logical_name(matrix, contents).removeprefix(prefix)
    return Composition(role=role, name=name, factors=tuple(factors), bias=own[-1] if matrix.biases else None)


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
