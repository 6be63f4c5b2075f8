"""The arithmetic of applying an adapter to one weight of its base, as peft's `merge` does it, in float32."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ffn_inspect.checkpoint.adapter import Adapter, LowRank, Whole, read_whole
from ffn_inspect.formats.store import Store
from ffn_inspect.formats.tensors import Tensor
from ffn_inspect.layouts.dtypes import Floats, array, floats, widened


class Update:
    """`strength` and `has_magnitudes` describe a faulty merge: a multiple of the update, or DoRA merged as LoRA."""

    def __init__(
        self, adapter: Adapter, terms: Sequence[LowRank | Whole], strength: float = 1.0, has_magnitudes: bool = True
    ) -> None:
        self.adapter = adapter
        self.terms = terms
        self._strength = strength
        self._has_magnitudes = has_magnitudes
        self._factors: dict[tuple[LowRank, int], tuple[Floats, Floats]] = {}

    @property
    def is_dora(self) -> bool:
        return any(isinstance(term, LowRank) and term.magnitudes for term in self.terms)

    def varied(self, strength: float, has_magnitudes: bool) -> "Update":
        other = Update(self.adapter, self.terms, strength, has_magnitudes)
        other._factors = self._factors
        return other

    def works_by_rows(self, is_transposed: bool) -> bool:
        """Whether `apply_to_rows` can serve a matrix that is read in this orientation."""
        term = self.terms[0]
        if len(self.terms) > 1 or not isinstance(term, LowRank) or term.target_rows:
            return False
        return not term.magnitudes or term.is_turned == is_transposed

    def apply_to_rows(self, base: Floats, rows: slice, expert: int | None, is_transposed: bool) -> Floats:
        (term,) = self.terms
        assert isinstance(term, LowRank)
        return self._with_low_rank(base, term, expert, rows, is_transposed)

    def apply_to_whole(self, base: Floats, expert: int | None) -> Floats:
        """`base` has its stored shape. It is one expert's if `expert` is given, or else may be a whole stack."""
        values = np.array(base, np.float32, order="C")
        is_stack = base.ndim == 3 and any(term.experts > 1 or term.target_expert is not None for term in self.terms)
        for at, matrix in enumerate(values if is_stack else [values]):
            number = at if expert is None else expert
            for term in self.terms:
                if term.target_expert in (None, number):
                    target = matrix[_as_slice(term.target_rows)]
                    target[...] = self._changed(target, term, number)
        return values

    def _changed(self, base: Floats, term: LowRank | Whole, expert: int) -> Floats:
        if isinstance(term, LowRank):
            matrix = base.reshape(base.shape[-2:])
            if term.is_turned:
                return self._with_low_rank(matrix.T, term, expert, slice(None), is_transposed=True).T
            return self._with_low_rank(matrix, term, expert, slice(None), is_transposed=False)
        tensor = term.tensor.of_expert(expert, term.experts) if term.experts > 1 else term.tensor
        values = floats(read_whole(self.adapter.store, tensor))
        if term.source_rows:
            values = values[0, _as_slice(term.source_rows)]
        values = values.reshape(base.shape)
        if term.scale:
            return base + np.float32(self._strength * term.scale.value) * values
        return values if self._strength == 1 else base + np.float32(self._strength) * (values - base)

    def _with_low_rank(
        self, base: Floats, term: LowRank, expert: int | None, rows: slice, is_transposed: bool
    ) -> Floats:
        left, right = self._factors_of(term, (expert or 0) if term.experts > 1 else 0)
        if is_transposed:
            left, right = right.T, left.T
        with np.errstate(all="ignore"):  # NaNs and infinities are for the caller to judge
            values: Floats = left[rows] @ right
            values *= np.float32(self._strength * term.scale.value)
            values += base
            if term.magnitudes and self._has_magnitudes:
                magnitudes = widened(_kept(self.adapter.store, term.magnitudes)).reshape(-1)[rows]
                values *= (magnitudes / np.linalg.norm(values, axis=1))[:, None]
        return values

    def _factors_of(self, term: LowRank, expert: int) -> tuple[Floats, Floats]:
        """The two whose product has the stored orientation."""
        if (term, expert) not in self._factors:
            # peft gives each expert a run of A's rows, but every `experts`-th of B's columns.
            rank = term.scale.rank
            a = widened(_kept(self.adapter.store, term.a)[expert * rank : (expert + 1) * rank])
            b = widened(np.ascontiguousarray(_kept(self.adapter.store, term.b)[:, expert :: term.experts]))
            left, right = (a.T, b.T) if term.is_turned else (b, a)
            self._factors[term, expert] = left[_as_slice(term.source_rows)], right
        return self._factors[term, expert]


@lru_cache(8)
def _kept(store: Store, tensor: Tensor) -> np.ndarray[Any, Any]:
    """Each expert of a stack needs a part of the same few tensors."""
    return array(read_whole(store, tensor))


def _as_slice(rows: range | None) -> slice:
    return slice(rows.start, rows.stop, rows.step) if rows else slice(None)
