"""The methods of Python's strings, numbers and containers."""

import re
from functools import partial

from ffn_inspect.detect.from_code.interpreter.json_files import PathText, attribute_of_path
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.natives import dict_of, native, set_by_name
from ffn_inspect.detect.from_code.interpreter.operators import (
    CONTAINERS,
    LONGEST,
    are_short_constants,
    bounded,
    computed,
    is_plain,
    items_of,
    set_item,
    too_large,
)
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
    Array,
    Value,
)

_OF_TEXT = ("lower", "upper", "strip", "lstrip", "rstrip", "startswith", "endswith", "split", "rsplit", "partition")
_OF_TEXT_TOO = (
    "removeprefix",
    "removesuffix",
    "isdigit",
    "find",
    "count",
    "replace",
    "join",
    "title",
    "capitalize",
    "rpartition",
    "rfind",
    "isalpha",
    "isnumeric",
)
_CHANGING = (
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "update",
    "setdefault",
    "add",
    "discard",
    "clear",
    "reverse",
    "sort",
)
_CHANGING_TOO = ("popitem", "move_to_end", "__setitem__", "__delitem__", "difference_update", "intersection_update")
_OF_SETS = ("intersection", "union", "difference", "issubset", "issuperset", "isdisjoint")
_READING = ("get", "items", "keys", "values", "copy", "index", "count")


def method(owner: Value, name: str) -> Value:
    if isinstance(owner, PathText):
        return attribute_of_path(owner, name)
    if isinstance(owner, (str, int)) and name == "value":
        return owner  # as a member of an enum
    if isinstance(owner, float) and name == "is_integer":
        return native(name, lambda machine: owner.is_integer())
    if isinstance(owner, str) and name == "format":
        return native(name, partial(_format, owner))
    if isinstance(owner, Array) and name == "tolist":
        return native(name, lambda machine: machine.fresh(list(map(float, owner))))
    if isinstance(owner, str) and name in (*_OF_TEXT, *_OF_TEXT_TOO):
        return native(name, partial(_text_method, owner, name))
    if isinstance(owner, CONTAINERS) and name in (*_CHANGING, *_READING) and hasattr(owner, name):
        return native(name, partial(_container_method, owner, name))
    if isinstance(owner, set) and name in _OF_SETS:
        return native(name, partial(_set_method, owner, name))
    if isinstance(owner, (list, dict, set)) and name in _CHANGING_TOO:
        return native(name, partial(_unknown_change, owner))
    return MISSING


def _unknown_change(container: Value, machine: Machine, /, *args: Value, **named: Value) -> Value:
    machine.spoil(container)
    return MISSING


def _set_method(owner: Value, name: str, machine: Machine, /, other: Value) -> Value:
    machine.spend(len(owner))
    items = items_of(machine, other)
    if items is None or not is_plain(machine, (owner, items)):
        return MISSING
    result = computed(machine, getattr(owner, name), items)
    return machine.fresh(bounded(machine, result)) if isinstance(result, set) else result


def _text_method(text: str, name: str, machine: Machine, /, *args: Value) -> Value:
    if not is_plain(machine, (text, args)):
        return MISSING
    if name in ("replace", "join") and len(text) * len(str(args)) > 16 * LONGEST:
        raise too_large(machine)
    return computed(machine, getattr(str, name), text, *args)


def _format(text: str, machine: Machine, /, *args: Value, **named: Value) -> Value:
    """Only plain fields. Others could reach the attributes of our own objects, or make a string of any length."""
    fields = text.count("{")
    if fields > 100 or len(re.findall(r"\{\w*\}", text)) != fields:
        return MISSING
    is_known = are_short_constants(machine, (*args, *named.values()))
    return computed(machine, str.format, text, *args, **named) if is_known else MISSING


def _container_method(owner: Value, name: str, machine: Machine, /, *args: Value, **named: Value) -> Value:
    machine.spend(len(owner) if name != "append" and not isinstance(owner, range) else 0)
    if name == "extend" and args:
        args = (items_of(machine, args[0]),)
    if name == "update" and isinstance(owner, dict):
        args, named = (dict_of(machine, *args, **named),), {}
        is_known = args[0] is not MISSING
        if not is_known and id(owner) in machine.owners_of_dicts:
            return set_by_name(machine, machine.owners_of_dicts[id(owner)], MISSING)
    elif name in ("index", "count", "remove", "sort", "update"):
        is_known = is_plain(machine, (owner, args, named)) and not any(isinstance(v, range) for v in (owner, *args))
    else:
        is_known = args != (None,) if name == "extend" else name == "append" or is_plain(machine, args[:1])
    if is_known and isinstance(owner, dict) and name in ("pop", "setdefault") and machine.is_uncertain_for(owner):
        result = owner.get(args[0], args[1] if len(args) > 1 else None)
        if (args[0] in owner) == (name == "pop"):
            set_item(machine, owner, args[0], result)
        return result
    if name in _CHANGING and not is_known:
        machine.spoil(owner)
    if not is_known or (name in _CHANGING and not machine.may_change(owner)):
        return MISSING
    result = computed(machine, getattr(owner, name), *args, **named)
    if len(owner) > LONGEST:
        raise too_large(machine)
    if name in ("items", "keys", "values"):
        return _view(machine, owner, list(result))
    return machine.fresh(result) if name == "copy" else result


def _view(machine: Machine, owner: Value, items: list[Value]) -> Value:
    if machine.frames[-1].file:  # a stand-in takes it for a copy
        machine.views.setdefault(id(owner), []).append((owner, items))
    return machine.fresh(items)
