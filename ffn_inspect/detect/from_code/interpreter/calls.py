"""Calls of functions, classes, modules and libraries."""

import ast
import re

from ffn_inspect.detect.from_code.interpreter import tensors
from ffn_inspect.detect.from_code.interpreter.blocks import joined_blocks
from ffn_inspect.detect.from_code.interpreter.building import complete, instantiate
from ffn_inspect.detect.from_code.interpreter.einops_patterns import torch_equation
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.operators import GLOBALS, bounded
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
    UNKNOWNS,
    Arguments,
    Class,
    Either,
    External,
    Frame,
    Function,
    Instance,
    Jump,
    Native,
    Partial,
    RaisedError,
    Term,
    Value,
    is_among_modules,
    is_module,
    is_term,
    is_unknown,
)

_TENSOR_FUNCTIONS = (
    "torch",
    "torch.nn.functional",
    "torch.special",
    "torch._C._nn",
    "torch.Tensor",
    "torch.nn.init",
    "torch.ops.aten",
)
_WRAPPERS = ("torch.jit.script", "torch.compile", "torch.compiler.disable", "torch._dynamo.disable")
# A package's helper for optional dependencies, and what it is given where the model can be built at all.
_IMPORTER = re.compile(r"_?(safe|lazy)_import")
_OF_A_READ_LIBRARY = re.compile(r"(torch|transformers)(\.\w{1,60}){0,6}")
_CHANGING_CONTAINERS = ("operator", "random", "heapq", "bisect")  # libraries
_CHANGING_MODULES = ("add_module", "register_module", "register_forward_hook", "register_forward_pre_hook")


def function_of(machine: Machine, node: ast.FunctionDef | ast.Lambda, frame: Frame) -> Function:
    signature = node.args
    positional = [parameter.arg for parameter in signature.posonlyargs + signature.args]
    names = positional + [parameter.arg for parameter in signature.kwonlyargs]
    machine.spend(len(names))
    given = zip(reversed(names), reversed([*signature.defaults, *signature.kw_defaults]), strict=False)
    defaults = {name: machine.evaluate(value, frame) for name, value in given if value}
    return Function(node, frame, defaults, positional, names)


def call(machine: Machine, callee: Value, arguments: Arguments) -> Value:
    machine.spend(len(arguments.positional) + len(arguments.named))
    if isinstance(callee, Function):
        return _call_function(machine, callee, arguments)
    if isinstance(callee, Partial):
        first = callee.arguments
        joined = Arguments(
            [*first.positional, *arguments.positional],
            first.named | arguments.named,
            first.is_open or arguments.is_open,
        )
        return call(machine, callee.callee, joined)
    if isinstance(callee, Class):
        return instantiate(machine, callee, arguments)
    if isinstance(callee, Instance):
        if callee.kind.name.endswith("Norm"):
            complete(machine, callee)
        if arguments.positional and (kind := _kind_of_norm(callee)):
            return machine.term("norm", arguments.positional[0], kind, callee.names.get("eps"), callee)
        if callee.pending or callee.kind in machine.without_ffn or callee in machine.opaque:
            return machine.term(callee.kind.name, *arguments.positional, named=arguments.named)
        return call(machine, machine.attribute(callee, "__call__"), arguments)
    if isinstance(callee, Native):
        return callee.function(machine, arguments)
    if isinstance(callee, Either):
        return machine.for_each_option(callee, lambda option: call(machine, option, arguments))
    if is_unknown(callee):
        return _call_unknown(machine, callee, arguments)
    raise RaisedError(machine.place)


def _kind_of_norm(module: Instance) -> str | None:
    """A norm is looked into only if it lies within an FFN. One that wraps another module is no mere norm."""
    kind = module.kind
    is_norm = kind.name.endswith("Norm") or kind.stands_in_for("LayerNorm")
    if not is_norm or any(map(is_module, module.names.values())):
        return None
    if not kind.is_stand_in:
        return "other"
    return "rms" if kind.name == "RMSNorm" else "layer"


