"""Faults that make a quantized matrix wrong as a whole: its zero points, and the signs and sizes of its scales."""

from collections.abc import Iterator
from typing import cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import RawWeight
from ffn_inspect.checkpoint.matrices import SLAB, StoredMatrix
from ffn_inspect.checkpoint.rearrangements.misreadings import STEPPED, inverted_text, zero_points_text
from ffn_inspect.formats.tensors import RawTensor
from ffn_inspect.layouts import gptq, mlx_affine
from ffn_inspect.layouts.dtypes import Floats, array, is_float, widened
from ffn_inspect.layouts.registry import held_dtype
from ffn_inspect.layouts.values import dequantized
from ffn_inspect.trained.results import Kind
from ffn_inspect.trained.sampling import Sampler

_ROWS, _COLUMNS = 32, 512  # the corner of a matrix that shows where its values centre, and how large they are
_FEWEST_SIGNS = 40  # fair coins that all fall one way, less than once in 10¹² tries
_HUGE = 10.0  # as a mean magnitude; the largest of trained matrices, T5's, are near 1
_ZERO = 1e-35  # the MX formats have no scale of 0, and read a zeroed byte as 2⁻¹²⁷
_ALIVE = 0.1  # of the mean magnitude of a matrix's values


class Flaw(Struct, frozen=True):
    kind: Kind
    cause: str
    figures: str
    tensor: str


def flaws_of(sampler: Sampler) -> Iterator[Flaw]:
    for stored, excerpts in sampler.excerpts.items():
        if not stored.weight.companion("scale") or not stored.weight.layout:
            continue
        raw = excerpts.raw(range(min(_ROWS, excerpts.height)), range(min(_COLUMNS, excerpts.width)))
        if "scale" not in raw.companions:
            continue
        found = _zero_points(raw) or _negative_scales(raw) or _inverted_scales(raw)
        if found := found or _zero_scales(sampler, stored, raw):
            yield Flaw(*found, tensor=stored.weight.name)


_Found = tuple[Kind, str, str] | None


def _zero_points(raw: RawWeight) -> _Found:
    """Trained values centre on 0, so codes centre on their zero point."""
    if raw.weight.layout not in STEPPED:
        return None
    bits = raw.weight.bits or 8
    if bits <= 4:
        steps = _unscaled(raw, 0, _ROWS)[:, :_COLUMNS]
        offset = float(np.median(steps.mean(axis=1)))
        figures = f"the values centre on {offset:+.2f} steps"
    elif raw.quantization and raw.quantization.raw.get("sym") is True and raw.weight.layout == gptq.GPTQ.name:
        # Finer steps are lost among the values, but a symmetric scheme fixes the zero point.
        blank = RawTensor(raw.values.dtype, raw.values.shape, cast(bytearray, np.zeros(len(raw.values.data), np.uint8)))
        zero = -float(np.median(_unscaled(replace(raw, values=blank), 0, 1)))
        offset = 2 ** (bits - 1) - zero
        figures = f"the scheme is symmetric, but they are read as {zero:g}"
    else:
        return None
    if not 0.7 < abs(offset) < 1.3:
        return None
    return "zero_points", zero_points_text(-round(offset), raw.weight.layout), figures


def _negative_scales(raw: RawWeight) -> _Found:
    scales = _numbers(raw, "scale")
    if raw.weight.layout == mlx_affine.MLX_AFFINE.name:
        # MLX counts from the value of largest magnitude towards zero, so scale and offset have opposite signs.
        is_wrong = np.sign(scales) * np.sign(_numbers(raw, "offset")) > 0
        if len(scales) >= _FEWEST_SIGNS and is_wrong.mean() > 0.9:
            return "scales", "scales have the wrong sign", "they lead away from zero"
        return None
    negative = int(np.count_nonzero(scales < 0))
    # auto-round gives half of its scales a minus sign.
    if raw.weight.layout in STEPPED and (negative < _FEWEST_SIGNS or (scales > 0).any()):
        return None
    if negative:
        return "scales", "scales are negative", f"{negative:,} of {len(scales):,}"
    if "global_scale" in raw.companions and (_numbers(raw, "global_scale") < 0).any():
        return "scales", "scales are negative", "the global scale is"
    return None


