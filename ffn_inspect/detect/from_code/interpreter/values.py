"""What the interpreter computes with, besides Python's own numbers, strings and containers."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

Value = Any


class _Missing:
    """What a name holds that is not bound."""


MISSING = _Missing()
ANY_NAME = "<any name>"  # an object has this attribute once one has been set whose name is not known
# Source can hand any value to any operation. Where Python would fail on it, so may the reader.
FAULTS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Place(Struct, frozen=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Term(Struct, eq=False):
    """A value that is not known, as the operation that gave it. `op` is torch's name for it where there is one."""

    op: str
    args: tuple[Value, ...]
    place: Place
    named: dict[str, Value] = {}
    width: int | None = None  # the length of the channel axis, if it comes from a projection
    depth: int = 0  # how many operations lead up to it

    def argument(self, position: int, name: str, default: Value = None) -> Value:
        return self.args[position] if position < len(self.args) else self.named.get(name, default)


class Either(Struct, eq=False):
    """One of several values. Those of one `choice` go together: all take their first option, or all their second."""

    options: tuple[Value, ...]
    choice: int
    place: Place

    @property
    def depth(self) -> int:
        return max((option.depth for option in self.options if isinstance(option, (Term, Either))), default=0)


class External(Struct, frozen=True):
    """A name in a library whose source is not read."""

    path: str

    @property
    def package(self) -> str:
        return self.path.partition(".")[0]

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class Import(Struct, frozen=True):
    """An imported name, whose file is read when it is first used."""

    path: str


class Lazy(Struct, eq=False):
    """An iterator in a variable. Its items are computed when it is read, which can be done once."""

    compute: Callable[[], Value]
    is_read: bool = False


class Arguments(Struct):
    positional: list[Value] = []
    named: dict[str, Value] = {}
    is_open: bool = False  # there may be more, which are not known

    def after(self, first: Value) -> "Arguments":
        return Arguments([first, *self.positional], self.named, self.is_open)


class Namespace(Struct, eq=False, kw_only=True):
    born: int  # the branch in which it was made
    names: dict[str, Value] = {}


class Frame(Namespace, eq=False, kw_only=True):
    """The variables of a file, a class body or a call."""

    file: str | None  # `None` for a stand-in, whose lines are never cited
    package: str
    outer: "Frame | None" = None
    owner: "Class | None" = None  # the class whose body or method it is
    function: "Function | None" = None
    receiver: Value = None
    is_class_body: bool = False
    outer_names: set[str] = set()  # those declared `global` or `nonlocal`
    starred: list[str] = []  # the modules of `from ... import *`
    returned: list[Value] = []  # by branches that may or may not be taken


class Function(Struct, eq=False):
    node: ast.FunctionDef | ast.Lambda
    frame: Frame
    defaults: dict[str, Value]
    positional_names: list[str]
    parameter_names: list[str]  # with those that are keywords only


class Descriptor(Struct, eq=False):
    kind: str  # `property`, `cached_property`, `staticmethod` or `classmethod`
    function: Value
    setter: Value = None


class Partial(Struct, eq=False):
    """A callable with its first arguments, which is also what a bound method is."""

    callee: Value
    arguments: Arguments


class Native(Struct, frozen=True):
    """A function of our own, which takes the machine and the arguments."""

    name: str
    function: Callable[..., Value]


class Field(Struct):
    annotation: ast.expr
    frame: Frame
    is_positional: bool
    declared: Value = None  # what the annotation gives, once that was asked for


