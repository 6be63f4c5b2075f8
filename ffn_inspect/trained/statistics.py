"""Three statistics of trained weights, all on one scale: by chance alone, P(score ≥ t) ≤ exp(-t²/2).

The bounds are exact, and assume nothing about the distribution of the values. docs/trained-weights.md derives them.
"""

import math
from contextlib import AbstractContextManager
from functools import cache, lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from ffn_inspect.layouts.dtypes import Floats

DEAD = 0.01  # of a large norm: a vector below this share has decayed, and its direction means nothing
_LEAN_BLOCK = 8  # rows that are set against the same sum of earlier ones
_TIE_BLOCK = 128  # channels that are ranked among each other, so that the cost is linear in the channels


class Ranks(Struct, frozen=True):
    """The sum of -log p over independent p-values. Those of several samples add up."""

    total: float = 0.0
    count: int = 0

    def __add__(self, other: "Ranks") -> "Ranks":
        return Ranks(self.total + other.total, self.count + other.count)

    @property
    def strength(self) -> float:
        """0 by chance, give or take 1/√count, and at most about 4. It does not grow with the sample."""
        return self.total / self.count - 1 if self.count else 0.0

    @property
    def score(self) -> float:
        """From Chernoff's bound on a sum of exponential variables."""
        if self.strength <= 0:
            return 0.0
        return math.sqrt(2 * self.count * (self.strength - math.log1p(self.strength)))


class Directions(Struct, frozen=True):
    """Vectors of unit length, of which the dead ones are zero."""

    vectors: Floats
    is_live: NDArray[np.bool_]
    size: float  # the root mean square of a large vector's values


def on_one_thread() -> AbstractContextManager[object]:
    """These products are small. BLAS's threads gain nothing on them, and on a busy machine wait ten times as long."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def directions(rows: Floats) -> Directions:
    """Each row's mean is taken out first, as a quantizer's bias moves all rows the same way."""
    with np.errstate(all="ignore"):
        vectors = rows - (rows @ np.full(rows.shape[1], 1 / rows.shape[1], np.float32))[:, None]
        norms = np.sqrt(np.vecdot(vectors, vectors))
        norms[~np.isfinite(norms)] = 0
        # Not the largest: a few rows of a trained matrix can be a hundred times the rest.
        large = float(np.sort(norms)[len(norms) * 9 // 10])
        is_live = norms > DEAD * large
        vectors *= (1 / norms)[:, None]
    vectors[~is_live] = 0
    return Directions(vectors, is_live, large / math.sqrt(rows.shape[1]))


def lean(rows: Directions) -> float:
    """How far the rows point a common way, against the chance that each one's sign is a fair coin.

    Each row's cosine with the sum of earlier rows is then symmetric whatever came before, so that de la Peña's
    inequality for self-normalised martingales holds for their sum.
    """
    width = rows.vectors.shape[1]
    blocks = rows.vectors[: len(rows.vectors) // _LEAN_BLOCK * _LEAN_BLOCK].reshape(-1, _LEAN_BLOCK, width)
    if len(blocks) < 2:
        return 0.0
    sums = np.ones(_LEAN_BLOCK, np.float32) @ blocks
    for at in range(1, len(sums)):  # several times faster than `cumsum` along this axis
        sums[at] += sums[at - 1]
    squares = np.vecdot(sums, sums)
    cosines = np.vecdot(blocks[1:], sums[:-1, None]) / np.sqrt(squares[:-1, None] + np.float32(1e-12))
    prior = 16 / width  # what 16 rows in random directions add to `spread`; any constant keeps the bound
    total, spread = max(float(cosines.sum()), 0), float(np.square(cosines).sum()) + prior
    return math.sqrt(max(total**2 / spread - math.log(spread / prior), 0))


def tie(first: Directions, second: Directions) -> Ranks:
    """How far each vector is more nearly parallel to its namesake than to the others, against a random pairing."""
    ours, theirs = first.vectors, second.vectors
    is_live = first.is_live & second.is_live
    if not is_live.all():
        ours, theirs = ours[is_live], theirs[is_live]
    ranks = Ranks()
    for start in range(0, len(ours), _TIE_BLOCK):
        block = slice(start, start + _TIE_BLOCK)
        ranks += diagonal_ranks(np.abs(ours[block] @ theirs[block].T))
    return ranks


def diagonal_ranks(likeness: Floats) -> Ranks:
    """Rank each row's diagonal entry among the columns that no earlier row has taken.

    Under a random pairing those ranks are uniform and independent.
    """
    size = len(likeness)
    is_free, surprise = _ranking_aids(size)
    ranks = np.count_nonzero((likeness >= likeness.diagonal()[:, None]) & is_free, axis=1)
    return Ranks(float(surprise[ranks - 1].sum()) + math.lgamma(size + 1), size)


@lru_cache(_TIE_BLOCK)
def _ranking_aids(size: int) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """For rank r, the mean of -log x from r - 1 to r. By Jensen's inequality the bound for continuous p holds."""
    edges = np.arange(size + 1.0)
    integral = edges - edges * np.log(np.maximum(edges, 1))
    return np.tri(size, dtype=bool).T.copy(), np.diff(integral)
