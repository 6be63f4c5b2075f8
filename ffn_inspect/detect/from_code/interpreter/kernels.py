"""A repository's own elementwise kernels, for Triton and for torch's jiterator.

Of a Triton kernel, the first program is followed. The addresses of its first two lanes tell which channels it reads.
That the grid and the masks then cover each token is taken on trust, so the result is marked as a `KERNEL`.
"""

import ast
import operator
from collections.abc import Callable

from ffn_inspect.detect.from_code.interpreter import tensors
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.natives import native
from ffn_inspect.detect.from_code.interpreter.projections import RESHAPES
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
    Arguments,
    Frame,
    Function,
    Native,
    Term,
    Value,
    is_term,
    terms_in,
)
from ffn_inspect.detect.from_code.jiterator import as_python
from ffn_inspect.detect.from_code.parsing import statements_of_string

KERNEL = "a Triton kernel"

_GIVEN, _LOAD, _STORE = "a kernel's argument", "tl.load", "tl.store"
_FIRST_PROGRAM, _LANES = "_reader.first_program", "_reader.lanes"
_ACROSS_LANES = frozenset({"dot", "sum", "max", "min", "cumsum", "reduce", "associative_scan", "make_block_ptr"})
_BLANKS = ("filled", "empty_like", "zeros_like", "new_empty", "new_zeros")
_LARGE = 1_000_003  # stands for a size or a stride that is not known
_ADDRESS_BITS = 64
_ON_ADDRESSES: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}


def _launch(machine: Machine, arguments: Arguments) -> Value:
    kernel, *positional = arguments.positional
    given = [*positional, *arguments.named.values()]
    is_of_interest = machine.trace is not None and any(tensors.width_of(_before_reshapes(each)) for each in given)
    if is_of_interest and not arguments.is_open and _is_elementwise(machine, kernel):
        named = {name: _as_given(machine, value) for name, value in arguments.named.items()}
        trace = _trace_of(machine, kernel, Arguments([_as_given(machine, each) for each in positional], named))
        if results := _results(machine, trace):
            for tensor, result in results.items():
                tensors.overwrite(machine, tensor, result)
            return None
    machine.foreign_uses += 1
    return machine.term("a Triton kernel's launch", *positional, named=arguments.named)


def _is_elementwise(machine: Machine, kernel: Value) -> bool:
    """This spares following those of norms and attention, which are long."""
    if not isinstance(kernel, Function):
        return False
    nodes = list(ast.walk(kernel.node))
    machine.spend(len(nodes))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return names.isdisjoint(_ACROSS_LANES) and not any(name.startswith("atomic") for name in names)


def _as_given(machine: Machine, value: Value) -> Value:
    """In a tuple, so that the kernel's arithmetic on a pointer is not taken for arithmetic on the tensor."""
    return machine.term(_GIVEN, (value,)) if isinstance(value, Term) else value


def _trace_of(machine: Machine, kernel: Function, arguments: Arguments) -> list[Term]:
    outer, trace = machine.trace, list[Term]()
    machine.trace = trace
    try:
        machine.call(kernel, arguments)
    finally:
        machine.trace = outer
    return trace


def _results(machine: Machine, trace: list[Term]) -> dict[Term, Value] | None:
    """What each tensor that is written holds afterwards. Several stores to one have to agree, as open branches do."""
    stored: dict[Term, list[Value]] = {}
    try:
        for term in trace:
            if term.op in (_LOAD, _STORE) and _is_masked_by_values(machine, term):
                return None
            if term.op == _LOAD and _tensor_at(machine, term.args[0]) in stored:
                return None
            if term.op == _STORE:
                stored.setdefault(_tensor_at(machine, term.args[0]), []).append(_Store(machine, term).result())
    except (LookupError, ZeroDivisionError):
        return None
    return {tensor: machine.either(values) for tensor, values in stored.items()}


def _is_masked_by_values(machine: Machine, access: Term) -> bool:
    """Such a mask is a part of the function, as a ReLU is that stores only what is positive."""
    terms = list(terms_in(access.args[-1], lambda term: term.op == _GIVEN))
    machine.spend_on(terms)
    return any(term.op == _LOAD for term in terms)


def _before_reshapes(tensor: Value) -> Value:
    while is_term(tensor, *RESHAPES) and tensor.args:
        tensor = tensor.args[0]
    return tensor


def _is_tensor(value: Value) -> bool:
    whole = _before_reshapes(value)
    return isinstance(whole, Term) and (tensors.is_tensor(whole) or whole.op in _BLANKS)


