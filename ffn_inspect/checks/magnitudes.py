"""The largest magnitude in a run of stored numbers, from their bits. Nothing is converted to float but the answer."""

import math

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

_PARTS = 8  # a run is looked at in so many parts, to see long stretches of zeros
_SHORTEST_PART = 32


class Format(Struct, frozen=True):
    """A floating-point format. Without its sign, a larger code is a larger number, and the non-finite come last."""

    size: int
    mantissa: int
    bias: int
    largest: int  # the code of the largest finite number
    has_infinity: bool = False
    signed: bool = True
    nan_for_minus_zero: bool = False

    @property
    def is_float(self) -> bool:
        return self.bias > 0

    def value(self, code: int) -> float:
        exponent, fraction = divmod(code, 1 << self.mantissa)
        return math.ldexp(fraction / (1 << self.mantissa) + bool(exponent), max(exponent, 1) - self.bias)


FORMATS = {
    "F64": Format(8, 52, 1023, 0x7FEF_FFFF_FFFF_FFFF, has_infinity=True),
    "F32": Format(4, 23, 127, 0x7F7F_FFFF, has_infinity=True),
    "C64": Format(4, 23, 127, 0x7F7F_FFFF, has_infinity=True),
    "BF16": Format(2, 7, 127, 0x7F7F, has_infinity=True),
    "F16": Format(2, 10, 15, 0x7BFF, has_infinity=True),
    "F8_E5M2": Format(1, 2, 15, 0x7B, has_infinity=True),
    "F8_E4M3": Format(1, 3, 7, 0x7E),
    "F8_E5M2FNUZ": Format(1, 2, 16, 0x7F, nan_for_minus_zero=True),
    "F8_E4M3FNUZ": Format(1, 3, 8, 0x7F, nan_for_minus_zero=True),
    "F8_E8M0": Format(1, 0, 127, 0xFE, signed=False),  # it has no zero, but 2⁻¹²⁷ is what a zeroed byte reads as
}
# Integers and packed codes: all that their bytes can show is whether they are zero.
CODES = Format(1, 0, 0, 0xFF, signed=False)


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
