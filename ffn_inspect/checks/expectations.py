"""The file that pins a model's forms, sizes and counts."""

import json
import os
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ffn_inspect.checks.toml_files import read_small_file
from ffn_inspect.detect.inspection import Ffn, Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.files import write_whole
from ffn_inspect.wording import printable

FORMAT_VERSION = 1
_MARKER = "ffn_inspect_expectations"
_HEADING = "# Written by `ffn-inspect check MODEL --write-expect FILE`; `--expect FILE` fails if the model drifts."


class PinnedFfn(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    stack: str
    module: str
    layers: tuple[int, ...]
    role: str
    form: str  # a SPEC
    hidden_size: int | None = None
    intermediate_size: int | None = None
    experts: int | None = None
    experts_per_token: int | None = None
    fused: str | None = None
    biases: tuple[str, ...] = ()
    mtp: bool = False


class PinnedParams(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A count that is left out is not checked."""

    total: int | None = None
    active: int | None = None
    ffn: int | None = None
    mtp: int | None = None


class Expectations(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    ffn_inspect_expectations: int
    model_type: str | None = None
    params: PinnedParams = PinnedParams()
    ffns: tuple[PinnedFfn, ...] = ()


def expectations_of(inspection: Inspection) -> Expectations:
    from ffn_inspect.params import count

    params = count(inspection)
    return Expectations(
        FORMAT_VERSION,
        inspection.model_type and printable(inspection.model_type),
        PinnedParams(params.total, params.active, params.ffn, params.mtp),
        tuple(map(_pinned, inspection.ffns)),
    )


def _pinned(ffn: Ffn) -> PinnedFfn:
    fields = {name: getattr(ffn, name) for name in PinnedFfn.__struct_fields__}
    fields.update(stack=printable(ffn.stack), module=printable(ffn.module), form=ffn.form.spec)
    return PinnedFfn(**fields)


def read_expectations(path: str | PathLike[str]) -> Expectations:
    return _read(path)[0]


def _read(path: str | PathLike[str]) -> tuple[Expectations, str]:
    """What the file pins, and its text."""
    hint = "write one with --write-expect FILE"
    try:
        text = read_small_file(Path(path)).decode("utf-8-sig")
        document = msgspec.toml.decode(text)
        if _MARKER not in document:
            raise InspectError(f"{path} is not an expectation file: it lacks the key {_MARKER}", hint)
        if type(version := document[_MARKER]) is int and version != FORMAT_VERSION:
            message = f"{path} has format version {version!s:.20}, and this release reads {FORMAT_VERSION}"
            raise InspectError(message, "upgrade ffn-inspect")
        return msgspec.convert(document, Expectations), text
    except OSError as error:
        raise InspectError(f"cannot read {path}: {error.strerror}", hint) from error
    except (ValueError, RecursionError) as error:
        raise InspectError(f"{path} is not a valid expectation file: {error}", hint) from error


def writable_target(path: str | PathLike[str]) -> Path:
    """The file that `path` leads to, if it is new or holds nothing but expectations."""
    target = Path(os.path.realpath(path))
    if target.suffix != ".toml":
        raise InspectError(f"an expectation file is TOML, so its name must end in .toml, unlike {target.name}")
    if target.name.lower() == "pyproject.toml":
        raise InspectError("expectations need a file of their own, not pyproject.toml", "choose another name")
    try:
        if target.exists():
            _require_replaceable(path)
    except OSError as error:
        raise InspectError(f"cannot write {path}: {error.strerror}") from error
    return target


def _require_replaceable(path: str | PathLike[str]) -> None:
    hint = "choose another name, or remove the file"
    if not Path(path).is_file():
        raise InspectError(f"{path} exists and is not a regular file", "choose another name")
    try:
        old, text = _read(path)
    except InspectError as error:
        raise InspectError(f"{error.message}, so it is not replaced", hint) from error
    # Any `#` beyond those in the file's strings begins a comment.
    if text.replace(_HEADING, "", 1).count("#") > _as_toml(old).replace(_HEADING, "", 1).count("#"):
        raise InspectError(f"{path} has comments that would be lost, so it is not replaced", hint)


def write_expectations(expectations: Expectations, path: str | PathLike[str]) -> None:
    write_whole(writable_target(path), _as_toml(expectations).encode())


def _as_toml(expectations: Expectations) -> str:
    document = msgspec.to_builtins(expectations)
    tables = [("[params]", document.pop("params", {})), *(("[[ffns]]", ffn) for ffn in document.pop("ffns", ()))]
    return "\n".join(_table(title, table) for title, table in [(_HEADING, document), *tables])


def _table(title: str, table: dict[str, Any]) -> str:
    """TOML writes printable strings, integers, booleans and lists as JSON does."""
    return f"{title}\n" + "".join(f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items())
