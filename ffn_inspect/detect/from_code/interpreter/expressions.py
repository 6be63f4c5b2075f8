"""The value of each kind of expression."""

import ast
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from ffn_inspect.detect.from_code.interpreter import natives, operators, sharing, tensors
from ffn_inspect.detect.from_code.interpreter.calls import function_of
from ffn_inspect.detect.from_code.interpreter.imports import name_in_file
from ffn_inspect.detect.from_code.interpreter.machine import PERHAPS, Machine
from ffn_inspect.detect.from_code.interpreter.operators import bounded, entries_of, is_plain, items_of, truth
from ffn_inspect.detect.from_code.interpreter.pairs import FIRST_SIZES
from ffn_inspect.detect.from_code.interpreter.values import (
    MISSING,
    Arguments,
    Array,
    Either,
    External,
    Frame,
    Import,
    Lazy,
    RaisedError,
    Super,
    Term,
    Value,
)
from ffn_inspect.detect.from_code.parsing import statements_of_string

_LONGEST_TABLE = 256  # a longer list of numbers is by position and not by layer, and is not worth computing
_LONGEST_EVAL = 1000  # characters
_SHORT = 64  # characters or bits of a constant
_CHANGEABLE = frozenset({list, dict, set, Array})
_UNRESOLVED = frozenset({Import, Either, Lazy})
_NOT_AT_HAND = _CHANGEABLE | _UNRESOLVED | {type(MISSING)}

Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def evaluate(machine: Machine, node: ast.expr, frame: Frame) -> Value:
    machine.steps += 1  # too frequent for a call; the next statement or call checks the limit
    kind = type(node)
    if kind is ast.Name:  # half of all nodes are, and most are local
        value = frame.names.get(node.id, MISSING)  # type: ignore[attr-defined]
        if type(value) not in _NOT_AT_HAND:
            return value
    value = _HANDLERS.get(kind, _unknown)(machine, node, frame)
    return machine.current(value) if type(value) in _CHANGEABLE else value


def for_variable(machine: Machine, node: ast.expr, frame: Frame) -> Value:
    """Like `evaluate`, but an iterator does its work only when the variable is read, as in Python."""
    match node:
        case ast.GeneratorExp(_, [first_loop, *_]):
            source = evaluate(machine, first_loop.iter, frame)
            return Lazy(partial(_comprehension_over, machine, node, source, frame))
        case ast.Call(ast.Name("map" | "filter"), [_, items], []) if not isinstance(items, ast.Starred):
            callee, *given = (evaluate(machine, part, frame) for part in (node.func, *node.args))
            return Lazy(partial(machine.call_with, callee, *given))
    return evaluate(machine, node, frame)


def _unknown(machine: Machine, node: ast.expr, frame: Frame) -> Value:
    return machine.term(f"a {type(node).__name__} expression")


def _constant(machine: Machine, node: ast.Constant, frame: Frame) -> Value:
    value = node.value
    is_long = (type(value) is str and len(value) > _SHORT) or (type(value) is int and value.bit_length() > _SHORT)
    return bounded(machine, value) if is_long else value


def _name(machine: Machine, node: ast.Name, frame: Frame) -> Value:
    value = frame.names.get(node.id, MISSING)
    if value is not MISSING:
        return _usable(machine, value) if type(value) in _UNRESOLVED else value
    scope = frame
    while scope.outer and (node.id not in scope.names or (scope.is_class_body and scope is not frame)):
        scope = scope.outer
    value = scope.names.get(node.id, MISSING) if scope.outer else name_in_file(machine, scope, node.id)
    if value is MISSING:
        return natives.builtin(machine, node.id)
    return _usable(machine, value)


def _usable(machine: Machine, value: Value) -> Value:
    """With imports resolved, and without the options in which there is no such name, as those would raise."""
    if type(value) is Import:
        return machine.imported(value.path)
    if type(value) is Lazy:
        was_read, value.is_read = value.is_read, True
        return machine.term("an iterator that is read again") if was_read else value.compute()
    if isinstance(value, Either) and any(o is MISSING or type(o) in _UNRESOLVED for o in value.options):
        present = [_usable(machine, option) for option in value.options if option is not MISSING]
        if len(present) < len(value.options):
            return machine.either(present)
        if any(new is not old for new, old in zip(present, value.options, strict=True)):
            return machine.either(present, value.choice)
    return value


