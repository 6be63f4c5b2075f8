"""The largest magnitude in a run of stored numbers, from their bits. Nothing is converted to float but the answer."""

import math
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from ffn_inspect.checks.values.ggml_scales import scale_dtype, scales_of
from ffn_inspect.formats.gguf.types import QUANTIZED
from ffn_inspect.layouts.dtypes import NUMPY_DTYPES, is_float

_PARTS = 8  # a run is looked at in so many parts, to see long stretches of zeros
_SHORTEST_PART = 32


class Format(Struct, frozen=True):
    """A floating-point format. Without its sign, a larger code is a larger number, and the non-finite come last."""

    size: int
    dtype: np.dtype[Any]
    largest: int  # the code of the largest finite number
    has_infinity: bool = False
    signed: bool = False
    nan_for_minus_zero: bool = False
    ggml_type: str | None = None  # of blocks of `size` bytes, which are summarised by their scales

    def value(self, code: int) -> float:
        """E8M0 has no zero, but its smallest number is what a zeroed byte reads as."""
        data = code.to_bytes(self.size, "little")
        return float(np.frombuffer(data, self.dtype)[0]) if code else 0.0


# Integers and packed codes: all that their bytes can show is whether they are zero.
CODES = Format(size=1, dtype=np.dtype(np.uint8), largest=0xFF)


@cache
def format_of(name: str) -> Format:
    if name == "C64":
        return format_of("F32")
    if name in QUANTIZED:
        return replace(CODES, size=QUANTIZED[name].nbytes, ggml_type=name)
    if not is_float(name):
        return CODES
    limits = ml_dtypes.finfo(NUMPY_DTYPES[name])  # type: ignore[no-untyped-call]
    dtype = np.dtype(limits.dtype)
    codes = f"<u{dtype.itemsize}"
    largest = int(np.array(limits.max, dtype).view(codes))
    beyond, minus_zero = np.array([largest + 1, 1 << (limits.bits - 1)], codes).view(dtype)
    return Format(
        size=dtype.itemsize,
        dtype=dtype,
        largest=largest,
        has_infinity=math.isinf(beyond),
        signed=float(limits.min) < 0,
        nan_for_minus_zero=math.isnan(minus_zero),
    )


class Summary(Struct, frozen=True):
    nans: int = 0
    infinities: int = 0
    peak: float = 0.0  # of the finite numbers
    zero_bytes: int = 0  # in long stretches
    negative_infinities: int = 0  # among `infinities`

    def __add__(self, other: "Summary") -> "Summary":
        return Summary(
            self.nans + other.nans,
            self.infinities + other.infinities,
            max(self.peak, other.peak),
            self.zero_bytes + other.zero_bytes,
            self.negative_infinities + other.negative_infinities,
        )


def summarise(data: memoryview, format: Format) -> Summary:
    if format.ggml_type:
        scales = scales_of(data, format.ggml_type)
        summary = summarise(scales.data, format_of(scale_dtype(format.ggml_type)))
        return replace(summary, zero_bytes=summary.zero_bytes * len(data) // len(scales))
    codes = np.frombuffer(data, f"<u{format.size}")
    parts = _PARTS if codes.size % _PARTS == 0 and codes.size >= _PARTS * _SHORTEST_PART else 1
    peaks = _peaks(codes.reshape(parts, -1), format)
    zero_bytes = peaks.count(0) * len(data) // parts
    nans = int(np.count_nonzero(codes == 0x80)) if format.nan_for_minus_zero else 0
    if (peak := max(peaks)) <= format.largest:
        return Summary(nans, 0, format.value(peak), zero_bytes)
    bare = codes & codes.dtype.type((1 << 8 * format.size - format.signed) - 1)
    is_finite = bare <= format.largest
    infinities = int(np.count_nonzero(bare == format.largest + 1)) if format.has_infinity else 0
    nans = codes.size - int(np.count_nonzero(is_finite)) - infinities
    positive = int(np.count_nonzero(codes == format.largest + 1)) if infinities else 0
    finite_peak = format.value(int(bare.max(where=is_finite, initial=0)))
    return Summary(nans, infinities, finite_peak, zero_bytes, infinities - positive)


def _peaks(parts: NDArray[np.uint64], format: Format) -> list[int]:
    """Read as unsigned, the largest code is the most negative number; read as signed, the most positive."""
    unsigned: list[int] = parts.max(axis=1).tolist()
    if not format.signed:
        return unsigned
    sign = 1 << 8 * format.size - 1
    signed = parts.view(f"<i{format.size}").max(axis=1).tolist()
    return [max(negative % sign, positive) for negative, positive in zip(unsigned, signed, strict=True)]
