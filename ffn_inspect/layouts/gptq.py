"""GPTQ: `qweight [K·bits/32, N]` packed along the inputs, `qzeros [G, N·bits/32]` and `scales [G, N]`."""

import math
from typing import TYPE_CHECKING

from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.layout import Layout, Match, calibrated_rounding, unknown
from ffn_inspect.layouts.scheme import WIDTHS, Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows

_WIDTHS = (2, 3, 4, 8)
# By format, what is to be added to a stored zero point.
_ZERO_OFFSETS = {
    None: 1,
    "gptq": 1,
    "gptq_v2": 0,
    "auto_round": 0,
    "auto_round:gptq": 1,
    "auto_round:auto_gptq": 1,
    "auto_round:gptqmodel": 0,
}


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if not family.is_qweight:
        return None
    words, outputs = family.values.shape
    scale, index = family.get("scale"), family.get("group_index")
    bits = _bits(family, scheme)
    has_its_scales = scale and scale.shape[-1:] == (outputs,)
    if bits is None or bits not in WIDTHS or not (has_its_scales or scheme.method == "gptq"):
        return unknown(family.values.shape)
    inputs = math.prod(index.shape) if index else 0
    if ceil_div(inputs * bits, 32) != words:
        inputs = words * 32 // bits
    return Match(GPTQ, (outputs, inputs), bits=bits, needs=("scale", "zero"))


def _bits(family: Family, scheme: Quantization) -> int | None:
    """A module may have another width than the scheme's, which the size of its zero points shows."""
    declared, outputs, zero = scheme.bits, family.values.shape[1], family.get("zero")
    if not zero or not zero.shape or not outputs:
        return declared
    if declared and ceil_div(outputs * declared, 32) == zero.shape[-1]:
        return declared
    return next((width for width in _WIDTHS if outputs * width == zero.shape[-1] * 32), declared)


def decode(rows: "Rows") -> "Floats":
    scheme, name = rows.raw.quantization, rows.weight.name
    if not scheme or scheme.format not in _ZERO_OFFSETS or (scheme.method != "gptq" and not scheme.format):
        raise InspectError(
            f"{name} is packed like GPTQ, but the config names no GPTQ format whose zero points are known"
        )
    if rows.bits not in _WIDTHS:
        raise InspectError(f"{name} is GPTQ in {rows.bits} bits, whose packing is not supported")
    values = rows.integers(rows.words("values").T[rows.start : rows.stop])
    rows.add(values, -_zero_points(rows, _ZERO_OFFSETS[scheme.format]))
    return rows.multiply(values, rows.per_block("scale"))


def _zero_points(rows: "Rows", offset: int) -> "Floats":
    """Version 1 stores each less 1. GPTQModel subtracts on the whole word, so a zero point of 0 borrows from the next.

    Only at 3 bits, where fields straddle words, does it subtract from each field alone.
    """
    words = rows.words("zero").T
    if rows.bits == 3:
        zeros = rows.packed_per_block(words) + offset
        zeros[zeros == 8] = 0
        return zeros
    one_in_each_field = (2**32 - 1) // (2**rows.bits - 1)
    return rows.packed_per_block(words, plus=offset * one_in_each_field)


GPTQ = Layout(
    name="gptq",
    methods=("gptq",),
    decode=decode,
    roles=("scale", "zero", "group_index"),
    rounding=calibrated_rounding,
    has_many_widths=True,
    has_transposed_scales=True,
    makes_conv1d_linear=True,
    may_add_zero_biases=True,  # AutoGPTQ
)
