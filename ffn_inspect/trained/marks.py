"""The marks that training leaves on one FFN: the ties between its matrices, and the lean of their rows."""

from collections.abc import Mapping
from itertools import combinations

from msgspec import Struct

from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.sampling import Look, Sampler
from ffn_inspect.trained.statistics import PROOF, SIGN, Directions, Ranks, directions, lean, tie

# Nearly every sound FFN is settled at a glance. The others get each larger sample in turn.
GLANCE = Look(channels=64, dimensions=256, leaning_rows=64)
CLOSER = Look(channels=256, dimensions=1024, leaning_rows=512)
FULL = Look(channels=1024, dimensions=2048, leaning_rows=4096)
_LEANING_DIMENSIONS = 2048
# The ties of most trained FFNs have twice this strength. A mistake that spares a quarter of the channels leaves less.
_FIRM = 1.0


class Ties(Struct, frozen=True):
    pairs: dict[tuple[str, str], Ranks]

    def of(self, role: str) -> Ranks:
        """Its strongest tie to another matrix."""
        return max((ranks for pair, ranks in self.pairs.items() if role in pair), key=_score)

    @property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(role for pair in self.pairs for role in pair))

    @property
    def weakest(self) -> Ranks:
        """If this is a tie, all the matrices belong together."""
        return min(map(self.of, self.roles), key=_score)

    @property
    def strongest(self) -> Ranks:
        return max(self.pairs.values(), key=_score)

    @property
    def stranger(self) -> str | None:
        """The one matrix without a tie, if the others have one. Of two matrices, the second counts as that."""
        loose = [role for role in self.roles if self.of(role).score < SIGN]
        if len(self.pairs) == 1:
            return loose[-1] if loose else None
        return loose[0] if len(loose) == 1 and self.strongest.score >= PROOF else None

    @property
    def are_firm(self) -> bool:
        return self.weakest.strength >= _FIRM and self.weakest.score >= SIGN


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
    def figures(self) -> str:
        return f"lean {self.gate:.1f} in gate and {self.up:.1f} in up"


def _leans_alone(one: float, other: float) -> bool:
    return one >= PROOF and other < SIGN


def sample(sampler: Sampler, look: Look) -> dict[str, Directions]:
    channels, dimensions = sampler.tied_channels(look), sampler.dimensions(look.dimensions)
    return {role: directions(sampler.vectors(role, channels, dimensions)) for role in sampler.matrices}


def ties_of(sampled: Mapping[str, Directions]) -> Ties:
    return Ties({(one, other): tie(sampled[one], sampled[other]) for one, other in combinations(sampled, 2)})


def leans_of(sampler: Sampler, look: Look) -> tuple[Leans | None, Floats]:
    """With the way that the rows before the activation lean, whether they are stored as gate or as up."""
    channels, dimensions = sampler.channels(look.leaning_rows), sampler.dimensions(_LEANING_DIMENSIONS)
    up = directions(sampler.vectors("up", channels, dimensions))
    if "gate" not in sampler.matrices:
        return None, up.vectors.sum(axis=0)
    gate = directions(sampler.vectors("gate", channels, dimensions))
    leans = Leans(lean(gate), lean(up))
    return leans, (up if leans.prove_swap else gate).vectors.sum(axis=0)
