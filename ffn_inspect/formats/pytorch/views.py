"""A tensor as a view of a storage, from the record of the call that would make it."""

import math
from typing import Any

from msgspec import Struct

from ffn_inspect.formats.pytorch import records
from ffn_inspect.formats.pytorch.faults import DamagedError, UnsupportedError
from ffn_inspect.formats.pytorch.records import Call, Global, Storage, is_size, item_size
from ffn_inspect.formats.tensors import AXES_LIMIT


class View(Struct, frozen=True):
    """The offset and the strides count elements. No two elements share a place, and all lie within the storage."""

    storage: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    @property
    def spanned_bytes(self) -> int:
        return span(self.shape, self.strides) * item_size(self.dtype)

    @property
    def is_row_major(self) -> bool:
        strides = [stride for length, stride in zip(self.shape, self.strides, strict=True) if length > 1]
        return self.spanned_bytes == self.nbytes and strides == sorted(strides, reverse=True)


def span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of the storage lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def is_tensor(value: object) -> bool:
    return isinstance(value, Call) and value.name in records.TENSOR_BUILDERS


def view_of(name: str, call: Call) -> View:
    flags: list[object] = []
    match _unwrapped(name, call):
        case Call(records.TENSOR_V1, (Storage() as storage, offset, shape, strides)):
            dtype = storage.dtype
        case Call(records.TENSOR_V2, (Storage() as storage, offset, shape, strides, _, _, *flags)):
            dtype = storage.dtype
        case Call(records.TENSOR_V3, (Storage() as storage, offset, shape, strides, _, _, Global(own), *flags)) if (
            own in records.DTYPES
        ):
            dtype = records.DTYPES[own]
        case _:
            raise DamagedError(f"has a broken pickle: {name:.200} is not made of a storage, a shape and strides")
    if any(flags):
        raise UnsupportedError(f"stores {name:.200} as a negated or conjugated view, which is not read")
    if not isinstance(shape, tuple) or not isinstance(strides, tuple) or len(shape) != len(strides):
        raise DamagedError(f"has a broken pickle: {name:.200} does not have one stride for each axis")
    if len(shape) > AXES_LIMIT:
        raise UnsupportedError(f"gives {name:.200} {len(shape):,} axes; the limit is {AXES_LIMIT}")
    if not all(map(is_size, (offset, *shape, *strides))):
        raise DamagedError(f"has a broken pickle: the offset, shape or strides of {name:.200} are not sizes")
    if 0 in shape:
        return View(storage.key, dtype, 0, shape, tuple(0 for _ in shape))
    view = View(storage.key, dtype, offset, shape, strides)
    needed = offset * item_size(dtype) + view.spanned_bytes
    if needed > storage.nbytes:
        raise DamagedError(
            f"is inconsistent: {name:.200} reaches to byte {needed:,} of a storage of {storage.nbytes:,}"
        )
    if _may_repeat_elements(view):
        raise UnsupportedError(
            f"stores {name:.200} as an expanded view, {list(shape)} with strides {list(strides)}, which is not read"
        )
    return view


def _unwrapped(name: str, call: Call) -> Any:
    """The plain tensor within a parameter, or within a tensor that has attributes."""
    match call:
        case Call(records.PARAMETER, (tensor, _, _)):
            return tensor
        case Call(records.PARAMETER_WITH_STATE, (tensor, _, _, state)):
            pass
        case Call(records.TENSOR_WITH_STATE, (Global(function), Global(kind), tuple(arguments), state)) if (
            kind in records.TENSOR_CLASSES
        ):
            tensor = Call(function, arguments)
        case _:
            return call
    if not isinstance(state, dict) or "data" in state:
        raise UnsupportedError(f"is refused: its pickle changes {name:.200} after making it")
    return tensor


def _may_repeat_elements(view: View) -> bool:
    """Slicing and transposing leave each axis a stride that steps over all the finer axes."""
    extent = 1
    for stride, length in sorted(zip(view.strides, view.shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += (length - 1) * stride
    return False