def _tensor_at(machine: Machine, address: Value) -> Term:
    given = list(terms_in(address, lambda term: term.op == _GIVEN))
    machine.spend_on(given)
    found: list[Term] = [term.args[0][0] for term in given if term.op == _GIVEN and _is_tensor(term.args[0][0])]
    if len(found) != 1:
        raise LookupError
    return found[0]


class _Store:
    """Raises `LookupError` where it is no function of evenly spaced channels."""

    def __init__(self, machine: Machine, store: Term) -> None:
        self._machine, self._store = machine, store
        self._first, second = (self._offset(store.args[0], lane) for lane in (0, 1))
        self._stride = second - self._first
        self._width = _width_of_output(_tensor_at(machine, store.args[0]))
        self._rewritten: dict[Term, Value] = {}

    def result(self) -> Value:
        value = self._on_tensors(self._store.args[1])
        return Term(KERNEL, (value,), self._store.place, width=tensors.width_of(value))

    def _on_tensors(self, value: Value) -> Value:
        """The same operations, with channels of a tensor in the place of each load."""
        if not isinstance(value, Term):
            return value
        if value not in self._rewritten:
            self._machine.spend()
            if value.op == _LOAD:
                self._rewritten[value] = self._channels_at(value.args[0])
            elif value.op in tensors.ELEMENTWISE:
                args = tuple(map(self._on_tensors, value.args))
                width = next(filter(None, map(tensors.width_of, args)), None)
                self._rewritten[value] = Term(value.op, args, value.place, value.named, width, value.depth)
            else:
                raise LookupError
        return self._rewritten[value]

    def _channels_at(self, address: Value) -> Value:
        tensor = _before_reshapes(_tensor_at(self._machine, address))
        first, second = (self._offset(address, lane) for lane in (0, 1))
        step = (second - first) / self._stride
        start = (first - step * self._first) / self._stride
        if not (tensor.width and step.is_integer() and start.is_integer() and step > 0 and start >= 0):
            raise LookupError
        channels = range(tensor.width)[int(start) :: int(step)][: self._width]
        if not channels:
            raise LookupError
        return self._machine.term("part", tensor, channels, width=len(channels))

    def _offset(self, address: Value, lane: int) -> int:
        self._machine.spend()
        if isinstance(address, int):
            return address
        if is_term(address, _GIVEN):
            return _number_for(address.args[0][0])
        if is_term(address, _FIRST_PROGRAM, _LANES):
            return lane if address.op == _LANES else 0
        if is_term(address, "getitem"):  # in a block of two axes, `[:, None]` is for the tokens
            return self._offset(address.args[0], lane if address.args[1] == (None, slice(None)) else 0)
        if is_term(address, "to"):
            return self._offset(address.args[0], lane)
        if is_term(address, *_ON_ADDRESSES):
            offset = _ON_ADDRESSES[address.op](*(self._offset(operand, lane) for operand in address.args))
            if offset.bit_length() <= _ADDRESS_BITS:
                return offset
        if isinstance(address, Term) and address.op.startswith("the argument "):  # a tuner chooses it
            return _LARGE
        raise LookupError


def _number_for(given: Term) -> int:
    is_stride_of_channels = given.op == "stride" and given.argument(1, "dim") in (1, -1)
    return 0 if _is_tensor(given) else 1 if is_stride_of_channels else _LARGE


def _width_of_output(tensor: Term) -> int | None:
    whole = _before_reshapes(tensor)
    if whole.op.endswith("_like"):
        return tensors.width_of(_before_reshapes(whole.args[0]))
    sizes = whole.args[-1] if isinstance(whole.args[-1], (tuple, list)) else whole.args
    return whole.width or (sizes[-1] if isinstance(sizes[-1], int) else None)


def _jiterator(machine: Machine, code_string: Value) -> Value:
    text = as_python(code_string) if isinstance(code_string, str) else None
    match statements_of_string(machine.file, machine.line, text) if text else None:
        case [ast.Expr(function)]:
            names = {"torch": machine.imported("torch")}
            return machine.evaluate(function, Frame(born=machine.branch, names=names, file=machine.file, package=""))
    return MISSING


FUNCTIONS: dict[str, Value] = {
    "torch.cuda.jiterator._create_jit_fn": native("a jiterator kernel", _jiterator),
    "_reader.launch": Native("launch", _launch),
    "_reader.load": native("load", lambda machine, pointer, mask: machine.term(_LOAD, pointer, mask)),
    "_reader.store": native("store", lambda machine, pointer, value, mask: machine.term(_STORE, pointer, value, mask)),
}
