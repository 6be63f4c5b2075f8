"""Compare the norms that feed two FFNs, and tell whether what reads them made up for a difference."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import Matrix, UndecodableError, open_weight
from ffn_inspect.detect.input_norm import NormKind, norm_kind
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.basis import Basis, ratio
from ffn_inspect.diff.channel_scales import own_factors
from ffn_inspect.diff.classify_change import classify
from ffn_inspect.diff.distance import agreement, relative_error, unit_rows
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.mapped import mapped, scaled_rows
from ffn_inspect.diff.merges import judge_merge
from ffn_inspect.diff.pairing import Counterparts
from ffn_inspect.diff.results import IDENTICAL, Verdict
from ffn_inspect.diff.rounding import precision
from ffn_inspect.diff.same_bytes import same_bytes
from ffn_inspect.layouts.dtypes import Floats, is_float

GAIN, BIAS = "input_norm", "input_norm_bias"
WITH_ITS_READERS = "with the matrices that read it"

_READS_THE_LAYER = re.compile(r"\.([qk]_proj|v_proj|qkv_proj|query_key_value|Wqkv)\.weight\Z")
_OFFSET_CAUSES = {1: "as if the 1 of 1 + w were added once too often", -1: "as if the 1 of 1 + w were left out"}
_GLANCE = 16  # rows
_ALIKE = 0.9  # the cosine above which two matrices hold the same rows


class Norm(Struct, frozen=True):
    weight: Matrix
    bias: Matrix | None
    kind: NormKind

    @property
    def gain(self) -> Floats:
        return self.weight.values()[:, 0] + np.float32(bool(self.kind.adds_one))

    @property
    def shift(self) -> Floats:
        return self.bias.values()[:, 0] if self.bias else np.zeros(self.weight.shape[0], np.float32)

    @property
    def slack(self) -> Floats:
        """The relative error of each gain. That of `1 + w` is large where `w` is near -1."""
        slack: Floats = np.float32(precision(self.weight) / 2) * np.abs(ratio(self.weight.values()[:, 0], self.gain))
        return slack


def read_norm(checkpoint: Checkpoint, ffn: LayerFfn) -> Norm | None:
    """The norm that feeds an FFN, if it is known and is stored as plain vectors."""
    if not ffn.input_norm or not all(_is_vector(weight, ffn.input_norm[0].elements) for weight in ffn.input_norm):
        return None
    weight, *bias = (open_weight(checkpoint, each, squeeze=True) for each in ffn.input_norm)
    return Norm(weight, bias[0] if bias else None, norm_kind(checkpoint, ffn))


def _is_vector(weight: Weight, length: int) -> bool:
    is_plain = is_float(weight.values.dtype) and not (weight.layout or weight.fault or weight.per_expert)
    return is_plain and length > 0 and weight.elements == length and length in weight.shape


class NormComparison:
    """`readers` are some of the matrices that read the norm, A's and B's."""

    def __init__(
        self, job: Job, pair: Counterparts, a: Norm, b: Norm, readers: Sequence[tuple[Matrix, Matrix]]
    ) -> None:
        self._job, self._pair, self._readers = job, pair, readers
        self._a, self._b = _with_a_guess(a, b, job.b), _with_a_guess(b, a, job.a)
        self._rotation = job.rotations.get(pair.a.stack)

    def run(self) -> tuple[Basis, dict[str, Verdict]]:
        basis, gain = self._gain()
        verdicts = {GAIN: gain}
        if self._a.bias or self._b.bias:
            basis, verdicts[BIAS] = self._bias(basis)
        if any(verdict.harmless for verdict in verdicts.values()) and (fault := self._other_readers(basis)):
            for part, verdict in verdicts.items():
                if verdict.harmless:
                    verdicts[part] = replace(verdict, harmless=False, detail=fault)
        return basis, verdicts

    def _gain(self) -> tuple[Basis, Verdict]:
        plain = self._judge(self._weight_of_a(), self._b.weight)
        if plain.is_same and self._rotation is None:
            return Basis(), plain
        ours, theirs = self._a.gain, self._b.gain
        if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
            return Basis(), plain
        basis = Basis(
            (ours, theirs),
            slack=self._a.slack + self._b.slack,
            rotation=self._rotation,
            rotation_error=self._job.rotation_errors.get(self._pair.a.stack, 0.0),
        )
        if plain.is_same:
            return basis, plain
        error = relative_error(theirs, ours)
        for offset in _OFFSET_CAUSES:
            without = theirs - np.float32(offset)
            slack = self._a.slack + self._b.slack * np.abs(ratio(theirs, without))
            mended = replace(basis, gains=(ours, without), slack=slack)
            is_also_rescaled = self._rotation is not None or not np.allclose(without, ours, atol=0.02, rtol=0.02)
            if is_also_rescaled and self._readers_prefer(mended, basis):
                return mended, Verdict("changed", error, self._offset_text(offset))
        if self._rotation is not None and theirs.all():
            return basis, Verdict("rescaled", error, WITH_ITS_READERS, harmless=True)
        is_silenced = bool(((theirs == 0) & (ours != 0)).any())
        following = [_may_follow(basis, one, other) for one, other in self._readers]
        if is_silenced or (following and not any(following)):
            return replace(basis, is_followed=False), Verdict("changed", error, self._what_changed(plain))
        return basis, Verdict("rescaled", error, WITH_ITS_READERS, harmless=True)

    def _weight_of_a(self) -> Matrix:
        """As B would store it."""
        offset = bool(self._a.kind.adds_one) - bool(self._b.kind.adds_one)
        if not offset:
            return self._a.weight
        values = self._a.weight.values() + np.float32(offset)
        step = "one side stores it with the 1 of 1 + w"
        return mapped(self._a.weight, values.__getitem__, relation="close", step=step, arithmetic="sums")

    def _readers_prefer(self, rival: Basis, basis: Basis) -> bool:
        """Whether none of them fits the rival worse, and one fits it far better."""
        is_far_better = False
        for one, other in self._readers:
            if one.shape != other.shape:
                return False
            rows = slice(0, min(one.shape[0], _GLANCE))
            try:
                sides = [matrix.values(rows) for matrix in (other, rival.reader(one), basis.reader(one))]
            except UndecodableError:
                return False
            if not self._pair.a.form.gated:  # the rows of up may have scales of their own, and no gate tells
                sides = [unit_rows(side) for side in sides]
            after, before = (relative_error(side, sides[0]) for side in sides[1:])
            if after > before:
                return False
            is_far_better |= after < before / 2
        return is_far_better

    @property
    def _name(self) -> str:
        return self._b.weight.weight.name.split(f".{self._pair.b.layer}.", 1)[-1]

    def _offset_text(self, offset: float) -> str:
        for whole, cause in _OFFSET_CAUSES.items():
            if abs(offset - whole) < 0.02:
                return f"{self._name} is offset by {whole:+}, {cause}"
        return f"{self._name} is offset by {offset:+.3g}"

    def _what_changed(self, plain: Verdict) -> str:
        steps = self._b.gain - self._a.gain
        offset = float(np.median(steps))
        if np.abs(steps - offset).max() < abs(offset) / 10:
            return self._offset_text(offset)
        return f"{self._name}: {plain.detail or 'it differs'}, and what reads it does not make up for that"

    def _bias(self, basis: Basis) -> tuple[Basis, Verdict]:
        a, b = self._a.bias, self._b.bias
        plain = self._judge(a, b) if a and b else None
        if plain and (not basis.is_followed or (plain.is_same and basis.is_same)):
            return basis, plain
        ours, theirs = self._a.shift, self._b.shift
        if not (ours.any() or theirs.any()):
            return basis, IDENTICAL
        error = relative_error(theirs, ours)
        shift = ours - _in_basis_of_a(theirs, basis)
        rounding = sum(precision(each) for each in (a, b) if each) + float(np.max(basis.slack))
        if not basis.is_same and np.linalg.norm(shift) <= (self._job.tolerance or rounding) * np.linalg.norm(ours):
            return basis, Verdict("rescaled", error, "with the norm's weight", harmless=True)
        if self._biases_differ():
            return replace(basis, shift=shift), Verdict("rescaled", error, WITH_ITS_READERS, harmless=True)
        if not basis.is_same:
            return basis, Verdict("changed", error, "it was not rescaled with the norm's weight")
        return basis, plain or Verdict("missing", detail=f"not in {'B' if a else 'A'}")

    def _biases_differ(self) -> bool:
        """Whether each matrix that reads the norm has a bias that could have taken up a part of the norm's."""
        if self._pair.a.role != "dense" or not (self._pair.a.is_stored and self._pair.b.is_stored):
            return False
        a, b = self._pair.a.matrices(self._job.a), self._pair.b.matrices(self._job.b)
        parts = [f"{role}_bias" for role in ("gate", "up") if role in a]
        return all(
            part in a and part in b and a[part].shape == b[part].shape and not self._judge(a[part], b[part]).is_same
            for part in parts
        )

    def _judge(self, a: Matrix, b: Matrix) -> Verdict:
        if same_bytes(a, b):
            return IDENTICAL
        return judge_merge(self._job, self._pair.place, a, b, classify(a, b, self._job.tolerance)[0])

    def _other_readers(self, basis: Basis) -> str | None:
        """The fault, if something beside the FFN reads the norm and did not follow. A doubt goes in the ledger."""
        readers = self._a.kind.readers or self._b.kind.readers
        if readers == "residual":
            return "its output is also the residual stream, where nothing can make up for that"
        has_more_readers = any(
            extra.kind in ("adapter", "clipping") or extra.projections for extra in self._pair.a.extras
        )
        if readers == "ffn" and not has_more_readers:
            return None
        if readers == "attention" and basis.shift is None and self._attention:
            verdicts = [self._judge_attention(basis, one, other) for one, other in self._attention]
            if any(verdict.relation == "changed" for verdict in verdicts):
                return "attention reads it too, and does not make up for that"
            if all(verdict.is_same for verdict in verdicts):
                return None
        self._job.ledger.skip("what else reads the rescaled norm before the FFN, which is not known", self._pair.place)
        return None

    def _judge_attention(self, basis: Basis, a: Matrix, b: Matrix) -> Verdict:
        """Its rows may have scales of their own, as AWQ moves some between the values and the output projection."""
        expected = basis.reader(a)
        try:
            verdict, found = classify(expected, b, self._job.tolerance)
            if verdict.relation == "changed" and _has_followed(basis, a, b):
                rescaled = scaled_rows(expected, own_factors(found.rows), "of its own")
                verdict, _ = classify(rescaled, b, self._job.tolerance)
        except UndecodableError:
            return Verdict("unrelated")
        return verdict

    @cached_property
    def _attention(self) -> list[tuple[Matrix, Matrix]]:
        ours, theirs = (dict(self._projections(side)) for side in (0, 1))
        both = [(ours[name], theirs[name]) for name in ours if name in theirs]
        is_readable = not any(matrix.weight.fault or matrix.weight.unexplained for pair in both for matrix in pair)
        is_complete = is_readable and ours.keys() == theirs.keys()
        return both if is_complete and all(one.shape == other.shape for one, other in both) else []

    def _projections(self, side: int) -> Iterator[tuple[str, Matrix]]:
        ffn, checkpoint = (self._pair.a, self._pair.b)[side], (self._job.a, self._job.b)[side]
        layer = f"{ffn.stack}.{ffn.layer}"
        for weight in self._job.neighbours[side].under(layer):
            if _READS_THE_LAYER.search(weight.name) and weight.shape[1:] == (ffn.hidden_size,):
                yield weight.name.removeprefix(layer), open_weight(checkpoint, weight)


