"""Cut a run of outputs from a quantized matrix, so that a large one is never in float32 all at once."""

import math

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint import RawTensor, RawWeight, Weight
from ffn_inspect.checkpoint.grids import ceil_div

_OUTPUTS_FIRST = ("fp8", "mxfp8", "mxfp4", "nvfp4", "int8", "packed_int", "bnb_int8", "mlx_affine")
_OUTPUTS_LAST = ("gptq", "awq")
_WORD = 32  # so many fields of any width fill whole words


def band_unit(weight: Weight) -> int | None:
    """What the first row of a band must be a multiple of. `None` if the weight cannot be cut."""
    is_regular = len(weight.shape) == 2 and not weight.fault and not weight.values.name.endswith("blocks")
    if not is_regular or weight.layout not in (*_OUTPUTS_FIRST, *_OUTPUTS_LAST):
        return None
    rows = _rows_per_scale(weight) or 1
    return rows * _WORD if weight.companion("zero") else rows


def _rows_per_scale(weight: Weight) -> int | None:
    """`None` where all rows share their scales."""
    return weight.block[0] if weight.block and weight.block[0] < weight.shape[0] else None


def band(raw: RawWeight, start: int, stop: int) -> RawWeight:
    weight = raw.weight

    def cut(role: str, tensor: RawTensor) -> RawTensor:
        is_packed = (role == "zero" and tensor.dtype == "I32") or (role == "values" and weight.layout == "awq")
        rows = 1 if role == "values" else _rows_per_scale(weight)
        if rows is None or role not in ("values", "scale", "zero", "offset"):
            return tensor
        bits, word = (weight.bits or 8, _WORD * rows) if is_packed else (1, rows)
        return _slice(tensor, weight.layout in _OUTPUTS_LAST, start * bits // word, ceil_div(stop * bits, word))

    companions = {role: cut(role, tensor) for role, tensor in raw.companions.items()}
    return replace(raw, shape=(stop - start, raw.shape[1]), values=cut("values", raw.values), companions=companions)


def _slice(tensor: RawTensor, on_last_axis: bool, start: int, stop: int) -> RawTensor:
    before, length, after = (
        (tensor.shape[:-1], tensor.shape[-1], ()) if on_last_axis else ((), tensor.shape[0], tensor.shape[1:])
    )
    part = np.frombuffer(tensor.data, np.uint8).reshape(math.prod(before), length, -1)[:, start:stop]
    return RawTensor(tensor.dtype, (*before, part.shape[1], *after), bytearray(np.ascontiguousarray(part).data))
