"""Which operations multiply by a parameter, and how they use it."""

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import (
    Instance,
    Place,
    Term,
    Value,
    is_module,
    is_term,
    options_of,
    terms_in,
)
from ffn_inspect.detect.from_code.projection_kinds import Preparation
from ffn_inspect.detect.from_config.size_reader import LARGEST_SIZE

RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
TRANSPOSES = ("t", "T", "mT", "transpose", "permute")
CHANGED_VIEW = "a view that is changed in place"  # its first argument is what it was before
_PRODUCTS = {"matmul", "mm", "bmm"}
_VIEWS = ("getitem", "chunk", "unbind", *RESHAPES, *TRANSPOSES)
_MOST_ALTERATIONS = 50


class Matrix(Struct, frozen=True):
    """A parameter, as one projection uses it."""

    parameter: Term
    inputs: int
    outputs: int
    transposed: bool  # stored [inputs, outputs]
    experts: int | None  # if it holds several
    is_end_to_end: bool
    is_convolution: bool
    altered: Term | None = None  # what is used in its place, if its values are scaled, rounded or the like
    holder: Instance | None = None  # the module that has the parameter, if the product is in one of its methods
    entry: Value = None  # what that module was called with, if it multiplies something else
    stack_axis: int | None = None  # of the input, if each index along it meets its own matrix of the stack
    made_of: tuple["Matrix", ...] = ()  # its factors, of which `parameter` is the last; or the stack of its blocks
    diagonal: Term | None = None  # of a factor: the singular values between it and the one before
    follows: str | None = None  # of a factor: any other step there
    biases: tuple[Term, ...] = ()  # what is added to a matrix that is `made_of` others
    preparation: Preparation | None = None

    @property
    def altered_at(self) -> Place | None:
        return self.altered.place if self.altered else None

    @property
    def is_plain(self) -> bool:
        return not (self.experts or self.is_convolution or self.altered or self.made_of or self.preparation)


def projection(machine: Machine, term: Term) -> Value:
    """`project(x, matrix)`, if the operation multiplies by a parameter. Its bias is kept by name."""
    if term.op in ("linear", "conv1d", "conv2d", "conv3d"):
        x, weight, turned = term.args[0], term.argument(1, "weight"), False
    elif term.op in _PRODUCTS and len(term.args) == 2:
        x, weight, turned = term.args[0], term.args[1], True
    elif term.op in ("addmm", "baddbmm") and len(term.args) == 3 and not term.named:
        x, weight, turned = term.args[1], term.args[2], True
    elif term.op == "einsum" and len(term.args) == 3 and (turn := _einsum_turn(term.args[0])) is not None:
        x, weight, turned = term.args[1], term.args[2], turn
    elif term.op == "tensordot" and len(term.args) > 1 and _sums_channels_with_rows(term):
        x, weight, turned = term.args[0], term.args[1], True
    else:
        return None
    if term.op == "linear" and is_term(weight, "project") and is_term(weight.args[0], "parameter"):
        return _by_factors(machine, x, weight, term.argument(2, "bias"))
    if term.op == "linear" and (in_pieces := _by_pieces(machine, x, weight)):
        return in_pieces
    matrices = [matrix for option in options_of(weight) if (matrix := _matrix(option, turned))]
    if len(matrices) != len(options_of(weight)):
        return None
    bias = term.args[0] if term.op.endswith("mm") and len(term.args) == 3 else None
    if term.op.startswith(("linear", "conv")):
        bias = term.argument(2, "bias")
    matrices = [replace(m, altered=machine.overwritten_weights.get(m.parameter, m.altered)) for m in matrices]
    placed = [_with_holder(machine, matrix, x) for matrix in matrices]
    if placed[0].experts:
        placed = [replace(matrix, stack_axis=_stack_axis(term, weight)) for matrix in placed]
    return machine.either([_project(machine, x, matrix, bias) for matrix in placed])


def _sums_channels_with_rows(tensordot: Term) -> bool:
    weight, axes = tensordot.args[1], tensordot.argument(2, "dims")
    is_matrix = is_term(weight, "parameter") and len(weight.args[0]) == 2
    return is_matrix and axes in (1, ((-1,), (0,)), ([-1], [0]), [[-1], [0]])


