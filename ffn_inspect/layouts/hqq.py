"""HQQ: unsigned integers in planes, less `zero`, times `scale`.

The weight is first reshaped so that each group is a row (axis 1) or a column (axis 0). Small tensors beside it hold
its shape and its bits.
"""

import math
import struct
from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.grids import Block, ceil_div
from ffn_inspect.layouts.layout import Layout, Match, integer_rounding, not_read
from ffn_inspect.layouts.own_names import HQQ, STRANGE
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows

# By the bits of a value: the dtype of the codes, the bits of a field, and the fields in one code.
_PACKINGS = {
    8: ("U8", 8, 1),
    6: ("U8", 8, 1),
    5: ("U8", 8, 1),
    4: ("U8", 4, 2),
    3: ("I32", 3, 10),
    2: ("U8", 2, 4),
    1: ("U8", 1, 8),
}


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if family.writer != HQQ:
        return None
    values, per_group = family.values, family.get("scale") or family.get("zero")
    refusal = not_read(values.shape, HQQ)
    try:
        shape = struct.unpack("<2q", family.small_data("shape"))
        (bits,) = struct.unpack("<i", family.small_data("bits"))
    except struct.error:
        return refusal
    if family.get(STRANGE) or bits not in _PACKINGS or len(values.shape) != 2 or min(*shape, *values.shape) < 1:
        return refusal
    dtype, _, fields = _PACKINGS[bits]
    height, rest = divmod(math.prod(shape), values.shape[1])
    if values.dtype != dtype:  # `view_as_float` keeps the codes in floats
        return refusal
    # It pads only at 3 bits. Otherwise it mixes up rows that do not fill all planes, and cannot decode them.
    fills_planes = bits == 3 or height % fields == 0
    if rest or not fills_planes or ceil_div(height, fields) != values.shape[0]:
        return Match(HQQ_PACKED, shape, bits=bits, fault="has a shape that does not fit its codes")
    scales, block = _groups(shape, (height, values.shape[1]), per_group.shape if per_group else None)
    return Match(HQQ_PACKED, shape, bits=bits, needs=("scale", "zero"), block=block, scales=scales)


def _groups(shape: Block, reshaped: Block, stored: tuple[int, ...] | None) -> tuple[tuple[int, ...], Block]:
    """The shape that its scales must have, and the smallest block that holds a group."""
    outputs, inputs = shape
    height, width = reshaped
    if stored == ():  # one scale for all
        return (), shape
    has_groups_in_columns = stored is not None and stored[0] == 1 and height > 1
    if has_groups_in_columns:
        is_within_one_input = width % inputs == 0
        block = (outputs, 1) if is_within_one_input else shape
        return (1, width), block
    if inputs % width:  # its groups run on from row to row
        return (height, 1), (ceil_div(width, inputs), inputs)
    return (height, 1), (1, width)


def decode(rows: "Rows") -> "Floats":
    _, bits, fields = _PACKINGS[rows.bits]
    values, held = rows.planes(shifts=[bits * plane for plane in reversed(range(fields))], bits=bits)
    values -= rows.beside_planes("zero", held)
    values *= rows.beside_planes("scale", held)
    return rows.cut_from_planes(values, held)


HQQ_PACKED = Layout(
    name="hqq",
    methods=("hqq",),
    decode=decode,
    roles=("scale", "zero", "bits"),
    rounding=integer_rounding,
    has_many_widths=True,
    is_flat=True,
    has_planes=True,
    needs_scheme=False,
)
