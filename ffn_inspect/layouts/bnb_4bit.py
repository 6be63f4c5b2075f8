"""bitsandbytes' NF4 and FP4: one flat run of 4-bit indices into a codebook, with the peak of each block."""

import math
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from ffn_inspect.formats.tensors import DTYPE_BITS
from ffn_inspect.layouts.bnb_int8 import is_bitsandbytes
from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.layout import Layout, Match, Rounding
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


class _State(Struct, frozen=True):
    """The JSON that bitsandbytes keeps inside a tensor."""

    shape: tuple[int, ...]
    blocksize: int
    nested_blocksize: int = 256
    nested_offset: float = 0.0


def recognise(family: Family, scheme: Quantization) -> Match | None:
    stored, scale, nbytes = family.get("state"), family.get("scale"), family.values.nbytes
    is_declared = is_bitsandbytes(family, scheme) and family.values.dtype != "I8"
    if not (stored or family.get("codebook") or is_declared):
        return None
    kind = stored.name if stored else scheme.format or ""
    layout = BNB_FP4 if kind.endswith("fp4") else BNB_NF4
    try:
        state = msgspec.json.decode(family.small_data("state"), type=_State)
    except (ValueError, RecursionError):
        fault = "has no readable quant_state, which holds its shape"
        return Match(layout, (nbytes * 2, 1), bits=4, needs=("state",), fault=fault)
    if min(state.blocksize, state.nested_blocksize, *state.shape) < 1 or ceil_div(math.prod(state.shape), 2) != nbytes:
        return Match(layout, (nbytes * 2, 1), bits=4, fault="has a quant_state whose shape does not fit its bytes")
    nested = ("nested_scale", "nested_codebook") if scale and scale.dtype == "U8" else ()
    return Match(layout, state.shape, bits=4, needs=("scale", "codebook", *nested), block=(1, state.blocksize))


def decode(rows: "Rows") -> "Floats":
    state = msgspec.json.decode(rows.raw.companions["state"].data, type=_State)
    count = math.prod(rows.raw.shape)
    size = min(state.blocksize, count)
    first, last = rows.start * rows.width, rows.stop * rows.width
    blocks = range(first // size, ceil_div(last, size))
    begin, end = blocks.start * size, min(blocks.stop * size, count)
    codes = rows.flat_bytes("values")[begin // 2 : ceil_div(end, 2)]
    values = rows.look_up_nibbles(codes, rows.flat_numbers("codebook"), high_first=True)[begin % 2 :][: end - begin]
    rows.multiply_runs(values, _peaks(rows, state, blocks, ceil_div(count, size)), size)
    return values[first - begin : last - begin].reshape(-1, rows.width)


def _peaks(rows: "Rows", state: _State, blocks: range, all_blocks: int) -> "Floats":
    """With double quantization they are themselves indices into a codebook, scaled in blocks."""
    _require_scales(rows, "scale", all_blocks)
    if not rows.has("nested_scale"):
        return rows.flat_numbers("scale", blocks.start, blocks.stop)
    size = min(state.nested_blocksize, all_blocks)
    _require_scales(rows, "nested_scale", ceil_div(all_blocks, size))
    first, last = blocks.start // size, ceil_div(blocks.stop, size)
    peaks = rows.flat_numbers("nested_codebook").take(rows.flat_bytes("scale")[first * size : last * size])
    rows.multiply_runs(peaks, rows.flat_numbers("nested_scale", first, last), size)
    peaks += state.nested_offset
    return peaks[blocks.start - first * size : blocks.stop - first * size]


def _require_scales(rows: "Rows", role: str, blocks: int) -> None:
    scales = math.prod(rows.raw.companions[role].shape)
    if scales != blocks:
        raise ValueError(f"{scales:,} scales cannot cover {blocks:,} blocks")


def _layout(name: str, error: float) -> Layout:
    return Layout(
        name=name,
        methods=("bitsandbytes",),
        decode=decode,
        roles=("scale", "codebook", "nested_scale", "nested_codebook", "state"),
        rounding=lambda weight: Rounding(of_peak=error),
        is_flat=True,
        makes_conv1d_linear=True,
        scale_bytes="U8",
        code_dtypes=dict.fromkeys(DTYPE_BITS, "U8"),  # for FSDP it keeps its codes in float tensors
    )


BNB_NF4 = _layout("bnb_nf4", error=0.035)
BNB_FP4 = _layout("bnb_fp4", error=0.047)
