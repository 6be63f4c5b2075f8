"""The effect of each kind of statement."""

import ast
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from ffn_inspect.detect.from_code.found import UnreadableCodeError
from ffn_inspect.detect.from_code.interpreter import definitions, imports, operators, tensors
from ffn_inspect.detect.from_code.interpreter.expressions import for_variable
from ffn_inspect.detect.from_code.interpreter.json_files import OPEN
from ffn_inspect.detect.from_code.interpreter.machine import PERHAPS, Machine
from ffn_inspect.detect.from_code.interpreter.natives import BUILTINS
from ffn_inspect.detect.from_code.interpreter.operators import items_of, truth
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
    Field,
    Frame,
    Instance,
    Jump,
    RaisedError,
    Term,
    Value,
    is_module,
    is_term,
)
from ffn_inspect.detect.from_code.parsing import DeferredFunction

# In a forward, a longer loop is over experts, chunks or layers, and one turn stands for all.
_MOST_COUNTED = 3
_MOST_LISTED = 12


def run(machine: Machine, body: list[ast.stmt], frame: Frame) -> None:
    for at, statement in enumerate(body):
        if PERHAPS in frame.names:
            _perhaps(machine, partial(run, machine, body[at:], frame), frame)
            return
        machine.spend()
        if frame.file:
            machine.file, machine.line = frame.file, statement.lineno
        handler = _HANDLERS.get(type(statement))
        if handler is None:
            raise UnreadableCodeError(f"{machine.place} has a {type(statement).__name__} statement")
        handler(machine, statement, frame)


def _perhaps(machine: Machine, action: Callable[[], None], frame: Frame) -> None:
    """Follow statements that a `return`, `break` or `continue` before them may have skipped."""
    reason = frame.names[PERHAPS]

    def go_on() -> None:
        machine.write(frame, PERHAPS, MISSING)
        action()

    def skip() -> None:
        if reason is ast.Return:
            raise Jump(ast.Return, MISSING)

    machine.fork([go_on, skip])


def assign(machine: Machine, target: ast.expr, value: Value, frame: Frame) -> None:
    if isinstance(target, ast.Name):
        scope = frame
        if target.id in frame.outer_names:
            while scope.outer and (scope is frame or target.id not in scope.names):
                scope = scope.outer
            machine.outside_writes += 1
            machine.held[id(value)] = value
        machine.write(scope, target.id, value)
    elif isinstance(target, ast.Attribute):
        machine.set_attribute(machine.evaluate(target.value, frame), target.attr, value)
    elif isinstance(target, ast.Subscript):
        operators.set_item(machine, machine.evaluate(target.value, frame), machine.evaluate(target.slice, frame), value)
    elif isinstance(target, ast.Starred):
        assign(machine, target.value, value, frame)
    elif isinstance(target, (ast.Tuple, ast.List)):
        for each, item in zip(target.elts, _unpacked(machine, target.elts, value), strict=True):
            assign(machine, each, item, frame)


