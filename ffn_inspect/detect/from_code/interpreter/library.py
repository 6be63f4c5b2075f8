"""The few functions of libraries that constructors use, and what the stand-ins need and Python cannot say."""

import ast
import math
from functools import lru_cache, partial

from ffn_inspect.detect.from_code.interpreter import fields, json_files, kernels
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.natives import BUILTINS, descriptor, native, on_plain_values, set_by_name
from ffn_inspect.detect.from_code.interpreter.operators import (
    LONGEST,
    bounded,
    entries_of,
    items_of,
)
from ffn_inspect.detect.from_code.interpreter.tensors import initial_shape, width_of
from ffn_inspect.detect.from_code.interpreter.values import (
    CONSTANTS,
    MISSING,
    Arguments,
    Array,
    Class,
    External,
    Function,
    Instance,
    Partial,
    Term,
    Value,
    is_term,
)

_OF_MATH = ("sqrt", "ceil", "floor", "log", "log2", "exp", "tanh", "erf", "pow", "gcd", "lcm", "isclose")


@lru_cache(maxsize=1024)
def in_library(path: str) -> Value:
    name = External(path)
    if name.package in ("math", "numpy", "torch") and name.path.count(".") == 1:
        if name.name in ("pi", "e", "inf"):
            return getattr(math, name.name)
        if name.name in _OF_MATH and name.package != "torch":
            return on_plain_values(name.path, getattr(math, name.name))
    return _LIBRARY.get(name.path, name)


_OF_ACTIVATIONS = ("forward", "approximate", "negative_slope", "act", "act_fn", "activation", "activation_fn")


def _import_module(machine: Machine, path: Value) -> Value:
    if path in ("torch", "torch.nn", "torch.nn.functional"):
        return External(path)
    machine.foreign_uses += 1
    return MISSING


def _partial(machine: Machine, callee: Value, /, *args: Value, **named: Value) -> Value:
    return Partial(callee, Arguments(list(args), named))


def _cached_call(machine: Machine, function: Value, args: Value, named: Value) -> Value:
    """Calls with the same constants and objects share one result, so a change to it shows in the later ones."""
    if not isinstance(args, tuple) or not isinstance(named, dict):
        return MISSING
    arguments = Arguments(list(args), named)
    if not all(type(value) in CONSTANTS or isinstance(value, Instance) for value in (*args, *named.values())):
        return machine.call(function, arguments)
    key = function, args, tuple(named.items())
    if key not in machine.cached_results:
        result = machine.call(function, arguments)
        if machine.branch:  # the call may not have been made
            return result
        machine.cached_results[key] = machine.held[id(result)] = result
    return machine.cached_results[key]


def _copy(is_deep: bool, machine: Machine, value: Value) -> Value:
    machine.spend(len(value) if isinstance(value, (list, dict)) else 0)

    def inner(item: Value) -> Value:
        return _copy(True, machine, item) if is_deep and type(item) not in CONSTANTS else item

    value = machine.current(value)
    if isinstance(value, Instance):
        machine.spend(len(value.names))
        copy = machine.new_instance(value.kind, value.place)
        copy.names = {name: inner(item) for name, item in value.names.items()}
        copy.pending, copy.is_copy = value.pending, True
        return copy
    if isinstance(value, dict):
        return machine.fresh({key: inner(item) for key, item in value.items()})
    if is_deep and is_term(value, "parameter"):
        return Term(value.op, value.args, value.place, value.named)
    return machine.fresh(list(map(inner, value))) if isinstance(value, list) else value


def _parameters_of(machine: Machine, function: Value) -> Value:
    """By name. All else about them is unknown."""
    is_bound = isinstance(function, Class)
    if is_bound:
        function = function.find("__init__")
    elif isinstance(function, Partial) and len(function.arguments.positional) == 1 and not function.arguments.named:
        function, is_bound = function.callee, True
    if not isinstance(function, Function) or function.frame.file is None:  # a stand-in may lack some
        return MISSING
    signature, count = function.node.args, len(function.positional_names)
    names = [*function.positional_names, signature.vararg and signature.vararg.arg, *function.parameter_names[count:]]
    names.append(signature.kwarg and signature.kwarg.arg)
    names = names[1:] if is_bound else names
    return machine.fresh({name: machine.term("a parameter's description") for name in names if name})


def _entries(machine: Machine, holder: Value) -> Value:
    entries = entries_of(machine, holder)
    return MISSING if entries is None else machine.fresh(dict(entries))


def _set_entry(machine: Machine, holder: Value, key: Value, value: Value = MISSING) -> None:
    if isinstance(holder, Instance):
        set_by_name(machine, holder, key, value)
    else:  # as in `dict.update(plain, ...)`
        machine.spoil(holder)


class _NumpyFloat(float):
    def __round__(self, digits: Value = None) -> Value:
        """numpy scales, rounds and scales back, which is not always Python's answer."""
        return round(float(self)) if digits is None else round(self * 10**digits) / 10**digits


