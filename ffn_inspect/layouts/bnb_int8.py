"""bitsandbytes' 8-bit integers `[N, K]`, with each row's largest magnitude in `SCB`."""

from typing import TYPE_CHECKING

from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, integer_rounding
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def is_bitsandbytes(family: Family, scheme: Quantization) -> bool:
    scale = family.get("scale")
    has_its_scale = scale is not None and scale.name.endswith("SCB")
    return family.holds_bytes and (scheme.method == "bitsandbytes" or has_its_scale)


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if family.values.dtype == "I8" and is_bitsandbytes(family, scheme):
        return Match(BNB_INT8, family.values.shape, bits=8)
    return None


def decode(rows: "Rows") -> "Floats":
    if rows.has("format") and any(rows.raw.companions["format"].data):
        raise InspectError(f"{rows.weight.name} is stored in a GPU's tiled order, which is not supported")
    scales = rows.per_block("scale")
    scales /= 127
    return rows.multiply(rows.floats(), scales)


BNB_INT8 = Layout(
    name="bnb_int8",
    methods=("bitsandbytes",),
    decode=decode,
    roles=("scale", "format"),
    rounding=integer_rounding,
    block=(1, 0),
    makes_conv1d_linear=True,
)
