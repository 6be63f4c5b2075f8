"""Whether each row of a router belongs to the expert at its place. It points along the way that expert's gate leans."""

import math

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint.rearrangements.positions import Positions, expert_orders
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.results import PROOF, SIGN
from ffn_inspect.trained.statistics import diagonal_ranks, directions

_FEWEST_EXPERTS = 4
_RIDGE = 0.01  # of the mean eigenvalue: keeps whitening from blowing up directions that hold only noise
_MEDIAN_OF_NORMAL, _MEAN_OF_NORMAL = 0.6745, 0.7979  # of its magnitudes, in standard deviations


class Misrouting(Struct, frozen=True):
    cause: str
    figures: str
    experts: tuple[int, ...]


class RouterReading(Struct, frozen=True):
    score: float
    is_confirmed: bool = False
    has_strays: bool = False  # some row seems to match another expert, which a larger sample may prove
    has_crossed_pair: bool = False  # two rows seem to match each other's experts
    misrouting: Misrouting | None = None


def read_router(router: Floats, leans: Floats) -> RouterReading:
    """Both are `[experts, dimensions]`."""
    count = len(router)
    if not _FEWEST_EXPERTS <= count <= router.shape[1] // 2:
        return RouterReading(0.0)
    # The sign says nothing: in some layers of a sound model the gates lean away from their router rows.
    likeness = np.abs(_whitened(router) @ _whitened(directions(leans).vectors).T)
    # Whitened rows in random directions have this spread, and it keeps a few experts from setting it too low.
    spread = max(float(np.median(likeness)) / _MEDIAN_OF_NORMAL, router.shape[1] ** -0.5)
    likeness /= spread
    score = diagonal_ranks(likeness).score
    partners = _partners(likeness)
    # A few experts have too few orders for ranks to show anything, so the matches themselves count too.
    is_matched = 2 * np.count_nonzero(partners == np.arange(count)) > count
    misrouting = _named_order(likeness, partners) or _exchanges(likeness, partners, score)
    strays = _strays(likeness)
    return RouterReading(
        score,
        is_confirmed=bool(score >= SIGN or is_matched),
        has_strays=any(expert in strays for expert in strays.values()),
        has_crossed_pair=any(strays.get(expert) == row for row, expert in strays.items()),
        misrouting=misrouting,
    )


def _strays(likeness: Floats) -> dict[int, int]:
    """The rows that are far more like another expert than like their own, each with that expert."""
    is_stray = likeness.max(axis=1) > np.maximum(2 * likeness.diagonal(), SIGN - 1)
    return {int(row): int(likeness[row].argmax()) for row in np.flatnonzero(is_stray)}


def _whitened(rows: Floats) -> Floats:
    """Without what the rows have in common, so that each is about orthogonal to the others."""
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    rows -= rows.mean(axis=0)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    if not values[-1] > 0:
        return np.zeros(rows.shape, np.float32)
    whitened: Floats = (vectors / np.sqrt(values + _RIDGE * values.mean()) @ vectors.T @ rows).astype(np.float32)
    return whitened


def _partners(likeness: Floats) -> Positions:
    """For each row the expert that it clearly matches, if that matches no other row better, and otherwise -1."""
    rows, best = np.arange(len(likeness)), likeness.argmax(axis=1)
    is_clear = (likeness.argmax(axis=0)[best] == rows) & (likeness[rows, best] >= SIGN)
    return np.where(is_clear, best, -1)


def _fit_better(likeness: Floats, rows: Positions, experts: Positions) -> bool:
    """Whether these rows match those experts beyond chance, and twice as well as their own."""
    theirs, own = likeness[rows, experts], likeness[rows, rows]
    return bool((theirs - _MEAN_OF_NORMAL).sum() >= PROOF * math.sqrt(len(rows)) and theirs.sum() > 2 * own.sum())


def _named_order(likeness: Floats, partners: Positions) -> Misrouting | None:
    stored = diagonal_ranks(likeness)
    for cause, order in expert_orders(len(likeness)):
        moved = np.flatnonzero(order != np.arange(len(order)))
        ranks = diagonal_ranks(likeness[:, order])
        is_ranked_better = ranks.score >= PROOF and ranks.strength > 2 * stored.strength
        is_matched = 4 * np.count_nonzero(partners[moved] == order[moved]) >= 3 * len(moved)
        if is_ranked_better or (is_matched and _fit_better(likeness, moved, order[moved])):
            figures = f"router score {stored.score:.1f} as stored, and {ranks.score:.1f} with that undone"
            return Misrouting(cause, figures, tuple(moved.tolist()))
    return None


def _exchanges(likeness: Floats, partners: Positions, score: float) -> Misrouting | None:
    """Experts that have taken each other's places, in rings. If all are shuffled, the rings need not be whole."""
    count = len(likeness)
    rows = np.flatnonzero((partners >= 0) & (partners != np.arange(count)))
    is_shuffled = score < SIGN and 2 * len(rows) > count
    rings = [rows] if is_shuffled else _rings(partners, rows)
    proven = [ring for ring in rings if _fit_better(likeness, ring, partners[ring])]
    if not proven:
        return None
    rows = np.sort(np.concatenate(proven))
    row, expert = int(rows[0]), int(partners[rows[0]])
    figures = (
        f"row {row} scores {likeness[row, expert]:.1f} with expert {expert} and {likeness[row, row]:.1f} with its own"
    )
    return Misrouting("experts have taken each other's places", figures, tuple(rows.tolist()))


def _rings(partners: Positions, displaced: Positions) -> list[Positions]:
    rings, left = [], set(displaced.tolist())
    while left:
        ring = [left.pop()]
        while partners[ring[-1]] in left:
            ring.append(int(partners[ring[-1]]))
            left.remove(ring[-1])
        if partners[ring[-1]] == ring[0]:
            rings.append(np.array(ring))
    return rings
