"""An abstract interpreter for the Python that models are written in.

It walks syntax trees, and never compiles, imports or runs what it reads. Numbers, strings and containers are computed.
Tensors, and all else that is not known, are terms that record how they came about.

`isinstance` is given tuples in this package: a union is built anew at each call, which takes several times as long.
"""

import ast

from ffn_inspect.detect.from_code.interpreter import attributes, calls, expressions, imports, statements
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import Arguments, Frame, Value


class Interpreter(Machine):
    """Joins the parts, which call one another through it."""

    def evaluate(self, node: ast.expr, frame: Frame) -> Value:
        return expressions.evaluate(self, node, frame)

    def run(self, body: list[ast.stmt], frame: Frame) -> None:
        statements.run(self, body, frame)

    def assign(self, target: ast.expr, value: Value, frame: Frame) -> None:
        statements.assign(self, target, value, frame)

    def call(self, callee: Value, arguments: Arguments) -> Value:
        return calls.call(self, callee, arguments)

    def attribute(self, owner: Value, name: str) -> Value:
        return attributes.attribute(self, owner, name)

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        attributes.set_attribute(self, owner, name, value)

    def imported(self, path: str) -> Value:
        return imports.imported(self, path)
