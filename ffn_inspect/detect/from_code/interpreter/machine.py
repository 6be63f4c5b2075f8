"""The interpreter's state: its budget, and how it follows both sides of a branch that it cannot decide."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import partial

from msgspec import Struct

from ffn_inspect.detect.from_code.files import OWN, Files
from ffn_inspect.detect.from_code.found import UnreadableCodeError
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
    Arguments,
    Class,
    Either,
    External,
    Frame,
    Import,
    Instance,
    Jump,
    Namespace,
    Place,
    RaisedError,
    SharedModuleChangedError,
    Term,
    Value,
)

MOST_STEPS = 1_000_000
MOST_CALLS_DEEP = 40
MOST_OPTIONS = 8
_ITEMS_A_STEP = 16
_LONGEST_CHAIN = 300

ATTENTION = re.compile(r"(Attention\d?|Attn|MHA|Rotary\w*Embedding)$")  # the names of its classes
MANY = "a choice among many values"
PERHAPS = "<perhaps>"  # while a frame's next statements may be skipped, this variable holds the kind of jump

Slot = tuple[Namespace, str]


class LayerNumberNeededError(Exception):
    """A constructor that was tried without its layer's number depends on it."""


class _Branch(Struct):
    number: int
    before: dict[Slot, Value] = {}
    after: dict[Slot, Value] = {}
    value: Value = None
    ending: Jump | RaisedError | None = None


