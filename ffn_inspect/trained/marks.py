"""The marks that training leaves on one FFN: the ties between its matrices, and the lean of their rows."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
from msgspec import Struct

from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.results import PROOF, SIGN
from ffn_inspect.trained.sampling import Look, Sampler
from ffn_inspect.trained.statistics import Directions, Ranks, directions, lean, tie

# Nearly every sound FFN is settled at a glance. The others get each larger sample in turn.
GLANCE = Look(channels=64, dimensions=512, leaning_rows=64)
SECOND = Look(channels=128, dimensions=512, leaning_rows=256)
CLOSER = Look(channels=256, dimensions=1024, leaning_rows=512)
FULL = Look(channels=1024, dimensions=2048, leaning_rows=2048)
# Widening an FFN adds channels after the trained ones.
AT_START = Look(channels=128, dimensions=1024, leaning_rows=0, is_from_start=True)
# The ties of most trained FFNs have twice this strength. A mistake that spares a quarter of the channels leaves less.
_FIRM = 1.0


class Ties(Struct, frozen=True):
    pairs: dict[tuple[str, str], Ranks]
    best: dict[str, Ranks]  # each matrix's strongest tie to another
    weakest: Ranks  # of those; if it is a tie, all the matrices belong together
    strongest: Ranks
    copies: tuple[tuple[str, str], ...]  # pairs with the same values, which is no tie that training made

    @property
    def roles(self) -> list[str]:
        return list(self.best)

    @property
    def stranger(self) -> str | None:
        """The one matrix without a tie, if the others have one. Of two matrices, the second counts as that."""
        loose = [role for role in self.roles if self.best[role].score < SIGN]
        if len(self.pairs) == 1:
            return loose[-1] if loose else None
        return loose[0] if len(loose) == 1 and self.strongest.score >= PROOF else None

    @property
    def are_firm(self) -> bool:
        # Some sound gates are tied only loosely.
        strengths = (ranks.strength for role, ranks in self.best.items() if role != "gate")
        return self.weakest.score >= SIGN and min(strengths) >= _FIRM


def _score(ranks: Ranks) -> float:
    return ranks.score


class Leans(Struct, frozen=True):
    gate: float
    up: float

    @property
    def look_sound(self) -> bool:
        return self.gate >= SIGN > self.up

    @property
    def prove_sound(self) -> bool:
        return _leans_alone(self.gate, self.up)

    @property
    def prove_swap(self) -> bool:
        return _leans_alone(self.up, self.gate)

    @property
    def are_both_proven(self) -> bool:
        return min(self.gate, self.up) >= PROOF

    @property
    def figures(self) -> str:
        return f"lean {self.gate:.1f} in gate and {self.up:.1f} in up"


def _leans_alone(one: float, other: float) -> bool:
    return one >= PROOF and other < SIGN


def sample(sampler: Sampler, look: Look) -> dict[str, Directions]:
    channels, dimensions = sampler.tied_channels(look), sampler.dimensions(look.dimensions)
    return {role: directions(sampler.vectors(role, channels, dimensions)) for role in sampler.matrices}


def ties_of(sampled: Mapping[str, Directions]) -> Ties:
    pairs = {(one, other): tie(sampled[one], sampled[other]) for one, other in combinations(sampled, 2)}
    copies = tuple((one, other) for one, other in pairs if _are_copies(sampled[one], sampled[other]))
    pairs |= dict.fromkeys(copies, Ranks())
    ordered = sorted(pairs, key=lambda pair: pairs[pair].score, reverse=True)
    best = {role: next(pairs[pair] for pair in ordered if role in pair) for role in sampled}
    return Ties(pairs, best, min(best.values(), key=_score), pairs[ordered[0]], copies)


def _are_copies(one: Directions, other: Directions) -> bool:
    """Up to rounding, in each of the first rows."""
    return bool(np.vecdot(one.vectors[:8], other.vectors[:8]).min() > 0.97)


def sample_rows(sampler: Sampler, look: Look) -> dict[str, Directions]:
    """Of gate and up alone, which are cheaper to read than down."""
    channels, dimensions = sampler.channels(look.leaning_rows), sampler.dimensions(look.dimensions)
    roles = (role for role in sampler.matrices if role != "down")
    return {role: directions(sampler.vectors(role, channels, dimensions)) for role in roles}


def leans_of(sampled: Mapping[str, Directions]) -> Leans | None:
    return Leans(lean(sampled["gate"]), lean(sampled["up"])) if "gate" in sampled else None


def direction_of(sampled: Mapping[str, Directions], leans: Leans | None) -> Floats:
    """The way that the rows before the activation lean, whether they are stored as gate or as up."""
    rows = sampled["gate" if leans and not leans.prove_swap else "up"].vectors
    return np.ones(len(rows), np.float32) @ rows
