"""Calls of functions, classes, modules and libraries."""

import ast
import re

from ffn_inspect.detect.from_code.interpreter import natives, tensors
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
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
    Value,
    is_term,
    is_unknown,
)

# Most of a model's code is in these, and they seldom hold an FFN. They are built only when something needs them.
_PUT_OFF = re.compile(r"(Attention\d?|Attn|MHA|Rotary\w*Embedding)$")
_TENSOR_FUNCTIONS = ("torch", "torch.nn.functional", "torch.special", "torch._C._nn", "torch.Tensor", "torch.nn.init")
_WRAPPERS = ("torch.jit.script", "torch.compile", "torch.compiler.disable", "torch._dynamo.disable")


def function_of(machine: Machine, node: ast.FunctionDef | ast.Lambda, frame: Frame) -> Function:
    signature = node.args
    given = [
        *zip(reversed([*signature.posonlyargs, *signature.args]), reversed(signature.defaults), strict=False),
        *zip(signature.kwonlyargs, signature.kw_defaults, strict=True),
    ]
    return Function(node, frame, {name.arg: machine.evaluate(value, frame) for name, value in given if value})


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
        return _instantiate(machine, callee, arguments)
    if isinstance(callee, Instance):
        if callee.pending:
            return machine.term(callee.kind.name, *arguments.positional, named=arguments.named)
        if arguments.positional and (kind := _kind_of_norm(callee)):
            return machine.term("norm", arguments.positional[0], kind, callee.names.get("eps"))
        return call(machine, machine.attribute(callee, "__call__"), arguments)
    if isinstance(callee, Native):
        return callee.function(machine, arguments)
    if isinstance(callee, Either):
        return machine.for_each_option(callee, lambda option: call(machine, option, arguments))
    if is_unknown(callee):
        return _call_unknown(machine, callee, arguments)
    raise RaisedError(machine.place)


def _kind_of_norm(module: Instance) -> str | None:
    """A norm is not looked into. One that wraps another module is no mere norm."""
    kind = module.kind
    if not kind.name.endswith("Norm") or any(isinstance(value, Instance) for value in module.names.values()):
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
        return tensors.operation(machine, name, [owner, *positional], named)
    if isinstance(callee, External):
        if callee.path in _WRAPPERS:
            return positional[0] if positional else callee
        if callee.path.rpartition(".")[0] in _TENSOR_FUNCTIONS:
            return tensors.operation(machine, callee.name, positional, named)
    machine.foreign_uses += 1
    name = callee.path if isinstance(callee, External) else f"a call of {callee.op.removeprefix('a call of ')}"
    return machine.term(name, *positional, named=named)


def _call_function(machine: Machine, function: Function, arguments: Arguments) -> Value:
    outer = function.frame
    is_blind = outer.file and any(map(is_unknown, arguments.positional))
    if is_blind and sum(frame.function is function for frame in machine.frames) > 3:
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
        return machine.either([value for value in (*frame.returned, last) if value is not MISSING] or [None])


def _parameters(machine: Machine, function: Function, arguments: Arguments) -> dict[str, Value]:
    signature = function.node.args
    ordered = [parameter.arg for parameter in (*signature.posonlyargs, *signature.args)]
    machine.spend(len(ordered) + len(signature.kwonlyargs))
    values = dict(zip(ordered, arguments.positional, strict=False))
    named = dict(arguments.named)
    for name in (*ordered[len(values) :], *(parameter.arg for parameter in signature.kwonlyargs)):
        if name in named:
            values[name] = named.pop(name)
        elif name in function.defaults and not arguments.is_open:
            values[name] = function.defaults[name]
        else:
            values[name] = machine.term(f"the argument {name}")
    if signature.vararg:
        rest = tuple(arguments.positional[len(ordered) :])
        values[signature.vararg.arg] = machine.term("further arguments", *rest) if arguments.is_open else rest
    if signature.kwarg:
        values[signature.kwarg.arg] = machine.term("further arguments") if arguments.is_open else machine.fresh(named)
    return values


def _instantiate(machine: Machine, kind: Class, arguments: Arguments) -> Value:
    if any(isinstance(base, External) and base.package == "enum" for base in kind.foreign_ancestors):
        return arguments.positional[0] if arguments.positional else None  # members are taken to be their values
    if kind.find("__new__") is not MISSING:
        return machine.term(f"{kind.name}.__new__")
    instance = Instance(born=machine.branch, kind=kind, place=machine.place)
    if not kind.stands_in_for("Module"):
        _construct(machine, instance, arguments)
        return instance
    if _PUT_OFF.search(kind.name):
        instance.pending = arguments
        return instance
    key = _key(machine, kind, arguments)
    if key in machine.built:
        natives.share(machine.built[key])
        return machine.built[key]
    try:
        _construct(machine, instance, arguments)
    except RaisedError as error:
        return machine.term(f"{kind.name}, as {error},")
    if key and key == _key(machine, kind, arguments) and natives.is_worth_sharing(instance):
        machine.built[key] = instance
    return instance


def _key(machine: Machine, kind: Class, arguments: Arguments) -> object:
    """Equal for calls that build equal modules. `None` if that cannot be said."""
    if not machine.shares_modules or kind.is_stand_in or arguments.is_open or machine.branch:
        return None
    values = (*arguments.positional, *arguments.named.values())
    if any(isinstance(value, list | dict | set | tuple | slice) for value in values):
        return None
    return kind, machine.outside_writes, tuple(arguments.named), tuple((type(value), value) for value in values)


def complete(machine: Machine, instance: Instance) -> None:
    """Build a module that was put off."""
    if instance.pending:
        arguments, instance.pending = instance.pending, None
        is_shared, instance.is_shared = instance.is_shared, False
        with machine.out_of_turn():
            try:
                _construct(machine, instance, arguments)
            except RaisedError:
                instance.names = {"forward": machine.term(instance.kind.name)}
        if is_shared:
            natives.share(instance)


def _construct(machine: Machine, instance: Instance, arguments: Arguments) -> None:
    kind = instance.kind
    first = next((each for each in kind.ancestors if "__init__" in each.names or each.is_dataclass), None)
    if first and "__init__" in first.names:
        call(machine, first.names["__init__"], arguments.after(instance))
    elif first:
        fields = kind.all_fields
        machine.spend(16 * len(fields))
        given = dict(zip(fields, arguments.positional, strict=False)) | arguments.named
        for name in fields:
            default = machine.term(f"the field {name}") if arguments.is_open else kind.find(name)
            machine.write(instance, name, given.get(name, default))
        if kind.find("__post_init__") is not MISSING:
            others = {name: value for name, value in arguments.named.items() if name not in fields}
            call(machine, kind.find("__post_init__"), Arguments([instance], others))
