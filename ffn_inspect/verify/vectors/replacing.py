"""Which files `--export` may replace: only those of which it is certain that they hold nothing of the user's."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import deserialize, safe_open

from ffn_inspect.errors import InspectError
from ffn_inspect.files import write_whole
from ffn_inspect.verify.results import TOLERANCES
from ffn_inspect.verify.vectors.file_format import ANSWERS, EXPECTED, FORMAT, QUESTIONS, USAGE, VERSION, header, marked

if TYPE_CHECKING:
    from torch import Tensor

_DIGEST = "digest"
_OWN_FIELDS = (*QUESTIONS, *(EXPECTED + answer for answer in ANSWERS))
_LOADED_AS_WEIGHTS = re.compile(r"(model|consolidated|adapter_model|diffusion_pytorch_model)([.-].*)?\.safetensors.*")
_WAY_OUT = "choose another name, or remove it"


def refuse_to_overwrite(path: Path) -> None:
    """All that can be told before the new export is there. This needs no torch."""
    if _LOADED_AS_WEIGHTS.fullmatch(path.name):
        raise InspectError(f"loaders would take {path} for a model's weights", "call it vectors.safetensors, say")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (unlike Path's, it does not raise for an overlong name)
        raise InspectError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.path.lexists(path):
        return
    if path.is_symlink():
        raise InspectError(f"{path} is a symbolic link", "give the file's own path, or another name")
    try:
        names, metadata = header(path)
    except InspectError:
        names, metadata = [], {}
    if metadata.get("format") != FORMAT:
        raise InspectError(f"{path} exists and is not an earlier export", _WAY_OUT)
    has_additions = any(name.rpartition(".")[2] not in _OWN_FIELDS for name in names)
    if has_additions or (_DIGEST in metadata and metadata[_DIGEST] != _digest(path.read_bytes(), metadata)):
        raise InspectError(f"{path} has been changed since it was exported", _WAY_OUT)


def write_export(path: Path, tensors: Mapping[str, "Tensor"], provenance: Mapping[str, str]) -> None:
    from safetensors.torch import save

    copies = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {"format": FORMAT, "format_version": VERSION, "usage": USAGE, **provenance}
    content = save(copies, metadata | {_DIGEST: _digest(save(copies), metadata)})
    refuse_to_overwrite(path)  # again, as the file may have appeared or changed during the run
    if path.exists() and not _has_digest_or_is_repeated(path, copies, metadata):
        raise InspectError(f"{path} differs from this export, and has no digest to show that it is untouched", _WAY_OUT)
    write_whole(path, content)


def _digest(content: bytes, metadata: Mapping[str, str]) -> str:
    """Of every tensor and all other metadata, in whatever order the file has them."""
    tensors = {
        name: (tensor["dtype"], tensor["shape"], hashlib.sha256(tensor["data"]).hexdigest())
        for name, tensor in deserialize(content)  # type: ignore[no-untyped-call]
    }
    others = {key: value for key, value in metadata.items() if key != _DIGEST}
    return hashlib.sha256(json.dumps([tensors, others], sort_keys=True).encode()).hexdigest()


def _has_digest_or_is_repeated(path: Path, tensors: Mapping[str, "Tensor"], metadata: Mapping[str, str]) -> bool:
    """An export without a digest may go only if the new one holds all that it does."""
    names, old_metadata = header(path)
    if _DIGEST in old_metadata:
        return True
    if not (old_metadata.keys() <= metadata.keys() and set(names) <= tensors.keys()):
        return False
    with safe_open(path, "pt") as file:
        return all(_is_repeated(name, file.get_tensor(name), tensors[name]) for name in names)


def _is_repeated(name: str, old: "Tensor", new: "Tensor") -> bool:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return False
    if name.endswith(QUESTIONS) or not old.is_floating_point():
        return old.equal(new)
    # Another machine rounds differently. So does a correct engine, but its outputs lack the mark.
    is_close = (old - new).norm(dim=-1) <= TOLERANCES["float32"] * new.norm(dim=-1)
    return bool(is_close.all()) and marked(old).equal(old)