def _unpacked(machine: Machine, targets: list[ast.expr], value: Value) -> list[Value]:
    star = next((at for at, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
    items = items_of(machine, value)
    if items is None:
        positions: list[Value] = list(range(len(targets)))
        if star is None and is_term(value, "attribute") and value.args[1] == "shape":
            positions[-1:] = [-1] if targets else []  # only the last size can be known
        elif star is not None:
            positions[star:] = [slice(star, None), *range(star + 1 - len(targets), 0)]
        return [operators.subscript(machine, value, position) for position in positions]
    if star is not None and len(items) >= len(targets) - 1:
        end = len(items) - (len(targets) - star - 1)
        items = [*items[:star], machine.fresh(items[star:end]), *items[end:]]
    if len(items) != len(targets):
        raise RaisedError(machine.place)
    return items


def _assign(machine: Machine, node: ast.Assign, frame: Frame) -> None:
    is_local = len(node.targets) == 1 and type(node.targets[0]) is ast.Name and frame.function is not None
    value = for_variable(machine, node.value, frame) if is_local else machine.evaluate(node.value, frame)
    for target in node.targets:
        assign(machine, target, value, frame)


def _annotated(machine: Machine, node: ast.AnnAssign, frame: Frame) -> None:
    if frame.is_class_body and frame.owner and isinstance(node.target, ast.Name):
        frame.owner.fields[node.target.id] = Field(node.annotation, frame, _is_positional(node))
    if node.value:
        assign(machine, node.target, machine.evaluate(node.value, frame), frame)


def _is_positional(field: ast.AnnAssign) -> bool:
    """Whether the constructor of a dataclass takes it by its position."""
    match field.annotation:
        case ast.Subscript(ast.Name("ClassVar") | ast.Attribute(_, "ClassVar")):
            return False
    for keyword in field.value.keywords if isinstance(field.value, ast.Call) else ():
        match keyword:
            case ast.keyword("init", ast.Constant(False)) | ast.keyword("kw_only", ast.Constant(True)):
                return False
    return True


def _augmented(machine: Machine, node: ast.AugAssign, frame: Frame) -> None:
    old, operand = machine.evaluate(node.target, frame), machine.evaluate(node.value, frame)
    is_list = type(old) is list or (isinstance(old, Instance) and old.kind.stands_in_for("ModuleList"))
    if is_list and isinstance(node.op, ast.Add):
        machine.call_with(machine.attribute(old, "extend"), operand)
        return
    if isinstance(old, dict) and isinstance(node.op, ast.BitOr):
        machine.call_with(machine.attribute(old, "update"), operand)
        return
    new = operators.binary(machine, type(node.op), old, operand)
    if isinstance(old, (list, set)):
        machine.spoil(old)  # for whatever else holds it
    if tensors.is_projected(old):
        tensors.overwrite(machine, old, new)
    assign(machine, node.target, new, frame)


def _expression(machine: Machine, node: ast.Expr, frame: Frame) -> None:
    if isinstance(node.value, ast.Constant):
        return
    uses = machine.foreign_uses
    value = machine.evaluate(node.value, frame)
    # A call whose result is dropped is there for its effect, as a kernel that writes to its arguments is.
    if isinstance(value, Term) and value.op not in tensors.ELEMENTWISE and machine.foreign_uses > uses:
        for argument in filter(tensors.width_of, (*value.args, *value.named.values())):
            tensors.overwrite(machine, argument, value)


def _if(machine: Machine, node: ast.If, frame: Frame) -> None:
    answer = truth(machine, machine.evaluate(node.test, frame))
    if answer is None:
        machine.fork([partial(run, machine, body, frame) for body in (node.body, node.orelse)])
    else:
        run(machine, node.body if answer else node.orelse, frame)


def _match(machine: Machine, node: ast.Match, frame: Frame) -> None:
    """As a chain of `if`. Only patterns that are values can be decided."""
    chain: list[ast.stmt] = []
    for case in reversed(node.cases):
        test = _test_for(case.pattern, node.subject)
        if case.guard:
            test = ast.BoolOp(ast.And(), [test, case.guard])
        chain = [ast.copy_location(ast.If(test, case.body, chain), case.pattern)]
    run(machine, chain, frame)


def _test_for(pattern: ast.pattern, subject: ast.expr) -> ast.expr:
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(constant):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(constant)])
        case ast.MatchOr(patterns):
            return ast.BoolOp(ast.Or(), [_test_for(each, subject) for each in patterns])
        case ast.MatchAs(None, None):
            return ast.Constant(True)
    return ast.Name("a pattern", ast.Load())


def _for(machine: Machine, node: ast.For, frame: Frame) -> None:
    source = machine.evaluate(node.iter, frame)
    items = items_of(machine, source)

    def turn(item: Value) -> bool:
        assign(machine, node.target, item, frame)
        return _turn(machine, node.body, frame)

    if items is None:
        _some_turns(machine, partial(turn, machine.term("getitem", source, machine.term("an index"))))
    elif machine.trace is not None and _is_long(source, items) and not _only_collects(node.body):
        _some_turns(machine, partial(turn, operators.any_of(machine, items)))
    elif not all(map(turn, items)):
        _end_loop(machine, frame)
        return
    _else_of_loop(machine, node.orelse, frame)


def _is_long(source: Value, items: list[Value]) -> bool:
    is_monotonous = isinstance(source, range) or all(is_module(item) and item is items[0] for item in items)
    return len(items) > (_MOST_COUNTED if is_monotonous else _MOST_LISTED)


def _only_collects(body: list[ast.stmt]) -> bool:
    """A loop that only lists the results of one function of torch is cheap enough to follow whole."""
    match body:
        case [ast.Expr(ast.Call(ast.Attribute(ast.Name(), "append"), [ast.Call(ast.Attribute(ast.Name(owner)))]))]:
            return owner in ("F", "torch")
    return False


def _while(machine: Machine, node: ast.While, frame: Frame) -> None:
    while answer := truth(machine, machine.evaluate(node.test, frame)):
        if not _turn(machine, node.body, frame):
            _end_loop(machine, frame)
            return
        if PERHAPS in frame.names:
            answer = None
            break
    if answer is None:
        _some_turns(machine, partial(_turn, machine, node.body, frame))
    _else_of_loop(machine, node.orelse, frame)


def _some_turns(machine: Machine, turn: Callable[[], bool]) -> None:
    """One turn or none. Whatever a turn changes is then uncertain, which further turns would not alter."""
    machine.fork([turn, lambda: True])