def _with_holder(machine: Machine, matrix: Matrix, x: Value) -> Matrix:
    frames = [frame for frame in machine.frames if is_module(frame.receiver)]
    holder = frames[-1].receiver if frames else None
    if holder is None or not any(member is matrix.parameter for member in holder.names.values()):
        return matrix
    # The first frame is that of `Module.__call__`, whose arguments no forward assigns to.
    call = next(frame for frame in frames if frame.receiver is holder)
    given: Value = call.names.get("args") if call.file is None else None
    while is_term(given, CHANGED_VIEW):
        given = given.args[0]
    entry = given[0] if isinstance(given, tuple) and given else None
    return replace(matrix, holder=holder, entry=None if entry is x else entry)


def _stack_axis(product: Term, weight: Value) -> int | None:
    if is_term(weight, "mT") or (is_term(weight, "transpose") and set(weight.args[1:]) in ({-1, -2}, {1, 2})):
        weight = weight.args[0]
    if not is_term(weight, "parameter"):
        return None
    if product.op != "einsum":
        return 0 if product.op in ("bmm", "matmul") else None
    operands, _, result = product.args[0].replace(" ", "").partition("->")
    x, _, matrix = operands.partition(",")
    return -2 if x[:-1] == result[:-1] and x[-2:-1] == matrix[0] else None


def _by_pieces(machine: Machine, x: Value, weight: Value) -> Term | None:
    """Gate and up may be joined, or cut from their fused matrix, before they multiply."""
    if is_term(weight, "cat") and isinstance(weight.args[0], list | tuple) and weight.argument(1, "dim", 0) == 0:
        machine.spend_on(weight.args[0])
        matrices = [matrix for piece in weight.args[0] if (matrix := _matrix(piece, turned=False))]
        if matrices and len(matrices) == len(weight.args[0]):
            pieces = tuple(_project(machine, x, matrix) for matrix in matrices)
            return machine.term("cat", pieces, -1, width=sum(matrix.outputs for matrix in matrices))
    if is_term(weight, "getitem"):
        whole, index = weight.args
        is_halved = is_term(whole, "chunk") and (whole.argument(1, "chunks"), whole.argument(2, "dim", 0)) == (2, 0)
        matrix = _matrix(whole.args[0] if is_halved else whole, turned=False)
        if matrix and not matrix.experts and (rows := _rows(matrix.outputs, index, is_halved)):
            return machine.term("part", _project(machine, x, matrix), rows, width=len(rows))
    return None


def _by_factors(machine: Machine, x: Value, product: Term, bias: Value) -> Term | None:
    """`linear(x, a @ b)` multiplies by `b` and then by `a`."""
    last, right = _matrix(product.args[0], turned=False), product.args[1]
    if last is None or product.named or not (last.is_plain and right.is_plain):
        return None
    if machine.trace and product in machine.trace:
        machine.trace.remove(product)
    first = replace(right, inputs=right.outputs, outputs=right.inputs, transposed=not right.transposed, entry=None)
    return _project(machine, _project(machine, x, first), replace(last, holder=right.holder), bias)