def _inverted_scales(raw: RawWeight) -> _Found:
    """The true factor is far below 1, so its reciprocal makes the values huge."""
    size = _size(raw)
    if not size > _HUGE:
        return None
    for role in ("global_scale", "scale"):
        if role in raw.companions:
            divisors = tuple(set(raw.weight.divisors) ^ {role})
            other = _size(replace(raw, weight=replace(raw.weight, divisors=divisors)))
            if _HUGE**-4 < other < _HUGE / 4:
                figures = f"values are about {size:.3g}, and would be {other:.3g} with the reciprocal"
                return "scales", inverted_text(role), figures
    return None


def _size(raw: RawWeight) -> float:
    with np.errstate(all="ignore"):
        return float(np.median(np.abs(dequantized(raw, 0, 8)[:, :_COLUMNS]).mean(axis=1)))


def _zero_scales(sampler: Sampler, stored: StoredMatrix, corner: RawWeight) -> _Found:
    """A dead channel's scale rightly underflows, but then its column of down is dead too."""
    excerpts, is_zero = sampler.excerpts[stored], np.abs(_numbers(corner, "scale")) < _ZERO
    if is_zero.all() or not is_zero.any() or excerpts.is_turned or stored.is_transformed or not excerpts.has_own_rows:
        return None
    raw = excerpts.raw(range(excerpts.height), range(excerpts.width))
    erased: list[int] = []
    step = max(SLAB // stored.inputs, 1)
    for start in range(0, stored.outputs, step):
        with np.errstate(all="ignore"):
            is_flat = np.ptp(dequantized(raw, start, start + step), axis=1) < _ZERO
            if is_flat.any():
                has_codes = np.ptp(_unscaled(raw, start, start + step), axis=1) > 0
                erased += (start + np.flatnonzero(is_flat & has_codes)).tolist()
    for role, matrix in sampler.matrices.items():
        rows = [row for row in erased if matrix.stored is stored and row in matrix.rows][:_ROWS]
        for row in rows:
            if _is_live(sampler, role, matrix.rows.index(row)):
                return "scales", "the scale of a live channel is zero", f"row {row} has codes, but no value"
    return None


def _is_live(sampler: Sampler, role: str, row: int) -> bool:
    """By the other end of the FFN. A row of down is a hidden dimension, and so a column of up."""
    channels, dimensions = sampler.channels(_ROWS), sampler.dimensions(_COLUMNS)
    other = "up" if role == "down" else "down"
    if other not in sampler.matrices:
        return False
    typical = float(np.abs(sampler.vectors(other, channels, dimensions)).mean())
    if role == "down":
        own = sampler.vectors(other, channels, np.array([row]))
    else:
        own = sampler.vectors(other, np.array([row]), dimensions)
    return bool(np.abs(own).mean() > _ALIVE * typical > 0)


def _numbers(raw: RawWeight, role: str) -> Floats:
    """All of a companion's, or none if they are only indices into a codebook."""
    tensor = raw.companions[role]
    dtype = held_dtype(raw.weight, role, tensor.dtype)
    if not is_float(dtype):
        return np.empty(0, np.float32)
    numbers = array(tensor, dtype)
    if raw.rows and len(numbers) > 1:
        first, last = (row * len(numbers) // raw.shape[0] for row in raw.rows)
        numbers = numbers[first:last]
    return widened(numbers)


def _unscaled(raw: RawWeight, start: int, stop: int) -> Floats:
    """Some rows as they would be if every scale were 1."""
    shape = raw.companions["scale"].shape
    ones = RawTensor("F32", shape, bytearray(np.ones(shape, np.float32).tobytes()))
    return dequantized(replace(raw, companions=raw.companions | {"scale": ones}), start, stop)
