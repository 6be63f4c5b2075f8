"""Finding a model's tensors in the object that was saved."""

from typing import Any

from msgspec import Struct

from ffn_inspect.formats.other_files import some_of
from ffn_inspect.formats.pytorch.faults import UnsupportedError
from ffn_inspect.formats.pytorch.views import View, is_tensor, view_of

TENSORS_LIMIT = 50_000
USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module")  # in order of preference
_DEPTH = 2  # as in `["model"]["state_dict"]`


class StateDict(Struct, frozen=True):
    views: dict[str, View]
    path: tuple[str, ...]  # the keys that lead to it
    left_out: list[str]  # its entries that are no tensors


def find_state_dict(root: Any) -> StateDict:
    if not isinstance(root, dict):
        raise UnsupportedError("holds no state dict: what was saved is not a dict")
    found = _search(root, ())
    if not found:
        keys = f"; its keys are {some_of(f'{key:.60}' for key in root)}" if root else ""
        raise UnsupportedError(f"holds no tensors, at its top or under {', '.join(USUAL_KEYS)}{keys}")
    path, entries = found
    if len(entries) > TENSORS_LIMIT:
        raise UnsupportedError(f"has a state dict of {len(entries):,} entries; the limit is {TENSORS_LIMIT:,} a file")
    views = {name: view_of(name, value) for name, value in entries.items() if is_tensor(value)}
    return StateDict(views, path, left_out=[name for name in entries if name not in views])


def _search(entries: dict[str, Any], path: tuple[str, ...]) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """A nested state dict comes first, since a training checkpoint may keep a loss as a tensor beside it."""
    for key in USUAL_KEYS:
        if len(path) < _DEPTH and isinstance(entries.get(key), dict):
            found = _search(entries[key], (*path, key))
            if found:
                return found
    return (path, entries) if any(map(is_tensor, entries.values())) else None
