"""What to check, as a project's `pyproject.toml` or the command line says it."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ffn_inspect.checks.toml_files import read_small_file
from ffn_inspect.errors import InspectError

OPEN_END = 10**10  # beyond any layer number that can be written
_TABLE = "ffn-inspect"
Devices = Annotated[int, Meta(ge=1)]


class Settings(Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    weights: bool = False
    tp: Devices | tuple[Devices, ...] = ()
    expect_form: str | tuple[str, ...] = ()
    expect: str | None = None


def project_settings(folder: Path) -> Settings:
    """Those of the nearest `pyproject.toml`, from `folder` upwards, that has a `[tool.ffn-inspect]` table."""
    for file in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
        try:
            content = read_small_file(file) if file.is_file() else b""
            if _TABLE.encode() not in content:
                continue
            tools = msgspec.toml.decode(content.decode("utf-8-sig")).get("tool")
            if isinstance(tools, dict) and _TABLE in tools:
                settings = msgspec.convert(tools[_TABLE], Settings)
                return replace(settings, expect=settings.expect and str(file.parent / settings.expect))
        except (OSError, ValueError, RecursionError) as error:
            keys = ", ".join(Settings.__struct_encode_fields__)
            raise InspectError(f"cannot use {file}: {error}", f"the keys of [tool.{_TABLE}] are {keys}") from error
    return Settings()


def parse_layers(text: str) -> list[range]:
    """`0-15,40,60-`, or `2/4`: the second of every four layers."""
    spans = [_span(part.strip()) for part in text.split(",")]
    if not all(spans):
        hint = "write numbers and ranges, such as 0-15,40,60-, or a share, such as 1/4"
        raise InspectError(f"cannot use {text!r} as layers", hint)
    return spans


def _span(text: str) -> range:
    """Empty if the text is none of the kinds."""
    if share := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text):
        number, count = map(int, share.groups())
        return range(number - 1, OPEN_END, count) if 1 <= number <= count else range(0)
    if found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{0,9}))?", text):
        first, last = found.groups()
        return range(int(first), OPEN_END if last == "" else int(last or first) + 1)
    return range(0)
