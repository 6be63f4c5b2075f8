"""The annotated fields of dataclasses, and of the configs of transformers."""

import ast
from contextlib import suppress

from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.natives import set_by_name
from ffn_inspect.detect.from_code.interpreter.operators import bounded
from ffn_inspect.detect.from_code.interpreter.values import (
    ANY_NAME,
    MISSING,
    Class,
    Either,
    Field,
    Instance,
    RaisedError,
    Term,
    Value,
    keys_of,
)


def default_of(machine: Machine, /, default: Value = MISSING, default_factory: Value = None, **others: Value) -> Value:
    return machine.call_with(default_factory) if default_factory else default


def fields_of(machine: Machine, owner: Value) -> Value:
    kind = owner.kind if isinstance(owner, Instance) else owner
    if not isinstance(kind, Class):
        return MISSING
    field_class = Class(born=machine.branch, name="Field")
    fields = []
    for name, field in bounded(machine, kind.all_fields).items():
        names = {"name": name, "type": _type_of(machine, field)}
        fields.append(Instance(born=machine.branch, names=names, kind=field_class, place=machine.place))
    return tuple(fields)


def _type_of(machine: Machine, field: Field) -> Value:
    if field.declared is not None:
        return field.declared
    declared = machine.term("a type")
    match field.annotation:
        case ast.Name() | ast.Subscript(ast.Name("Optional" | "Union")):
            with suppress(RaisedError):
                declared = machine.evaluate(field.annotation, field.frame)
    if not machine.branch:  # what a branch makes is undone with it
        field.declared = declared
    return declared


def is_dataclass(machine: Machine, value: Value) -> Value:
    kind = value.kind if isinstance(value, Instance) else value
    if isinstance(value, (Term, Either)):
        return MISSING
    return isinstance(kind, Class) and any(ancestor.is_dataclass for ancestor in kind.ancestors)


def with_fields_taken(machine: Machine, config: Value, positional: Value, named: Value) -> Value:
    """Set the fields that a config's class declares, and give the other arguments."""
    fields = bounded(machine, config.kind.all_fields)
    if not isinstance(named, dict) or not _are_in_place(positional, list(fields)):
        set_by_name(machine, config, named, named)
        return machine.fresh({})
    named = dict(zip(fields, positional, strict=False)) | named
    for name in fields.keys() & named.keys():
        machine.set_attribute(config, name, named[name])
    return machine.fresh({name: value for name, value in named.items() if name not in fields})


def _are_in_place(positional: Value, names: list[str]) -> bool:
    """transformers 4 took a config's keys by position. The keys that the values come from must confirm the order."""
    if not isinstance(positional, tuple) or len(positional) > len(names):
        return False
    sources = {name: keys_of(value) for name, value in zip(names, positional, strict=False) if keys_of(value)}
    is_confirmed = all(name == key.rpartition(".")[2] for name, keys in sources.items() for key in keys)
    return is_confirmed and bool(sources or not positional)


def keys_of_config(machine: Machine, config: Value) -> Value:
    """A copy, so that unlike `vars` it counts as no change, and the layers that are built from it stay alike."""
    if ANY_NAME in config.names:
        return MISSING
    defaults = {name: config.kind.find(name) for name in bounded(machine, config.kind.all_fields)}
    keys = {name: value for name, value in defaults.items() if value is not MISSING} | bounded(machine, config.names)
    for name, value in keys.items():
        if isinstance(value, Instance) and value.kind.stands_in_for("PreTrainedConfig"):
            keys[name] = machine.call_with(machine.attribute(value, "to_dict"))
    return machine.fresh(keys)
