"""Some models keep their matrices in plain containers, and compute with functions that are handed one."""

import ast
from collections.abc import Iterator

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import Function


def functions_by_members(machine: Machine) -> dict[frozenset[str], list[tuple[Function, str]]]:
    """The repository's functions, each with a parameter, by the members that it calls on that parameter."""
    found: dict[frozenset[str], list[tuple[Function, str]]] = {}
    for function in _functions(machine):
        called: dict[str, set[str]] = {parameter.arg: set() for parameter in function.node.args.args}
        for node in ast.walk(function.node):
            machine.spend()
            match node:
                case ast.Call(ast.Attribute(ast.Name(owner), member)) if owner in called:
                    called[owner].add(member)
        for parameter, members in called.items():
            found.setdefault(frozenset(members), []).append((function, parameter))
    return found


def _functions(machine: Machine) -> Iterator[Function]:
    """Those at the top of every file that the model's file imports, however indirectly."""
    for frame in machine.own_files():
        yield from (value for value in frame.names.values() if isinstance(value, Function))