class Machine(ABC):
    def __init__(self, files: Files, *, shares_modules: bool, shares_layers: bool) -> None:
        """With `shares_layers`, a module is built for any layer number, unless its constructor needs to know which."""
        self.files = files
        self.shares_modules = shares_modules
        self.layer_number = Term("the layer's number", (), Place("", 0)) if shares_layers else None
        self.numbered_classes: set[Class] = set()  # those that need to know it
        self.without_ffn: set[Class] = set()  # of the classes whose building is put off
        self.opaque: set[Instance] = set()  # wrappers of attention or a convolution, which hold no FFN
        self.convolutions: set[Class] = set()  # the classes that held no matrix when they were given a wide kernel
        self.frozen: dict[object, tuple[Instance, list[Instance]]] = {}  # by class and arguments, each with its parts
        self.lacked_layer_number = False  # in a forward
        self._is_without_number = False
        self.modules: dict[str, Frame | None] = {}
        self.of_torch: dict[str, Value] = {}  # by path, as each layer names the same few
        self.patches = Namespace(born=0)  # what the code assigns to names of libraries
        self.built: dict[object, Instance] = {}  # by class and arguments
        self.build_sites: list[Place] = []  # of the modules that are being built, the outermost first
        self.shared_as_wholes: set[Instance] = set()  # the modules that stand for several, without their parts
        self.lists_of_properties: dict[object, list[Value]] = {}  # by the function, its object and the writes so far
        self.simple_modules: dict[object, tuple[dict[str, Value], int]] = {}  # attributes and foreign uses, to copy
        self.outside_writes = 0  # to objects that are no modules; a constructor may have read them
        self.library_writes = 0  # those of them that are to classes, or to names of libraries
        self.held: dict[int, Value] = {}  # the containers that such objects may hold
        self.helpers: list[Instance] = []  # all such objects, in the order of their making
        self.unseen: set[Instance] = set()  # those made since the last module began, which none can have read
        self.first_equal: dict[object, Value] = {}  # the first list or copy that a constructor got, by its contents
        self.taken_as_equal: set[int] = set()  # the ids of those that stand for one another
        self.in_shared: dict[int, Value] = {}  # the containers of modules that stand for several
        self.views: dict[int, list[tuple[Value, Value]]] = {}  # by a dict's id: it, and a list of its keys or values
        self.cached_results: dict[object, Value] = {}  # of `functools.cache`, by the function and its arguments
        self.owners_of_dicts: dict[int, Instance] = {}  # by the id of a `__dict__` that was asked for
        self.overwritten_weights: dict[Term, Term] = {}  # by a parameter, what a forward has put into it
        self.frames: list[Frame] = []
        self.trace: list[Term] | None = None  # every term made, while a forward is followed
        self.foreign_uses = 0  # calls and imports that could fail where the code is run
        self.possible_errors = 0  # other steps that could, as an `assert` or an attribute that may be absent
        self.changed_in_place: set[Value] = set()  # tensors, of which containers and attributes hold the old value
        self.unknown_calls: set[str] = set()  # the libraries, and the methods of unknown objects, that were called
        self._unseen_changes: dict[str, Place] = {}  # where the code sets an attribute of a module that is not known
        self.changes_to_unknowns: list[tuple[Term, str, Value, Place]] = []  # the attribute, or "" for an item
        self.read_in_forwards = {"", "forward", "__call__", "__class__"}  # attributes, but those that hold attention
        self.overwritten: frozenset[str] = frozenset()  # attributes and keys that are taken to be unknown
        self.file, self.line = "", 0
        self.steps = 0
        self.branch = 0  # the number of the innermost open branch
        self._branches: list[_Branch] = []
        self._choices = 0
        # By id. Each holds its container, so that the id is not used again.
        self._births: dict[int, tuple[int, Value]] = {}
        self._spoiled: dict[int, tuple[Term, Value]] = {}

    @abstractmethod
    def evaluate(self, node: ast.expr, frame: Frame) -> Value: ...

    @abstractmethod
    def run(self, body: list[ast.stmt], frame: Frame) -> None: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value, frame: Frame) -> None: ...

    @abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    @abstractmethod
    def attribute(self, owner: Value, name: str) -> Value:
        """`MISSING` if it has none."""

    @abstractmethod
    def set_attribute(self, owner: Value, name: str, value: Value) -> None: ...

    @abstractmethod
    def imported(self, path: str) -> Value: ...

    def own_files(self) -> list[Frame]:
        """The repository's files that the model's imports, however indirectly, whether or not it uses them."""
        files: dict[str, Frame | None] = {}
        while waiting := [module for module in self.modules if module.startswith(OWN) and module not in files]:
            files |= {module: self.modules[module] for module in waiting}
            values = [value for frame in filter(None, map(files.get, waiting)) for value in frame.names.values()]
            self.spend(len(values))
            for value in values:
                if isinstance(value, Import) and value.path.startswith(OWN):
                    self.imported(value.path)
        return list(filter(None, files.values()))

    @property
    def place(self) -> Place:
        return Place(self.file, self.line)

    def spend(self, items: int = 0) -> None:
        self.steps += 1 + items // _ITEMS_A_STEP
        if self.steps > MOST_STEPS:
            raise UnreadableCodeError(f"it takes more than {MOST_STEPS:,} steps, the last at {self.place}")

    def spend_on(self, items: Sized) -> None:
        """A whole step for each."""
        self.spend(len(items) * _ITEMS_A_STEP)

    def needs_value_of(self, value: Value) -> None:
        """To be told of each unknown value that something depends on."""
        if value is self.layer_number and value is not None:
            if self._is_without_number:
                raise LayerNumberNeededError
            owner = self.frames[-1].owner if self.frames else None
            is_for_a_cache = owner is not None and ATTENTION.search(owner.name) is not None
            self.lacked_layer_number |= self.trace is not None and not is_for_a_cache

    @contextmanager
    def without_layer_number(self) -> Iterator[None]:
        kept, self._is_without_number = self._is_without_number, True
        try:
            yield
        finally:
            self._is_without_number = kept

    def term(self, op: str, *args: Value, named: dict[str, Value] | None = None, width: int | None = None) -> Term:
        depth = 0
        for arg in args:
            if isinstance(arg, (Term, Either)):
                depth = max(depth, arg.depth + 1)
                if arg is self.layer_number and (self.trace is None or not _is_unknown_anyway(op, args, arg)):
                    self.needs_value_of(arg)
        self.spend(depth)  # for whatever follows it back
        if depth > _LONGEST_CHAIN:
            return Term("a long chain of operations", (), self.place, {}, width)
        term = Term(op, args, Place(self.file, self.line), named or {}, width, depth)
        if self.trace is not None:
            self.trace.append(term)
        return term

    def call_with(self, callee: Value, *positional: Value) -> Value:
        return self.call(callee, Arguments(list(positional)))

    def write(self, namespace: Namespace, name: str, value: Value) -> None:
        if namespace.born < self.branch:
            self._branches[-1].before.setdefault((namespace, name), namespace.names.get(name, MISSING))
        _put(namespace, name, value)

    def fresh(self, container: Value) -> Value:
        if not self.build_sites and self.trace is None:  # by a file, a class or a config
            self.held[id(container)] = container
        if self._branches:
            self._births[id(container)] = self.branch, container
        return container

    def new_instance(self, kind: Class, place: Place) -> Instance:
        instance = Instance(born=self.branch, kind=kind, place=place)
        if not kind.stands_in_for("Module"):
            self.helpers.append(instance)
            self.unseen.add(instance)
        return instance

    def may_change(self, container: Value) -> bool:
        """A list or dict that changes in a branch which may not be taken is unknown from then on."""
        self.note_change(container)
        if self.is_uncertain_for(container):
            self.spoil(container)
        return id(container) not in self._spoiled

    def is_uncertain_for(self, container: Value) -> bool:
        return self._births.get(id(container), (0,))[0] < self.branch

    def note_unseen_change(self, attribute: str = "") -> None:
        """Without the name of an attribute, anything may have changed."""
        if self.trace is None:
            self._unseen_changes.setdefault(attribute, self.place)

    def note_change_to_unknown(self, owner: Value, attribute: str, value: Value) -> None:
        if self.trace is None and isinstance(owner, Term):
            self.changes_to_unknowns.append((owner, attribute, value, self.place))

    def unseen_change_to(self, path: str) -> Place | None:
        """Where the code may change the module at this path, or something that a forward uses."""
        self.spend(len(self._unseen_changes))
        changes = self._unseen_changes.items()
        return next((at for name, at in changes if name in self.read_in_forwards or name in path.split(".")), None)

    def note_change(self, container: Value) -> None:
        """A forward may change a shared module, as it does the same to each that this one stands for."""
        if id(container) in self.taken_as_equal or (id(container) in self.in_shared and self.trace is None):
            raise SharedModuleChangedError
        self.outside_writes += id(container) in self.held
        for _, view in self.views.pop(id(container), ()):
            self.spoil(view)  # Python's would show the change

    def spoil(self, container: Value) -> None:
        self.note_change(container)
        self._spoiled[id(container)] = self.term("a container whose contents are not known"), container

    def current(self, value: Value) -> Value:
        return self._spoiled[id(value)][0] if id(value) in self._spoiled else value

    def either(self, values: Sequence[Value], choice: int | None = None) -> Value:
        first = values[0]
        if len(values) == 1 or all(value is first or _is_same_constant(value, first) for value in values):
            return first
        for value in values:
            self.needs_value_of(value)
        if all(type(value) is tuple and len(value) == len(first) for value in values):
            self.spend_on(first)
            choice = choice or self._next_choice()
            return tuple(self.either(column, choice) for column in zip(*values, strict=True))
        if sum(map(_count_options, values)) > MOST_OPTIONS:
            return self.term(MANY, *values)
        return Either(tuple(values), choice or self._next_choice(), self.place)

    def for_each_option(self, value: Either, action: Callable[[Value], Value]) -> Value:
        return self.fork([partial(action, option) for option in value.options], value.choice)

    def fork(self, actions: Sequence[Callable[[], Value]], choice: int | None = None) -> Value:
        """Follow each of several ways, of which one is taken. What they leave different becomes an `Either`."""
        place = self.file, self.line
        branches = [self._follow(action) for action in actions]
        self.file, self.line = place
        sound = [branch for branch in branches if not isinstance(branch.ending, RaisedError)]
        if not sound:
            raise branches[0].ending or RaisedError(self.place)
        self.possible_errors += len(branches) - len(sound)
        if choice is None or len(sound) < len(branches):
            choice = self._next_choice()
        return self._joined(sound, choice)

    def _joined(self, branches: list[_Branch], choice: int) -> Value:
        frame = self.frames[-1] if self.frames else None
        jumps = [branch.ending for branch in branches if isinstance(branch.ending, Jump)]
        returns = [jump for jump in jumps if jump.kind is ast.Return]
        staying = [branch for branch in branches if branch.ending not in returns]
        skips: set[Value] = {jump.kind for jump in jumps}
        for slot in dict.fromkeys(slot for branch in branches for slot in branch.after):
            namespace, name = slot
            # The variables of a call that has returned no longer matter.
            heeded = staying if staying and namespace is frame else branches
            values = [branch.after.get(slot, namespace.names.get(name, MISSING)) for branch in heeded]
            if name == PERHAPS:
                skips.update(values)
                self.write(namespace, name, MISSING)
            else:
                self.write(namespace, name, self.either(values, choice if len(heeded) == len(branches) else None))
        results = [jump.value for jump in returns if jump.value is not MISSING]
        if not staying:
            raise Jump(ast.Return, self.either(results) if results else MISSING)
        if len(jumps) == len(branches) and len(skips) == 1:
            raise jumps[0]
        if frame:
            frame.returned += results
            if farthest := next((kind for kind in (ast.Return, ast.Break, ast.Continue) if kind in skips), None):
                self.write(frame, PERHAPS, farthest)
        return self.either([branch.value for branch in staying], choice)

    def tried(self, action: Callable[[], Value]) -> Value:
        """What an action gives, with its changes undone. `MISSING` if it raises."""
        branch = self._follow(action)
        return MISSING if branch.ending else branch.value

    def _follow(self, action: Callable[[], Value]) -> _Branch:
        branch, outside_writes = _Branch(self._next_choice()), self.outside_writes
        outer, self.branch = self.branch, branch.number
        self._branches.append(branch)
        try:
            branch.value = action()
        except (Jump, RaisedError) as ending:
            branch.ending = ending.with_traceback(None)  # which would keep all its frames alive
        finally:
            self._branches.pop()
            self.branch = outer
        if self.outside_writes != outside_writes:  # undoing them is a change too
            self.outside_writes += 1
        self.spend_on(branch.before)
        for (namespace, name), before in branch.before.items():
            branch.after[namespace, name] = namespace.names.get(name, MISSING)
            _put(namespace, name, before)
        return branch

    def _next_choice(self) -> int:
        self._choices += 1
        return self._choices

    def entered(self, frame: Frame) -> "_Entered":
        if len(self.frames) >= MOST_CALLS_DEEP:
            raise UnreadableCodeError(f"its calls nest more than {MOST_CALLS_DEEP} deep at {self.place}")
        return _Entered(self, frame, self.file, self.line)

    @contextmanager
    def apart_from_modules(self) -> Iterator[None]:
        """A file is read when a constructor first needs it, but what it makes belongs to no module."""
        kept, self.build_sites = self.build_sites, []
        try:
            yield
        finally:
            self.build_sites = kept
            self.unseen.clear()

    @contextmanager
    def out_of_turn(self) -> Iterator[None]:
        """For work that was put off, and so belongs to no branch and no forward."""
        kept = self.branch, self._branches, self.trace, self._is_without_number
        self.branch, self._branches, self.trace, self._is_without_number = 0, [], None, False
        try:
            yield
        finally:
            self.branch, self._branches, self.trace, self._is_without_number = kept


