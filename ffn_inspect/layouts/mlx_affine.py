"""MLX: integers of 2 to 8 bits in unsigned words, times `scales`, plus `biases`. Its other modes hold floats."""

from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, integer_rounding, unknown
from ffn_inspect.layouts.mxfp4 import MXFP4
from ffn_inspect.layouts.mxfp8 import MXFP8
from ffn_inspect.layouts.nvfp4 import NVFP4
from ffn_inspect.layouts.scheme import WIDTHS, Quantization, setting_of

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows

_FLOAT_MODES = {"mxfp4": (MXFP4, 4), "nvfp4": (NVFP4, 4), "mxfp8": (MXFP8, 8)}


def recognise(family: Family, scheme: Quantization) -> Match | None:
    values, scale = family.values, family.get("scale")
    if not family.is_packed_weight or values.dtype != "U32":
        return None
    *outer, words = values.shape
    override = scheme.raw.get(values.name.removesuffix(".weight"))
    setting = setting_of(scheme.raw, override)
    if setting.bits is None or setting.bits not in WIDTHS:
        return unknown(values.shape, "is packed, but the config does not say in how many bits")
    # An override that names no mode is affine, whatever the model's default.
    mode = str(override.get("mode") if isinstance(override, dict) else scheme.format)
    if mode in _FLOAT_MODES and (not scale or scale.dtype == "U8"):
        layout, bits = _FLOAT_MODES[mode]
        return Match(layout, (*outer, words * 32 // bits), bits=bits)
    shape = (*outer, words * 32 // setting.bits)
    return Match(MLX_AFFINE, shape, bits=setting.bits, needs=("scale", "offset"), block=setting.block)


def decode(rows: "Rows") -> "Floats":
    values = rows.multiply(rows.integers(rows.codes()), rows.per_block("scale"))
    return rows.add(values, rows.per_block("offset"))


MLX_AFFINE = Layout(
    name="mlx_affine",
    methods=("mlx",),
    decode=decode,
    roles=("scale", "offset"),
    rounding=integer_rounding,
    has_many_widths=True,
)
