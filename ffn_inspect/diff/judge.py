"""From the distance between two matrices to a verdict."""

import math

import torch
from torch import Tensor

from ffn_inspect.checkpoint import Weight
from ffn_inspect.diff.matrix import Matrix, encoding, same_bytes
from ffn_inspect.diff.results import IDENTICAL, Verdict
from ffn_inspect.diff.rounding import beyond_quantization, is_cast, is_quantized
from ffn_inspect.diff.structure import storage_of
from ffn_inspect.diff.values import Distance, UndecodableError, distance, values
from ffn_inspect.wording import counted, ranges

_FINER_THAN_FLOAT32 = {"F64", "I32", "U32", "I64", "U64"}
_MOST_BIAS_ERROR = 0.01  # of a selection bias's spread, from a cast


def judge(
    a: Matrix, b: Matrix, tolerance: float | None, inputs: tuple[Tensor, Tensor] | None = None
) -> tuple[Verdict, tuple[Tensor, Tensor] | None]:
    """The verdict, and the products of each matrix with its `inputs`."""
    if _is_integer(a) != _is_integer(b):
        name = (a if _is_integer(a) else b).weight.name
        raise UndecodableError(f"{name} holds integers, and what they stand for is not known")
    # Within one format nothing has to be rounded again, so every difference is a change.
    is_requantized = _format(a.weight) != _format(b.weight) and (is_quantized(a.weight) or is_quantized(b.weight))
    found = distance(a, b, inputs, by_column=is_requantized)
    return _verdict(a, b, found, tolerance, is_requantized), found.products


def _is_integer(matrix: Matrix) -> bool:
    return matrix.weight.layout is None and matrix.weight.values.dtype.startswith(("I", "U"))


def _format(weight: Weight) -> object:
    return weight.layout, weight.bits, weight.block, weight.layout == "fp8" and weight.values.dtype


def _verdict(a: Matrix, b: Matrix, found: Distance, tolerance: float | None, is_requantized: bool) -> Verdict:
    error = found.error
    if found.non_finite_differ:
        return Verdict("changed", None, "NaN or infinite values: {:,} in A, {:,} in B".format(*found.non_finite))
    alike = f"{counted(found.non_finite[0], 'value is', 'values are')} NaN or infinite in both"
    aside = alike if found.non_finite[0] else None
    if not error:
        dtypes = {matrix.weight.values.dtype for matrix in (a, b) if matrix.weight.layout is None}
        if dtypes & _FINER_THAN_FLOAT32 and encoding(a) == encoding(b) and not same_bytes(a, b):
            return Verdict("close" if tolerance else "changed", 0.0, "by less than float32 can show")
        return Verdict("close" if "F64" in dtypes and len(dtypes) > 1 else "identical", 0.0, aside)
    excess = None
    if tolerance is not None:
        is_close = error <= tolerance
    elif is_requantized:
        is_close = not (excess := beyond_quantization(a, b, found))
    else:
        is_close = not is_quantized(a.weight) and is_cast(a, b, found)
    return Verdict("close", error, aside) if is_close else _kind_of_change(a.shape, found, excess)


def _kind_of_change(shape: tuple[int, int], found: Distance, excess: str | None) -> Verdict:
    error, cosine, count = found.error, found.cosine, math.prod(shape)
    if not (found.a.any() and found.b.any()):
        return Verdict("changed", error, f"all zero in {'B' if found.a.any() else 'A'}")
    # The cosine of two random matrices has a standard deviation of 1/√count.
    rows = found.delta.nonzero().flatten()
    if abs(cosine) < min(0.5, max(0.1, 4 / math.sqrt(count))) and len(rows) > shape[0] / 2:
        return Verdict("unrelated", error)
    if count > 1 and error > 0.01 and math.sqrt(max(0, 1 - cosine**2)) < 0.05 * min(error, 1):
        return Verdict("changed", error, f"scaled by {found.factor:.3g}")
    if len(rows) <= shape[0] / 4:
        noun = "row" if shape[1] > 1 else "value"
        return Verdict("changed", error, f"only {noun}{'s' * (len(rows) > 1)} {ranges(rows.tolist(), most=3)}")
    return Verdict("changed", error, excess)


def judge_selection_bias(a: Matrix, b: Matrix, tolerance: float | None) -> Verdict:
    """Only the differences between its values choose experts, so its error counts against their spread."""
    verdict, _ = judge(a, b, tolerance)
    if verdict.error is None or verdict == IDENTICAL:
        return verdict
    one, other = values(a).double(), values(b).double()
    error = float((other - one).norm() / (one - one.mean()).norm())
    error = error if math.isfinite(error) else verdict.error
    if not verdict.is_same:
        return Verdict(verdict.relation, error, verdict.detail)
    is_close = error <= (_MOST_BIAS_ERROR if tolerance is None else tolerance)
    before, after = len(torch.unique(one)), len(torch.unique(other))
    detail = verdict.detail
    if a.sheet.item_size > b.sheet.item_size:
        detail = f"precision lost: {storage_of(a.weight)} → {storage_of(b.weight)}"
        detail += f", {before:,} distinct values became {after:,}" * (after < before)
    return Verdict(verdict.relation if is_close else "changed", error, detail)
