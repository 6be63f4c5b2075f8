"""Arithmetic, comparison, truth, indexing and iteration, with a bound on what each may cost."""

import ast
import operator
import re
from collections.abc import Callable, Collection

from ffn_inspect.detect.from_code.found import UnreadableCodeError
from ffn_inspect.detect.from_code.interpreter import enums, tensors
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import (
    ANY_NAME,
    CONSTANTS,
    FAULTS,
    MISSING,
    Array,
    Class,
    Either,
    External,
    Instance,
    KeyedFloat,
    KeyedInt,
    KeyedStr,
    Native,
    RaisedError,
    Term,
    Value,
    is_among_modules,
    is_module,
    is_term,
    is_unknown,
    keyed,
    keys_of,
    options_of,
)

LONGEST = 100_000  # items of a string or container
_MOST_BITS = 256
_MOST_TURNS = 4096  # a longer range fills a table of positions, and is not gone through
_NUMBERS = frozenset({int, float, KeyedInt, KeyedFloat})
_UNCERTAIN_ENTRY = "an entry that may have been changed"

Operator = tuple[str, Callable[[Value, Value], Value]]
BINARY: dict[type, Operator] = {
    ast.Add: ("add", operator.add),
    ast.Sub: ("sub", operator.sub),
    ast.Mult: ("mul", operator.mul),
    ast.Div: ("div", operator.truediv),
    ast.FloorDiv: ("floor_divide", operator.floordiv),
    ast.Mod: ("remainder", operator.mod),
    ast.Pow: ("pow", operator.pow),
    ast.MatMult: ("matmul", operator.matmul),
    ast.BitAnd: ("bitwise_and", operator.and_),
    ast.BitOr: ("bitwise_or", operator.or_),
    ast.BitXor: ("bitwise_xor", operator.xor),
    ast.LShift: ("bitwise_left_shift", operator.lshift),
    ast.RShift: ("bitwise_right_shift", operator.rshift),
}
_COMPARISONS: dict[type, Operator] = {
    ast.Eq: ("eq", operator.eq),
    ast.NotEq: ("ne", operator.ne),
    ast.Lt: ("lt", operator.lt),
    ast.LtE: ("le", operator.le),
    ast.Gt: ("gt", operator.gt),
    ast.GtE: ("ge", operator.ge),
}
CONTAINERS = (list, tuple, dict, set, range, str)
TENSOR = External("torch.Tensor")
GLOBALS = "builtins.globals"
_OPERANDS = (int, float, *CONTAINERS)


def is_plain(machine: Machine, value: Value) -> bool:
    """Whether Python itself can compare or print it. Looking costs as much as that would, however much is shared."""
    if type(value) in CONSTANTS:
        machine.spend(len(value) if isinstance(value, str) else 0)
        return True
    machine.spend()
    machine.needs_value_of(value)
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple, set)):
        if _NUMBERS.issuperset(map(type, value)):  # as a list of layers is, which each layer searches
            machine.spend_on(value)
            return True
        if CONSTANTS.issuperset(map(type, value)):
            machine.spend_on(value)
            machine.spend(sum([len(item) for item in value if isinstance(item, str)]))
            return True
        return all(is_plain(machine, machine.current(item)) for item in value)
    return isinstance(value, (int, float, str, range, slice, Class)) or enums.is_member(value)


def computed(machine: Machine, function: Callable[..., Value], *args: Value, **named: Value) -> Value:
    """The result of one of Python's own functions, on values whose size is bounded."""
    try:
        result = function(*args, **named)
    except FAULTS:
        raise RaisedError(machine.place) from None
    return keyed(bounded(machine, result), keys_of(*args))


def bounded(machine: Machine, value: Value) -> Value:
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise too_large(machine)
    if isinstance(value, CONTAINERS) and not isinstance(value, range):
        if len(value) > LONGEST:
            raise too_large(machine)
        machine.spend(len(value))
    return value


def too_large(machine: Machine) -> UnreadableCodeError:
    return UnreadableCodeError(f"{machine.place} makes a value that is too large")


def binary(machine: Machine, kind: type, left: Value, right: Value) -> Value:
    name, function = BINARY[kind]
    if kind is ast.Mod and isinstance(left, str):
        return _formatted(machine, left, right if isinstance(right, tuple) else (right,))
    if not (isinstance(left, _OPERANDS) and isinstance(right, _OPERANDS)) or Array in (type(left), type(right)):
        return tensors.operation(machine, name, [left, right], {})
    if _would_be_huge(kind, left, right) or (_would_be_huge(kind, right, left) and kind is ast.Mult):
        raise too_large(machine)
    result = computed(machine, function, left, right)
    return machine.fresh(result) if isinstance(result, (list, dict, set)) else result


