"""Some code keeps an FFN's matrices in a bare container, and passes that to a function: `mlp(x, block.mlp)`."""

import ast
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ffn_inspect.verify.references.own_code.importing import Package
from ffn_inspect.verify.results import UnconfirmedError


class _Call(NamedTuple):
    function: Callable[..., Any]
    position: int  # of the container; the input is the other of the first two arguments
    constants: tuple[tuple[str, object], ...]


def is_bare(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def give_forward(package: Package, container: nn.Module, name: str) -> None:
    """Make the container run as the code runs the one of that name, if it does so in one way."""
    calls = {call for file in package.trees for call in _calls(package, file, name)}
    if len(calls) > 1 or None in calls:
        raise UnconfirmedError(f"{name} has no code of its own, and is passed to functions in more than one way")
    call = next(iter(calls), None)
    if call is None:  # the module around it does the computing
        return

    def forward(self: nn.Module, x: Tensor) -> Any:
        arguments = (x, self) if call.position else (self, x)
        return call.function(*arguments, **dict(call.constants))

    container.__class__ = type(call.function.__name__, (type(container),), {"forward": forward})


def _calls(package: Package, file: str, name: str) -> Iterator[_Call | None]:
    """None for a call whose other arguments are not known, unless its file also makes it without them."""
    module = package.modules.get(file.removesuffix(".py"))
    plain, with_more = set[_Call](), set[Callable[..., Any]]()
    for node in ast.walk(package.trees[file]) if module else ():
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and len(node.args) >= 2):
            continue
        function = getattr(module, node.func.id, None)
        positions = [position for position in (0, 1) if _last_name(node.args[position]) == name]
        if not (positions and inspect.isfunction(function) and function.__module__.startswith(package.name)):
            continue
        others = dict(zip(list(inspect.signature(function).parameters)[2:], node.args[2:], strict=False))
        others |= {str(keyword.arg): keyword.value for keyword in node.keywords}
        constants = tuple((key, value.value) for key, value in others.items() if isinstance(value, ast.Constant))
        if len(constants) == len(others):
            plain.add(_Call(function, positions[0], constants))
        else:
            with_more.add(function)
    yield from plain
    if with_more - {call.function for call in plain}:
        yield None


def _last_name(node: ast.expr) -> object:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return node.slice.value
    return node.attr if isinstance(node, ast.Attribute) else None