def _call_unknown(machine: Machine, callee: Value, arguments: Arguments) -> Value:
    positional, named = arguments.positional, arguments.named
    if arguments.is_open:
        positional = [*positional, machine.term("further arguments")]
    if is_term(callee, "attribute"):
        owner, name = callee.args
        machine.foreign_uses += not tensors.width_of(owner)
        machine.unknown_calls.add(name)
        if name in _CHANGING_MODULES and is_among_modules(owner):
            machine.note_unseen_change(positional[0] if positional and isinstance(positional[0], str) else "")
        if name == "update" and positional and isinstance(positional[0], dict):  # as of a config from elsewhere
            for key, value in bounded(machine, positional[0]).items():
                machine.note_change_to_unknown(owner, key if isinstance(key, str) else "", value)
        if name in ("update", "setdefault", "pop") and is_term(owner, GLOBALS):
            machine.note_unseen_change()
        return tensors.operation(machine, name, [owner, *positional], named)
    if isinstance(callee, External):
        machine.unknown_calls.add(callee.package)
        if callee.package in _CHANGING_CONTAINERS and positional and isinstance(positional[0], (list, dict, set)):
            machine.spoil(positional[0])
        match positional:
            case [str(path)] if _IMPORTER.fullmatch(callee.name) and _OF_A_READ_LIBRARY.fullmatch(path):
                return machine.imported(path)
        if callee.path in _WRAPPERS:
            return positional[0] if positional else callee
        if callee.path == "einops.rearrange" and positional:
            rearranged = Term(callee.path, tuple(positional), machine.place, named)
            if result := tensors.rearranged_parts(machine, rearranged) or joined_blocks(machine, rearranged):
                return result
            if reshaped := tensors.rearranged_tokens(machine, rearranged):
                return reshaped
        if callee.path == "einops.einsum" and positional and (equation := torch_equation(positional[-1])):
            return tensors.operation(machine, "einsum", [equation, *positional[:-1]], named)
        if callee.path.rpartition(".")[0] in _TENSOR_FUNCTIONS:
            return tensors.operation(machine, callee.name, positional, named)
    machine.foreign_uses += 1
    name = callee.path if isinstance(callee, External) else f"a call of {callee.op.removeprefix('a call of ')}"
    return machine.term(name, *positional, named=named)


def _call_function(machine: Machine, function: Function, arguments: Arguments) -> Value:
    outer = function.frame
    if outer.file is None and isinstance(function.node, ast.FunctionDef) and type(function.node.body[0]) is ast.Pass:
        return None  # as for the `super().__init__()` of every module
    is_blind = not UNKNOWNS.isdisjoint(map(type, (*arguments.positional, *arguments.named.values())))
    is_of_every_module = outer.file is None and outer.is_class_body  # as `__call__` is
    if is_blind and not is_of_every_module and _may_not_end(machine, function):
        return machine.term("a recursion that may not end", *arguments.positional)
    frame = Frame(
        born=machine.branch,
        names=_parameters(machine, function, arguments),
        file=outer.file,
        package=outer.package,
        outer=outer,
        function=function,
        owner=outer.owner,
        receiver=arguments.positional[0] if outer.is_class_body and arguments.positional else outer.receiver,
    )
    with machine.entered(frame):
        if isinstance(function.node, ast.Lambda):
            return machine.evaluate(function.node.body, frame)
        try:
            machine.run(function.node.body, frame)
            last = None
        except Jump as jump:
            last = jump.value
        except RaisedError:
            if not frame.returned:
                raise
            last = MISSING
        if not frame.returned and last is not MISSING:
            return last
        return machine.either([value for value in (*frame.returned, last) if value is not MISSING] or [None])


def _may_not_end(machine: Machine, function: Function) -> bool:
    """A recursion through open branches is cut sooner, as each level multiplies the ways to follow."""
    calls = [frame for frame in machine.frames if frame.function is function]
    return len(calls) > 3 or (len(calls) > 1 and calls[0].born < calls[1].born < machine.branch)


def _parameters(machine: Machine, function: Function, arguments: Arguments) -> dict[str, Value]:
    signature = function.node.args
    ordered = function.positional_names
    machine.spend(len(function.parameter_names))
    values = dict(zip(ordered, arguments.positional, strict=False))
    named = dict(arguments.named)
    for name in function.parameter_names[len(values) :]:
        if name in named:
            values[name] = named.pop(name)
        elif name in function.defaults and not arguments.is_open:
            values[name] = function.defaults[name]
        else:
            values[name] = machine.term(f"the argument {name}")
    if named and not signature.kwarg:
        machine.possible_errors += 1
    if signature.vararg:
        rest = tuple(arguments.positional[len(ordered) :])
        values[signature.vararg.arg] = machine.term("further arguments", *rest) if arguments.is_open else rest
    if signature.kwarg:
        values[signature.kwarg.arg] = machine.term("further arguments") if arguments.is_open else machine.fresh(named)
    return values