def _attribute(machine: Machine, node: ast.Attribute, frame: Frame) -> Value:
    value = machine.attribute(evaluate(machine, node.value, frame), node.attr)
    if value is MISSING:
        # Libraries give modules and configs more attributes than their stand-ins have.
        machine.possible_errors += 1
        return machine.term(f"the attribute {node.attr}")
    if type(value) is Term:
        return _unless_changed(machine, value)
    return _usable(machine, value) if type(value) in _UNRESOLVED else value


def _call(machine: Machine, node: ast.Call, frame: Frame) -> Value:
    if type(node.func) is ast.Name and node.func.id == "super" and not node.args and frame.owner:
        return Super(frame.owner, frame.receiver)
    callee = evaluate(machine, node.func, frame)
    positional, is_whole = _spread(machine, node.args, frame)
    if not is_whole and isinstance(node.func, ast.Attribute) and node.func.attr in ("view", "reshape"):
        last, is_whole = _spread(machine, node.args[1:], frame)  # as in `view(*x.shape[:-1], 2, -1)`
        positional = [machine.term(FIRST_SIZES), *last]
    arguments = Arguments(positional, {}, not is_whole)
    for keyword in node.keywords:
        value = evaluate(machine, keyword.value, frame)
        if keyword.arg:
            arguments.named[keyword.arg] = value
        elif (entries := entries_of(machine, value)) is not None and all(isinstance(key, str) for key in entries):
            arguments.named.update(entries)
        else:
            arguments.is_open = True
    if frame.file:
        machine.line = node.lineno
    if type(callee) is External and callee.path in ("builtins.eval", "builtins.exec"):
        return _eval(machine, callee.name, arguments, frame)
    return machine.call(callee, arguments)


def _eval(machine: Machine, name: str, arguments: Arguments, frame: Frame) -> Value:
    """An expression in a string that is known is followed like any other. It is not run."""
    match arguments:
        case Arguments([str(text)], named, False) if not named and len(text) < _LONGEST_EVAL:
            machine.spend_on(text)
            statements = statements_of_string(machine.file, machine.line, text)
            if len(statements) == 1 and isinstance(statements[0], ast.Expr):
                return evaluate(machine, statements[0].value, frame)
    if name == "exec":
        machine.note_unseen_change()
    return machine.term(f"{name}()", *arguments.positional)


def _spread(machine: Machine, nodes: list[ast.expr], frame: Frame) -> tuple[list[Value], bool]:
    """The values up to the first `*items` that are not known, and whether those are all."""
    values = []
    for node in nodes:
        if type(node) is not ast.Starred:
            values.append(evaluate(machine, node, frame))
        elif (items := items_of(machine, evaluate(machine, node.value, frame))) is None:
            return values, False
        else:
            values += items
    return values, True


def _sequence(machine: Machine, node: ast.List | ast.Tuple | ast.Set, frame: Frame) -> Value:
    values, is_whole = _spread(machine, node.elts, frame)
    if not is_whole:
        return machine.term("a sequence of unknown length", *values)
    return _collected(machine, type(node), values)


def _collected(machine: Machine, kind: type, values: list[Value]) -> Value:
    bounded(machine, values)
    if kind is ast.Tuple:
        return tuple(values)
    if kind not in (ast.Set, ast.SetComp, ast.Dict, ast.DictComp):
        return machine.fresh(values)
    is_set = kind in (ast.Set, ast.SetComp)
    if not is_plain(machine, values if is_set else [key for key, _ in values]):
        return machine.term("a container with unknown keys", *values)
    return machine.fresh(operators.computed(machine, set if is_set else dict, values))


def _dict(machine: Machine, node: ast.Dict, frame: Frame) -> Value:
    pairs: list[Value] = []
    for key, value_node in zip(node.keys, node.values, strict=True):
        value = evaluate(machine, value_node, frame)
        if key:
            pairs.append((evaluate(machine, key, frame), value))
        elif (entries := entries_of(machine, value)) is not None:
            pairs += entries.items()
        else:
            return machine.term("a container with unknown keys", value)
    return _collected(machine, ast.Dict, pairs)


class _UnknownItemsError(Exception):
    """A comprehension runs over items, or has a condition, that is not known."""


