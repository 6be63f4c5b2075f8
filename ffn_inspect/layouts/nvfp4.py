"""4-bit floats, two a byte, with an 8-bit float for each 16 inputs and one scale for the whole matrix."""

from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, Rounding
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if not family.holds_bytes or family.values.dtype == "I8" or family.is_in_blocks or family.has_byte_scales:
        return None
    scale = family.get("scale")
    if family.get("global_scale") or scheme.mentions("nvfp4") or (scale and scale.dtype == "F8_E4M3"):
        return Match(NVFP4, family.shape_in_nibbles, bits=4, needs=("scale", "global_scale"))
    return None


def decode(rows: "Rows") -> "Floats":
    scales = rows.per_block("scale")
    if rows.weight.companion("global_scale"):  # MLX has none
        scales = scales * rows.per_matrix("global_scale")
    return rows.multiply(rows.fp4(), scales)


NVFP4 = Layout(
    name="nvfp4",
    methods=("fp8", "modelopt", "compressed-tensors", "mlx"),
    decode=decode,
    roles=("scale", "global_scale", "group_index"),
    rounding=lambda weight: Rounding(of_peak=0.046),
    block=(1, 16),
    scale_bytes="F8_E4M3",
)
