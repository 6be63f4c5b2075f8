"""Recognise a dense FFN of A in the experts of B, and say whether the mixture still computes the same.

Each expert is paired with the channels of A that it seems to hold. The usual comparison of values then confirms it.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import Matrix, open_weight
from ffn_inspect.checkpoint.rearrangements.positions import Positions
from ffn_inspect.detect.evidence import SURE
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.diff.pairing import Counterparts, Expert, Pairing, counterparts, members_of
from ffn_inspect.diff.results import Change, Ledger
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats, is_float, rounded
from ffn_inspect.trained.sampling import Sampler
from ffn_inspect.wording import counted

_FIRST_CHANNELS, _DIMENSIONS = 32, 128
_ALIKE = 0.7  # as a cosine of two channels; among thousands, chance reaches 0.4
_ONLY_CHOOSING = {"router", "router_bias", "router_scale", "selection_bias", "hash_table"}


class Share(Struct, frozen=True):
    """What one expert holds of the dense FFN."""

    channels: Sequence[int]
    factor: float = 1.0  # on down


class _Scaled(Matrix, frozen=True):
    factor: float = 1.0

    def values(self, slab: slice = slice(None)) -> Floats:
        scaled, dtype = super().values(slab) * np.float32(self.factor), self.weight.values.dtype
        return rounded(scaled, dtype) if is_float(dtype) and not self.weight.layout else scaled


class _AsExperts(LayerFfn, frozen=True, kw_only=True):
    """A dense FFN, cut and scaled into the experts that were made of it."""

    dense: LayerFfn
    shares: dict[Expert, Share]

    def matrices(self, checkpoint: Checkpoint, expert: int | None = None) -> dict[str, Matrix]:
        share, parts = self.shares[expert], {}
        for part, matrix in self.dense.matrices(checkpoint).items():
            if part == "down":
                matrix = replace(matrix, columns=_picked(matrix.columns or range(matrix.shape[1]), share.channels))
            elif part != "down_bias":
                matrix = replace(matrix, rows=_picked(matrix.rows, share.channels))
            is_scaled = part.startswith("down") and share.factor != 1
            parts[part] = _Scaled(**asdict(matrix), factor=share.factor) if is_scaled else matrix
        return parts


def _picked(own: Sequence[int], channels: Sequence[int]) -> Sequence[int]:
    if isinstance(channels, range):
        return own[channels.start : channels.stop]
    return [own[channel] for channel in channels]


def follow_upcycling(pairing: Pairing, a: Inspection, b: Inspection, ledger: Ledger) -> Pairing:
    """By their roles alone, the routed experts have no counterpart, and the dense FFN has none or the shared expert."""
    beside_shared = [pair.a for pair in pairing.pairs if pair.b.role == "shared_experts"]
    dense = by_key((ffn for ffn in (*pairing.only_a, *beside_shared) if ffn.role == "dense"), _position)
    made: list[Counterparts] = []
    for routed in pairing.only_b:
        sources = dense.get(_position(routed), [])
        if routed.mixture and len(sources) == 1 and sources[0].is_stored and routed.is_stored:
            made += _upcycled(sources[0], routed, routed.mixture, a, b, ledger)
    ours, theirs = {pair.a.path for pair in made}, {pair.b.path for pair in made}
    return replace(
        pairing,
        pairs=[*(pair for pair in pairing.pairs if pair.b.path not in theirs), *made],
        only_a=[ffn for ffn in pairing.only_a if ffn.path not in ours],
        only_b=[ffn for ffn in pairing.only_b if ffn.path not in theirs],
    )


def _position(ffn: LayerFfn) -> tuple[object, ...]:
    return ffn.tower, "encoder" in ffn.stack, ffn.layer, ffn.hidden_size, ffn.form.gated


def _upcycled(
    dense: LayerFfn, routed: LayerFfn, mixture: Mixture, a: Inspection, b: Inspection, ledger: Ledger
) -> list[Counterparts]:
    try:
        source = _Source(Sampler(dense.matrices(a.checkpoint)))
        found = [(ffn, source.shares_of(ffn, b.checkpoint)) for ffn in (routed, *routed.shared)]
    except InspectError:  # values that cannot be decoded
        return []
    (_, of_routed), *of_shared = found
    if not of_routed:
        return []
    pairs = [_paired(dense, ffn, shares, a, b) for ffn, shares in found if shares]
    always_met = [share for _, shares in of_shared for share in shares.values()]
    shares, width = list(of_routed.values()), source.sampler.width
    is_kept, reason = _fate(b.checkpoint, mixture, shares, always_met, width)
    if is_kept and not all(shares for _, shares in of_shared):
        is_kept, reason = False, "a shared expert that is not from A adds to their output"
    place, detail = pairs[0].place, f"{_description(shares, always_met, width)}; {reason}"
    if is_kept is None:
        ledger.skip("whether the mixture computes what the dense FFN did", place)
    ledger.changes.append(Change(place, "all", "upcycled", detail=detail, harmless=is_kept is not False))
    return pairs


def _paired(dense: LayerFfn, ffn: LayerFfn, shares: dict[Expert, Share], a: Inspection, b: Inspection) -> Counterparts:
    pair = counterparts(a, dense, b, ffn)
    resized = replace(pair.a, role=ffn.role, experts=ffn.experts, intermediate_size=ffn.intermediate_size)
    return replace(
        pair, a=_AsExperts(**asdict(resized), dense=dense, shares=shares), members_a=dict.fromkeys(shares, True)
    )


class _Source:
    """The dense FFN, with the beginning of each of its channels to tell it by."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._dimensions = sampler.dimensions(_DIMENSIONS)
        self._marks = self._marks_of(sampler, sampler.width)

    def shares_of(self, ffn: LayerFfn, checkpoint: Checkpoint) -> dict[Expert, Share]:
        """None at all unless some expert is from here. Any other is set against the first channels, and will differ."""
        numbers = [number for number, is_whole in members_of(checkpoint, ffn).items() if is_whole]
        shares = {number: self._share(Sampler(ffn.matrices(checkpoint, number))) for number in numbers}
        if not any(shares.values()):
            return {}
        foreign = Share([channel % self.sampler.width for channel in range(ffn.intermediate_size or 0)])
        return {number: share or foreign for number, share in shares.items()}

    def _marks_of(self, sampler: Sampler, count: int) -> Floats:
        roles = [role for role in ("gate", "up") if role in sampler.matrices]
        marks = np.nan_to_num(np.hstack([sampler.vectors(role, np.arange(count), self._dimensions) for role in roles]))
        lengths = np.linalg.norm(marks, axis=1, keepdims=True)
        unit: Floats = np.divide(marks, lengths, out=np.zeros_like(marks), where=lengths > 0)
        return unit

    def _nearest(self, marks: Floats) -> tuple[Positions, Floats]:
        """For each, the channel that is most like it, and their cosine. A few at a time, to keep memory small."""
        runs = np.array_split(marks, math.ceil(len(marks) / _DIMENSIONS))
        nearest = np.concatenate([(run @ self._marks.T).argmax(axis=1) for run in runs])
        return nearest, np.vecdot(marks, self._marks[nearest])

    def _share(self, expert: Sampler) -> Share | None:
        """Its first channels mostly show that it is one run of A's, which spares reading the rest."""
        first = np.arange(min(_FIRST_CHANNELS, expert.width))
        nearest, cosines = self._nearest(self._marks_of(expert, len(first)))
        starts = (nearest - first)[cosines > _ALIKE]
        if 3 * len(starts) < len(first):
            return None
        start = int(np.median(starts))
        channels: Sequence[int] = range(start, start + expert.width)
        if np.mean(starts == start) < 0.9 or not 0 <= start <= self.sampler.width - expert.width:
            channels = self._nearest(self._marks_of(expert, expert.width))[0].tolist()
        ours = self.sampler.vectors("down", np.array(channels[: len(first)]), self._dimensions)
        return Share(channels, _factor(ours, expert.vectors("down", first, self._dimensions)))


