"""Reading and writing attributes."""

import ast

from ffn_inspect.detect.from_code.interpreter import methods, natives, tensors
from ffn_inspect.detect.from_code.interpreter.building import complete
from ffn_inspect.detect.from_code.interpreter.machine import ATTENTION, Machine
from ffn_inspect.detect.from_code.interpreter.operators import TENSOR
from ffn_inspect.detect.from_code.interpreter.values import (
    ANY_NAME,
    CONSTANTS,
    MISSING,
    Arguments,
    Class,
    Descriptor,
    Either,
    External,
    Function,
    Instance,
    Native,
    Partial,
    RaisedError,
    SharedModuleChangedError,
    Super,
    Term,
    Value,
    is_among_modules,
    is_module,
    is_term,
    terms_in,
)

# In transformers 4, models such as `CLIPVisionModel` held all their parts in one such attribute.
INNER_TOWERS = {"vision_model": "VisionModel", "text_model": "TextModel"}
# Attributes that code sets on all its modules, and that leave an FFN's function alone.
_OF_TRAINING = ("weight", "data", "config", "training", "gradient_checkpointing", "p", "inplace", "dtype", "device")


def attribute(machine: Machine, owner: Value, name: str) -> Value:
    if isinstance(owner, Instance):
        return _through_hook(machine, owner, name) if owner.kind.has_hooks else _of_instance(machine, owner, name)
    if isinstance(owner, Term) and name != "__class__":
        return tensors.attribute(machine, owner, name)
    if name == "__class__" and not isinstance(owner, (Class, Super)):
        return machine.call_with(natives.builtin(machine, "type"), owner)
    if name == "__name__" and (isinstance(owner, Native) or owner is TENSOR):
        return owner.name
    if isinstance(owner, External):
        if owner.path == "builtins.object" and name in _OF_OBJECT:
            return _OF_OBJECT[name]
        return machine.imported(f"{owner.path}.{name}")
    if isinstance(owner, Either) and not all(isinstance(option, (Term, Either)) for option in owner.options):
        return machine.for_each_option(owner, lambda option: attribute(machine, option, name))
    if isinstance(owner, Either):
        return tensors.attribute(machine, owner, name)
    if isinstance(owner, Class):
        return owner.name if name == "__name__" else _inherited(machine, owner, owner, name)
    if isinstance(owner, Super):
        kind = owner.receiver.kind if isinstance(owner.receiver, Instance) else owner.receiver
        if isinstance(kind, Class) and owner.after in kind.ancestors:
            return _inherited(machine, owner.receiver, kind, name, kind.ancestors.index(owner.after) + 1)
    if isinstance(owner, Descriptor) and name == "setter":
        return Native(name, lambda _, given: Descriptor(owner.kind, owner.function, *given.positional[:1]))
    if isinstance(owner, Function) and name == "__name__":
        return getattr(owner.node, "name", "<lambda>")
    if isinstance(owner, Function) and name == "__get__":
        return Native(name, lambda _, given: Partial(owner, Arguments(given.positional[:1])))
    if isinstance(owner, Native) and owner.name == "dict":
        return machine.imported("builtins.dict").find(name)
    return methods.method(owner, name)


def _through_hook(machine: Machine, instance: Instance, name: str) -> Value:
    hook = instance.kind.find("__getattribute__")
    if hook is MISSING:
        return _of_instance(machine, instance, name)
    try:
        return machine.call_with(hook, instance, name)
    except RaisedError:
        return MISSING


def _get_without_hook(machine: Machine, owner: Value, name: Value) -> Value:
    if not isinstance(owner, Instance) or not isinstance(name, str):
        return MISSING
    value = _of_instance(machine, owner, name)
    if value is MISSING:
        raise RaisedError(machine.place)
    return value


