"""An abstract interpreter for the Python that models are written in.

It walks syntax trees, and never compiles, imports or runs what it reads. Numbers, strings and containers are computed.
Tensors, and all else that is not known, are terms that record how they came about.

`isinstance` is given tuples in this package: a union is built anew at each call, which takes several times as long.
"""

from ffn_inspect.detect.from_code.interpreter import attributes, calls, expressions, imports, statements
from ffn_inspect.detect.from_code.interpreter.machine import Machine


class Interpreter(Machine):
    """Joins the parts, which call one another through it. Each takes the machine as its first argument."""

    evaluate = expressions.evaluate
    run = statements.run
    assign = statements.assign
    call = calls.call
    attribute = attributes.attribute
    set_attribute = attributes.set_attribute
    imported = imports.imported
