"""Find the matrices in a row that are the factors of one projection."""

from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ffn_inspect.detect.from_code.compositions import name_beside, own_module
from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES, Matrix, is_argument
from ffn_inspect.detect.from_code.interpreter.values import Term, Value, is_term, terms_in
from ffn_inspect.detect.from_code.surroundings import BLANKS, ends_a_way
from ffn_inspect.groups import by_key

Uses = dict[Term, list[Term]]
"""The projections by each parameter."""
Read = Callable[[list[Term]], Held | None]
"""It gives the FFN that the projections by one down matrix end."""

_MOST_FACTORS = 8


def with_products_joined(machine: Machine, uses: Uses, contents: Contents, read: Read, result: Value) -> Uses:
    """Matrices in a row become one projection, where that makes an FFN. `result` is the forward's."""
    chains = _Chains(machine, uses, contents, result)
    products = {product.parameter: product for product in chains.products()}
    if not products:
        return uses
    original = {use: use.args for last in products for use in uses[last]}
    inputs = {use: chains.first_use(use, products[matrix.parameter]).args[0] for use, (_, matrix) in original.items()}
    for use, x in inputs.items():
        use.args = x, products[use.args[1].parameter]
    firsts = {factor.parameter for product in products.values() for factor in product.made_of[:-1]}
    joined = {parameter: own for parameter, own in uses.items() if parameter not in firsts}
    in_ffns: set[Term] = set()
    for own in joined.values():
        held, is_product = read(own), bool(own[0].args[1].made_of)
        if not held or not (held.ffn.shape or is_product) or (is_product and _is_adapter(own[0], joined)):
            continue
        if _are_factors([products.get(each) for each in held.parameters if each in joined], contents):
            in_ffns.update(held.parameters)
    for use, arguments in original.items():
        if arguments[1].parameter not in in_ffns:
            use.args = arguments
    return {parameter: own for parameter, own in uses.items() if parameter not in firsts & in_ffns}


def without_first_halves(uses: Uses, contents: Contents, read: Read) -> Uses:
    """A projection may be a module of two convolutions or stacks, which are not joined.

    The inner matrices of two such modules chain up like an FFN, whose hidden size would be their rank.
    """
    by_module = by_key(uses, lambda parameter: _module_of(parameter, contents))
    halves = set()
    for module, parameters in by_module.items():
        if module and len(parameters) == 2:
            first, last = (uses[parameter][0].args[1] for parameter in parameters)
            if first.outputs == last.inputs and _is_low_rank((first, last)) and first.inputs > last.outputs:
                halves.add(first.parameter)
    return {parameter: own for parameter, own in uses.items() if parameter not in halves or not read(own)}


