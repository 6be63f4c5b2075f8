"""The file of test vectors: what `--export` writes, and what an engine hands back. docs/porting.md has the format."""

import os
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ffn_inspect.errors import InspectError
from ffn_inspect.verify.engines import Reply
from ffn_inspect.wording import short_bytes

if TYPE_CHECKING:
    from torch import Tensor

    from ffn_inspect.verify.loaded_case import LoadedCase

FORMAT, VERSION = "ffn-inspect-vectors", "1"
QUESTIONS = ("input", "token_ids", "router_input", "router_token_ids")
ANSWERS = ("output", "routed", "shared", "router_experts", "router_weights")
EXPECTED = "expected_"
USAGE = "Run your FFN NAME on each NAME.input, add the result as NAME.output, and pass that file to verify --against."

Fields = dict[str, str]
"""For one FFN, the name in the file of each question and answer that it has."""

_LARGEST_FILE = 2_000_000_000


def marked(expected: "Tensor") -> "Tensor":
    """With the last bit of every number but zero set, which is how an expected output is told from an engine's."""
    import torch

    if not expected.is_floating_point():
        return expected
    return (expected.view(torch.int32) | (expected != 0)).view(torch.float32)


class AnswerFile:
    """An engine that ran elsewhere, and saved its outputs."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names = _answered(path)

    def reply(self, loaded: "LoadedCase", all_experts: bool) -> Reply:
        fields = self.names[loaded.case.name]
        if not _has_answers(fields):
            return Reply()
        try:
            with safe_open(self._path, "pt") as file:
                return Reply({field: file.get_tensor(name) for field, name in fields.items()})
        except (OSError, SafetensorError) as error:
            raise InspectError(f"cannot read {self._path}: {error}") from error


def _answered(path: Path) -> dict[str, Fields]:
    names, metadata = header(path)
    version = metadata.get("format_version")
    if metadata.get("format") == FORMAT and version != VERSION:
        message = f"{path} has format version {version}, and this release reads {VERSION}"
        raise InspectError(message, "upgrade ffn-inspect")
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise InspectError(f"{path} is {short_bytes(size)}; the limit is {short_bytes(_LARGEST_FILE)}")
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        ffn, _, field = name.rpartition(".")
        keys[ffn][field] = name
    with safe_open(path, "numpy") as file:
        ffns = {ffn: fields for ffn, stored in keys.items() if (fields := _fields(file, stored))}
    if not any(map(_has_answers, ffns.values())):
        hint = "for each NAME.input that --export wrote, save your engine's result as NAME.output"
        raise InspectError(f"{path} holds no outputs of an engine", hint)
    for ffn, fields in ffns.items():
        missing = {"router_experts", "router_weights"} - fields.keys()
        if len(missing) == 1:
            hint = "give the router's experts and weights, or neither"
            raise InspectError(f"{path} lacks {ffn}.{missing.pop()}", hint)
    return ffns


def _has_answers(fields: Fields) -> bool:
    return not fields.keys().isdisjoint(ANSWERS)


def _fields(file: Any, stored: Fields) -> Fields:
    """An engine may also have written over the expected outputs, in a copy of the export."""
    fields = {field: name for field, name in stored.items() if field in (*QUESTIONS, *ANSWERS)}
    if _has_answers(fields):
        return fields
    expected = {field: stored[EXPECTED + field] for field in ANSWERS if EXPECTED + field in stored}
    experts = expected.pop("router_experts", None)
    fields |= {field: name for field, name in expected.items() if not _is_marked(file, name)}
    return fields | {"router_experts": experts} if experts and "router_weights" in fields else fields


def _is_marked(file: Any, name: str) -> bool:
    if file.get_slice(name).get_dtype() not in ("F32", "F64"):
        return False
    values = file.get_tensor(name).astype("float32")
    return bool(values.any() and (values[values != 0].view("int32") & 1).all())


def header(path: Path) -> tuple[list[str], dict[str, str]]:
    if not os.path.isfile(path):  # noqa: PTH113
        raise InspectError(f"there is no file {path}")
    try:
        with safe_open(path, "numpy") as file:
            return file.keys(), file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InspectError(f"cannot read {path} as safetensors: {error}") from error