class _Entered(Struct):
    """A class, as every call enters a frame, and a generator is several times slower."""

    machine: Machine
    frame: Frame
    file: str
    line: int

    def __enter__(self) -> None:
        self.machine.frames.append(self.frame)

    def __exit__(self, *exception: object) -> None:
        self.machine.frames.pop()
        self.machine.file, self.machine.line = self.file, self.line


def _is_unknown_anyway(op: str, args: tuple[Value, ...], layer_number: Term) -> bool:
    """As in `cache[layer]` and `cache.update(state, layer)`, where to know the number would not help."""
    others = (arg for arg in args if isinstance(arg, Term) and arg is not layer_number)
    is_arithmetic = op in ("add", "sub", "mul", "div", "pow")
    return not is_arithmetic and any(arg.width is None and arg.op not in ("parameter", "buffer") for arg in others)


def _put(namespace: Namespace, name: str, value: Value) -> None:
    if value is MISSING:
        namespace.names.pop(name, None)
    else:
        namespace.names[name] = value


def _is_same_constant(first: Value, second: Value) -> bool:
    is_alike = isinstance(first, type(second)) or isinstance(second, type(first))
    return is_alike and isinstance(first, (int, float, str, External, Import)) and first == second


def _count_options(value: Value) -> int:
    return sum(map(_count_options, value.options)) if isinstance(value, Either) else 1
