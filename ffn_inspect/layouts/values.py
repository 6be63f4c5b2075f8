"""From a weight's stored bytes to float32, for every layout. All of it is safe to call from several threads."""

import math

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint.tensors import RawTensor
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.dtypes import Floats, array, floats, is_float, limits, rounded
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.registry import layout_of
from ffn_inspect.layouts.rows import Rows
from ffn_inspect.layouts.weight import RawWeight

__all__ = ["Floats", "dequantized", "floats", "is_float", "limits", "rounded"]


def dequantized(raw: RawWeight, start: int = 0, stop: int | None = None) -> Floats:
    """The weight in float32, of its logical shape; or some rows of it, seen as `[prod(shape[:-1]), shape[-1]]`.

    The result may be a strided view. That of a weight stored as F32 shares its memory with `raw`.
    """
    weight, shape = raw.weight, raw.wanted_shape
    if weight.fault:
        raise InspectError(f"{weight.name} {weight.fault}", "run ffn-inspect check on this model")
    if "smoothing" in raw.companions:
        raise InspectError(f"{weight.name} has a pre_quant_scale on its inputs, which is not supported")
    rows = range(math.prod(shape[:-1]))[start:stop]
    if start or stop is not None:
        shape = (len(rows), *(shape[-1:] or (1,)))
    if not math.prod(shape):
        return np.zeros(shape, np.float32)
    skipped = raw.rows[0] * math.prod(raw.shape[1:-1]) if raw.rows else 0
    decode = _decode_columns if raw.weight.is_stored_transposed else _decode
    try:
        with np.errstate(all="ignore"):  # NaNs and infinities are for the caller to judge
            return decode(raw, skipped + rows.start, skipped + rows.stop).reshape(shape)
    except (KeyError, ValueError, IndexError) as error:
        raise InspectError(f"the tensors of {weight.name} do not fit together as {weight.layout}: {error}") from error


def _decode(raw: RawWeight, start: int, stop: int) -> Floats:
    return layout_of(raw.weight).decode(Rows(raw, start, stop))


def _decode_columns(raw: RawWeight, start: int, stop: int) -> Floats:
    """The rows of a stack that is stored in blocks are columns there, so the blocks that hold them are cut out."""
    inputs, outputs = raw.shape[-2:]
    groups, nbytes = raw.values.shape[-2:]
    size = inputs // groups
    codes = array(raw.values).reshape(-1, outputs, groups, nbytes)
    scales = array(raw.companions["scale"]).reshape(-1, outputs, groups)
    parts = []
    for matrix in range(start // inputs, ceil_div(stop, inputs)):
        own = range(inputs)[max(start - matrix * inputs, 0) : stop - matrix * inputs]
        held = slice(own.start // size, ceil_div(own.stop, size))
        cut = replace(
            raw,
            shape=(outputs, (held.stop - held.start) * size),
            values=_copy(raw.values, codes[matrix, :, held]),
            companions={"scale": _copy(raw.companions["scale"], scales[matrix, :, held])},
        )
        parts.append(_decode(cut, 0, outputs).T[own.start - held.start * size :][: len(own)])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _copy(whole: RawTensor, part: np.ndarray) -> RawTensor:
    return RawTensor(whole.dtype, part.shape, bytearray(np.ascontiguousarray(part).view(np.uint8).data))
