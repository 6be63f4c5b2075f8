"""The file of test vectors: what `--export` writes, and what an engine hands back. docs/porting.md has the format."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from ffn_inspect.errors import InspectError
from ffn_inspect.wording import short_bytes

if TYPE_CHECKING:
    from torch import Tensor

FORMAT, VERSION = "ffn-inspect-vectors", "1"
QUESTIONS = ("input", "token_ids", "router_input", "router_token_ids")
ANSWERS = ("output", "routed", "shared", "router_experts", "router_weights")
EXPECTED = "expected_"

_LARGEST_FILE = 2_000_000_000
_LOADED_AS_WEIGHTS = re.compile(r"(model|consolidated|adapter_model|diffusion_pytorch_model)([.-].*)?\.safetensors.*")


def refuse_to_overwrite(path: Path) -> None:
    """Only an earlier export may be replaced."""
    if _LOADED_AS_WEIGHTS.fullmatch(path.name):
        raise InspectError(f"loaders would take {path} for a model's weights", "call it vectors.safetensors, say")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (unlike Path's, it does not raise for an overlong name)
        raise InspectError(f"cannot write {path}: there is no folder {path.parent}")
    if os.path.lexists(path):
        try:
            is_export = _header(path)[1].get("format") == FORMAT
        except InspectError:
            is_export = False
        if not is_export:
            raise InspectError(f"{path} exists and is not an earlier export", "choose another name, or remove it")


def write_vectors(path: Path, tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str]) -> None:
    from safetensors.torch import save

    own_copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    content = save(own_copies, {"format": FORMAT, "format_version": VERSION, **metadata})
    unfinished = path.with_name(f".ffn-inspect-{os.getpid()}.partial")
    try:
        try:
            unfinished.write_bytes(content)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise InspectError(f"cannot write {path}: {error.strerror or error}") from error


def answered(path: Path) -> dict[str, set[str]]:
    """For each block that an engine's file answers, the fields that it has. This needs no torch."""
    names, metadata = _header(path)
    if metadata.get("format") == FORMAT and (version := metadata.get("format_version")) != VERSION:
        raise InspectError(
            f"{path} has format version {version}, and this release reads {VERSION}", "upgrade ffn-inspect"
        )
    fields: dict[str, set[str]] = defaultdict(set)
    for block, _, field in (name.rpartition(".") for name in names):
        if field in (*QUESTIONS, *ANSWERS):
            fields[block].add(field)
    if not any(found & set(ANSWERS) for found in fields.values()):
        hint = "for each NAME.input that --export wrote, keep it and add your engine's NAME.output"
        raise InspectError(f"{path} holds no outputs of an engine", hint)
    if (size := path.stat().st_size) > _LARGEST_FILE:
        raise InspectError(f"{path} is {short_bytes(size)}; the limit is {short_bytes(_LARGEST_FILE)}")
    for block, found in fields.items():
        needs = {"input"} if found & {"output", "routed", "shared"} else set()
        needs |= {"router_input", "router_experts", "router_weights"} if found & set(ANSWERS[3:]) else set()
        if missing := sorted(needs - found):
            raise InspectError(f"{path} lacks {block}.{missing[0]}", "copy the inputs from the exported file")
    return dict(fields)


def read_fields(path: Path, block: str, fields: set[str]) -> dict[str, "Tensor"]:
    try:
        with safe_open(path, "pt") as file:
            return {field: file.get_tensor(f"{block}.{field}") for field in fields}
    except (OSError, SafetensorError) as error:
        raise InspectError(f"cannot read {block} from {path}: {error}") from error


def _header(path: Path) -> tuple[list[str], dict[str, str]]:
    if not os.path.isfile(path):  # noqa: PTH113
        raise InspectError(f"there is no file {path}")
    try:
        with safe_open(path, "numpy") as file:
            return file.keys(), file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InspectError(f"cannot read {path} as safetensors: {error}") from error
