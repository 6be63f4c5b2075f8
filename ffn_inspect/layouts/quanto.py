"""optimum-quanto: 8-bit integers or floats `[N, K]` with a scale a row, or integers of 2 and 4 bits in planes.

The narrow integers are a matrix with one group a row, times `_scale`, less `_shift`. The files do not hold `[N, K]`,
as the loader takes it from the model's code, so here it follows from the module's bias or its layer's norm.
"""

import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.fp8 import FP8
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.int8 import INT8
from ffn_inspect.layouts.layout import Layout, Match, integer_rounding, not_read
from ffn_inspect.layouts.own_names import QUANTO, STRANGE
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows

_GROUP_SIZES = (128, 96, 64, 32)  # it takes the first that divides K, if K is more than 128
# Outside Mixtral's and Llama's modules, `w1` to `w3` have other meanings.
_HIDDEN_INPUTS = (
    r"\b(gate_proj|up_proj|gate_up_proj|wi|wi_0|wi_1|fc1|dense_h_to_4h|c_fc|gate|router|lm_head|query_key_value"
    r"|shared_expert_gate|Wqkv|[qkv](_proj)?|qkv_proj|(experts\.\*|feed_forward)\.w[13])\Z"
)
_HIDDEN_OUTPUTS = r"\b(down_proj|wo|fc2|dense_4h_to_h|c_proj|o|o_proj|out_proj|(experts\.\*|feed_forward)\.w2)\Z"
_NORMS = ("post_attention_layernorm", "input_layernorm", "layer_norm", "norm", "norm_1", "ln_1")


def recognise(family: Family, scheme: Quantization) -> Match | None:
    if family.writer != QUANTO:
        return None
    values, scale, shift = family.values, family.get("scale"), family.get("zero")
    refusal = not_read(values.shape, QUANTO)
    if family.get(STRANGE) or len(values.shape) != 2:
        return refusal
    if values.dtype == "I8" and not shift:
        return Match(QUANTO_INT8, values.shape, bits=8)
    if values.dtype.startswith("F8_") and not shift:
        return Match(QUANTO_FP8, values.shape, bits=8)
    per_group = scale or shift
    if values.dtype != "U8" or not per_group or per_group.shape[1:] != (1,):
        return refusal
    groups, (packed_rows, size) = per_group.shape[0], values.shape
    widths = [bits for bits in (4, 2) if ceil_div(groups * bits, 8) == packed_rows]
    shape = _shape(family, groups, size)
    if len(widths) != 1 or not shape:
        return refusal
    needs = ("scale", "zero")
    return Match(QUANTO_PACKED, shape, bits=widths[0], needs=needs, block=(1, size), scales=per_group.shape)


def _shape(family: Family, groups: int, size: int) -> tuple[int, int] | None:
    if size not in _GROUP_SIZES:
        return groups, size
    count = groups * size
    module = family.logical_name.removesuffix(".weight")
    outputs = _length(family, f"{module}.bias")
    if not outputs:
        hidden = _hidden_size(family, module)
        if hidden and re.search(_HIDDEN_OUTPUTS, module):
            outputs = hidden
        elif hidden and re.search(_HIDDEN_INPUTS, module) and count % hidden == 0:
            outputs = count // hidden
    if not outputs or count % outputs or _group_size(count // outputs) != size:
        return None
    return outputs, count // outputs


def _group_size(inputs: int) -> int:
    if inputs <= _GROUP_SIZES[0]:
        return inputs
    return next((size for size in _GROUP_SIZES if inputs % size == 0), inputs)


def _hidden_size(family: Family, module: str) -> int | None:
    """The length of the nearest norm of the residual stream."""
    if module == "lm_head":  # another tower beside `model` has a hidden size of its own
        return _length(family, "model.norm.weight")
    words = module.split(".")
    for depth in reversed(range(len(words))):
        for norm in _NORMS:
            if length := _length(family, ".".join([*words[:depth], norm, "weight"])):
                return length
    return None


def _length(family: Family, name: str) -> int | None:
    lengths = {stored.shape[0] for stored in family.store.named(name) if len(stored.shape) == 1}
    return lengths.pop() if len(lengths) == 1 else None


def decode(rows: "Rows") -> "Floats":
    per_byte = 8 // rows.bits
    values, held = rows.planes(shifts=[rows.bits * plane for plane in range(per_byte)], bits=rows.bits)
    scale, shift = rows.beside_planes("scale", held), rows.beside_planes("zero", held)
    is_zero_point = rows.raw.companions["zero"].dtype in ("U8", "I8")
    if is_zero_point:
        shift = shift * scale
    values *= scale
    values -= shift
    return rows.cut_from_planes(values, held)


QUANTO_INT8 = replace(INT8, name="quanto_int8", methods=("quanto",), rounding=integer_rounding, needs_scheme=False)
QUANTO_FP8 = replace(FP8, name="quanto_fp8", methods=("quanto",), needs_scheme=False)
QUANTO_PACKED = Layout(
    name="quanto_packed",
    methods=("quanto",),
    decode=decode,
    roles=("scale", "zero"),
    rounding=integer_rounding,
    has_many_widths=True,
    is_flat=True,
    has_planes=True,
    needs_scheme=False,
)