def _rows(count: int, index: Value, is_halved: bool) -> range | None:
    rows = range(count)
    if is_halved:
        return (rows[: count // 2], rows[count // 2 :])[index] if type(index) is int and index in (0, 1) else None
    if isinstance(index, slice) and index.step is None:
        return rows[index] if all(isinstance(bound, int | None) for bound in (index.start, index.stop)) else None
    return None


def _project(machine: Machine, x: Value, matrix: Matrix, bias: Value = None) -> Term:
    return machine.term("project", x, matrix, named=None if bias is None else {"bias": bias}, width=matrix.outputs)


def regrouped(machine: Machine, term: Term) -> Term | None:
    """One projection, if the term puts together what the experts of a stack each give for their own tokens."""
    if term.op in ("cat", "concat") and isinstance(term.args[0], list | tuple) and term.argument(1, "dim", 0) == 0:
        pieces = term.args[0]
    elif term.op == "setitem" and _is_index_of_tokens(term.args[1]):
        old, _, new = term.args
        pieces = [new] if is_term(old, "filled", "new_zeros", "new_empty") else [old, new]
    else:
        return None
    machine.spend(len(pieces))
    if not pieces or not all(is_term(piece, "project") and piece.args[1].experts for piece in pieces):
        return None
    x, matrix = before_picks(pieces[0].args[0]), pieces[0].args[1]
    is_one = all(before_picks(piece.args[0]) is x and piece.args[1] == matrix for piece in pieces)
    return _project(machine, x, matrix) if is_one else None


def picks_tokens(value: Value) -> bool:
    """Whether it takes some tokens of its first argument, with all their channels."""
    if is_term(value, "getitem"):
        return _is_index_of_tokens(value.args[1])
    if is_term(value, "split", "tensor_split", "chunk"):
        return bool(value.args and value.argument(2, "dim", 0) == 0)
    return is_term(value, "index_select") and bool(value.args and value.argument(1, "dim") == 0)


def before_picks(value: Value) -> Value:
    while picks_tokens(value):
        value = value.args[0]
    return value


def _is_index_of_tokens(index: Value) -> bool:
    return not isinstance(index, tuple) or index[-1:] == (slice(None),)


def _einsum_turn(equation: Value) -> bool | None:
    """For an equation that sums over the input's last axis, whether that is the matrix's first."""
    if not isinstance(equation, str):
        return None
    operands, _, result = equation.replace(" ", "").partition("->")
    x, _, matrix = operands.partition(",")
    if x and len(matrix) >= 2 and x[-1] not in result and matrix[-2:] in (x[-1] + result[-1:], result[-1:] + x[-1]):
        return matrix[-2] == x[-1]
    return None


def _matrix(weight: Value, turned: bool) -> Matrix | None:
    """Follows a weight back to its parameter, through transposes and the choice of an expert."""
    steps = []
    while is_term(weight, *_VIEWS) and weight.args:
        steps.append(weight)
        weight = weight.args[0]
    altered = None
    if not is_term(weight, "parameter") and (original := _altered_parameter(weight)):
        weight, altered = original, weight
    shape: tuple[int, ...] = weight.args[0] if is_term(weight, "parameter") else ()
    if len(shape) < 2 or not all(isinstance(size, int) and 0 < size < LARGEST_SIZE for size in shape):
        return None
    if weight.named.get("is_convolution"):
        return None if steps else Matrix(weight, shape[1], shape[0], False, None, False, True, altered)
    matrix = Matrix(weight, shape[-1], shape[-2], turned, shape[0] if len(shape) == 3 else None, False, False, altered)
    for step in reversed(steps):
        if step.op in TRANSPOSES:
            if step.op == "permute" or set(step.args[1:]) not in (set(), {-1, -2}, {0, 1}, {1, 2}):
                return None
            matrix = replace(matrix, transposed=not matrix.transposed)
        elif step.op in ("view", "reshape"):
            sizes = step.args[1] if len(step.args) == 2 else step.args[1:]
            experts = _experts_end_to_end(shape, sizes)
            if experts is None or step.args[0] is not weight:
                return None
            matrix = replace(matrix, outputs=shape[0] // experts, experts=experts, is_end_to_end=True)
        elif step.op not in ("squeeze", "unsqueeze") and (not matrix.experts or _cuts_the_matrix(step)):
            return None
    if matrix.transposed:
        return replace(matrix, inputs=matrix.outputs, outputs=matrix.inputs)
    return matrix if len(shape) < 4 else None


def _altered_parameter(weight: Value) -> Term | None:
    """The one matrix that a weight is computed from, if no token has a part in it."""
    found = []
    for count, term in enumerate(terms_in(weight) if isinstance(weight, Term) else ()):
        if count > _MOST_ALTERATIONS or term.op in ("project", "norm", *TRANSPOSES) or is_argument(term):
            return None
        if term.op == "parameter" and sum(size != 1 for size in term.args[0]) > 1:
            found.append(term)
    return found[0] if len(found) == 1 else None


def is_argument(term: Term) -> bool:
    return term.op.startswith(("the argument ", "further arguments"))


def _experts_end_to_end(shape: tuple[int, ...], sizes: Value) -> int | None:
    match shape, sizes:
        case [rows, columns], [int(experts), int(each), int(last)] if experts > 0 and rows % experts == 0:
            return experts if each in (-1, rows // experts) and last in (-1, columns) else None
    return None


def _cuts_the_matrix(step: Term) -> bool:
    if step.op != "getitem":
        return bool(step.argument(2 if step.op == "chunk" else 1, "dim", 0) != 0)
    return isinstance(step.args[1], tuple) and any(axis not in (slice(None), ...) for axis in step.args[1][1:])
