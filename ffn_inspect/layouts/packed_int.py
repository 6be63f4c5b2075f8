"""compressed-tensors' integers of 1 to 8 bits, packed along the inputs into 32-bit words."""

from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.layout import Layout, Match, calibrated_rounding, unknown
from ffn_inspect.layouts.scheme import WIDTHS, Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def recognise(family: Family, scheme: Quantization) -> Match | None:
    values = family.values
    if not family.is_packed_matrix or values.dtype != "I32" or not values.name.endswith("weight_packed"):
        return None
    options = _bits_and_inputs(family, scheme)
    if len(options) != 1:
        return unknown(values.shape, "is packed, but neither the config nor its weight_shape says how tightly")
    ((bits, inputs),) = options
    needs = ("scale", "zero") if scheme.has_zero_points(bits) else ("scale",)
    return Match(PACKED_INT, (*values.shape[:-1], inputs), bits=bits, needs=needs)


def _bits_and_inputs(family: Family, scheme: Quantization) -> set[tuple[int, int]]:
    """Every pair that fits the tensors and the scheme."""
    words, scale = family.values.shape[-1], family.get("scale")
    groups = scale.shape[-1] if scale and scale.shape else 0
    # Groups divide the inputs exactly, which mostly spares reading the true shape out of the data.
    options = {
        (setting.bits, groups * setting.block[1])
        for setting in scheme.settings
        if setting.bits and setting.bits in WIDTHS and setting.block
        if groups * setting.block[1] * setting.bits == words * 32
    }
    if len(options) != 1 or len(scheme.widths) > 1:
        inputs = int.from_bytes(family.small_data("shape")[-8:], "little")
        stated = {(bits, inputs) for bits in scheme.widths or WIDTHS if ceil_div(inputs * bits, 32) == words}
        options = stated or options
    return options or {(bits, words * 32 // bits) for bits in scheme.widths}


def decode(rows: "Rows") -> "Floats":
    middle = 2 ** (rows.bits - 1)
    if not rows.has("zero"):
        values = rows.integers(rows.codes(), minus=middle)
    elif rows.raw.companions["zero"].dtype == "I32":  # packed along the outputs
        words = rows.words("zero").reshape(-1, rows.grid[1])
        values = rows.add(rows.integers(rows.codes()), -rows.packed_per_block(words))
    else:
        values = rows.add(rows.integers(rows.codes(), minus=middle), -rows.per_block("zero"))
    return rows.multiply(values, rows.per_block("scale"))


PACKED_INT = Layout(
    name="packed_int",
    methods=("compressed-tensors",),
    decode=decode,
    roles=("scale", "zero", "group_index"),
    rounding=calibrated_rounding,
    has_many_widths=True,
)
