"""Find the one rotation of the residual stream that turns A's FFNs into B's, as SpinQuant and QuaRot apply it.

No checkpoint stores it, so it is fitted to a few layers. Every matrix of every layer is then judged by that one fit,
and so are the embeddings, which keeps the fit from absorbing a fault.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import Matrix, UndecodableError, open_weight
from ffn_inspect.detect.input_norm import norm_kind
from ffn_inspect.detect.names import sounds_like_norm
from ffn_inspect.diff.basis import Basis
from ffn_inspect.diff.distance import relative_error, unit_rows
from ffn_inspect.diff.input_norm import read_norm
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.pairing import Counterparts, Expert
from ffn_inspect.diff.results import Change, Verdict
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats

Member = tuple[Counterparts, Expert]

_GLANCE = 64  # vectors that tell whether a matrix was rotated
_VECTORS_PER_DIMENSION = 16  # the fit then adds less than 2% to the error of rounding
_MOST_MEMBERS = 64
_LARGEST_STREAM = 16384  # the fit holds a few square matrices of this size
_EMBEDDINGS = re.compile(r"(embed_tokens|tok_embeddings|token_embd|wte|word_embeddings|embed_in)\.weight\Z")


class _Vectors(Struct, frozen=True):
    """The directions in the residual stream that one matrix reads or writes, A's and B's."""

    a: Matrix
    b: Matrix
    gains: tuple[Floats | float, Floats | float]
    are_columns: bool = False

    @property
    def count(self) -> int:
        return self.a.shape[self.are_columns]

    def first(self, count: int) -> tuple[Floats, Floats]:
        ours, theirs = (
            _leading(matrix, count, self.are_columns) * gain
            for matrix, gain in zip((self.a, self.b), self.gains, strict=True)
        )
        return unit_rows(ours), unit_rows(theirs)


def _leading(matrix: Matrix, count: int, are_columns: bool) -> Floats:
    if are_columns:
        return np.concatenate([matrix.values(slab)[:, :count].copy() for slab in matrix.slabs()]).T
    return matrix.values(slice(0, count))


def rotated_alone(part: str, expected: Matrix, b: Matrix, verdict: Verdict, basis: Basis) -> Verdict:
    """Tell a matrix that seems unrelated from one that has a rotation which the rest of the model lacks."""
    for side, are_columns in (("inputs", False), ("outputs", True)) if verdict.relation == "unrelated" else ():
        if min(b.shape) > 1 and _is_rotated(_Vectors(expected, b, (1.0, 1.0), are_columns)):
            detail = f"its {side} are rotated and nothing undoes that, as when the config lacks a transform"
            if basis.rotation is not None and are_columns == (part == "down"):
                detail = "it has another rotation than the rest of the residual stream"
            return Verdict("rotated", verdict.error, detail, verdict.allowed)
    return verdict


def _is_rotated(vectors: _Vectors) -> bool:
    """Its vectors point elsewhere, but the angles between them are the same."""
    ours, theirs = vectors.first(_GLANCE)
    if len(ours) < 8 or relative_error(theirs, ours) < 0.9:
        return False
    between = np.triu_indices(len(ours), 1)
    before, after = ((side @ side.T)[between] for side in (ours, theirs))
    return relative_error(after - after.mean(), before - before.mean()) < 0.6


def find_rotations(job: Job, pairs: Sequence[Counterparts], chosen: Sequence[list[Expert]]) -> None:
    """Enter in the job the rotation of each stack that has one."""
    members = [
        (pair, number)
        for pair, numbers in zip(pairs, chosen, strict=True)
        for number in numbers
        if (pair.a.hidden_size or 0) <= _LARGEST_STREAM and pair.a.intermediate_size == pair.b.intermediate_size
    ]
    for stack, own in by_key(members, lambda member: member[0].a.stack).items():
        own = [member for member in own if member[0].a.hidden_size == own[0][0].a.hidden_size]
        with suppress(UndecodableError):
            ends = {0: own[0], len(own) - 1: own[-1]}.values()
            if any(_is_rotated(up) for member in ends for up in _vectors(job, member, ("up",))):
                rotation, job.rotation_errors[stack] = _fit(job, own)
                job.rotations[stack] = rotation
                _judge_surroundings(job, [pair for pair in pairs if pair.a.stack == stack], rotation)


def _vectors(job: Job, member: Member, parts: Sequence[str]) -> Iterator[_Vectors]:
    pair, number = member
    a, b = pair.a.matrices(job.a, number), pair.b.matrices(job.b, number)
    norms = read_norm(job.a, pair.a), read_norm(job.b, pair.b)
    gains: tuple[Floats | float, Floats | float] = 1.0, 1.0
    if norms[0] and norms[1] and len(norms[0].gain) == len(norms[1].gain) == pair.a.hidden_size:
        gains = norms[0].gain, norms[1].gain
    for part in parts:
        if not (part in a and part in b and a[part].shape == b[part].shape and min(a[part].shape)):
            continue
        is_down = part == "down"
        # The rows of a wide or grouped convolution are no directions in the stream.
        if a[part].shape[0 if is_down else 1] == pair.a.hidden_size:
            yield _Vectors(a[part], b[part], (1.0, 1.0) if is_down else gains, are_columns=is_down)


def _fit(job: Job, members: list[Member]) -> tuple[Floats, float]:
    """The orthogonal matrix that fits best, and then best without the matrices that were rotated by another.

    Its error is that of the vectors, which averages out over as many of them as there are for each dimension.
    """
    size = members[0][0].a.hidden_size or 0
    width = members[0][0].a.intermediate_size or 1
    # At least three layers, so that two can outvote the third.
    count = min(len(members), _MOST_MEMBERS, max(3, _VECTORS_PER_DIMENSION * size // (2 * width) + 1))
    spread = [members[at] for at in np.linspace(0, len(members) - 1, count).round().astype(int)]
    left_out: set[int] = set()
    while True:
        total, glances, used = np.zeros((size, size), np.float32), {}, 0
        every = (each for member in spread for each in _vectors(job, member, ("gate", "up", "down")))
        for at, vectors in enumerate(every):
            if at not in left_out and _is_rotated(vectors):
                ours, theirs = vectors.first(min(vectors.count, 4 * size))
                total += ours.T @ theirs
                used += len(ours)
                glances[at] = ours[:_GLANCE].copy(), theirs[:_GLANCE].copy()
        left, _, right = np.linalg.svd(total)
        rotation: Floats = left @ right
        errors = {at: relative_error(theirs, ours @ rotation) for at, (ours, theirs) in glances.items()}
        misfits = {at for at, error in errors.items() if error > max(0.7, 1.5 * min(errors.values()))}
        if left_out or not misfits:
            return rotation, (float(np.median([*errors.values()])) * math.sqrt(size / used) if used else 0.0)
        left_out = misfits


def _judge_surroundings(job: Job, pairs: list[Counterparts], rotation: Floats) -> None:
    """A rotation is harmless only if the stream itself was rotated, and nothing on its way tells its axes apart."""
    pair, faults, doubts = pairs[0], [], []
    embeddings = _embeddings(job.a, len(rotation)), _embeddings(job.b, len(rotation))
    if embeddings[0] and embeddings[1]:
        ours, theirs = _Vectors(embeddings[0], embeddings[1], (1.0, 1.0)).first(
            min(4 * _GLANCE, embeddings[0].shape[0], embeddings[1].shape[0])
        )
        if relative_error(theirs, ours @ rotation) > 0.5:
            faults.append("the FFNs were rotated, and the embeddings were not rotated with them")
    else:
        doubts.append("whether the embeddings were rotated with the FFNs, as they were not found")
    kind = norm_kind(job.a, pair.a)
    if kind.centres and np.abs(rotation.sum(0) - 1).mean() > 0.2:
        faults.append("the FFNs were rotated, and their LayerNorm subtracts a mean that the rotation changes")
    elif kind.centres is None or kind.readers == "residual" or _has_more_norms(job, pair):
        doubts.append("whether the norms around the FFNs allow the rotation that they have")
    for doubt, each in product(doubts, pairs):
        job.ledger.skip(doubt, each.place)
    job.ledger.changes += [Change(pair.place, "residual_stream", "rotated", detail=fault) for fault in faults]


def _embeddings(checkpoint: Checkpoint, size: int) -> Matrix | None:
    found = [weight for weight in checkpoint.weights if _EMBEDDINGS.search(weight.name) and weight.shape[1:] == (size,)]
    return open_weight(checkpoint, found[0]) if len(found) == 1 and found[0].shape[0] else None


def _has_more_norms(job: Job, pair: Counterparts) -> bool:
    """Than one before attention and one before the FFN. One after the FFN would scale the rotated axes."""
    weights = job.neighbours[0].under(f"{pair.a.stack}.{pair.a.layer}")
    modules = {weight.name.rpartition(".")[0] for weight in weights if weight.shape == (pair.a.hidden_size,)}
    names = (module.rpartition(".")[2] for module in modules)
    has_own_steps = any(extra.projections for extra in pair.a.extras)
    return bool(pair.a.outside) or has_own_steps or sum(sounds_like_norm(name) for name in names) > 2