def _with_a_guess(norm: Norm, other: Norm, of_other: Checkpoint) -> Norm:
    """Where the code of one side is not known, the other side tells whether it adds 1."""
    if norm.kind.adds_one is not None:
        return norm
    adds_one = other.kind.adds_one
    if of_other.format == "gguf":
        adds_one = round(float(np.nan_to_num(np.median(other.gain - norm.gain)))) == 1
    return replace(norm, kind=replace(norm.kind, adds_one=adds_one))


def _in_basis_of_a(output: Floats, basis: Basis) -> Floats:
    """What A's norm gives where B's gives this."""
    if basis.gains is None:
        return output
    ours, theirs = basis.gains
    normalised = ratio(output, theirs) * (theirs != 0)
    of_a: Floats = ours * (normalised if basis.rotation is None else basis.rotation @ normalised)
    return of_a


def _may_follow(basis: Basis, a: Matrix, b: Matrix) -> bool:
    """False if B's matrix is plainly A's as it was. One that is neither may have had its rows reordered."""
    if a.shape != b.shape:
        return True
    try:
        return not same_bytes(a, b) and (agreement(a, b) < _ALIKE / 2 or _has_followed(basis, a, b))
    except UndecodableError:
        return True


def _has_followed(basis: Basis, a: Matrix, b: Matrix) -> bool:
    slab = next(a.slabs())
    expected = basis.reader(a)
    before, after = agreement(a, b), agreement(expected, b)
    if abs(after - before) > (1 - max(before, after)) / 100 + 1e-6:
        return after > before
    # A factor that is the same for all inputs turns no row.
    found = b.values(slab)
    return relative_error(found, expected.values(slab)) < relative_error(found, a.values(slab))
