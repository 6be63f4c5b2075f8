"""The questions that other code asks about a weight's layout."""

from ffn_inspect.layouts.layout import PLAIN, Layout, Rounding
from ffn_inspect.layouts.weight import Weight


def layout_of(weight: Weight) -> Layout:
    """An unquantized weight and an unknown packing have one too, of which no property holds."""
    if not weight.layout:
        return PLAIN
    from ffn_inspect.layouts.table import BY_NAME

    return BY_NAME[weight.layout]


def layouts_written_by(method: str) -> tuple[str, ...]:
    """Their names. There are none for a method that is not known."""
    from ffn_inspect.layouts.table import LAYOUTS

    return tuple(layout.name for layout in LAYOUTS if method in layout.methods)


def rounding_of(weight: Weight) -> Rounding:
    return layout_of(weight).rounding(weight)


def is_plain_cast(weight: Weight) -> bool:
    """Whether it is FP8 without scales, which needs no scheme."""
    return weight.layout == "fp8" and not weight.companions


def storage_of(weight: Weight) -> str:
    """`BF16`, `fp8`, `gptq 4-bit`."""
    if layout_of(weight).has_many_widths or (weight.layout == "int8" and weight.bits != 8):
        return f"{weight.layout} {weight.bits}-bit"
    return weight.layout or weight.values.dtype


def held_dtype(weight: Weight, role: str, dtype: str) -> str:
    """What the tensor of a role, or the `values`, really holds. Several layouts keep floats in integer tensors."""
    layout = layout_of(weight)
    if role == "values":
        return layout.code_dtypes.get(dtype, dtype)
    if role == "scale" and dtype == "U8" and weight.block:
        return layout.scale_bytes
    return dtype