def _factor(ours: Floats, theirs: Floats) -> float:
    """The round number by which down was multiplied. It is 1 unless that explains nearly all of a clear difference."""
    with np.errstate(all="ignore"):
        factor = float(np.vdot(ours, theirs) / np.vdot(ours, ours))
        left, before = (np.linalg.norm(theirs - each * ours) for each in (factor, 1))
    if not (abs(factor - 1) > 0.05 and left < 0.5 * before):
        return 1.0
    fractions = (float(Fraction(factor).limit_denominator(most)) for most in (1, 4, 16, 64))
    return next((each for each in fractions if math.isclose(each, factor, rel_tol=0.01)), float(f"{factor:.3g}"))


def _is_copy(share: Share, width: int) -> bool:
    return len(share.channels) == len(set(share.channels)) == width


def _description(routed: list[Share], shared: list[Share], width: int) -> str:
    kinds: Mapping[str, list[Share]] = {counted(len(routed), "expert"): routed, "the shared expert": shared}
    clauses = []
    for noun, shares in kinds.items():
        if not shares:
            continue
        if all(_is_copy(share, width) for share in shares):
            clause = f"a copy in {noun}" if len(shares) == 1 else f"copies in {noun}"
        else:
            how = "slices" if all(isinstance(share.channels, range) for share in shares) else "scattered subsets"
            clause = f"{how} of {len(shares[0].channels):,} of its {width:,} channels in {noun}"
        factors = sorted({share.factor for share in shares})
        if factors != [1]:
            clause += f" (down × {' or '.join(f'{factor:.3g}' for factor in factors[:3])})"
        clauses.append(clause)
    return ", and ".join(clauses)