def _comprehension(machine: Machine, node: Comprehension, frame: Frame) -> Value:
    return _comprehension_over(machine, node, evaluate(machine, node.generators[0].iter, frame), frame)


def _comprehension_over(machine: Machine, node: Comprehension, source: Value, frame: Frame) -> Value:
    inner = Frame(
        born=machine.branch,
        names=dict(frame.names) if frame.is_class_body else {},
        file=frame.file,
        package=frame.package,
        outer=frame,
        owner=frame.owner,
        receiver=frame.receiver,
    )
    try:
        return _collected(machine, type(node), list(_looped(machine, node, 0, source, inner)))
    except _UnknownItemsError as error:
        return machine.term("a sequence of unknown length", *error.args)


def _generated(machine: Machine, node: Comprehension, depth: int, frame: Frame) -> Iterator[Value]:
    if depth == len(node.generators):
        if isinstance(node, ast.DictComp):
            yield evaluate(machine, node.key, frame), evaluate(machine, node.value, frame)
        else:
            yield evaluate(machine, node.elt, frame)
    else:
        yield from _looped(machine, node, depth, evaluate(machine, node.generators[depth].iter, frame), frame)


def _looped(machine: Machine, node: Comprehension, depth: int, source: Value, frame: Frame) -> Iterator[Value]:
    loop = node.generators[depth]
    items = items_of(machine, source)
    if items is None:
        machine.assign(loop.target, machine.term("getitem", source, machine.term("an index")), frame)
        raise _UnknownItemsError(*_generated(machine, node, depth + 1, frame))
    if items and machine.shares_modules and _repeats_one_module(node) and not _ties(machine, node, frame):
        first = next(_generated(machine, node, depth + 1, frame))
        if sharing.is_worth_sharing(machine, first):
            sharing.share(machine, first)
            yield from [first] * len(items)
            return
        yield first
        items = items[1:]
    for item in items:
        machine.spend()
        machine.assign(loop.target, item, frame)
        answers = [truth(machine, evaluate(machine, test, frame)) for test in loop.ifs] if loop.ifs else ()
        if None in answers:
            raise _UnknownItemsError
        for value in () if False in answers else _generated(machine, node, depth + 1, frame):
            if isinstance(source, range) and len(items) > _LONGEST_TABLE and isinstance(value, (float, list, Term)):
                raise _UnknownItemsError
            yield value


@lru_cache(maxsize=64)
def _repeats_one_module(node: Comprehension) -> bool:
    """Whether it is like `[Expert(config) for _ in range(n)]`, with nothing in it that differs from item to item."""
    if not isinstance(node, ast.ListComp) or not isinstance(node.elt, ast.Call) or len(node.generators) > 1:
        return False
    loop = node.generators[0]
    if loop.ifs or not isinstance(loop.target, ast.Name):
        return False
    parts = [part for part in ast.walk(node.elt) if part is not node.elt]
    mentions_item = any(isinstance(part, ast.Name) and part.id == loop.target.id for part in parts)
    return not mentions_item and not any(isinstance(part, (ast.Call, ast.NamedExpr)) for part in parts)


def _ties(machine: Machine, node: Comprehension, frame: Frame) -> bool:
    """Whether it is like `[Layer(mlp) for _ in range(n)]`, whose items all hold the very same module."""
    match node:
        case ast.ListComp(ast.Call(callee, positional, keywords)):
            if evaluate(machine, callee, frame) is machine.imported("copy.deepcopy"):
                return False
            given = (*positional, *(keyword.value for keyword in keywords))
            return any(sharing.may_be_tied(machine, evaluate(machine, each, frame)) for each in given)
    return False


def _binary(machine: Machine, node: ast.BinOp, frame: Frame) -> Value:
    left, right = evaluate(machine, node.left, frame), evaluate(machine, node.right, frame)
    return operators.binary(machine, type(node.op), left, right)


def _unary(machine: Machine, node: ast.UnaryOp, frame: Frame) -> Value:
    value = evaluate(machine, node.operand, frame)
    if isinstance(node.op, ast.Not):
        return operators.negated(machine, value)
    if isinstance(node.op, ast.Invert):
        return machine.term("bitwise_not", value)
    if isinstance(node.op, ast.UAdd):
        return value
    return -value if isinstance(value, (int, float)) else tensors.operation(machine, "neg", [value], {})


