"""From the distance between two matrices to a verdict."""

import math

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint.matrices import Matrix, UndecodableError
from ffn_inspect.diff.distance import Distance, distance
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.diff.quantization import quantization_allows, scaled_lines
from ffn_inspect.diff.results import IDENTICAL, Verdict
from ffn_inspect.diff.rounding import is_cast, is_quantized, is_requantized
from ffn_inspect.diff.same_bytes import encoding, same_bytes
from ffn_inspect.layouts import storage_of
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.wording import counted, ranges

_FINER_THAN_FLOAT32 = {"F64", "I32", "U32", "I64", "U64"}
_MOST_BIAS_ERROR = 0.01  # of a selection bias's spread, from a cast


def classify(
    a: Matrix, b: Matrix, tolerance: float | None, inputs: tuple[Floats, ...] = ()
) -> tuple[Verdict, Distance]:
    """The distance has the products of each matrix with its `inputs`."""
    if _is_integer(a) != _is_integer(b):
        name = (a if _is_integer(a) else b).weight.name
        raise UndecodableError(f"{name} holds integers, and what they stand for is not known")
    found = distance(a, b, inputs, with_rounding=tolerance is None and is_requantized(a, b))
    verdict = _verdict(a, b, found, tolerance)
    if verdict.is_same and _is_assumed_product(a) != _is_assumed_product(b):
        name = (a if _is_assumed_product(a) else b).weight.name
        raise UndecodableError(f"the factors of {name} give the other matrix, but what lies between them is not seen")
    if isinstance(a, Mapped) and verdict.is_same and a.relation != "close":
        verdict = replace(verdict, relation=a.relation, detail=", and ".join(a.steps), harmless=True)
    return verdict, found


def left_behind(a: Matrix, expected: Mapped, b: Matrix, tolerance: float | None) -> Verdict | None:
    """Says so if B still has A's matrix, where it should have the one that is `expected`."""
    if not (same_bytes(a, b) or classify(a, b, tolerance)[0].is_same):
        return None
    verdict, _ = classify(expected, b, tolerance)
    return Verdict("changed", verdict.error, f"it was not {expected.relation} {expected.steps[0]}", verdict.allowed)


def _is_integer(matrix: Matrix) -> bool:
    return any(part.layout is None and part.values.dtype.startswith(("I", "U")) for part in matrix.weight.parts)


def _is_assumed_product(matrix: Matrix) -> bool:
    return any(factor.is_assumed for factor in matrix.weight.factors)


def _refuse_quantized_factors(a: Matrix, b: Matrix) -> None:
    """What a format allows is known for the values that it stores, and not for a product of them."""
    for weight in (a.weight, b.weight):
        if weight.factors and any(part.layout for part in weight.parts):
            raise UndecodableError(f"{weight.name} has quantized factors, which only --tolerance can judge")


def _verdict(a: Matrix, b: Matrix, found: Distance, tolerance: float | None) -> Verdict:
    if found.non_finite_differ:
        return Verdict("changed", detail="NaN or infinite values: {:,} in A, {:,} in B".format(*found.non_finite))
    aside = None
    if found.non_finite[0]:
        aside = f"{counted(found.non_finite[0], 'value is', 'values are')} NaN or infinite in both"
    if not found.error:
        return _equal_in_float32(a, b, tolerance, aside)
    if tolerance is None:
        _refuse_quantized_factors(a, b)
    allowed, fault = tolerance, None
    if tolerance is not None:
        is_close = found.error <= tolerance
    elif is_requantized(a, b):
        allowance = quantization_allows(a, b, found)
        allowed, fault, is_close = allowance.error, allowance.fault, allowance.fault is None
    else:
        is_close = not is_quantized(a.weight) and is_cast(a, b, found)
    if is_close:
        return Verdict("close", found.error, aside, allowed)
    # Where a row or a factor is at fault, the error of the whole is not what went past a limit.
    is_past_it = allowed is not None and found.error > allowed
    return replace(_kind_of_change(a.shape, found, fault), allowed=allowed if is_past_it else None)


def _equal_in_float32(a: Matrix, b: Matrix, tolerance: float | None, aside: str | None) -> Verdict:
    dtypes = {matrix.weight.values.dtype for matrix in (a, b) if matrix.stored.item_size}
    if (
        dtypes & _FINER_THAN_FLOAT32
        and not isinstance(a, Mapped)
        and encoding(a) == encoding(b)
        and not same_bytes(a, b)
    ):
        return Verdict("close" if tolerance else "changed", 0.0, "by less than float32 can show")
    was_narrowed = "F64" in dtypes and len(dtypes) > 1
    return Verdict("close" if was_narrowed else "identical", 0.0, aside)


def _kind_of_change(shape: tuple[int, int], found: Distance, fault: str | None) -> Verdict:
    error, cosine, count = found.error, found.cosine, math.prod(shape)
    if not (found.rows.a.any() and found.rows.b.any()):
        return Verdict("changed", error, f"all zero in {'B' if found.rows.a.any() else 'A'}")
    rows = np.flatnonzero(found.rows.delta).tolist()
    # The cosine of two random matrices has a standard deviation of 1/√count.
    if abs(cosine) < min(0.5, max(0.1, 4 / math.sqrt(count))) and len(rows) > shape[0] / 2:
        return Verdict("unrelated", error)
    sine = math.sqrt(max(0, 1 - cosine**2))
    if count > 1 and error > 0.01 and sine < 0.05 * min(error, 1):
        return Verdict("changed", error, f"scaled by {found.factor:.3g}")
    if len(rows) <= shape[0] / 4:
        noun = "row" if shape[1] > 1 else "value"
        plural = "s" if len(rows) > 1 else ""
        return Verdict("changed", error, f"only {noun}{plural} {ranges(rows, most=3)}")
    if fault is None and (scaled := scaled_lines(found)):
        return Verdict("changed", error, scaled.text)
    return Verdict("changed", error, fault)


def classify_selection_bias(a: Matrix, b: Matrix, tolerance: float | None) -> Verdict:
    """Only the differences between its values choose experts, so its error counts against their spread."""
    verdict, _ = classify(a, b, tolerance)
    if verdict.error is None or verdict == IDENTICAL:
        return verdict
    one, other = a.values().astype(np.float64), b.values().astype(np.float64)
    error = float(np.linalg.norm(other - one) / np.linalg.norm(one - one.mean()))
    if not math.isfinite(error):
        error = verdict.error
    if not verdict.is_same:
        return Verdict(verdict.relation, error, verdict.detail)
    detail = verdict.detail
    if a.stored.item_size > b.stored.item_size:
        detail = f"precision lost: {storage_of(a.weight)} → {storage_of(b.weight)}"
        before, after = len(np.unique(one)), len(np.unique(other))
        if after < before:
            detail += f", {before:,} distinct values became {after:,}"
    is_close = error <= (_MOST_BIAS_ERROR if tolerance is None else tolerance)
    return Verdict(verdict.relation if is_close else "changed", error, detail)
