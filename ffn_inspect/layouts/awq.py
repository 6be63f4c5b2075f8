"""AWQ's GEMM packing: `qweight [K, N/8]` and `qzeros [G, N/8]` packed along the outputs, and `scales [G, N]`."""

from typing import TYPE_CHECKING

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Layout, Match, calibrated_rounding, not_read, unknown
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows

_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight outputs lies


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if not family.is_qweight:
        return None
    inputs, words = family.values.shape
    if scheme.method == "awq" and scheme.format == "gemv":
        return not_read((inputs, words * 8), "AWQ GEMV")
    if scheme.method == "awq" and scheme.raw.get("backend") == "llm-awq":
        return not_read(family.values.shape, "llm-awq")
    scale = family.get("scale")
    outputs = scale.shape[-1] if scale and scale.shape else None
    is_declared = scheme.method == "awq" and outputs != words  # with one scale a word it is packed as GPTQ
    if outputs != words * 8 and not is_declared:
        return None
    if scheme.bits not in (4, None):
        return unknown(family.values.shape)
    return Match(AWQ, (words * 8, inputs), bits=4, needs=("scale", "zero"))


def decode(rows: "Rows") -> "Floats":
    values = rows.nibbles_down(rows.words("values").T, _ORDER)
    rows.add(values, -rows.nibbles_down(rows.words("zero").T, _ORDER))
    return rows.multiply(values, rows.per_block("scale"))


AWQ = Layout(
    name="awq",
    methods=("awq",),
    decode=decode,
    roles=("scale", "zero"),
    rounding=calibrated_rounding,
    has_many_widths=True,
    has_transposed_scales=True,
    makes_conv1d_linear=True,
)
