"""Paths within the repository, and the JSON files that its code reads from there."""

import posixpath
from collections.abc import Callable
from functools import partial

from ffn_inspect.detect.from_code.documents import BESIDE_THE_CODE
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.natives import native, on_plain_values
from ffn_inspect.detect.from_code.interpreter.operators import bounded
from ffn_inspect.detect.from_code.interpreter.values import MISSING, Value, is_term

OPEN = "builtins.open"


class PathText(str):
    """A `pathlib.Path`."""

    def __truediv__(self, name: str) -> "PathText":
        return PathText(posixpath.join(self, name))


def attribute_of_path(path: PathText, name: str) -> Value:
    folder = PathText(_folder_of(path))
    if name == "parent":
        return folder
    methods: dict[str, Callable[..., Value]] = {
        "resolve": lambda machine: _absolute(machine, path),
        "absolute": lambda machine: _absolute(machine, path),
        "joinpath": lambda machine, *names: _path(machine, path, *names),
        "with_name": lambda machine, file: _path(machine, folder, file),
        "open": lambda machine, *args, **named: machine.term(OPEN, path),
        "read_text": lambda machine, *args, **named: machine.term("read", machine.term(OPEN, path)),
    }
    return native(name, methods[name]) if name in methods else MISSING


def _folder_of(path: str) -> str:
    """What lies above the model's folder must not pass for a relative path, which would begin within it."""
    is_outermost = path == BESIDE_THE_CODE or posixpath.basename(path) == ".."
    return f"{path}/.." if is_outermost else posixpath.dirname(path)


def _path(machine: Machine, *names: Value) -> Value:
    is_known = names and all(isinstance(name, str) for name in names)
    return bounded(machine, PathText(posixpath.join(*names))) if is_known else MISSING


def _absolute(machine: Machine, path: Value) -> Value:
    """Only a path that comes from `__file__` is known to be so."""
    return path if isinstance(path, str) and path.startswith(BESIDE_THE_CODE) else MISSING


def _load(machine: Machine, file: Value) -> Value:
    return _document(machine, file.argument(0, "file")) if is_term(file, OPEN) else MISSING


def _loads(machine: Machine, text: Value) -> Value:
    return _load(machine, text.args[0]) if is_term(text, "read") and len(text.args) == 1 else MISSING


def _config_in(machine: Machine, folder: Value, subfolder: Value) -> Value:
    """`None` if it is not in the repository."""
    if not isinstance(folder, str) or not isinstance(subfolder, str):
        return None
    is_a_file = folder.endswith(".json")
    keys = _document(machine, folder if is_a_file else posixpath.join(folder, subfolder, "config.json"))
    return None if keys is MISSING else keys


def _document(machine: Machine, path: Value) -> Value:
    keys = machine.files.documents.at(path) if isinstance(path, str) else None
    return MISSING if keys is None else _copied(machine, keys)


def _copied(machine: Machine, value: Value) -> Value:
    """The code may change what it has read."""
    machine.spend()
    copy = partial(_copied, machine)
    if isinstance(bounded(machine, value), dict):
        return machine.fresh({key: copy(item) for key, item in value.items()})
    return machine.fresh(list(map(copy, value))) if isinstance(value, list) else value


FUNCTIONS: dict[str, Value] = {
    "os.path.join": on_plain_values("join", posixpath.join),
    "os.path.dirname": on_plain_values("dirname", _folder_of),
    "os.path.abspath": native("abspath", _absolute),
    "os.path.realpath": native("realpath", _absolute),
    "pathlib.Path": native("Path", _path),
    "json.load": native("load", _load),
    "json.loads": native("loads", _loads),
    "_reader.config_in": native("config_in", _config_in),
}