def _formatted(machine: Machine, text: str, values: tuple[Value, ...]) -> Value:
    """Only `%s` and `%d`, as a width could make a string of any length."""
    if re.search("%[^sd]", text) or not are_short_constants(machine, values):
        return machine.term("a formatted string")
    return computed(machine, operator.mod, text, values)


def are_short_constants(machine: Machine, values: Collection[Value]) -> bool:
    """Whether they may be put into a string."""
    for value in values:
        machine.needs_value_of(value)
    return len(values) < 100 and all(type(value) in CONSTANTS and len(str(value)) < 1000 for value in values)


def _would_be_huge(kind: type, left: Value, right: Value) -> bool:
    if not isinstance(right, int):
        return False
    if kind is ast.Mult:
        return isinstance(left, (list, tuple, str)) and len(left) * right > LONGEST
    return kind in (ast.Pow, ast.LShift) and isinstance(left, int) and right > _MOST_BITS


def compare(machine: Machine, kind: type, left: Value, right: Value) -> Value:
    if isinstance(left, Either):
        return machine.for_each_option(left, lambda option: compare(machine, kind, option, right))
    if kind in (ast.IsNot, ast.NotIn):
        return negated(machine, compare(machine, ast.Is if kind is ast.IsNot else ast.In, left, right))
    if kind is ast.Is:
        return _is_same(machine, left, right)
    if kind is ast.In:
        return _contains(machine, right, left)
    name, function = _COMPARISONS[kind]
    if type(left) in _NUMBERS and type(right) in _NUMBERS:
        return function(left, right)
    if is_plain(machine, left) and is_plain(machine, right) and Array not in (type(left), type(right)):
        return computed(machine, function, left, right)
    if kind in (ast.Eq, ast.NotEq) and _is_a_name(left) and (_is_a_name(right) or isinstance(right, (type(left), str))):
        return function(left, right)
    return machine.term(name, left, right)


def is_torch_function(value: Value) -> bool:
    return isinstance(value, External) and value.package == "torch" and value.name in tensors.ELEMENTWISE


def _is_a_name(value: Value) -> bool:
    """As `F.gelu` and `dict` are, which can be compared with others of their kind."""
    return isinstance(value, Native) or (isinstance(value, External) and value == TENSOR) or is_torch_function(value)


def _is_same(machine: Machine, left: Value, right: Value) -> Value:
    if type(left) in CONSTANTS and type(right) in CONSTANTS:
        # Code asks this of equal strings or numbers only if they are members of an enum.
        return left is right or (bool not in (type(left), type(right)) and left == right)
    if _is_a_name(right) and _is_a_name(left):
        return left == right
    is_something = isinstance(left, External) or (isinstance(left, Term) and tensors.is_tensor(left))
    if right is None and (is_something or (left is not None and left is machine.layer_number)):
        return False
    if is_unknown(left) or is_unknown(right):
        return machine.term("is", left, right)
    return left is right


def _contains(machine: Machine, container: Value, item: Value) -> Value:
    if isinstance(container, Instance) and (method := machine.attribute(container, "__contains__")) is not MISSING:
        return machine.call_with(method, item)
    if _is_a_name(item) and isinstance(container, (list, tuple)) and all(map(_is_a_name, bounded(machine, container))):
        return item in container
    if isinstance(container, dict) and isinstance(item, str):
        return container[item] if is_term(container.get(item), _UNCERTAIN_ENTRY) else item in container
    members = list(container) if isinstance(container, dict) else container
    if isinstance(container, range) and not isinstance(item, int):
        return machine.term("in", item, container)
    if is_plain(machine, item) and is_plain(machine, members):
        return computed(machine, operator.contains, members, item)
    return machine.term("in", item, container)


def truth(machine: Machine, value: Value) -> bool | None:
    """`None` if it cannot be decided."""
    if type(value) in CONSTANTS:
        return bool(value)
    if isinstance(value, Either):
        answers = {truth(machine, option) for option in value.options}
        return answers.pop() if len(answers) == 1 else None
    for method in ("__bool__", "__len__") if isinstance(value, Instance) else ():
        if value.kind.find(method) is not MISSING:
            return truth(machine, machine.call_with(machine.attribute(value, method)))
    machine.needs_value_of(value)
    return None if is_unknown(machine.current(value)) else bool(value)


def negated(machine: Machine, value: Value) -> Value:
    answer = truth(machine, value)
    return machine.term("logical_not", value) if answer is None else not answer


