"""From what `against` names to an engine: a function, `module:function`, or a file of outputs."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce, wraps
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

from ffn_inspect.errors import InspectError
from ffn_inspect.verify.engines import Engine
from ffn_inspect.verify.engines.function import Function, FunctionEngine, errors_of_user_code
from ffn_inspect.verify.vectors.file_format import AnswerFile

Against = str | PathLike[str] | Function

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FUNCTION = re.compile(rf"(?:(?P<file>.+\.py)|(?P<module>{_DOTTED})):(?P<function>{_DOTTED})")


def is_file(against: Against) -> bool:
    """A file that exists is a file whatever its name, so that nothing is imported in its place."""
    if not isinstance(against, str):
        return isinstance(against, PathLike)
    return os.path.lexists(against) or against.endswith(".safetensors") or not _FUNCTION.fullmatch(against)


def open_engine(against: Against) -> Engine:
    if callable(against):
        return FunctionEngine(against)
    if not isinstance(against, str | PathLike):
        raise InspectError(f"against is a function, module:function or a file, and not a {type(against).__name__}")
    match = _FUNCTION.fullmatch(os.fspath(against))
    if is_file(against) or not match:
        return AnswerFile(Path(against))
    if not match["file"]:
        return FunctionEngine(_imported(Path.cwd(), match["module"], match["function"]))
    file = Path(match["file"])
    if not os.path.isfile(file):  # noqa: PTH113 (unlike Path's, it does not raise for an overlong name)
        raise InspectError(f"there is no file {file}")
    return FunctionEngine(_imported(file.absolute().parent, file.stem, match["function"]))


def _imported(folder: Path, module_name: str, function_name: str) -> Function:
    with _importing_from(folder), errors_of_user_code(f"importing {module_name}"):
        module = import_module(module_name)
    try:
        function: Any = reduce(getattr, function_name.split("."), module)
    except AttributeError:
        # The file shows if a module of Python's own, or an installed one, has taken the name.
        where = getattr(module, "__file__", None) or module_name
        raise InspectError(f"there is no {function_name} in {where}") from None
    if not callable(function):
        raise InspectError(f"{module_name}:{function_name} is not a function")

    @wraps(function, updated=())
    def engine(*arguments: Any, **keywords: Any) -> Any:
        with _importing_from(folder):
            return function(*arguments, **keywords)

    return engine


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Only while the engine's code runs: the folder may hold a model's own files, which nothing of ours may import."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        with suppress(ValueError):  # the engine has set the path itself
            sys.path.remove(str(folder))