def _linspace(machine: Machine, start: Value, stop: Value, num: Value = 50, dtype: Value = None) -> Value:
    is_known = (
        isinstance(start, (int, float))
        and isinstance(stop, (int, float))
        and isinstance(num, int)
        and 1 < num < LONGEST
    )
    if not is_known or (dtype is not None and dtype is not BUILTINS["float"]):
        return MISSING
    step = (stop - start) / (num - 1)
    return bounded(machine, Array([*(_NumpyFloat(at * step + start) for at in range(num - 1)), _NumpyFloat(stop)]))


def _apply(machine: Machine, function: Value) -> None:
    """`Module.apply` mostly initialises weights. Any other function may change what the modules compute."""
    while isinstance(function, Partial):
        function = function.callee
    name = getattr(function.node, "name", "") if isinstance(function, Function) else getattr(function, "op", "")
    if "init" not in name and "reset" not in name:
        machine.note_unseen_change()
    elif isinstance(function, Function):
        for node in ast.walk(function.node):
            machine.spend()
            match node:
                case ast.Attribute(ast.Name(), attribute, ast.Store()) if attribute in _OF_ACTIVATIONS:
                    machine.note_unseen_change()


def _parameter(machine: Machine, /, data: Value = None, requires_grad: Value = True, **named: Value) -> Value:
    return machine.term("parameter", initial_shape(data), named=named)


def _activation(machine: Machine, name: Value, x: Value, key: Value = None) -> Value:
    """One of our own activations by its name. `key` is the config's value that chose it."""
    return machine.term("activation", x, name, key, width=width_of(x)) if isinstance(name, str) else MISSING


def _numbered(machine: Machine, values: Value, start: Value) -> Value:
    items = items_of(machine, values)
    return MISSING if items is None else machine.fresh({str(at): item for at, item in enumerate(items, start)})


def _auto_class(machine: Machine, auto_class: Value, model_type: Value) -> Value:
    path = machine.files.class_of_type(auto_class, model_type) if isinstance(model_type, str) else None
    return machine.imported(path) if path else MISSING


def _config_class_of(machine: Machine, model_class: Value) -> Value:
    """transformers 5 names it in an annotation."""
    for ancestor in model_class.ancestors:
        if "config_class" in ancestor.names:
            return ancestor.names["config_class"]
        if field := ancestor.fields.get("config"):
            return machine.evaluate(field.annotation, field.frame)
    return MISSING


def _run_own_files(machine: Machine) -> None:
    machine.own_files()


def _run_registrations(machine: Machine, config: Value) -> None:
    """Any file that is imported may register a model for a config of the repository's."""
    if isinstance(config, Instance) and config.kind.is_own:
        machine.own_files()


_PROGRESS_BAR = native("tqdm", lambda machine, items, *args, **named: items)
_NEVER = native("a mode that is off", lambda machine: False)
_LIBRARY: dict[str, Value] = {
    **json_files.FUNCTIONS,
    **kernels.FUNCTIONS,
    "functools.partial": native("partial", _partial),
    "functools.cached_property": descriptor("cached_property"),
    "types.MethodType": native("MethodType", _partial),
    "copy.copy": native("copy", partial(_copy, False)),
    "copy.deepcopy": native("deepcopy", partial(_copy, True)),
    "collections.OrderedDict": BUILTINS["dict"],
    "dataclasses.field": native("field", fields.default_of),
    "dataclasses.fields": native("fields", fields.fields_of),
    "dataclasses.is_dataclass": native("is_dataclass", fields.is_dataclass),
    "numpy.linspace": native("linspace", _linspace),
    "tqdm.tqdm": _PROGRESS_BAR,
    "tqdm.auto.tqdm": _PROGRESS_BAR,
    "tqdm.autonotebook.tqdm": _PROGRESS_BAR,
    "tqdm.notebook.tqdm": _PROGRESS_BAR,
    "importlib.import_module": native("import_module", _import_module),
    "torch.jit.is_scripting": _NEVER,
    "torch.jit.is_tracing": _NEVER,
    "typing.TYPE_CHECKING": False,
    "typing.cast": native("cast", lambda machine, kind, value: value),
    # What the stand-ins need and Python cannot say.
    "_reader.fields": native("fields", fields.fields_of),
    "_reader.is_dataclass": native("is_dataclass", fields.is_dataclass),
    "_reader.parameters_of": native("parameters_of", _parameters_of),
    "_reader.cached_call": native("cached_call", _cached_call),
    "_reader.entries": native("entries", _entries),
    "_reader.set_entry": native("set_entry", _set_entry),
    "_reader.parameter": native("parameter", _parameter),
    "_reader.activation": native("activation", _activation),
    "_reader.with_fields_taken": native("with_fields_taken", fields.with_fields_taken),
    "_reader.buffer": native("buffer", lambda machine, data: None if data is None else machine.term("buffer", data)),
    "_reader.apply": native("apply", _apply),
    "_reader.keys_of_config": native("keys_of_config", fields.keys_of_config),
    "_reader.numbered": native("numbered", _numbered),
    "_reader.run_registrations": native("run_registrations", _run_registrations),
    "_reader.run_own_files": native("run_own_files", _run_own_files),
    "_reader.is_not_known": native("is_not_known", lambda machine, value: isinstance(value, Term)),
    "_reader.config_class_of": native("config_class_of", _config_class_of),
    "_reader.auto_class": native("auto_class", _auto_class),
}
