"""When one object may stand for several, and the marks by which a later change to it is noticed."""

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import (
    CONSTANTS,
    Arguments,
    Class,
    Either,
    External,
    Instance,
    KeyedInt,
    Partial,
    Value,
    is_module,
    is_term,
    keys_of,
    options_of,
)


def key_of_constants(machine: Machine, value: Value) -> object:
    """Equal for equal constants from the same keys, and for dicts of those. `None` for anything else."""
    if type(value) in CONSTANTS:
        return type(value), value, keys_of(value)
    if not isinstance(machine.current(value), dict):
        return None
    machine.spend_on(value)
    members = tuple(key_of_constants(machine, member) for member in value.values())
    return None if None in members else (tuple(value), members)


def key_of_call(machine: Machine, kind: Class, arguments: Arguments) -> object:
    """Equal for calls that build equal modules from the same lines, which siblings seldom are. `None` if not known."""
    if not machine.shares_modules or kind.is_stand_in or arguments.is_open:
        return None
    if any(may_be_tied(machine, value) for value in (*arguments.positional, *arguments.named.values())):
        return None
    return kind, tuple(machine.build_sites[-2:]), machine.outside_writes, key_of_arguments(machine, arguments)


def key_of_arguments(machine: Machine, arguments: Arguments) -> object:
    values = [_key_of_value(machine, value) for value in (*arguments.positional, *arguments.named.values())]
    return tuple(arguments.named), tuple(values), arguments.is_open


def _key_of_value(machine: Machine, value: Value) -> object:
    if isinstance(value, (list, dict, set, tuple, slice)):
        machine.held[id(value)] = value
        return list, id(_first_equal(machine, value))
    if isinstance(value, Instance) and value.is_copy and not is_module(value):
        return _first_equal_copy(machine, value)
    if isinstance(value, Partial) and isinstance(value.callee, External):  # as `partial(F.gelu, approximate="tanh")`
        given = (*value.arguments.positional, *value.arguments.named.values())
        machine.spend(len(given))
        if all(map(is_constant, given)):
            return value.callee, key_of_arguments(machine, value.arguments), keys_of(*given)
    if unknown_list := _unknown_list_of(value):
        return "an item of", unknown_list
    return type(value), value


def _unknown_list_of(value: Value) -> Value:
    """Each layer may get its own item of an unknown list, as of drop rates. One is as unknown as another."""
    if isinstance(value, Either):  # as in `rates[n] if isinstance(rates, list) else rates`
        lists = set(map(_unknown_list_of, value.options))
        return lists.pop() if len(lists) == 1 else None
    while is_term(value, "getitem"):
        value = value.args[0]
    return value if is_term(value, "a sequence of unknown length", "tolist", "linspace") else None


def _first_equal(machine: Machine, container: Value) -> Value:
    """A config can give each layer its own list of the same sizes. One stands for the others while none is changed."""
    machine.spend(len(container) if isinstance(container, list) else 0)
    if not isinstance(container, list) or not container or not all(isinstance(item, KeyedInt) for item in container):
        return container
    contents = tuple((item, item.keys) for item in container)
    first = machine.first_equal.setdefault((machine.outside_writes, contents), container)
    if machine.current(first) is not first:
        return container
    if first is not container:
        machine.taken_as_equal |= {id(first), id(container)}
    return first


def _first_equal_copy(machine: Machine, copy: Instance) -> Instance:
    """Each layer may get its own copy of the config. One stands for those that are equal, while none is changed."""
    parts: list[Value] = []
    first: Instance = machine.first_equal.setdefault((machine.outside_writes, _layout(machine, copy, parts)), copy)
    if first is not copy:
        _layout(machine, first, parts)
        for part in parts:
            if isinstance(part, Instance):
                part.is_shared = True
            else:
                machine.taken_as_equal.add(id(part))
    return first


def _layout(machine: Machine, value: Value, parts: list[Value]) -> object:
    """Equal for copies that hold the very same values. `parts` gains the objects and containers that they lie in."""
    if isinstance(value, Instance) and value.is_copy and not is_module(value):
        names, members = (value.kind, *value.names), list(value.names.values())
    elif isinstance(value, (list, dict)) and machine.current(value) is value:
        machine.held[id(value)] = value
        names, members = ((dict, *value), list(value.values())) if isinstance(value, dict) else ((list,), value)
    else:
        return id(value)
    parts.append(value)
    machine.spend(len(members))
    if CONSTANTS.issuperset(map(type, members)):
        return names, tuple(map(id, members))
    return names, tuple(id(m) if type(m) in CONSTANTS else _layout(machine, m, parts) for m in members)


def is_constant(value: Value) -> bool:
    return value is None or isinstance(value, (int, float, str, External))


def is_worth_sharing(machine: Machine, value: Value) -> bool:
    """A module with one matrix is a projection. Gate and up may be built alike, and have to stay two."""
    if is_module(value) and value.kind.stands_in_for("Linear"):  # its further matrices are an adapter's
        return False
    return count_matrices(machine, value) == 2


def may_be_tied(machine: Machine, value: Value) -> bool:
    """Layers that hold the very same module have to stay apart, which is how a tied FFN is noticed."""
    return is_module(value) and not value.is_shared and is_worth_sharing(machine, value)


def count_matrices(machine: Machine, value: Value) -> int:
    """Up to two."""
    waiting, seen, matrices = [value], set(), 0
    while waiting and matrices < 2:
        member = waiting.pop()
        if is_module(member) and member not in seen:
            seen.add(member)
            machine.spend(len(member.names))
            waiting += member.children.values()
        elif isinstance(member, Either):  # as a projection that is a library's, if that is installed
            waiting.append(next(filter(is_module, member.options), None))
        elif is_term(member, "parameter") and len(member.args[0]) > 1:
            matrices += 1
    return matrices


def has_part_that_stands_for_several(machine: Machine, module: Instance) -> bool:
    """In itself, and not merely as it lies in a layer that does."""
    waiting, seen = [module], set()
    while waiting:
        part = waiting.pop()
        if part in machine.shared_as_wholes:
            return True
        seen.add(part)
        machine.spend(len(part.names))
        options = (option for child in part.children.values() for option in options_of(child))
        waiting += (option for option in options if is_module(option) and option not in seen)
    return False


def share(machine: Machine, module: Instance) -> None:
    """Mark a module, and all that it holds and has made, as standing for several."""
    machine.shared_as_wholes.add(module)
    mark_as_shared(machine, module)


def mark_as_shared(machine: Machine, module: Instance) -> None:
    if module.is_shared:
        return
    waiting: list[Value] = [module]
    helpers: set[Instance] = set()  # not the config, which is one object for all of them anyway
    while waiting:
        value = waiting.pop()
        if isinstance(value, Instance):
            if value.is_shared or not (is_module(value) or value in helpers):
                continue
            helpers.update(value.helpers)
            value.is_shared = True
            members = [*value.names.values(), *value.helpers]
        elif isinstance(value, (list, dict, set, tuple)) and id(value) not in machine.in_shared:
            machine.in_shared[id(value)] = value
            members = list(value.values() if isinstance(value, dict) else value)
        else:
            continue
        machine.spend(len(members))
        waiting += (member for member in members if type(member) not in CONSTANTS)
