"""4-bit floats, two a byte, with a power of two for each 32 inputs. gpt-oss stores them as `[N, G, 16]` blocks."""

from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, Rounding
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def recognise(family: Family, scheme: Quantization) -> Match | None:
    values = family.values
    if family.is_in_blocks:
        *outer, groups, nbytes = values.shape
        return Match(MXFP4, (*outer, groups * nbytes * 2), bits=4)
    if not family.holds_bytes:
        return None
    is_routed = "experts" in values.name and "shared" not in values.name
    if family.has_byte_scales or scheme.mentions("mxfp4") or (scheme.fp4_experts and is_routed):
        return Match(MXFP4, family.shape_in_nibbles, bits=4)
    return None


def decode(rows: "Rows") -> "Floats":
    return rows.multiply(rows.fp4(), rows.per_block("scale"))


MXFP4 = Layout(
    name="mxfp4",
    methods=("fp8", "mxfp4", "modelopt", "compressed-tensors", "mlx"),
    decode=decode,
    roles=("scale", "group_index"),
    rounding=lambda weight: Rounding(of_peak=0.055),
    block=(1, 32),
)
