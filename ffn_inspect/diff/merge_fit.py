"""How well a matrix fits its base with some multiple of an adapter's update.

An update is often smaller than the error that a format allows. But rounding errors point nowhere in particular, so the
part of the difference that lies along the update tells how much of it is there.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.checkpoint.updates import Update
from ffn_inspect.layouts import storage_of
from ffn_inspect.layouts.dtypes import Floats, is_float, limits, rounded

TWICE = 2.0  # this multiple stands for two merges, each with its rounding
_UPDATE_NOISE = 2**-6  # its factors, their product and its scaling may each be rounded to bfloat16
_FLOAT32_NOISE = 1e-6
_ROUNDINGS_OF_DORA = 3  # the norm, the factor and the sum, before the product
_RESCALINGS = 4
_CAST_FOUND_WITHIN = 0.25  # of the cast's errors, as a share of them


class Fit(Struct, frozen=True):
    """The first four are in multiples of the update."""

    excess: float  # how much more of it there is than was supposed
    loss: float  # what rounding the supposed sum would take away
    kept: float  # how much of it there is
    spread: float  # the standard error of those
    distance: float  # the sum of squares of the difference from the supposed sum, rounded or not
    size: float  # the sum of squares of the update
    beyond: int  # how many values differ by more than rounding, if that can be told for each


class Merge:
    """`adapted` has the update, and `merged` may hold it."""

    def __init__(self, adapted: Matrix, update: Update, merged: Matrix, *, is_exact: bool, is_rescaled: bool) -> None:
        """Unless it `is_exact`, something other than a cast lies between them, and single values are not judged."""
        self.adapted, self.update, self.merged = adapted, update, merged
        self.base = replace(adapted, stored=adapted.stored.unadapted)
        self.is_exact = is_exact
        self.is_rescaled = is_rescaled
        self.dtype = self._dtype_of_the_sum()
        self.base_dtype = self._dtype_of_the_base()

    def _dtype_of_the_sum(self) -> str:
        if self.merged.stored.update:
            return "F32"
        if not self.is_exact:
            return self.base.weight.values.dtype if is_plain(self.base) else "BF16"
        # It may have been merged in a narrower type than the one that it is stored in.
        stored, values = self.merged.weight.values.dtype, self.merged.values(next(self.merged.slabs()))
        return next((dtype for dtype in _narrower(stored) if np.array_equal(rounded(values, dtype), values)), stored)

    def _dtype_of_the_base(self) -> str:
        """The type that it was loaded in. The sum may be wider: peft 0.15 leaves a merged DoRA in float32."""
        if not self.is_exact or self.merged.stored.update or not _narrower(self.dtype):
            return self.dtype
        slab = next(self.merged.slabs())
        base = self.base.values(slab)
        difference = self.merged.values(slab) - self.adapted.values(slab)
        for dtype in _narrower(self.dtype):
            cast_error = rounded(base, dtype) - base
            size = _dot(cast_error, cast_error)
            # No update resembles the errors of a cast, so a fault in the merge does not hide or mimic them.
            if size and abs(_dot(difference, cast_error) / size - 1) < _CAST_FOUND_WITHIN:
                return dtype
        return self.dtype

    def supposed(self, slab: slice, strength: float, has_magnitudes: bool) -> Floats:
        stored = self.adapted.stored
        if strength == 1 and (has_magnitudes or not self.update.is_dora):
            return self.adapted.values(slab)
        if strength == 0 and not (has_magnitudes and self.update.is_dora):
            return self.base.values(slab)
        varied = stored.with_update(self.update.varied(strength, has_magnitudes))
        return replace(self.adapted, stored=varied).values(slab)

    def fit(self, slabs: Sequence[slice], strength: float = 1.0, has_magnitudes: bool = True) -> Fit:
        sums, beyond, count = np.zeros(6), 0, 0
        by_row = []
        for slab in slabs:
            base, found = self.base.values(slab), self.merged.values(slab)
            expected = self.supposed(slab, strength, has_magnitudes)
            is_the_sum = strength == 1 and not self.update.is_dora
            update = (expected if is_the_sum else self.supposed(slab, 1.0, has_magnitudes=False)) - base
            cast_base = rounded(base, self.base_dtype)
            if self.is_exact:
                allowed = self._allowed(base, cast_base, expected, update, merges=2 if strength == TWICE else 1)
                beyond += int(np.count_nonzero(np.abs(found - expected) > allowed))
            if self.is_rescaled:
                found = _rescaled_onto(found, expected)
            elif self.update.is_dora:  # its norms are rounded, which scales whole rows
                found = found * _multiples(found, expected)[:, None]
            plain_sum = cast_base + np.float32(strength) * update
            rounded_sum = rounded(plain_sum, self.dtype)
            if strength == TWICE:
                rounded_sum = rounded(rounded(cast_base + update, self.dtype) + update, self.dtype)
            difference, from_rounded = found - expected, found - rounded_sum
            sums += [
                _dot(update, update),
                _dot(difference, update),
                _dot(plain_sum - rounded_sum, update),
                _dot(cast_base - base, update),
                _dot(difference, difference),
                _dot(from_rounded, from_rounded),
            ]
            count += base.size
            by_row.append(np.stack([np.vecdot(difference, update), np.vecdot(update, update)], dtype=np.float64))
        size, excess, loss, of_cast = (float(value) for value in sums[:4])
        distance, unit = float(sums[4:].min()), size or math.inf
        spread = math.sqrt(distance / count / unit)
        if not self.is_exact:  # a quantizer's errors are larger in some places, and the update may lie in just those
            along, sizes = np.concatenate(by_row, axis=1)
            spread = max(spread, float(np.linalg.norm(along - sizes * excess / unit)) / unit)
        return Fit(
            excess=excess / unit,
            loss=(loss - of_cast) / unit,
            kept=strength + excess / unit,
            spread=spread,
            distance=distance,
            size=size,
            beyond=beyond,
        )

    def _allowed(self, base: Floats, cast_base: Floats, expected: Floats, update: Floats, merges: int) -> Floats:
        precision = limits(self.dtype)
        # A quarter more than half a step, as it may have been rounded to float16 first.
        relative = 1.25 * precision.eps / 2
        if self.update.is_dora:
            relative += _ROUNDINGS_OF_DORA * limits(self.base_dtype).eps / 2
        squares = np.square(update)
        typical = np.sqrt(squares.mean(axis=1, keepdims=True) + squares.mean(axis=0))
        allowed: Floats = np.abs(expected) * np.float32(merges * relative + _FLOAT32_NOISE)
        allowed += np.float32(_UPDATE_NOISE) * (np.abs(update) + typical)
        allowed += np.float32(1.25) * np.abs(base - cast_base)
        smallest = precision if self.dtype != "BF16" else limits("F16")
        return allowed + np.float32(smallest.tiny * smallest.eps)

    def magnitudes_in(self, slab: slice) -> tuple[float, float]:
        """By what fraction DoRA's magnitudes change the rows' lengths, and the share of that which is there."""
        plain = self.supposed(slab, 1.0, has_magnitudes=False)
        expected = _multiples(plain, self.adapted.values(slab)) - 1
        found = _multiples(plain, self.merged.values(slab)) - 1
        size = _dot(expected, expected)
        return math.sqrt(size / len(expected)), _dot(found, expected) / (size or math.inf)


def is_plain(matrix: Matrix) -> bool:
    weight = matrix.weight
    return weight.layout is None and not weight.transforms and is_float(weight.values.dtype)


def differ_by_casts_alone(adapted: Matrix, merged: Matrix) -> bool:
    if merged.stored.update:
        return storage_of(adapted.weight) == storage_of(merged.weight)
    return is_plain(adapted) and is_plain(merged)


def _narrower(dtype: str) -> list[str]:
    return [other for other in ("BF16", "F16") if limits(other).eps > limits(dtype).eps]


def _dot(a: Floats, b: Floats) -> float:
    return float(np.vecdot(a, b).sum(dtype=np.float64))


def _multiples(rows: Floats, targets: Floats) -> Floats:
    """Of each row, the one that has its target's length along the target."""
    multiples: Floats = np.vecdot(targets, targets) / np.vecdot(rows, targets)
    return np.where(np.isfinite(multiples), multiples, np.float32(1))


def _rescaled_onto(found: Floats, expected: Floats) -> Floats:
    """Undo a scale on each row and on each column."""
    for _ in range(_RESCALINGS):
        found = found * _multiples(found.T, expected.T)
        found = found * _multiples(found, expected)[:, None]
    return found
