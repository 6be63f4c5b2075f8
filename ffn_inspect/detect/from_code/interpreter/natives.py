"""Python's built-in functions."""

import ast
import builtins
from collections.abc import Callable
from functools import partial, reduce
from itertools import compress

from ffn_inspect.detect.from_code.interpreter import enums
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.operators import (
    CONTAINERS,
    TENSOR,
    binary,
    bounded,
    computed,
    entries_of,
    is_plain,
    is_torch_function,
    items_of,
    truth,
)
from ffn_inspect.detect.from_code.interpreter.tensors import is_tensor, width_of
from ffn_inspect.detect.from_code.interpreter.values import (
    ANY_NAME,
    CONSTANTS,
    MISSING,
    Arguments,
    Array,
    Class,
    Descriptor,
    Either,
    External,
    Function,
    Instance,
    Native,
    Partial,
    RaisedError,
    Super,
    Term,
    Value,
    is_module,
    is_term,
    is_unknown,
    options_of,
)

_ON_PLAIN_VALUES = ("int", "float", "str", "abs", "min", "max", "sorted", "range", "divmod", "set", "slice")
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (int, float, str, bool, list, tuple, dict, set, slice)}
_ABSTRACT_TYPES: dict[str, type | tuple[type, ...]] = {
    "Number": (int, float),
    "Iterable": CONTAINERS,
    "Sequence": (list, tuple, str, range),
    "Mapping": dict,
    "Dict": dict,
    "List": list,
}
_IN_TORCH_2 = {"torch.nn": ("SiLU", "GELU", "Mish"), "torch.nn.functional": ("silu", "gelu", "mish")}
# What torch's modules have and their stand-ins lack, of the names that code asks for.
_OF_EVERY_MODULE = frozenset(
    {"buffers", "children", "compile", "extra_repr", "forward", "get_submodule", "load_state_dict", "modules"}
    | {"named_buffers", "named_children", "named_modules", "named_parameters", "parameters", "state_dict", "zero_grad"}
    | {"get_buffer", "get_parameter", "register_full_backward_hook", "share_memory"}
)
_OF_MODULES = {
    "Linear": ("reset_parameters",),
    "Conv1d": ("reset_parameters", "in_channels", "out_channels", "kernel_size", "stride", "padding", "groups"),
    "LayerNorm": ("reset_parameters", "normalized_shape", "elementwise_affine"),
    "PReLU": ("reset_parameters", "weight"),
    "LeakyReLU": ("inplace",),
    "ELU": ("inplace",),
}
_NONE_TYPE = Class(born=0, name="NoneType")


def builtin(machine: Machine, name: str) -> Value:
    if name in BUILTINS:
        return BUILTINS[name]
    return External(f"builtins.{name}")


def native(name: str, function: Callable[..., Value]) -> Native:
    """`function` takes the machine and the call's own arguments. What it does not cover is unknown."""

    def call(machine: Machine, arguments: Arguments) -> Value:
        try:
            result = MISSING if arguments.is_open else function(machine, *arguments.positional, **arguments.named)
        except TypeError:
            result = MISSING
        return machine.term(f"{name}()", *arguments.positional) if result is MISSING else result

    return Native(name, call)


def on_plain_values(name: str, function: Callable[..., Value]) -> Native:
    def call(machine: Machine, /, *args: Value, **named: Value) -> Value:
        if any(isinstance(arg, range) and items_of(machine, arg) is None for arg in args):
            return MISSING
        if not is_plain(machine, (args, named)) or (
            function is str and any(isinstance(a, (Class, Instance)) for a in args)
        ):
            return MISSING
        return machine.fresh(computed(machine, function, *args, **named))

    return native(name, call)


def _on_items(name: str, function: Callable[..., Value]) -> Native:
    """For functions that arrange items without looking at them."""

    def call(machine: Machine, /, *args: Value, **named: Value) -> Value:
        lists = [arg if isinstance(arg, int) else items_of(machine, arg) for arg in args]
        if None in lists:
            return MISSING
        result = computed(machine, function, *lists, **named)
        return result if isinstance(result, (tuple, int)) else machine.fresh(bounded(machine, list(result)))

    return native(name, call)


