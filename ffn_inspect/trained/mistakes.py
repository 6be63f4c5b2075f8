"""Search for a converter's mistake whose undoing ties an FFN's matrices together again."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint.rearrangements.positions import (
    IN_SEQUENCE,
    Order,
    Positions,
    code_orders,
    joinings,
    splittings,
    turns,
    within_words,
)
from ffn_inspect.layouts import awq
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.marks import Ties, sample, ties_of
from ffn_inspect.trained.results import PROOF, SIGN, Kind
from ffn_inspect.trained.sampling import Look, Sampler, scattered, stored_rows
from ffn_inspect.trained.statistics import Directions, directions

Undo = Callable[[Sampler, str, Positions, Positions], Floats]
"""Like `Sampler.vectors`, but from where the mistake would have put the values."""
_RowsOf = Callable[[Positions, int], tuple[Positions, Positions]]


class Mistake(Struct, frozen=True):
    kind: Kind
    cause: str  # `{roles}` stands for the matrices, and `{be}` for `is` or `are`
    undo: Undo
    choices: tuple[tuple[str, ...], ...]  # the sets of matrices in which it can have been made


class Fit(Struct, frozen=True):
    mistake: Mistake
    roles: tuple[str, ...]
    ties: Ties
    stored: Ties
    rival: "Fit | None" = None

    @property
    def cause(self) -> str:
        cause = self.mistake.cause.format(roles=listed(self.roles), be="is" if len(self.roles) == 1 else "are")
        return f"{cause}, or else {self.rival.cause}" if self.rival else cause

    @property
    def figures(self) -> str:
        return f"tie {self.stored.weakest.score:.1f} as stored, and {self.ties.weakest.score:.1f} with that undone"


def listed(roles: tuple[str, ...] | list[str]) -> str:
    return " and ".join(filter(None, [", ".join(roles[:-1]), roles[-1]]))


def explains(ties: Ties, stored: Ties) -> bool:
    """Whether these ties are beyond chance, and far better than those of the matrices as they are stored."""
    restored = [ranks for pair, ranks in ties.pairs.items() if ranks.strength > 2 * stored.pairs[pair].strength]
    is_whole = ties.weakest.score >= SIGN and ties.weakest.strength > 2 * stored.weakest.strength
    return is_whole and any(ranks.score >= PROOF for ranks in restored)


def best_fit(sampler: Sampler, look: Look, likely: Mistake | None = None) -> Fit | None:
    """`likely` is tried first, as one mistake is mostly made in every layer."""
    sampled = sample(sampler, look)
    stored = ties_of(sampled)
    mistakes = sorted(_mistakes(sampler), key=lambda mistake: not likely or mistake.cause != likely.cause)
    fits: list[Fit] = []
    for mistake in mistakes:
        fits += _fits(sampler, look, mistake, sampled, stored)
        # With a third matrix to bear it out, a firm fit has no rival.
        if (
            likely
            and len(sampled) == 3
            and any(fit.mistake.cause == likely.cause and fit.ties.are_firm for fit in fits)
        ):
            break
    if not fits:
        return None
    best = max(fits, key=lambda fit: _total(fit.ties))
    if len(sampled) == 3:
        return best
    # Scrambling the sound one of two matrices in the same way ties them again too.
    rivals = [fit for fit in fits if not set(fit.roles) & set(best.roles) and 2 * _total(fit.ties) > _total(best.ties)]
    first, *others = sorted([best, *rivals[:1]], key=lambda fit: fit.roles)
    return replace(first, rival=others[0]) if others else first


def _total(ties: Ties) -> float:
    return sum(ranks.strength for ranks in ties.pairs.values())


def _fits(
    sampler: Sampler, look: Look, mistake: Mistake, sampled: Mapping[str, Directions], stored: Ties
) -> Iterator[Fit]:
    channels, dimensions = sampler.tied_channels(look), sampler.dimensions(look.dimensions)
    needed = {role for roles in mistake.choices for role in roles}
    undone = {role: directions(mistake.undo(sampler, role, channels, dimensions)) for role in needed}
    for roles in mistake.choices:
        ties = ties_of({role: undone[role] if role in roles else sampled[role] for role in sampled})
        if explains(ties, stored):
            yield Fit(mistake, roles, ties, stored)


def _mistakes(sampler: Sampler) -> Iterator[Mistake]:
    gate, up = sampler.matrices.get("gate"), sampler.matrices["up"]
    roles = tuple(sampler.matrices)
    inputs = tuple(role for role in roles if role != "down")
    by_tensor = [inputs] if gate and gate.stored is up.stored else [(role,) for role in inputs]
    by_tensor += [("down",)] if "down" in roles else []
    choices = tuple(dict.fromkeys([*reversed(by_tensor), inputs, roles]))
    if gate:
        is_interleaved = isinstance(up.rows, range) and up.rows.step == 2
        for joining in joinings(sampler.width, is_read_interleaved=is_interleaved):
            yield Mistake("mixed_gate", joining.text, partial(_rejoined, joining.rows), (inputs,))
        if not is_interleaved:
            for joining in splittings(sampler.width):
                yield Mistake("mixed_gate", joining.text, partial(_rejoined, joining.rows_if_split), (inputs,))
    yield Mistake("unmatched_channels", "{roles} {be} transposed", partial(_turned, 0), choices)
    yield Mistake("unmatched_channels", "{roles} {be} transposed, by way of a reshape", partial(_turned, -1), choices)
    if sampler.width % 16 == sampler.hidden % 8 == 0:
        # Unquantized values can still come from codes that were unpacked in the wrong order.
        kind: Kind = "code_order" if up.weight.layout else "unmatched_channels"
        for text, order in code_orders(awq.ORDER if up.weight.layout == awq.AWQ.name else IN_SEQUENCE):
            yield Mistake(kind, f"in {{roles}}, {text}", partial(_repacked, order), choices)
    # Between two matrices, a shift of one is the opposite shift of the other.
    alone = tuple((role,) for role in (roles if len(roles) == 3 else roles[-1:]))
    for step in (1, -1):
        yield Mistake("unmatched_channels", "the channels of {roles} are off by one", partial(_shifted, step), alone)


def _rejoined(rows_of: _RowsOf, sampler: Sampler, role: str, channels: Positions, dimensions: Positions) -> Floats:
    """Separate matrices are taken for the halves of one that was split in the middle."""
    first, second = rows_of(channels, sampler.width)
    rows = first if role == "gate" else second
    gate, up = sampler.matrices["gate"].stored, sampler.matrices["up"].stored
    if gate is up:
        return sampler.block(up, rows, dimensions)
    vectors = np.empty((len(rows), len(dimensions)), np.float32)
    for stored, is_own in ((gate, rows < sampler.width), (up, rows >= sampler.width)):
        if is_own.any():
            vectors[is_own] = sampler.block(stored, rows[is_own] % sampler.width, dimensions)
    return vectors


def _turned(which: int, sampler: Sampler, role: str, channels: Positions, dimensions: Positions) -> Floats:
    matrix = sampler.matrices[role]
    height, width = matrix.stored.outputs, matrix.stored.inputs
    if role == "down":
        flat = dimensions * width + channels[:, None]
    else:
        flat = stored_rows(matrix, channels)[:, None] * width + dimensions
    # The map that brings a value back is the inverse of the one that took it away.
    places = [moved for _, moved in turns(flat, height, width)][::-1]
    return scattered(sampler.excerpts[matrix.stored], places[-1 - which if matrix.stored.transposed else which])


def _repacked(order: Order, sampler: Sampler, role: str, channels: Positions, dimensions: Positions) -> Floats:
    packs_outputs = sampler.matrices[role].weight.layout == awq.AWQ.name
    if (role == "down") != packs_outputs:
        return sampler.vectors(role, within_words(channels, order), dimensions)
    return sampler.vectors(role, channels, within_words(dimensions, order))


def _shifted(step: int, sampler: Sampler, role: str, channels: Positions, dimensions: Positions) -> Floats:
    """Within the sample, which spares a read and costs one channel."""
    return np.roll(sampler.vectors(role, channels, dimensions), step, axis=0)
