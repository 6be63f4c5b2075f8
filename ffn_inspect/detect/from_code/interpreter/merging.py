"""Once a model is built, one module stands for those that came out equal in other layers, and is followed once.

Building shares modules only if it can tell beforehand, which it cannot if layers change the config or one another.
"""

import ast
from collections import Counter
from collections.abc import Iterable

from ffn_inspect.detect.from_code.interpreter.building import LAYER_NUMBER, without_layer_number
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.sharing import is_worth_sharing, may_be_tied, share
from ffn_inspect.detect.from_code.interpreter.values import (
    CONSTANTS,
    Arguments,
    Class,
    Either,
    External,
    Frame,
    Function,
    Instance,
    Partial,
    Term,
    Value,
    is_module,
)

_ANY_LAYER = "#"
Path = tuple[str, ...]  # of a module, with `_ANY_LAYER` for its first number


def merge_equal_modules(machine: Machine, model: Instance) -> None:
    _Merger(machine, model).of_module(model, ())


class _Merger:
    """Each method gives a likeness, which is equal only for values that no forward can tell apart."""

    def __init__(self, machine: Machine, model: Instance) -> None:
        self._machine = machine
        self._holders = _count_holders(machine, model)
        self._seen: set[Instance] = set()
        self._numbers: dict[object, int] = {}  # for terms and their likenesses, which may have parts in common
        self._using_numbers: dict[Class, bool] = {}
        self._first: dict[tuple[Path, object], Instance] = {}

    def of_module(self, module: Instance, path: Path) -> object:
        if module.is_shared:
            return id(module)
        if module in self._seen:
            return object()
        self._seen.add(module)
        self._forget_layer_number(module, is_layer=path[-1:] == (_ANY_LAYER,))
        likeness = module.kind, module.place, self._of_value(module.pending), self._of_members(module.names, path)
        return likeness if self._holders[id(module)] == 1 else object()

    def _forget_layer_number(self, module: Instance, is_layer: bool) -> None:
        """Most need it only for a cache. The machine notices a forward that needs it for more."""
        machine = self._machine
        if module.pending:
            module.pending = without_layer_number(machine, module.kind, module.pending) or module.pending
        elif machine.layer_number and not (is_layer and self._uses_its_number(module.kind)):
            for name, value in module.names.items():
                if isinstance(value, int) and LAYER_NUMBER.fullmatch(name):
                    module.names[name] = machine.layer_number

    def _uses_its_number(self, kind: Class) -> bool:
        """Whether its constructor needs it, and another of its methods names it."""
        if kind not in self._using_numbers:
            members = kind.names.items() if kind in self._machine.numbered_classes else ()
            methods = [value.node for name, value in members if isinstance(value, Function) and name != "__init__"]
            names = {node.attr for method in methods for node in ast.walk(method) if isinstance(node, ast.Attribute)}
            self._using_numbers[kind] = any(map(LAYER_NUMBER.fullmatch, names))
        return self._using_numbers[kind]

    def _of_members(self, members: dict[str, Value], path: Path) -> object:
        likenesses = []
        for name, value in members.items():
            if is_module(value):
                is_layer = str(name).isdecimal() and _ANY_LAYER not in path
                likeness = self._merged(members, name, (*path, _ANY_LAYER if is_layer else name))
            elif name == "_modules" and isinstance(value, dict) and self._has_one_holder(value):
                likeness = self._of_members(value, path)
            else:
                likeness = self._of_value(value)
            likenesses.append((name, likeness))
        return tuple(likenesses)

    def _merged(self, members: dict[str, Value], name: str, path: Path) -> object:
        """Only a module at the same place in another layer may stand in, so those of one layer stay distinct."""
        module = members[name]
        likeness = self.of_module(module, path)
        if self._holders[id(module)] > 1 and may_be_tied(self._machine, module):
            return object()
        first = self._first.setdefault((path, likeness), module)
        if first is not module and (first.is_shared or is_worth_sharing(self._machine, first)):
            share(self._machine, first)
            members[name] = first
        return id(first), path

    def _of_value(self, value: Value) -> object:
        if type(value) in CONSTANTS or isinstance(value, External):
            return type(value), value, getattr(value, "keys", None)
        if isinstance(value, Term) and (value.op != "parameter" or self._has_one_holder(value)):
            if value not in self._numbers:
                likeness = value.op, value.place, value.width, tuple(value.named), self._of_parts(value)
                self._numbers[value] = self._numbers.setdefault(likeness, len(self._numbers))
            return Term, self._numbers[value]
        if isinstance(value, Arguments):
            return value.is_open, tuple(value.named), self._of_parts(value)
        if isinstance(value, (list, tuple)) and self._has_one_holder(value):
            return type(value), self._of_parts(value)
        return id(value)

    def _of_parts(self, value: Value) -> object:
        return tuple(map(self._of_value, _parts(value)))

    def _has_one_holder(self, value: Value) -> bool:
        return self._holders[id(value)] <= 1 and self._machine.current(value) is value


def _count_holders(machine: Machine, model: Instance) -> Counter[int]:
    """By id. What is held in two places cannot be replaced in only one of them."""
    holders: Counter[int] = Counter()
    waiting = [model]
    while waiting:
        value = waiting.pop()
        holders[id(value)] += 1
        if holders[id(value)] == 1:
            parts = list(_parts(value))
            machine.spend(len(parts))
            waiting += [part for part in parts if type(part) not in CONSTANTS]
    return holders


def _parts(value: Value) -> Iterable[Value]:
    if isinstance(value, Instance):
        return *value.names.values(), value.pending
    if isinstance(value, Term):
        return *value.args, *value.named.values()
    if isinstance(value, Arguments):
        return *value.positional, *value.named.values()
    if isinstance(value, (list, tuple, dict)):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, Either):
        return value.options
    if isinstance(value, Partial):
        return value.callee, value.arguments
    if isinstance(value, Function):
        return value.frame, *value.defaults.values()
    if isinstance(value, Frame) and value.outer and not value.is_class_body:  # the variables of a closure
        return *value.names.values(), value.outer
    return ()
