"""Stored dtypes as numpy has them, and fast ways from each to float32."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.tensors import RawTensor

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

_FLOATS: dict[str, Any] = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F32": np.float32,
    "F64": np.float64,
}
_INTEGERS = {"BOOL": "?", "U8": "u1", "I8": "i1", "U16": "u2", "I16": "i2", "U32": "u4", "I32": "i4"}
_INTEGERS |= {"U64": "u8", "I64": "i8"}
NUMPY_DTYPES = {name: np.dtype(dtype) for name, dtype in (_FLOATS | _INTEGERS).items()}
_CHUNK = 1 << 15  # `take` widens its indices to 64 bits first, and so many of those stay in the processor's cache


class Limits(Struct, frozen=True):
    eps: float  # the step from 1 to the next larger number
    tiny: float  # the smallest normal number


def is_float(dtype: str) -> bool:
    """Whether it is a floating-point dtype that can be read."""
    return dtype in _FLOATS


def limits(dtype: str) -> Limits:
    info = ml_dtypes.finfo(_FLOATS[dtype])  # type: ignore[no-untyped-call]
    return Limits(float(info.eps), float(info.tiny))


def array(raw: RawTensor, dtype: str | None = None) -> NDArray[Any]:
    """The tensor in its stored dtype, or flat in another one. It shares the memory of `raw`."""
    if (dtype or raw.dtype) not in NUMPY_DTYPES:
        raise InspectError(f"tensors of dtype {raw.dtype} cannot be read as real numbers")
    flat = np.frombuffer(raw.data, NUMPY_DTYPES[dtype or raw.dtype])
    return flat if dtype else flat.reshape(raw.shape)


def floats(raw: RawTensor) -> Floats:
    """One stored as F32 shares its memory with `raw`."""
    return widened(array(raw))


def rounded(values: Floats, dtype: str) -> Floats:
    """The nearest values that a floating-point dtype holds."""
    with np.errstate(all="ignore"):
        return widened(values.astype(_FLOATS[dtype], copy=False))


def widened(stored: NDArray[Any]) -> Floats:
    """Numbers of any stored dtype in float32. numpy's own casts from the narrow floats are several times slower."""
    if stored.dtype == np.float16:
        return look_up(_table(stored.dtype), stored.view(np.uint16))[..., 0]
    if stored.dtype.itemsize == 1 and stored.dtype.kind not in "biu":
        codes = stored.reshape(-1).view(np.uint8)
        if codes.size % 2 or codes.size < _CHUNK or not codes.flags.c_contiguous:
            return stored.astype(np.float32)
        return look_up(_table(stored.dtype), codes.view(np.uint16)).reshape(stored.shape)
    with np.errstate(all="ignore"):
        return stored.astype(np.float32, copy=False)


@cache
def _table(dtype: np.dtype[Any]) -> Floats:
    """The values that each pair of bytes holds."""
    return np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32).reshape(1 << 16, -1)


def look_up(table: Floats, codes: NDArray[Any]) -> Floats:
    """`table[codes]`, for a table that has a row for every possible code."""
    flat = codes.reshape(-1)
    found = np.empty((flat.size, table.shape[1]), np.float32)
    for start in range(0, flat.size, _CHUNK):
        # In its default mode `take` checks each index and fills a copy of `out`.
        table.take(flat[start : start + _CHUNK], axis=0, out=found[start : start + _CHUNK], mode="wrap")
    return found.reshape(*codes.shape, table.shape[1])
