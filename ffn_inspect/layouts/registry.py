"""All layouts, and the questions that other code asks about a weight's."""

from ffn_inspect.layouts import (
    awq,
    bnb_4bit,
    bnb_int8,
    fp8,
    gptq,
    int8,
    mlx_affine,
    mxfp4,
    mxfp8,
    nvfp4,
    packed_int,
    refused,
)
from ffn_inspect.layouts.layout import PLAIN, UNKNOWN_PACKING, Layout, Rounding
from ffn_inspect.layouts.weight import Weight

# The first to recognise a family has it, so each stands before those that it could be taken for.
RECOGNISERS = (
    refused.recognise,
    bnb_4bit.recognise,
    bnb_int8.recognise,
    mxfp8.recognise,
    fp8.recognise,
    awq.recognise,
    gptq.recognise,
    packed_int.recognise,
    mlx_affine.recognise,
    nvfp4.recognise,
    mxfp4.recognise,
    int8.recognise,
)
LAYOUTS = (
    fp8.FP8,
    mxfp8.MXFP8,
    mxfp4.MXFP4,
    nvfp4.NVFP4,
    int8.INT8,
    packed_int.PACKED_INT,
    gptq.GPTQ,
    awq.AWQ,
    bnb_4bit.BNB_NF4,
    bnb_4bit.BNB_FP4,
    bnb_int8.BNB_INT8,
    mlx_affine.MLX_AFFINE,
)
_BY_NAME = {layout.name: layout for layout in (*LAYOUTS, PLAIN, UNKNOWN_PACKING)}


def layout_of(weight: Weight) -> Layout:
    """An unquantized weight and an unknown packing have one too, of which no property holds."""
    return _BY_NAME[weight.layout or ""]


def layouts_written_by(method: str) -> tuple[str, ...]:
    """Their names. There are none for a method that is not known."""
    return tuple(layout.name for layout in LAYOUTS if method in layout.methods)


def rounding_of(weight: Weight) -> Rounding:
    return layout_of(weight).rounding(weight)


def is_plain_cast(weight: Weight) -> bool:
    """Whether it is FP8 without scales, which needs no scheme."""
    return weight.layout == fp8.FP8.name and not weight.companions


def storage_of(weight: Weight) -> str:
    """`BF16`, `fp8`, `gptq 4-bit`."""
    if layout_of(weight).has_many_widths:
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


def is_divisor(weight: Weight, role: str) -> bool:
    """Whether its values are divided by the scale of this role."""
    return role in weight.divisors
