"""Signed integers `[N, K]`, one a byte, with scales and perhaps zero points."""

import math
from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, calibrated_rounding
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def recognise(family: Family, scheme: Quantization) -> Match | None:
    values, scale = family.values, family.get("scale")
    if not family.holds_bytes or values.dtype != "I8":
        return None
    # Other methods keep two four-bit integers in such a byte, under a scale for each group.
    is_by_channel = scale and math.prod(scale.shape) in (1, math.prod(values.shape[:-1])) and not scheme.mentions("4")
    if not is_by_channel and scheme.method != "compressed-tensors":
        return None
    bits = 8
    if scheme.format == "naive-quantized" and len(scheme.widths) == 1:  # narrower integers get a byte each
        (bits,) = scheme.widths
    needs = ("scale", "zero") if scheme.has_zero_points(bits) else ("scale",)
    return Match(INT8, values.shape, bits=bits, needs=needs)


def decode(rows: "Rows") -> "Floats":
    values = rows.floats()
    if rows.has("zero"):
        rows.add(values, -rows.per_block("zero"))
    return rows.multiply(values, rows.per_block("scale"))


INT8 = Layout(
    name="int8",
    methods=("modelopt", "compressed-tensors", "torchao"),
    decode=decode,
    roles=("scale", "zero", "group_index"),
    rounding=calibrated_rounding,
)
