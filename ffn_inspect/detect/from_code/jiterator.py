"""The C++ of a `torch.cuda.jiterator` kernel as Python, if it is one expression of arithmetic."""

import ast
import re

_KERNEL = re.compile(r"template ?< ?typename T ?> ?T \w+ ?\(([\w ,]+)\) ?\{ ?return ([\w .:+\-*/()]+); ?\}", re.ASCII)
_LONGEST = 600
_FUNCTIONS = {"exp": "exp", "expf": "exp", "tanh": "tanh", "tanhf": "tanh", "erf": "erf", "erff": "erf"}
_CASTS = ("float", "T")
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def as_python(code: str) -> str | None:
    """A `lambda` that uses only `torch`. It is written anew, so that no other text of the code is in it."""
    kernel = _KERNEL.fullmatch(" ".join(code.split())) if len(code) < _LONGEST else None
    if kernel is None or re.search(r"\+\+|--|/\*|//", kernel[2]):
        return None
    parameters = [re.fullmatch(r" ?T (\w+) ?", parameter) for parameter in kernel[1].split(",")]
    names = {parameter[1]: f"x{at}" for at, parameter in enumerate(parameters) if parameter}
    expression = re.sub(r"(?<=[\d.])f\b", "", re.sub(r"(\bstd|(?<!\w))::", "", kernel[2]))
    try:
        body = _written(ast.parse(expression, mode="eval").body, names)
    except (SyntaxError, LookupError, RecursionError):
        return None
    return f"lambda {', '.join(names.values())}: {body}" if len(names) == len(parameters) else None


def _written(node: ast.expr, names: dict[str, str]) -> str:
    match node:
        case ast.Name(name):
            return names[name]
        case ast.Constant(int(number) | float(number)):
            return repr(number)
        case ast.UnaryOp(ast.USub(), operand):
            return f"(-{_written(operand, names)})"
        case ast.BinOp(left, operator, right) if not (isinstance(operator, ast.Div) and _is_whole(node)):
            return f"({_written(left, names)} {_OPERATORS[type(operator)]} {_written(right, names)})"
        case ast.Call(ast.Name(function), [argument]):
            inner = _written(argument, names)
            return inner if function in _CASTS else f"torch.{_FUNCTIONS[function]}({inner})"
    raise LookupError


def _is_whole(node: ast.expr) -> bool:
    """C++ rounds the quotient of two integers."""
    leaves = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Constant))
    return all(isinstance(leaf, ast.Constant) and isinstance(leaf.value, int) for leaf in leaves)
