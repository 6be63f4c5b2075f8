"""From a weight's stored bytes to float32, for every layout. All of it is safe to call from several threads."""

import math

import numpy as np
from msgspec.structs import replace

from ffn_inspect.errors import InspectError
from ffn_inspect.formats.tensors import RawTensor
from ffn_inspect.layouts.dtypes import Floats, array, floats
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.layouts.registry import layout_of
from ffn_inspect.layouts.rows import Rows
from ffn_inspect.layouts.weight import RawTransform, RawWeight


def dequantized(raw: RawWeight, start: int = 0, stop: int | None = None) -> Floats:
    """The weight in float32, of its logical shape; or some rows of it, seen as `[prod(shape[:-1]), shape[-1]]`.

    The result may be a strided view. That of a weight stored as F32 shares its memory with `raw`.
    """
    weight = raw.weight
    if weight.fault:
        hint = None if weight.has_unknown_packing else "run ffn-inspect check on this model"
        raise InspectError(f"{weight.name} {weight.fault}", hint)
    rows, shape = _rows_and_shape(raw, start, stop)
    if not math.prod(shape):
        return np.zeros(shape, np.float32)
    if len(raw.shape) == 1 and raw.rows:  # an expert's part of a flat run is not a run of rows
        return dequantized(replace(raw, rows=None))[raw.rows[0] : raw.rows[1]].reshape(shape)
    decode = _decode_columns if raw.weight.is_stored_transposed else _decode
    try:
        with np.errstate(all="ignore"):  # NaNs and infinities are for the caller to judge
            return decode(raw, rows.start, rows.stop).reshape(shape)
    except (KeyError, ValueError, IndexError) as error:
        raise InspectError(f"the tensors of {weight.name} do not fit together as {weight.layout}: {error}") from error


def effective(raw: RawWeight, start: int = 0, stop: int | None = None) -> Floats:
    """Like `dequantized`, with the weight's transforms folded in: the matrix that an unquantized model would need.

    A transform of the outputs mixes rows, so all the rows of its blocks are dequantized for each call.
    """
    _require_explained(raw)
    rows, shape = _rows_and_shape(raw, start, stop)
    if not raw.transforms or not math.prod(shape):
        return dequantized(raw, start, stop)
    on_outputs = [each for each in raw.transforms if each.transform.side == "output"]
    on_inputs = [each for each in raw.transforms if each.transform.side == "input"]
    unit = math.lcm(*(each.tensor.shape[0] for each in on_outputs))
    first, last = rows.start // unit * unit, ceil_div(rows.stop, unit) * unit
    values = dequantized(replace(raw, rows=None), first, last)
    # With T on its inputs and U on its outputs a layer gives x T Wᵀ U, so its matrix is Uᵀ W Tᵀ.
    with np.errstate(all="ignore"):
        for each in on_outputs:
            values = _mix_rows(values, transform_numbers(each))
        values = values[rows.start - first : rows.stop - first]
        for each in reversed(on_inputs):
            numbers = transform_numbers(each)
            if numbers.ndim == 1:
                values = values * numbers
            else:
                values = (values.reshape(-1, len(numbers)) @ numbers.T).reshape(values.shape)
    return values.reshape(shape)


def effective_bias(raw: RawWeight, bias: Floats) -> Floats:
    """The bias that goes with `effective(raw)`: the stored one, carried through the transforms of the outputs."""
    _require_explained(raw)
    for each in raw.transforms:
        if each.transform.side == "output":
            if bias.size != raw.shape[0]:
                raise InspectError(f"{raw.weight.name} has {raw.shape[0]:,} outputs, but a bias of {bias.size:,}")
            bias = _mix_rows(bias.reshape(-1, 1), transform_numbers(each)).reshape(bias.shape)
    return bias


def _require_explained(raw: RawWeight) -> None:
    if raw.weight.unexplained and not raw.weight.fault:
        raise InspectError(f"{raw.weight.name} {raw.weight.unexplained}")


def _mix_rows(values: Floats, matrix: Floats) -> Floats:
    return (matrix.T @ values.reshape(-1, len(matrix), values.shape[1])).reshape(values.shape)


def transform_numbers(raw: RawTransform) -> Floats:
    """The vector or the matrix that a row of activations is multiplied by."""
    transform, numbers = raw.transform, floats(raw.tensor)
    if transform.operation == "divide":
        return np.reciprocal(numbers)
    if raw.permutation:
        order = array(raw.permutation)
        if not np.array_equal(np.sort(order), np.arange(len(numbers))):
            raise InspectError(f"the perm of {transform.tensor.name} is no permutation")
        numbers = numbers[np.ix_(order.astype(np.intp), order.astype(np.intp))]
    if transform.operation == "hadamard":
        numbers = numbers * np.float32(len(numbers) ** -0.5)
    return numbers.T if transform.transposed else numbers


def _rows_and_shape(raw: RawWeight, start: int, stop: int | None) -> tuple[range, tuple[int, ...]]:
    """The rows that are asked for, counted among all that were read, and the shape to give them."""
    shape = raw.wanted_shape
    skipped = raw.rows[0] * math.prod(raw.shape[1:-1]) if raw.rows else 0
    rows = range(skipped, skipped + math.prod(shape[:-1]))[start:stop]
    if start or stop is not None:
        return rows, (len(rows), *(shape[-1:] or (1,)))
    return rows, shape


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