class Class(Namespace, eq=False, kw_only=True):
    name: str
    ancestors: list["Class"] = []  # in the order of lookup, with itself first
    foreign_bases: list[Value] = []  # those that could not be read
    foreign_ancestors: list[Value] = []  # those of all its ancestors
    fields: dict[str, Field] = {}  # the annotated names
    has_hooks: bool = False  # it has a `__setattr__` or a `__getattribute__`
    is_dataclass: bool = False
    is_frozen: bool = False  # as a dataclass
    is_stand_in: bool = False
    is_own: bool = False  # it is defined in the repository
    stand_ins: frozenset[str] = frozenset()  # the names of those among its ancestors

    def find(self, name: str, start: int = 0) -> Value:
        for ancestor in self.ancestors[start:] if start else self.ancestors:
            if name in ancestor.names:
                return ancestor.names[name]
        return MISSING

    @property
    def all_fields(self) -> dict[str, Field]:
        return {name: field for ancestor in reversed(self.ancestors) for name, field in ancestor.fields.items()}

    def stands_in_for(self, name: str) -> bool:
        return name in self.stand_ins


class Instance(Namespace, eq=False, kw_only=True):
    kind: Class
    place: Place
    pending: Arguments | None = None  # its constructor's, while it has not been needed
    is_shared: bool = False  # it stands for several that were built alike
    is_copy: bool = False
    helpers: list["Instance"] = []  # the objects other than modules that a module's constructor made

    @property
    def children(self) -> dict[str, Value]:
        """Its attributes, with the members of a container under their own names."""
        members = self.names.get("_modules")
        return self.names | members if isinstance(members, dict) else self.names


class Super(Struct, eq=False):
    after: Class
    receiver: Value


class Array(list[Value]):
    """Of numpy. It has items as a list has, but not its arithmetic."""

    def __getitem__(self, index: Any) -> Value:
        found = super().__getitem__(index)
        return Array(found) if isinstance(index, slice) else found


class KeyedInt(int):
    keys: tuple[str, ...]


class KeyedFloat(float):
    keys: tuple[str, ...]


class KeyedStr(str):
    keys: tuple[str, ...]


_KEYED: dict[type, type] = {int: KeyedInt, float: KeyedFloat, str: KeyedStr}
CONSTANTS = frozenset({*_KEYED, *_KEYED.values(), bool, type(None)})
UNKNOWNS = frozenset({Term, Either, External})


def keyed(value: Value, keys: tuple[str, ...]) -> Value:
    """The same number or string, which remembers the config keys that it comes from."""
    if not keys or type(value) not in _KEYED:
        return value
    marked = _KEYED[type(value)](value)
    marked.keys = keys
    return marked


def keys_of(*values: Value) -> tuple[str, ...]:
    keys: tuple[str, ...] = ()
    for value in values:
        if isinstance(value, (KeyedInt, KeyedFloat, KeyedStr)):
            keys = tuple(dict.fromkeys(keys + value.keys)) if keys else value.keys
    return keys


def is_unknown(value: Value) -> bool:
    return type(value) in UNKNOWNS


def is_module(value: Value) -> bool:
    return isinstance(value, Instance) and "Module" in value.kind.stand_ins


def is_term(value: Value, *ops: str) -> bool:
    return isinstance(value, Term) and value.op in ops


def options_of(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def terms_in(value: Value, stop: Callable[[Term], bool] = lambda term: False) -> Iterator[Term]:
    """Each term that a value rests on, once. Those for which `stop` holds are not looked into."""
    seen, waiting = set(), [value]
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Term):
            yield value
            if not stop(value):
                waiting += (*value.args, *value.named.values())
        elif isinstance(value, Either):
            waiting += value.options
        elif isinstance(value, (tuple, list)):
            waiting += value


def is_among_modules(value: Value) -> bool:
    """Whether it is unknown, and was reached through the likes of `self.modules()`."""
    return any(term.op.endswith(("modules", "children", "get_submodule")) for term in terms_in(value))


class RaisedError(Exception):
    """The code that is read would raise an exception here."""

    def __init__(self, place: Place) -> None:
        super().__init__(f"{place} raises an error with this config")


class SharedModuleChangedError(Exception):
    """Modules that were built alike turn out to differ, so each has to be built by itself."""


class Jump(Exception):
    """A `return`, `break` or `continue`."""

    def __init__(self, kind: type[ast.stmt], value: Value = None) -> None:
        self.kind = kind
        self.value = value