def _of_instance(machine: Machine, instance: Instance, name: str) -> Value:
    if instance.pending:
        complete(machine, instance)
    mapped = _mapped(instance, name)
    if machine.overwritten and not machine.overwritten.isdisjoint((name, mapped)):
        return machine.term(f"{name}, which a loader sets,")
    name = mapped
    is_news = machine.trace is not None and name not in machine.read_in_forwards
    if is_news and not _is_attention(instance.names.get(name)):
        machine.read_in_forwards.add(name)
    if name in instance.names:
        return instance.names[name]
    if name == "__class__":
        return instance.kind
    if name == "__dict__":
        _refuse_if_shared(machine, instance)
        machine.outside_writes += 1
        machine.owners_of_dicts[id(instance.names)] = instance
        return instance.names
    value = _inherited(machine, instance, instance.kind, name)
    if ANY_NAME in instance.names and not isinstance(value, Partial):
        return machine.term(f"{name}, which may have been set,")
    if value is MISSING and name in INNER_TOWERS and _is_installed(instance.kind, INNER_TOWERS[name]):
        return instance
    fallback = instance.kind.find("__getattr__")
    if value is not MISSING or fallback is MISSING or name.startswith("_"):
        return value
    if natives.is_inherited_from_torch(instance, name):  # so `__getattr__` is not asked
        return MISSING
    return machine.call_with(fallback, instance, name)


def _is_installed(kind: Class, ending: str) -> bool:
    """Whether it is, or derives from, a class of transformers whose name ends so."""
    return any(not ancestor.is_own and ancestor.name.endswith(ending) for ancestor in kind.ancestors)


def _is_attention(value: Value) -> bool:
    return is_module(value) and ATTENTION.search(value.kind.name) is not None


def _mapped(instance: Instance, name: str) -> str:
    """A config can give its keys second names."""
    if "PreTrainedConfig" not in instance.kind.stand_ins:
        return name
    aliases = instance.kind.find("attribute_map")
    alias = aliases.get(name) if isinstance(aliases, dict) else None
    return alias if isinstance(alias, str) else name


def _inherited(machine: Machine, receiver: Value, kind: Class, name: str, start: int = 0) -> Value:
    machine.spend(len(kind.ancestors))
    value = kind.find(name, start)
    if value is MISSING and name in _OF_OBJECT:
        return _OF_OBJECT[name] if receiver is kind else Partial(_OF_OBJECT[name], Arguments([receiver]))
    if value is MISSING and kind.foreign_ancestors:
        base = kind.foreign_ancestors[0]
        return machine.term(f"{base.path}.{name}" if isinstance(base, External) else f"the inherited {name}")
    return _bound(machine, value, receiver, kind)


def _bound(machine: Machine, value: Value, receiver: Value, kind: Class) -> Value:
    if isinstance(value, Either):
        return machine.for_each_option(value, lambda option: _bound(machine, option, receiver, kind))
    if isinstance(value, Function) and receiver is not kind:
        return Partial(value, Arguments([receiver]))
    if not isinstance(value, Descriptor):
        return value
    if value.kind == "classmethod":
        return Partial(value.function, Arguments([kind]))
    if value.kind == "cached_property" and isinstance(receiver, Instance):
        result = machine.call_with(value.function, receiver)
        if type(result) not in CONSTANTS:  # only then can it be told from a second result
            set_attribute(machine, receiver, str(attribute(machine, value.function, "__name__")), result)
        return result
    if value.kind == "property":
        return value if receiver is kind else _property(machine, value.function, receiver)
    return value.function


def _property(machine: Machine, getter: Value, receiver: Value) -> Value:
    """A config may list the kinds of all layers anew each time that a layer asks for its own."""
    is_settled = not (machine.branch or is_module(receiver) or receiver in machine.unseen)
    if not (machine.shares_modules and is_settled and _makes_a_list(getter)):
        return machine.call_with(getter, receiver)
    key = getter, receiver, machine.outside_writes
    if key not in machine.lists_of_properties:
        value = machine.call_with(getter, receiver)
        if type(value) is not list or not CONSTANTS.issuperset(map(type, value)):
            return value
        machine.lists_of_properties[key] = value
    machine.spend(len(machine.lists_of_properties[key]))
    return list(machine.lists_of_properties[key])


def _makes_a_list(getter: Value) -> bool:
    match getter:
        case Function(ast.FunctionDef(body=[ast.Return(ast.ListComp())] | [ast.Expr(), ast.Return(ast.ListComp())])):
            return True
    return False