def items_of(machine: Machine, value: Value) -> list[Value] | None:
    """`None` if they are not known."""
    if isinstance(value, Instance) and value.kind.find("__iter__") is not MISSING:
        value = machine.call_with(machine.attribute(value, "__iter__"))
    if not isinstance(machine.current(value), CONTAINERS):
        return None
    if isinstance(value, range) and value[_MOST_TURNS:]:
        return None
    machine.spend(len(value))
    return list(value)


def entries_of(machine: Machine, value: Value) -> dict[Value, Value] | None:
    """Of a dict, or of an object of a subclass of dict. `None` if they are not known."""
    if isinstance(value, Instance) and value.kind.stands_in_for("Dict"):
        if ANY_NAME in value.names or not machine.overwritten.isdisjoint(value.names):
            return None
        value = dict(value.names)
        if any(MISSING in options_of(item) for item in value.values() if isinstance(item, Either)):
            return None
    return bounded(machine, value) if isinstance(machine.current(value), dict) else None


def any_of(machine: Machine, items: list[Value]) -> Value:
    """What stands for an item whose position is not known."""
    if all(type(item) is tuple and len(item) == len(items[0]) for item in items):
        return tuple(any_of(machine, list(column)) for column in zip(*items, strict=True))
    distinct = list({id(item): item for item in items if item is not None}.values())
    if not distinct or (len(distinct) > 1 and all(isinstance(item, int) for item in distinct)):
        return machine.term("an index", named={"among": frozenset(distinct)})
    return machine.either(distinct)


def subscript(machine: Machine, owner: Value, index: Value) -> Value:
    if isinstance(owner, Either) and not isinstance(owner.options[0], Term):
        return machine.for_each_option(owner, lambda option: subscript(machine, option, index))
    if isinstance(owner, Instance) and (method := machine.attribute(owner, "__getitem__")) is not MISSING:
        return machine.call_with(method, index)
    if isinstance(owner, Class) and enums.is_enum(owner):
        member = enums.members_of(owner).get(index, MISSING) if isinstance(index, str) else MISSING
        return machine.term("getitem", owner, index) if member is MISSING else member
    if isinstance(owner, External) and owner.name == "__dict__" and isinstance(index, str) and index.isidentifier():
        return machine.imported(owner.path.removesuffix("__dict__") + index)
    if not isinstance(owner, CONTAINERS):
        return owner if isinstance(owner, Class) else tensors.indexed(machine, owner, index)
    if index is not None and index is machine.layer_number and _is_one_for_all(machine, owner):
        return next(iter(owner))
    bounds = (index.start, index.stop, index.step) if isinstance(index, slice) else index
    if is_plain(machine, bounds):
        return machine.current(computed(machine, operator.getitem, owner, index))
    members = items_of(machine, list(owner.values()) if isinstance(owner, dict) else owner)
    if members and not isinstance(index, slice):
        return any_of(machine, members)
    return machine.term("getitem", owner, index)


def _is_one_for_all(machine: Machine, values: Value) -> bool:
    """Whether it is a list with the same number or word for each layer."""
    machine.spend(len(values) if isinstance(values, list) else 0)
    if not isinstance(values, list) or set(map(type, values)) not in ({KeyedInt}, {KeyedFloat}, {KeyedStr}):
        return False
    return len(set(values)) == 1 and len({value.keys for value in values}) == 1


def set_item(machine: Machine, owner: Value, index: Value, value: Value) -> None:
    if isinstance(owner, Instance):
        machine.call_with(machine.attribute(owner, "__setitem__"), index, value)
    elif isinstance(owner, (list, dict)):
        if not is_plain(machine, index) or (is_unknown(value) and isinstance(index, slice)):
            machine.spoil(owner)
        elif isinstance(owner, dict) and machine.is_uncertain_for(owner):
            machine.note_change(owner)
            computed(machine, operator.setitem, owner, index, machine.term(_UNCERTAIN_ENTRY))
        elif machine.may_change(owner):
            computed(machine, operator.setitem, owner, index, value)
    elif is_term(owner, GLOBALS):
        machine.note_unseen_change()
    elif is_term(owner, "attribute") and owner.args[1] == "data":
        tensors.overwrite(machine, owner.args[0], machine.term("setitem", owner.args[0], index, value))
    elif isinstance(owner, Either) and not isinstance(owner.options[0], Term):
        machine.for_each_option(owner, lambda option: set_item(machine, option, index, value))
    else:
        machine.note_change_to_unknown(owner, "", value)
        if is_module(value) and "Norm" not in value.kind.name and is_among_modules(owner):
            machine.note_unseen_change(index if isinstance(index, str) and not index.isdecimal() else "")
        tensors.overwrite(machine, owner, machine.term("setitem", owner, index, value))