def dict_of(machine: Machine, source: Value = (), /, **named: Value) -> Value:
    entries = entries_of(machine, source)
    pairs = items_of(machine, source) if entries is None else list(entries.items())
    if pairs is None or not all(isinstance(p, (tuple, list)) and p and is_plain(machine, p[0]) for p in pairs):
        return MISSING
    return machine.fresh(computed(machine, dict, pairs) | named)


def _len(machine: Machine, value: Value) -> Value:
    items = items_of(machine, value)
    return MISSING if items is None else len(items)


def _sum(machine: Machine, values: Value, start: Value = 0) -> Value:
    items = items_of(machine, values)
    if items is None:
        return MISSING
    if all(isinstance(item, (int, float)) for item in (*items, start)):
        return computed(machine, sum, items, start)
    if isinstance(start, int) and start == 0:
        start, *items = items
    return reduce(partial(binary, machine, ast.Add), items, start)


def _next(machine: Machine, iterator: Value, *default: Value) -> Value:
    """An iterator is a list of its own, from which this takes the first."""
    if type(iterator) is not list:
        return MISSING
    return default[0] if default and not iterator else machine.call_with(machine.attribute(iterator, "pop"), 0)


def _round(machine: Machine, number: Value, digits: Value = None) -> Value:
    is_known = isinstance(number, (int, float)) and (digits is None or digits in range(20))
    return computed(machine, round, number, digits) if is_known else MISSING


def _some(wanted: bool, machine: Machine, values: Value) -> Value:
    """`any` looks for a true item, and `all` for a false one."""
    items = items_of(machine, values)
    answers = {None} if items is None else {truth(machine, item) for item in items}
    if wanted in answers:
        return wanted
    return MISSING if None in answers else not wanted


def _bool(machine: Machine, value: Value = False) -> Value:
    answer = truth(machine, value)
    return MISSING if answer is None else answer


def _map(machine: Machine, function: Value, values: Value) -> Value:
    items = items_of(machine, values)
    return MISSING if items is None else [machine.call_with(function, item) for item in items]


def _filter(machine: Machine, test: Value, values: Value) -> Value:
    items = items_of(machine, values)
    answers = [truth(machine, item if test is None else machine.call_with(test, item)) for item in items or ()]
    return MISSING if items is None or None in answers else machine.fresh(list(compress(items, answers)))


def _getattr(machine: Machine, owner: Value, name: Value, default: Value = MISSING) -> Value:
    if not isinstance(name, str):
        return MISSING
    value = _attribute_if_any(machine, owner, name)
    if isinstance(value, Either) and MISSING in value.options:
        return machine.either([default if option is MISSING else option for option in value.options], value.choice)
    return default if value is MISSING else value


def _hasattr(machine: Machine, owner: Value, name: Value) -> Value:
    if isinstance(name, str) and isinstance(owner, External) and name in _IN_TORCH_2.get(owner.path, ()):
        return True
    if not isinstance(name, str) or is_unknown(owner):
        return MISSING
    options = options_of(_attribute_if_any(machine, owner, name))
    may_have_any = isinstance(owner, Instance) and (owner.kind.foreign_ancestors or ANY_NAME in owner.names)
    if (may_have_any and name not in owner.names) or (len(options) > 1 and MISSING in options):
        return MISSING
    return options[0] is not MISSING


def _attribute_if_any(machine: Machine, owner: Value, name: str) -> Value:
    if is_inherited_from_torch(owner, name):
        return machine.term(f"the attribute {name}")
    try:
        return machine.attribute(owner, name)
    except RaisedError:
        return MISSING


def is_inherited_from_torch(owner: Value, name: str) -> bool:
    if not is_module(owner) or name in owner.names or owner.kind.find(name) is not MISSING:
        return False
    return name in _OF_EVERY_MODULE or any(name in _OF_MODULES.get(kind, ()) for kind in owner.kind.stand_ins)


def set_by_name(machine: Machine, owner: Value, name: Value, value: Value = MISSING) -> Value:
    if isinstance(name, str):
        machine.set_attribute(owner, name, value)
    elif is_unknown(owner):
        machine.set_attribute(owner, "", value)
    elif isinstance(owner, Instance):
        for each in [*owner.names, ANY_NAME]:
            machine.set_attribute(owner, each, machine.term("setattr with a name that is not known"))
    return None