def set_attribute(machine: Machine, owner: Value, name: str, value: Value) -> None:
    machine.note_change_to_unknown(owner, name, value)
    if isinstance(owner, Instance):
        hook = owner.kind.find("__setattr__") if owner.kind.has_hooks else MISSING
        if hook is MISSING or value is MISSING or name == ANY_NAME:
            _set_on_instance(machine, owner, _mapped(owner, name), value)
        else:
            machine.call_with(hook, owner, name, value)
    elif isinstance(owner, Either):
        machine.for_each_option(owner, lambda option: set_attribute(machine, option, name, value))
    elif isinstance(owner, External):
        machine.outside_writes += 1
        machine.library_writes += 1
        machine.write(machine.patches, f"{owner.path}.{name}", value)
    elif isinstance(owner, Class):
        machine.outside_writes += 1
        machine.library_writes += 1
        machine.held[id(value)] = value
        machine.write(owner, name, value)
    elif name == "data" and (tensors.width_of(owner) or is_term(owner, "parameter")):
        tensors.overwrite(machine, owner, value)
    elif isinstance(owner, Term) and name == "bias":
        machine.unknown_calls.add("register_parameter")
    elif isinstance(owner, Term):
        may_matter = _is_behaviour(value) or _is_setting(owner, name, value)
        if may_matter and not _is_of_a_library(owner):
            machine.note_unseen_change(name)


def _set_without_hook(machine: Machine, owner: Value, name: Value, value: Value) -> None:
    if isinstance(owner, Instance) and isinstance(name, str):
        _set_on_instance(machine, owner, _mapped(owner, name), value)
    else:
        natives.set_by_name(machine, owner, name, value)


def _is_of_a_library(owner: Term) -> bool:
    """Whether it is part of what a library made from constants, and so none of the modules that were built."""
    for term in terms_in(owner):
        given = [value for value in (*term.args, *term.named.values()) if not _is_constant(value)]
        is_call_of_library = "." in term.op and " " not in term.op and bool(term.args)
        if not all(isinstance(value, Term) for value in given):
            return False
        if not (given or is_call_of_library or term.op == "an index"):
            return False
    return True


def _is_constant(value: Value) -> bool:
    return type(value) in CONSTANTS or (isinstance(value, Class) and not value.is_own)


def _is_setting(owner: Term, name: str, value: Value) -> bool:
    return name not in _OF_TRAINING and not is_module(value) and is_among_modules(owner)


def _is_behaviour(value: Value) -> bool:
    if is_module(value):
        return not value.kind.name.endswith("Norm")
    return isinstance(value, (Function, Partial)) or (isinstance(value, External) and value.name in tensors.ELEMENTWISE)


def _set_on_instance(machine: Machine, instance: Instance, name: str, value: Value) -> None:
    if instance.pending:
        complete(machine, instance)
    declared = instance.kind.find(name)
    if isinstance(declared, Descriptor) and declared.kind == "property":
        if declared.setter:
            machine.call_with(declared.setter, instance, value)
        return
    _refuse_if_shared(machine, instance)
    if is_module(value) and "_modules" in instance.names and instance.kind.stands_in_for("ModuleList"):
        machine.call_with(attribute(machine, instance, "add_module"), name, value)  # a `Sequential` then runs it too
        return
    if name in ("__class__", "__dict__"):
        _replace_whole(machine, instance, name, value)
        return
    if not is_module(instance):
        machine.outside_writes += instance not in machine.unseen
        if isinstance(value, (list, dict)):
            machine.held[id(value)] = value
    machine.write(instance, name, value)


def _replace_whole(machine: Machine, instance: Instance, name: str, value: Value) -> None:
    """Its class, or all its attributes."""
    machine.outside_writes += not is_module(instance)
    if name == "__class__" and isinstance(value, Class) and instance.born == machine.branch:
        instance.kind = value
    elif value is not instance:  # a dict whose entries are its attributes is taken to be so anyway
        for each in [*instance.names, ANY_NAME, "forward"]:
            machine.write(instance, each, machine.term(f"what a new {name} gives"))


def _refuse_if_shared(machine: Machine, instance: Instance) -> None:
    if instance.is_shared and machine.trace is None:
        raise SharedModuleChangedError


_OF_OBJECT = {
    "__getattribute__": natives.native("__getattribute__", _get_without_hook),
    "__setattr__": natives.native("__setattr__", _set_without_hook),
}
