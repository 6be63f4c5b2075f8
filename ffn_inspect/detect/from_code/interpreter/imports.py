"""What an imported name stands for: part of a file that is read, a stand-in, or a name in a library."""

import ast
from contextlib import suppress

from ffn_inspect.detect.from_code.documents import BESIDE_THE_CODE
from ffn_inspect.detect.from_code.files import OWN, stand_in_for
from ffn_inspect.detect.from_code.interpreter import library
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import MISSING, External, Frame, Import, Jump, RaisedError, Value

_ALWAYS_THERE = (OWN, "torch", "math", "functools", "typing", "collections", "copy", "dataclasses", "enum", "_reader")
_OF_TORCH = {path: External(path) for path in ("torch", "torch.nn", "torch.nn.functional", "_reader")}


def import_modules(machine: Machine, node: ast.Import, frame: Frame) -> None:
    for alias in node.names:
        path = alias.name if alias.asname else alias.name.partition(".")[0]
        _bind(machine, frame, alias.asname or path, path)


def import_names(machine: Machine, node: ast.ImportFrom, frame: Frame) -> None:
    words = frame.package.split(".")
    start = words[: max(0, len(words) - node.level + 1)] if node.level else []
    module = ".".join([*start, *filter(None, [node.module])])
    for alias in node.names:
        if alias.name == "*":
            frame.starred.append(_located(machine, module))
        else:
            _bind(machine, frame, alias.asname or alias.name, f"{module}.{alias.name}")
        if module == OWN:  # a whole file may be imported for what it changes
            file_of(machine, f"{module}.{alias.name}")


def _bind(machine: Machine, frame: Frame, name: str, path: str) -> None:
    path = _located(machine, path)
    machine.foreign_uses += path.partition(".")[0] not in _ALWAYS_THERE
    machine.write(frame, name, Import(path))


def _located(machine: Machine, path: str) -> str:
    """Some repositories import their own files as if they were installed."""
    package = path.partition(".")[0]
    return f"{OWN}.{path}" if package not in _ALWAYS_THERE and machine.files.has_own(path) else path


def imported(machine: Machine, path: str) -> Value:
    if path in machine.patches.names:
        return machine.patches.names[path]
    if path in _OF_TORCH:  # no file defines them
        return _OF_TORCH[path]
    if path in machine.of_torch:
        return machine.of_torch[path]
    value = _defined_as(machine, path)
    if path.startswith(("torch.", "_reader.")) and machine.frames and machine.frames[-1].function:
        machine.of_torch[path] = value  # the stand-ins have been defined whole by the time of any call
    return value


def _defined_as(machine: Machine, path: str) -> Value:
    if stand_in := stand_in_for(path):
        frame = file_of(machine, stand_in[0])
        value = frame.names.get(stand_in[1], MISSING) if frame else MISSING
        if value is not MISSING and not isinstance(value, Import):
            return value
    if path.startswith(("torch.", "_reader.")):
        return library.in_library(path)
    module, _, name = path.rpartition(".")
    frame = file_of(machine, machine.files.module_defining(module, name))
    value = name_in_file(machine, frame, name) if frame else MISSING
    if value is MISSING or (isinstance(value, Import) and value.path == path):
        return library.in_library(path)
    machine.spend()
    return imported(machine, value.path) if isinstance(value, Import) else value


def name_in_file(machine: Machine, frame: Frame, name: str) -> Value:
    if name in frame.names:
        return frame.names[name]
    if name.endswith(("VisionTransformer", "TextTransformer")) and frame.package.startswith("transformers."):
        # transformers 5 made one class of `CLIPVisionTransformer` and the `CLIPVisionModel` that held it.
        return frame.names.get(name.removesuffix("Transformer") + "Model", MISSING)
    for module in reversed(frame.starred):
        machine.spend()
        other = file_of(machine, module)
        if other and (value := name_in_file(machine, other, name)) is not MISSING:
            return value
    return MISSING


def file_of(machine: Machine, module: str) -> Frame | None:
    """The variables of a module, once its top level has been followed."""
    if module not in machine.modules:
        machine.modules[module] = None
        if file := machine.files.parsed(module):
            frame = machine.modules[module] = Frame(born=0, file=file.name, package=file.package)
            frame.names["__name__"] = module
            if module.startswith(OWN):
                frame.names["__file__"] = f"{BESIDE_THE_CODE}/{file.name}"
            with machine.out_of_turn(), machine.apart_from_modules(), machine.entered(frame):
                for statement in file.body:
                    # A check of the environment that fails here says nothing about the classes after it.
                    with suppress(RaisedError, Jump):
                        machine.run([statement], frame)
    return machine.modules[module]