class _Chains:
    """Two matrices are linked if each projection by the second takes what the first gave, and no other does."""

    def __init__(self, machine: Machine, uses: Uses, contents: Contents, result: Value) -> None:
        self._machine, self._uses, self._contents, self._result = machine, uses, contents, result
        taken = {parameter for held in contents.ffns if not held.ffn.compositions for parameter in held.parameters}
        self._free = {each: own[0].args[1] for each, own in uses.items() if each not in taken and _may_be_a_factor(own)}
        widths = {matrix.outputs for matrix in self._free.values()}
        self._ways: dict[Term, list[Term]] = {}  # by a projection, the terms since those before it, and with them
        for use in (use for own in uses.values() for use in own if use.args[1].inputs in widths):
            self._ways[use] = list(terms_in(use.args[0], ends_a_way))
            machine.spend_on(self._ways[use])
        self._readers = Counter(inner for use in self._ways for inner in self._sources(use))

    def products(self) -> Iterator[Matrix]:
        links = {parameter: link for parameter in self._free if (link := self._link(parameter))}
        firsts = {first.parameter for first, _ in links.values()}
        for parameter in (each for each in links if each not in firsts):
            factors: list[Matrix] = []
            while parameter in links and len(factors) + 1 < _MOST_FACTORS:
                first, last = links[parameter]
                factors.insert(0, last)
                parameter = first.parameter
            whole = replace(factors[-1], inputs=first.inputs, transposed=False, made_of=(first, *factors))
            yield replace(whole, altered=None, preparation=None, diagonal=None, follows=None)

    def first_use(self, use: Term, product: Matrix) -> Term:
        """The projection by the first factor that leads to this one by the last."""
        for _ in product.made_of[1:]:
            (use,) = self._sources(use)
        return use

    def _sources(self, use: Term) -> list[Term]:
        return [term for term in self._ways.get(use, ()) if term.op == "project" or is_argument(term)]

    def _link(self, parameter: Term) -> tuple[Matrix, Matrix] | None:
        """The matrix before this one, and this one with what lies between them."""
        own, last = self._uses[parameter], self._free[parameter]
        inners = [source for use in own for source in self._sources(use)]
        if len(inners) != len(own) or not is_term(inners[0], "project"):
            return None
        first = self._free.get(inners[0].args[1].parameter)
        if first is None or first.outputs != last.inputs or inners != self._uses[first.parameter]:
            return None
        if any(self._readers[inner] > 1 for inner in inners):
            return None
        ways = [self._between(inner, use) for inner, use in zip(inners, own, strict=True)]
        diagonal, step = ways[0]
        if any(other is not diagonal or bool(odd) != bool(step) for other, odd in ways):
            return None
        if step and not self._are_one_projection(first, last):
            return None
        return None if self._is_bypassed(own, inners) else (first, replace(last, diagonal=diagonal, follows=step))

    def _is_bypassed(self, own: list[Term], inners: list[Term]) -> bool:
        """Whether what the first matrix gives reaches the result by another way too, as a residual does."""
        around = list(terms_in(self._result, stop=lambda term: term in own or term.op in (*BLANKS, "size")))
        self._machine.spend_on(around)
        return not set(inners).isdisjoint(around)

    def _between(self, inner: Term, use: Term) -> tuple[Term | None, str | None]:
        """A vector of singular values, or else the step that keeps the two from being a product."""
        first, last = inner.args[1], use.args[1]
        before, diagonal = _before_singular_values(use.args[0])
        if before is not inner:
            step = before if isinstance(before, Term) else self._ways[use][0]
            return None, f"{step.op[:80]} at {step.place}"
        if inner.named:
            return None, f"a bias at {use.place}"
        if not (first.is_plain and last.is_plain):
            return None, f"a norm or a rounding at {use.place}"
        if diagonal and not (diagonal.args[0] == (last.inputs,) and name_beside(diagonal, last, self._contents)):
            return None, f"mul at {use.place}"
        return diagonal, None

    def _are_one_projection(self, first: Matrix, last: Matrix) -> bool:
        """An FFN's activation lies between two matrices too, but those widen and then return to their first size."""
        if first.inputs != last.outputs and own_module((first, last), self._contents) is not None:
            return True
        modules = {_module_of(matrix.parameter, self._contents) for matrix in (first, last)}
        return len(modules) == 1 and _is_low_rank((first, last))


def _module_of(parameter: Term, contents: Contents) -> str:
    """The one that holds this matrix, or its `Linear`."""
    return contents.matrices[parameter].removesuffix(".weight").rpartition(".")[0]


def _may_be_a_factor(own: list[Term]) -> bool:
    matrix: Matrix = own[0].args[1]
    return not (matrix.experts or matrix.is_convolution or matrix.made_of)


def _is_low_rank(factors: tuple[Matrix, ...]) -> bool:
    return min(factor.inputs for factor in factors[1:]) < min(factors[0].inputs, factors[-1].outputs)


def _are_factors(products: list[Matrix | None], contents: Contents) -> bool:
    """Of an FFN's projections, with `None` for a plain one. A wide matrix beside it may be its layer's own."""
    return None not in products or all(
        _is_low_rank(product.made_of) or own_module(product.made_of, contents) for product in products if product
    )


def _before_singular_values(value: Value) -> tuple[Value, Term | None]:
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
