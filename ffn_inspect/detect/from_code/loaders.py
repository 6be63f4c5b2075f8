"""What a class's own `from_pretrained` and its like may write. They work on files, so they are only searched."""

import ast
import re
from collections.abc import Iterator

from ffn_inspect.detect.config import Config
from ffn_inspect.detect.from_code.files import OWN
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import Class, Descriptor, Frame, Function, Place, Value, options_of

ANYTHING = "<anything>"
_LOADERS = ("from_pretrained", "from_dict", "get_config_dict", "_get_config_dict", "_from_config", "from_json_file")
_NAMED_FIRST = ("pop", "setdefault", "add_module", "register_module", "set_submodule", "__setattr__", "__setitem__")
_PRECISION = {"torch_dtype", "dtype"}  # a cast counts as doing nothing, and any caller may ask for one
_TENSORS = re.compile(r"state|weight|tensor|^sd$")  # what a dict of tensors is called


def written_by_loaders(machine: Machine, classes: list[Class], config: Config) -> dict[str, Place]:
    """The names of the keys and attributes that they may set, each with a place. `ANYTHING` if one is computed."""
    ancestors = [ancestor for kind in classes for ancestor in kind.ancestors]
    waiting = [function for kind in ancestors for name in _LOADERS for function in _own(kind.names.get(name))]
    written: dict[str, Place] = {}
    seen = set()
    while waiting:
        function = waiting.pop()
        if function.node in seen:
            continue
        seen.add(function.node)
        nodes = list(ast.walk(function.node))
        machine.spend_on(nodes)
        options = function.node.args.kwarg.arg if function.node.args.kwarg else None
        for node in nodes:
            for name in _written(node, options, config):
                if name not in _PRECISION:
                    written.setdefault(name, Place(str(function.frame.file), getattr(node, "lineno", 0)))
        waiting += _used(machine, function, nodes)
    return written


def _own(value: Value) -> Iterator[Function]:
    for option in options_of(value):
        function = option.function if isinstance(option, Descriptor) else option
        if isinstance(function, Function) and function.frame.package.startswith(OWN):
            yield function


def _used(machine: Machine, function: Function, nodes: list[ast.AST]) -> Iterator[Function]:
    """The repository's functions that it names, and the methods of any class that have a name which it uses."""
    outer = function.frame
    frame = Frame(born=machine.branch, file=outer.file, package=outer.package, outer=outer)
    with machine.entered(frame):
        machine.run([node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)], frame)
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute) and _is_dotted_name(node) and isinstance(node.ctx, ast.Load):
                yield from _own(machine.tried(lambda node=node: machine.evaluate(node, frame)))  # type: ignore[misc]
    members = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - {*_LOADERS, "__init__", "forward"}
    for module, file in machine.modules.items():
        if file and module.startswith(OWN):
            machine.spend(len(file.names) * len(members))
            for kind in (value for value in file.names.values() if isinstance(value, Class)):
                for member in sorted(members & kind.names.keys()):
                    yield from _own(kind.names[member])


def _is_dotted_name(node: ast.expr) -> bool:
    return isinstance(node.value if isinstance(node, ast.Attribute) else node, ast.Name)


def _written(node: ast.AST, options: str | None, config: Config) -> Iterator[str]:
    """`options` is the name of the caller's keyword arguments. What the caller asks for is no change by the code."""
    match node:
        case ast.Attribute(_, name, ast.Store() | ast.Del()):
            yield ANYTHING if name.startswith("__") else name
        case ast.Subscript(owner, key, ast.Store() | ast.Del()):
            yield from _entry(owner, key)
        case ast.Call(ast.Name("setattr" | "delattr"), [owner, key, *values]):
            if not _are_options(values, options) and not _is_named(owner, "generation_config"):
                yield _name(key)
        case ast.Call(ast.Attribute(owner, method), [key, *_]) if method in _NAMED_FIRST:
            if method != "pop" or not _is_named(owner, options):
                yield from _entry(owner, key)
        case ast.Call(ast.Attribute(ast.Attribute(_, name), "append" | "insert" | "extend" | "reverse" | "clear")):
            yield name
        case ast.Call(ast.Attribute(owner, "update" | "update_from_string"), [given]):
            if not isinstance(given, ast.Dict) and not _is_named(given, options):
                yield from _entry(owner, given)
        case ast.Call(ast.Attribute(_, "register_forward_hook" | "register_forward_pre_hook")):
            yield ANYTHING
        case ast.Dict(keys, values):
            yield from (_name(k) for k, v in zip(keys, values, strict=True) if k and not _are_options([v], options))
        case ast.keyword(str(name), value) if not _is_named(value, name) and not _are_options([value], options):
            yield name
        case ast.Subscript(ast.Name(), ast.Constant(str(key))) if isinstance(config.get(key), dict):
            yield ANYTHING  # a part of the config may take the place of the whole


def _entry(owner: ast.expr, key: ast.expr) -> Iterator[str]:
    if (isinstance(owner, ast.Name) and _TENSORS.search(owner.id)) or _is_named(owner, "generation_config"):
        return
    is_plain_member = isinstance(owner, ast.Attribute) and not owner.attr.startswith("_")
    if isinstance(owner, ast.Attribute) and is_plain_member:
        yield owner.attr
    if not is_plain_member or _name(key) != ANYTHING:
        yield _name(key)


def _name(key: ast.expr) -> str:
    is_word = isinstance(key, ast.Constant) and isinstance(key.value, str) and key.value.isidentifier()
    return str(key.value) if isinstance(key, ast.Constant) and is_word else ANYTHING


def _is_named(node: ast.expr, name: str | None) -> bool:
    return (isinstance(node, ast.Name) and node.id == name) or (isinstance(node, ast.Attribute) and node.attr == name)


def _are_options(values: list[ast.expr], options: str | None) -> bool:
    match values:
        case [ast.Subscript(owner) | ast.Call(ast.Attribute(owner, "pop" | "get"), [_])]:
            return _is_named(owner, options)
    return False