def _isinstance(machine: Machine, value: Value, kinds: Value) -> Value:
    machine.spend()
    if is_term(kinds, "bitwise_or"):
        kinds = kinds.args
    if isinstance(kinds, tuple):
        return _some(True, machine, [_unknown_if_missing(machine, _isinstance(machine, value, k)) for k in kinds])
    if width_of(value) or (isinstance(value, Term) and is_tensor(value)):
        return kinds.name == "Tensor" if isinstance(kinds, (External, Native)) else MISSING
    if is_torch_function(value) and isinstance(kinds, (Native, Class)):
        return False
    if is_unknown(value):
        return MISSING
    if isinstance(kinds, Native) and kinds.name in _TYPES:
        if isinstance(value, Instance):
            return value.kind.stands_in_for({"dict": "Dict", "tuple": "NamedTuple"}.get(kinds.name, ""))
        return isinstance(value, _TYPES[kinds.name]) and not isinstance(value, Array)
    if isinstance(kinds, Native) and kinds.name == "type":
        return isinstance(value, Class)
    if isinstance(kinds, Class) and enums.is_enum(kinds) and not enums.has_objects(kinds):
        return MISSING if type(value) in CONSTANTS and value is not None else False
    if isinstance(kinds, Class):
        return isinstance(value, Instance) and kinds in value.kind.ancestors
    if kinds is None or kinds is _NONE_TYPE:
        return value is None
    if isinstance(kinds, External) and kinds.name in _ABSTRACT_TYPES and not isinstance(value, Instance):
        return isinstance(value, _ABSTRACT_TYPES[kinds.name])
    is_abstract = isinstance(kinds, External) and kinds.package in ("collections", "typing", "numbers", "builtins")
    return MISSING if is_abstract or isinstance(value, Instance) or not isinstance(kinds, External) else False


def _unknown_if_missing(machine: Machine, value: Value) -> Value:
    return machine.term("isinstance()") if value is MISSING else value


def _type(machine: Machine, value: Value) -> Value:
    if isinstance(value, Either) and not isinstance(value.options[0], Term):
        return machine.for_each_option(value, partial(machine.call_with, BUILTINS["type"]))
    if isinstance(value, Instance):
        return value.kind
    if value is None:
        return _NONE_TYPE
    if width_of(value):
        return TENSOR
    names = [name for name, kind in _TYPES.items() if isinstance(value, kind) and not isinstance(value, Array)]
    return BUILTINS[names[-1]] if names else MISSING  # the last, as a bool is an int too


def _issubclass(machine: Machine, kind: Value, base: Value) -> Value:
    return base in kind.ancestors if isinstance(kind, Class) and isinstance(base, Class) else MISSING


def _callable(machine: Machine, value: Value) -> Value:
    if isinstance(value, Instance):
        return value.kind.find("__call__") is not MISSING
    return MISSING if isinstance(value, (Term, Either)) else isinstance(value, (Function, Class, Partial, External))


def _super(machine: Machine, after: Value, receiver: Value) -> Value:
    return Super(after, receiver) if isinstance(after, Class) else MISSING


def descriptor(kind: str) -> Native:
    return native(kind, lambda machine, function: Descriptor(kind, function))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "dict": dict_of,
    "len": _len,
    "sum": _sum,
    "next": _next,
    "round": _round,
    "any": partial(_some, True),
    "all": partial(_some, False),
    "bool": _bool,
    "map": _map,
    "getattr": _getattr,
    "hasattr": _hasattr,
    "setattr": set_by_name,
    "delattr": set_by_name,
    "isinstance": _isinstance,
    "issubclass": _issubclass,
    "type": _type,
    "filter": _filter,
    "callable": _callable,
    "super": _super,
    "vars": lambda machine, owner: machine.attribute(owner, "__dict__"),
    "print": lambda machine, *args, **named: None,
}
BUILTINS: dict[str, Native] = {
    **{name: on_plain_values(name, getattr(builtins, name)) for name in _ON_PLAIN_VALUES},
    **{name: _on_items(name, getattr(builtins, name)) for name in ("list", "tuple", "enumerate", "zip", "reversed")},
    **{name: descriptor(name) for name in ("property", "staticmethod", "classmethod")},
    **{name: native(name, function) for name, function in _FUNCTIONS.items()},
    "frozenset": on_plain_values("frozenset", set),
    "iter": _on_items("iter", list),
}
