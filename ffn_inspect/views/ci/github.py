"""Workflow commands, which GitHub Actions shows as annotations."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from msgspec import Struct

from ffn_inspect.wording import printable

Level = Literal["error", "warning", "notice"]

_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


class Annotation(Struct, frozen=True):
    level: Level
    title: str
    lines: Sequence[str]
    file: Path | None = None


def as_github(annotations: Iterable[Annotation]) -> str:
    return "".join(map(_command, annotations))


def _command(annotation: Annotation) -> str:
    properties = {"title": annotation.title}
    if annotation.file:
        properties["file"] = annotation.file.as_posix()
    listed = ",".join(f"{name}={printable(value).translate(_IN_PROPERTY)}" for name, value in properties.items())
    message = "\n".join(map(printable, annotation.lines))
    return f"::{annotation.level} {listed}::{message.translate(_IN_MESSAGE)}\n"
