"""8-bit floats `[N, K]`, with a scale for each block, row or matrix, or with none. A few have zero points."""

from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, Rounding
from ffn_inspect.layouts.scheme import WHOLE, Quantization
from ffn_inspect.layouts.weight import Weight

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if not family.is_packed_matrix or not family.values.dtype.startswith("F8_"):
        return None
    shape, scale = family.values.shape, family.get("scale")
    # ModelOpt gives each matrix of a stack one scale, even where it declares one for each channel.
    if scheme.method == "modelopt" and len(shape) == 3 and scale and scale.shape == shape[:1]:
        return Match(FP8, shape, bits=8, block=(WHOLE, WHOLE))
    return Match(FP8, shape, bits=8, needs=("scale",) if scale or scheme.method else ())


def decode(rows: "Rows") -> "Floats":
    values = rows.floats()
    if rows.has("zero"):
        rows.add(values, -rows.per_block("zero"))
    if rows.weight.block:
        rows.multiply(values, rows.per_block("scale"))
    return values


def rounding(weight: Weight) -> Rounding:
    """The part that follows the peak comes from the smallest step, and from a zero point, which moves every value."""
    of_value = 0.053 if weight.values.dtype.startswith("F8_E5M2") else 0.0265
    return Rounding(of_value=of_value, of_peak=of_value / 3 if weight.companion("zero") else 3e-6)


FP8 = Layout(
    name="fp8",
    methods=("fp8", "fbgemm_fp8", "modelopt", "compressed-tensors", "torchao"),
    decode=decode,
    roles=("scale", "zero", "group_index"),
    rounding=rounding,
)
