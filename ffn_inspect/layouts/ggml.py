"""ggml's block types, as GGUF files hold them. A block has its own scales, and the `gguf` package decodes it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.gguf.types import QUANTIZED, UNKNOWN_TYPE
from ffn_inspect.formats.tensors import Stored
from ffn_inspect.layouts.layout import Layout, Rounding
from ffn_inspect.layouts.weight import UNKNOWN, Weight

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows

_GROUP = 32  # values under one scale; the larger blocks have a scale for each such group, or for each half of one
_COMPANIONS = {"scale": "global_scale", "input_scale": "input_scale"}  # the converter's, for NVFP4
# A scale in float16 moves in steps of 2⁻²⁴ at the least. Codes of up to 127 multiply that, and so does a group's scale.
_FLOOR, _FLOOR_OF_TWO_SCALES = 2**-19, 2**-15

# The error as a share of each group's largest magnitude, measured on what llama-quantize makes of normal values.
# The ternary types are for models that are ternary already, and keep those exactly.
_ERRORS = {
    "Q8_0": 0.0023,
    "Q6_K": 0.0075,
    "Q5_0": 0.018,
    "Q5_1": 0.016,
    "Q5_K": 0.015,
    "Q4_0": 0.036,
    "Q4_1": 0.033,
    "Q4_K": 0.03,
    "IQ4_NL": 0.032,
    "IQ4_XS": 0.032,
    "MXFP4": 0.055,
    "NVFP4": 0.042,
    "Q3_K": 0.063,
    "IQ3_S": 0.07,
    "IQ3_XXS": 0.085,
    "Q2_K": 0.125,
    "IQ2_S": 0.115,
    "IQ2_XS": 0.13,
    "IQ2_XXS": 0.165,
    "IQ1_M": 0.22,
    "IQ1_S": 0.27,
    "TQ1_0": 0.0,
    "TQ2_0": 0.0,
}


def ggml_weights(tensors: Sequence[Stored]) -> tuple[Weight, ...]:
    by_name = {stored.name: stored for stored in tensors}
    weights = [_weight(stored, by_name) for stored in tensors]
    companions = {stored for weight in weights for stored in weight.companions}
    return tuple(weight for weight in weights if weight.values not in companions)


def _weight(stored: Stored, by_name: dict[str, Stored]) -> Weight:
    if stored.dtype.startswith(UNKNOWN_TYPE):
        fault = f"is stored as {stored.dtype}, which is not read"
        return Weight(stored.name, stored.shape, stored, layout=UNKNOWN, fault=fault, packing=stored.dtype)
    kind = QUANTIZED.get(stored.dtype)
    if not kind:
        return Weight(stored.name, stored.shape, stored)
    bits = 8 * kind.nbytes // kind.values
    weight = Weight(stored.name, stored.shape, stored, layout=kind.name, bits=bits, block=(1, _GROUP))
    if kind.name == "NVFP4" and stored.name.endswith(".weight"):
        for ending, role in _COMPANIONS.items():
            if companion := by_name.get(stored.name.removesuffix("weight") + ending):
                weight = weight.with_companion(companion, role)
    return weight


def decode(rows: "Rows") -> "Floats":
    import gguf

    name = rows.weight.values.dtype
    # As one long row, since the package goes through rows 16 at a time.
    blocks = rows.codes().reshape(1, -1)
    try:
        values: Floats = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).reshape(-1, rows.width)
    except NotImplementedError as error:
        raise InspectError(f"the gguf package cannot decode {rows.weight.name}, which is {name}") from error
    if rows.has("global_scale"):
        values *= rows.per_matrix("global_scale")
    return values


def rounding(weight: Weight) -> Rounding:
    """A file need not say that it was made with an importance matrix."""
    kind = QUANTIZED[weight.values.dtype]
    floor = _FLOOR if kind.values == _GROUP else _FLOOR_OF_TWO_SCALES
    return Rounding(of_peak=_ERRORS[kind.name], may_be_weighted=True, floor=floor)


LAYOUTS = tuple(Layout(name=name, methods=(), decode=decode, rounding=rounding) for name in QUANTIZED)