def _fate(
    checkpoint: Checkpoint, mixture: Mixture, routed: list[Share], shared: list[Share], width: int
) -> tuple[bool | None, str]:
    """Whether experts that are what they seem add up to the dense FFN for every token, and why. `None` if unknown."""
    rule, differs = mixture.routing, "so the function differs"
    active = [share for share in shared if share.factor]
    held = {channel for share in (*routed, *active) for channel in share.channels}
    if len(held) < width:
        return False, f"{counted(width - len(held), 'channel is', 'channels are')} in no expert, {differs}"
    met = (rule.top_k or len(routed)) * len(routed[0].channels) + sum(len(share.channels) for share in active)
    if met < width:
        return False, f"a token meets at most {met:,} channels, {differs}"
    others = set(mixture.weights) - _ONLY_CHOOSING - (set() if active else {"shared_gate"})
    if not rule.is_known or mixture.basis not in SURE or mixture.obstacle or rule.weighs_input or others:
        return None, "what the mixture makes of them is not known"
    if not rule.has_usual_weights:
        return None, "what the routing weights add up to depends on the token"
    if not all(_is_copy(share, width) and share.factor == routed[0].factor for share in routed):
        return None, "whether a token gets each channel once depends on the router"
    if not (rule.renormalize or (rule.score == "softmax" and rule.top_k == len(routed))):
        router = mixture.weights.get("router")
        if not router or not open_weight(checkpoint, router).values().any():  # the weights may still be constant
            return None, "the routing weights are not renormalised"
        return False, f"the routing weights are not renormalised, {differs}"
    totals = np.full(width, rule.scale * routed[0].factor)
    for share in active:
        np.add.at(totals, np.asarray(share.channels), share.factor)
    totals *= mixture.output_scale
    if np.allclose(totals, 1, rtol=1e-3):
        return True, "their weights sum to 1, so exact copies compute the same"
    return False, f"their weights sum to {totals.mean():.3g}, {differs}"