def _turn(machine: Machine, body: list[ast.stmt], frame: Frame) -> bool:
    """Whether the loop goes on."""
    try:
        run(machine, body, frame)
    except Jump as jump:
        if jump.kind is ast.Return:
            raise
        if jump.kind is ast.Break:
            return False
    if frame.names.get(PERHAPS) is ast.Continue:
        machine.write(frame, PERHAPS, MISSING)
    return True


def _else_of_loop(machine: Machine, body: list[ast.stmt], frame: Frame) -> None:
    run(machine, body, frame)
    _end_loop(machine, frame)


def _end_loop(machine: Machine, frame: Frame) -> None:
    if frame.names.get(PERHAPS) is not ast.Return:
        machine.write(frame, PERHAPS, MISSING)


def _try(machine: Machine, node: ast.Try, frame: Frame) -> None:
    """The handlers count too if the body uses a library that may be absent, or may fail."""
    risks, may_fail = (machine.foreign_uses, machine.possible_errors), False
    handlers = [partial(run, machine, handler.body, frame) for handler in node.handlers]

    def handler_if_needed(handler: Callable[[], None]) -> None:
        if not may_fail:
            raise RaisedError(machine.place)
        handler()

    def watched_body() -> None:
        nonlocal may_fail
        try:
            try:
                run(machine, node.body, frame)
            finally:
                may_fail = (machine.foreign_uses, machine.possible_errors) != risks
        except RaisedError:
            if not handlers:
                raise
            machine.fork(handlers)  # with what the body has done so far
        else:
            run(machine, node.orelse, frame)

    try:
        machine.fork([watched_body, *(partial(handler_if_needed, handler) for handler in handlers)])
    finally:
        run(machine, node.finalbody, frame)


def _with(machine: Machine, node: ast.With, frame: Frame) -> None:
    entered = []
    for item in node.items:
        manager = machine.evaluate(item.context_expr, frame)
        value = manager if is_term(manager, OPEN) else machine.term("a context manager")
        if isinstance(manager, Instance) and manager.kind.find("__enter__") is not MISSING:
            value = machine.call_with(machine.attribute(manager, "__enter__"))
            entered.append(manager)
        if item.optional_vars:
            assign(machine, item.optional_vars, value, frame)
    try:
        run(machine, node.body, frame)
    finally:
        for manager in reversed(entered):
            machine.call_with(machine.attribute(manager, "__exit__"), None, None, None)


def _assert(machine: Machine, node: ast.Assert, frame: Frame) -> None:
    """It is taken to hold, and is followed only for what it changes."""
    machine.possible_errors += 1
    if _may_have_effects(node.test):
        with suppress(RaisedError):
            machine.evaluate(node.test, frame)


@lru_cache(maxsize=256)
def _may_have_effects(test: ast.expr) -> bool:
    for part in ast.walk(test):
        match part:
            case ast.Call(ast.Name(name)) if name in BUILTINS and name not in ("next", "setattr", "delattr"):
                pass
            case ast.Call() | ast.NamedExpr():
                return True
    return False


def _return(machine: Machine, node: ast.Return, frame: Frame) -> None:
    raise Jump(ast.Return, node.value and machine.evaluate(node.value, frame))


def _jump(machine: Machine, node: ast.Break | ast.Continue, frame: Frame) -> None:
    raise Jump(type(node))


def _raise(machine: Machine, node: ast.Raise, frame: Frame) -> None:
    raise RaisedError(machine.place)


def _delete(machine: Machine, node: ast.Delete, frame: Frame) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            owner = machine.evaluate(target.value, frame)
            machine.call_with(machine.attribute(owner, "pop"), machine.evaluate(target.slice, frame))
        elif isinstance(target, (ast.Name, ast.Attribute)):
            assign(machine, target, MISSING, frame)


def _outer_names(machine: Machine, node: ast.Global | ast.Nonlocal, frame: Frame) -> None:
    frame.outer_names.update(node.names)


def _nothing(machine: Machine, node: ast.stmt, frame: Frame) -> None:
    pass


_HANDLERS: dict[type, Callable[[Machine, Any, Frame], None]] = {
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Expr: _expression,
    ast.If: _if,
    ast.Match: _match,
    ast.For: _for,
    ast.While: _while,
    ast.Try: _try,
    ast.With: _with,
    ast.Return: _return,
    ast.Break: _jump,
    ast.Continue: _jump,
    ast.Raise: _raise,
    ast.Delete: _delete,
    ast.Global: _outer_names,
    ast.Nonlocal: _outer_names,
    ast.FunctionDef: definitions.define_function,
    DeferredFunction: definitions.define_function,
    ast.ClassDef: definitions.define_class,
    ast.Import: imports.import_modules,
    ast.ImportFrom: imports.import_names,
    ast.AsyncFunctionDef: _nothing,
    ast.Assert: _assert,
    ast.Pass: _nothing,
}
