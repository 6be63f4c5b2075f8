"""Operations on tensors. Most are only recorded; those that split or overwrite need more."""

import re
import types

from ffn_inspect.detect.from_code.interpreter.blocks import joined_blocks
from ffn_inspect.detect.from_code.interpreter.einops_patterns import only_regroups_tokens
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.pairs import halves_along, halves_of_rearrangement
from ffn_inspect.detect.from_code.interpreter.projections import (
    CHANGED_VIEW,
    RESHAPES,
    TRANSPOSES,
    projection,
    regrouped,
)
from ffn_inspect.detect.from_code.interpreter.values import Either, Term, Value, is_term, options_of
from ffn_inspect.detect.from_code.scalars import FUNCTIONS

ELEMENTWISE = frozenset(FUNCTIONS)
_UNCHANGED = {"to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "detach", "cpu", "cuda"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "alpha_dropout"}
_NORMS = {"layer_norm", "rms_norm"}
_NO_TENSORS = {"attribute", "numel", "dim", "item", "tolist", "len()", "int()", "float()"}
_FACTORIES = {"empty", "zeros", "ones", "randn", "rand", "Tensor", "FloatTensor"}
_SYNONYMS = {"split_with_sizes": "split", "swapaxes": "transpose", "divide": "div", "true_divide": "div"}
_RANDOM_FILLS = re.compile(r"(\w+_)?(normal|uniform)|orthogonal|\w+_like")
_MOST_PARTS = 8


def is_tensor(term: Term) -> bool:
    return term.op in ("parameter", "buffer", "filled") or term.width is not None


def width_of(value: Value) -> int | None:
    if isinstance(value, Either):
        widths = set(map(width_of, value.options))
        return widths.pop() if len(widths) == 1 else None
    return value.width if isinstance(value, Term) else None


def initial_shape(data: Value) -> tuple[Value, ...]:
    """That of a parameter's first value, or `()` if it is not known."""
    while isinstance(data, Term) and data.op not in ("filled", "parameter"):
        tensors = [arg for arg in data.args if isinstance(arg, Term)]
        size = data.argument(2, "size") if data.op == "normal" and not tensors else None
        if isinstance(size, tuple | list):
            return tuple(size)
        is_data = data.op == "attribute" and data.args[1] == "data"
        keeps_shape = is_data or data.op in ELEMENTWISE or _RANDOM_FILLS.fullmatch(data.op)
        if data.op in ("mul", "div", "add", "sub") and len(tensors) == 2 and _is_widened_by(*tensors):
            tensors.reverse()
        data = tensors[0] if keeps_shape and tensors else None
    return data.args[0] if isinstance(data, Term) else ()


def _is_widened_by(first: Term, second: Term) -> bool:
    """Whether broadcasting gives the shape of the second, as for a column of gains times a matrix."""
    axes = [sum(size != 1 for size in each.args[0]) if each.op == "filled" else 0 for each in (first, second)]
    return axes[0] < axes[1] and first.op == "filled"


def is_projected(value: Value) -> bool:
    """Whether it is a tensor that comes from a projection, and no size or number that was taken from one."""
    while isinstance(value, Term) and value.width is None and value.args and value.op not in _NO_TENSORS:
        value = value.args[0]
    return width_of(value) is not None


def operation(machine: Machine, name: str, args: list[Value], named: dict[str, Value]) -> Value:
    """A function of torch, or a method with its tensor as the first argument."""
    if not args and "input" in named:
        args, named = [named["input"]], {key: value for key, value in named.items() if key != "input"}
    name = _SYNONYMS.get(name, name)
    if name.endswith("_") and not name.startswith("_") and args:
        return overwrite(machine, args[0], operation(machine, name[:-1], args, named))
    if named.get("inplace") is True and args:
        return overwrite(machine, args[0], operation(machine, name, args, named | {"inplace": False}))
    if name == "bmm" and named.keys() == {"out"}:
        return overwrite(machine, named["out"], operation(machine, name, args, {}))
    if "out" in named:
        return overwrite(machine, named["out"], machine.term(f"{name} with out=", *args))
    if name in _FACTORIES or name == "full":
        shape = args[0] if args and isinstance(args[0], tuple | list) else named.get("size", args)
        fill = {"ones": 1, "full": args[1] if len(args) > 1 else named.get("fill_value")}.get(name, 0)
        sizes = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
        return machine.term("filled", sizes, named={"fill_value": fill} if fill != 0 else {})
    if not args:
        return machine.term(name, named=named)
    term = Term(name, tuple(args), machine.place, named)
    is_cast = name in _UNCHANGED or (name == "as_tensor" and isinstance(args[0], Term | Either))
    if is_cast and not any(map(_is_integer_type, (*args[1:], *named.values()))):
        return args[0]
    if name in _DROPOUTS and (term.argument(2, "training", True) is False or term.argument(1, "p") == 0):
        return args[0]
    result = projection(machine, term) or regrouped(machine, term) or _parts(machine, term)
    result = result or joined_blocks(machine, term)
    if not result and name == "unbind":
        result = _pair(machine, args[0], term.argument(1, "dim"))
    if name == "select" and (at := term.argument(2, "index")) in (0, 1):
        pair = _pair(machine, args[0], term.argument(1, "dim"))
        result = pair and pair[at]
    if result:
        return result
    if name == "narrow" and term.argument(1, "dim") == -1:
        start, length = term.argument(2, "start"), term.argument(3, "length")
        if isinstance(start, int) and isinstance(length, int) and start >= 0:
            return indexed(machine, args[0], (..., slice(start, start + length)))
    if name == "size":
        shape = attribute(machine, args[0], "shape")
        return shape if term.argument(1, "dim") is None else indexed(machine, shape, term.argument(1, "dim"))
    width = next(filter(None, map(width_of, args)), None) if name in ELEMENTWISE or name in _NORMS else None
    if name in ("cat", "concat") and isinstance(args[0], list | tuple) and term.argument(1, "dim") == -1:
        widths = [width_of(piece) or 0 for piece in args[0]]
        return machine.term("cat", tuple(args[0]), -1, width=sum(widths) if widths and all(widths) else None)
    if name in ("view", "reshape") and args[-1] == width_of(args[0]):
        width = width_of(args[0])
    return machine.term(name, *args, named=named, width=width)


def _is_integer_type(value: Value) -> bool:
    path = getattr(value, "path", "")
    return any(word in path for word in ("int", "long", "bool", "float8", "float4"))


def attribute(machine: Machine, tensor: Value, name: str) -> Value:
    if name in TRANSPOSES and name.endswith("T"):
        return machine.term(name, tensor)
    if name == "shape" and is_term(tensor, "parameter"):
        return tensor.args[0]
    return machine.term("attribute", tensor, name)


def indexed(machine: Machine, tensor: Value, index: Value) -> Value:
    if isinstance(tensor, tuple) and isinstance(index, int) and -len(tensor) <= index < len(tensor):
        return tensor[index]
    if is_term(tensor, "attribute") and tensor.args[1] == "shape" and index == -1 and width_of(tensor.args[0]):
        return width_of(tensor.args[0])
    width = width_of(tensor)
    if width and isinstance(index, tuple) and len(index) > 1 and isinstance(index[-1], slice):
        bounds = (index[-1].start, index[-1].stop, index[-1].step)
        is_known = all(bound is None or isinstance(bound, int) for bound in bounds) and index[-1].step != 0
        if is_known and all(axis is ... or axis == slice(None) for axis in index[:-1]):
            return _part(machine, tensor, range(width)[index[-1]])
    match index:
        case (types.EllipsisType(), int(at), *rest) if at in (0, 1) and rest in ([], [slice(None)]):
            if pair := _pair(machine, tensor, -1 - len(rest)):
                return pair[at]
        case (*whole, int(at)) if at in (0, 1) and whole and all(axis == slice(None) for axis in whole):
            if pair := _pair(machine, tensor, len(whole)):
                return pair[at]
    return machine.term("getitem", tensor, index)


def _pair(machine: Machine, reshaped: Value, axis: Value) -> tuple[Term, ...] | None:
    tensor = reshaped.args[0] if is_term(reshaped, *RESHAPES) and reshaped.args else None
    width = width_of(tensor)
    halves = halves_along(reshaped, axis, width) if width else None
    return tuple(_part(machine, tensor, half) for half in halves) if halves else None


def rearranged_parts(machine: Machine, call: Term) -> tuple[Term, ...] | None:
    width = width_of(call.args[0])
    halves = halves_of_rearrangement(call, width) if width else None
    return tuple(_part(machine, call.args[0], half) for half in halves) if halves else None


def rearranged_tokens(machine: Machine, call: Term) -> Term | None:
    """A `rearrange` that only joins or splits the axes before the channels is a reshape."""
    if not only_regroups_tokens(call.argument(1, "pattern")):
        return None
    return machine.term("reshape", call.args[0], width=width_of(call.args[0]))


def _part(machine: Machine, tensor: Value, channels: range) -> Value:
    start = 0
    for piece in tensor.args[0] if is_term(tensor, "cat") else ():
        stop = start + (width_of(piece) or 0)
        if channels == range(start, stop):
            return machine.term("clone", piece, width=len(channels))
        start = stop
    return machine.term("part", tensor, channels, width=len(channels))


def _parts(machine: Machine, term: Term) -> tuple[Term, ...] | None:
    """A split is taken to be of the channels. Were it not, its parts would not fit the down projection."""
    if term.op not in ("chunk", "tensor_split", "split"):
        return None
    tensor, width = term.args[0], width_of(term.args[0])
    how = term.argument(1, "chunks", next((v for key, v in term.named.items() if key.startswith("split_size")), None))
    if not width or term.argument(2, "dim", 0) == 0:
        return None
    if isinstance(how, int) and how > 0 and width % how == 0:
        size = how if term.op == "split" else width // how
        how = [size] * min(width // size, _MOST_PARTS + 1)
    elif term.op != "split":
        return None
    if not isinstance(how, (list, tuple)) or len(how) > _MOST_PARTS or not all(isinstance(n, int) for n in how):
        return None
    return tuple(_part(machine, tensor, range(width)[sum(how[:at]) : sum(how[: at + 1])]) for at in range(len(how)))


def overwrite(machine: Machine, old: Value, new: Value) -> Value:
    """An operation in place. Each variable that holds the tensor gets the result, and its views become unknown."""
    if not isinstance(old, (Term, Either)):
        return old
    if is_term(parameter := _base(old), "parameter"):
        if machine.trace is not None and _base(new) is not parameter:  # a cast gives the parameter itself
            machine.overwritten_weights[parameter] = Term("what is written into it", (new,), machine.place)
        return old
    if is_term(new, "setitem"):
        new = regrouped(machine, new) or new
    if width_of(old):
        machine.changed_in_place.add(old)
    for frame in machine.frames:
        machine.spend(len(frame.names))
        for name, value in list(frame.names.items()):
            if not isinstance(value, (Term, Either, tuple, list)):
                continue
            tensors = _tensors_held(value)
            machine.spend(old.depth + sum(held.depth for held in tensors))
            if value is old:
                machine.write(frame, name, new)
            elif isinstance(old, Term) and old.op == "view" and old.args[0] is value:
                machine.write(frame, name, machine.term("view_as", new, width=width_of(value)))
            elif any(_overlaps(held, old) for held in tensors):
                machine.write(frame, name, machine.term(CHANGED_VIEW, value, new))
    return new


def _tensors_held(value: Value) -> list[Term | Either]:
    members = value[:_MOST_PARTS] if isinstance(value, (tuple, list)) else (value, *options_of(value))
    return [member for member in members if isinstance(member, (Term, Either))]


def _overlaps(first: Value, second: Value) -> bool:
    if is_term(first, "part") and is_term(second, "part") and first.args[0] is second.args[0]:
        ours, theirs = first.args[1], second.args[1]
        if ours.step == theirs.step:
            return not ours or not theirs or ours[0] in theirs or theirs[0] in ours
    return _base(first) is _base(second)


def _base(tensor: Value) -> Value:
    while is_term(tensor, "part", "getitem", "attribute", *RESHAPES, *TRANSPOSES) and tensor.args:
        is_result_of_several = tensor.op == "getitem" and is_term(tensor.args[0], "topk", "max", "sort", "where")
        if is_result_of_several or (tensor.op == "attribute" and tensor.args[1] != "data"):
            break
        tensor = tensor.args[0]
    return tensor