def _boolean(machine: Machine, node: ast.BoolOp, frame: Frame, start: int = 0) -> Value:
    value = evaluate(machine, node.values[start], frame)
    ends_on = isinstance(node.op, ast.Or)
    if start == len(node.values) - 1 or (answer := truth(machine, value)) == ends_on:
        return value
    if answer is not None:
        return _boolean(machine, node, frame, start + 1)
    # Where the first value is the result, its truth is known, even if nothing else about it is.
    decided = machine.term("a true value", value) if ends_on else False
    return machine.fork([lambda: decided, lambda: _boolean(machine, node, frame, start + 1)])


def _compare(machine: Machine, node: ast.Compare, frame: Frame) -> Value:
    left = evaluate(machine, node.left, frame)
    undecided = []
    for kind, right_node in zip(node.ops, node.comparators, strict=True):
        right = evaluate(machine, right_node, frame)
        result = operators.compare(machine, type(kind), left, right)
        if result is False:
            return False
        if result is not True:
            undecided.append(result)
        left = right
    if len(undecided) > 1:
        return machine.term("logical_and", *undecided)
    return undecided[0] if undecided else True


def _conditional(machine: Machine, node: ast.IfExp, frame: Frame) -> Value:
    answer = truth(machine, evaluate(machine, node.test, frame))
    if answer is not None:
        return evaluate(machine, node.body if answer else node.orelse, frame)
    return machine.fork([lambda: evaluate(machine, node.body, frame), lambda: evaluate(machine, node.orelse, frame)])


def _subscript(machine: Machine, node: ast.Subscript, frame: Frame) -> Value:
    match node.value:
        case ast.Call(ast.Name("globals"), []):
            return _global(machine, evaluate(machine, node.slice, frame), frame)
    value = operators.subscript(machine, evaluate(machine, node.value, frame), evaluate(machine, node.slice, frame))
    return _unless_changed(machine, value) if type(value) is Term else value


def _unless_changed(machine: Machine, tensor: Term) -> Term:
    return machine.term("a tensor that is changed in place", tensor) if tensor in machine.changed_in_place else tensor


def _global(machine: Machine, name: Value, frame: Frame) -> Value:
    while frame.outer:
        frame = frame.outer
    value = name_in_file(machine, frame, name) if isinstance(name, str) else MISSING
    return machine.term("globals()", name) if value is MISSING else _usable(machine, value)


def _slice(machine: Machine, node: ast.Slice, frame: Frame) -> Value:
    bounds = [bound and evaluate(machine, bound, frame) for bound in (node.lower, node.upper, node.step)]
    if any(isinstance(bound, (*operators.CONTAINERS, slice)) for bound in bounds):
        raise RaisedError(machine.place)
    return slice(*bounds)


def _text(machine: Machine, node: ast.JoinedStr, frame: Frame) -> Value:
    text = ""
    for piece in node.values:
        is_formatted = isinstance(piece, ast.FormattedValue) and (piece.format_spec or piece.conversion != -1)
        value = evaluate(machine, piece.value if isinstance(piece, ast.FormattedValue) else piece, frame)
        if is_formatted or not isinstance(value, (int, float, str)):
            machine.needs_value_of(value)
            return machine.term("a formatted string")
        text = bounded(machine, text + str(value))
    return text


def _named(machine: Machine, node: ast.NamedExpr, frame: Frame) -> Value:
    value = evaluate(machine, node.value, frame)
    while frame.outer and not frame.function and not frame.is_class_body:  # out of any comprehension
        frame = frame.outer
    machine.assign(node.target, value, frame)
    return value


def _yield(machine: Machine, node: ast.Yield | ast.YieldFrom, frame: Frame) -> Value:
    """A generator gives what is not known, and its next statements may never run."""
    given = machine.term("a generator", node.value and evaluate(machine, node.value, frame))
    frame.returned.append(given)
    machine.write(frame, PERHAPS, ast.Return)
    return given


_HANDLERS: dict[type, Callable[[Machine, Any, Frame], Value]] = {
    ast.Constant: _constant,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Call: _call,
    ast.List: _sequence,
    ast.Tuple: _sequence,
    ast.Set: _sequence,
    ast.Dict: _dict,
    ast.ListComp: _comprehension,
    ast.SetComp: _comprehension,
    ast.DictComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.JoinedStr: _text,
    ast.NamedExpr: _named,
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
    ast.Lambda: function_of,
}
