"""Which channel of A each channel of B holds, where they were reordered, padded or pruned."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.distance import unit_rows
from ffn_inspect.diff.mapped import Mapped, Order, mapped, products
from ffn_inspect.diff.results import Relation
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, activate
from ffn_inspect.layouts.dtypes import Floats

Mask = NDArray[np.bool_]

_SKETCH = 64  # random directions; unrelated channels then have a cosine below 0.7, however many there are
_SAME_CHANNEL = 0.9  # the cosine that 3-bit rounding still leaves
_BLOCK = 256  # channels of B that are matched at a time
_ZERO = 1e-6  # of a typical channel
_NONE = -1


class Alignment(Struct, frozen=True):
    order: Order  # for each channel of B, that of A, or -1
    width: int  # A's
    is_harmless: bool  # the channels that only one side has add nothing to the output

    @property
    def relation(self) -> Relation:
        if len(self.order) == self.width:
            return "permuted"
        return "padded" if len(self.order) > self.width else "pruned"

    @property
    def text(self) -> str:
        kept = self.order[self.order != _NONE]
        reordered = "" if (np.diff(kept) > 0).all() else ", and the channels are in another order"
        if self.relation == "permuted":
            return "its channels are in another order"
        if self.relation == "padded":
            effect = "add nothing to the output" if self.is_harmless else "are not zero"
            return f"the {len(self.order) - self.width:,} added channels {effect}{reordered}"
        effect = "; the others added nothing to the output" if self.is_harmless else ""
        return f"all matrices keep the same {len(kept):,} of {self.width:,} channels{reordered}{effect}"

    def applied(self, part: str, a: Matrix, b: Matrix) -> Mapped:
        """A's channels in B's places. An added one is B's own, as it has nothing to be compared with."""
        is_added = self.order == _NONE

        def columns(slab: slice) -> Floats:
            values = a.values(slab)[:, self.order]
            return np.where(is_added, b.values(slab), values) if is_added.any() else values

        def rows(slab: slice) -> Floats:
            values = _rows_at(a, np.maximum(self.order[slab], 0))
            return np.where(is_added[slab, None], b.values(slab), values) if is_added[slab].any() else values

        read = columns if part == "down" else rows
        return mapped(a, read, relation=self.relation, step=self.text, arithmetic="none", size=b.shape)


def _rows_at(matrix: Matrix, rows: Order) -> Floats:
    """Run by run, so that the matrix is held only in its stored form."""
    matrix.stored.raw()  # in one read, where each run would be a request to the Hub
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return np.concatenate([matrix.values(slice(int(run[0]), int(run[-1]) + 1)) for run in runs])


class _Side:
    """The channels of one FFN, each as a few numbers for each matrix."""

    def __init__(self, parts: Mapping[str, Matrix], ffn: LayerFfn) -> None:
        self._parts, self._ffn = parts, ffn
        self._sketches: dict[str, Floats] = {}

    def sketch(self, role: str) -> Floats:
        if role not in self._sketches:
            matrix = self._parts[role]
            length = matrix.shape[0 if role == "down" else 1]
            directions = np.random.default_rng(0).standard_normal((length, _SKETCH), np.float32)
            if role == "down":
                found = sum(matrix.values(slab).T @ directions[slab] for slab in matrix.slabs())
            else:
                found = products(matrix, directions.T).T
            self._sketches[role] = np.asarray(found)
        return self._sketches[role]

    def _is_zero(self, role: str) -> Mask:
        sizes = np.abs(self.sketch(role)).max(1)
        is_zero: Mask = sizes <= _ZERO * np.median(sizes[sizes > 0] if (sizes > 0).any() else sizes)
        bias = self._parts.get(f"{role}_bias")
        if role != "down" and bias and bias.shape[0] == len(sizes):
            is_zero &= bias.values()[:, 0] == 0
        return is_zero

    @cached_property
    def is_inert(self) -> Mask:
        """For each channel, whether it adds nothing to the output. Zero times NaN is not nothing."""
        return self._has_a_zero() & self._is_finite()

    def _is_finite(self) -> Mask:
        by_part = [self.sketch(role) for role in ("gate", "up", "down") if role in self._parts]
        biases = (self._parts[part].values() for part in ("gate_bias", "up_bias") if part in self._parts)
        by_part += [bias for bias in biases if len(bias) == len(by_part[0])]
        return np.asarray(np.isfinite(np.hstack(by_part)).all(axis=1))

    def _has_a_zero(self) -> Mask:
        form, inert = self._ffn.form, self._is_zero("down")
        if form.activation not in FIXED_ACTIVATIONS:
            return inert
        if form.gated and not form.up_offset:
            inert |= self._is_zero("up")
        if activate(form, np.zeros(1, np.float32)) == 0:  # type: ignore[arg-type]
            inert |= self._is_zero("gate" if "gate" in self._parts else "up")
        return inert


class Channels:
    def __init__(self, a: Mapping[str, Matrix], b: Mapping[str, Matrix], ffns: tuple[LayerFfn, LayerFfn]) -> None:
        self._a, self._b = _Side(a, ffns[0]), _Side(b, ffns[1])
        self._widths = a["up"].shape[0], b["up"].shape[0]

    def alignment(self, roles: list[str]) -> Alignment | None:
        """The one that all of these matrices share. `None` unless it accounts for most channels."""
        ours, theirs = (
            unit_rows(np.hstack([unit_rows(side.sketch(role)) for role in roles])) for side in (self._a, self._b)
        )
        # A channel of B that is not in A is no evidence against the others, so a few settle whether to go on.
        glance = theirs[:: max(1, len(theirs) // _BLOCK)]
        if (_cosines(ours, glance).max(1) > _SAME_CHANNEL).mean() < min(1, len(ours) / len(theirs)) / 4:
            return None
        order = _nearest(ours, theirs)
        if np.count_nonzero(order != _NONE) < min(*(np.count_nonzero(side.any(1)) for side in (ours, theirs))) / 2:
            return None
        return self._completed(order, is_of_all=len(roles) > 1)

    def _completed(self, order: Order, is_of_all: bool) -> Alignment:
        """Channels that found no partner are paired as they come, so that their values are judged too."""
        left_a, left_b = np.setdiff1d(np.arange(self._widths[0]), order), np.flatnonzero(order == _NONE)
        if len(left_a) != len(left_b) and is_of_all:
            left_a = left_a[np.argsort(self._a.is_inert[left_a], kind="stable")]
            left_b = left_b[np.argsort(self._b.is_inert[left_b], kind="stable")]
        paired = min(len(left_a), len(left_b))
        order[left_b[:paired]] = left_a[:paired]
        is_harmless = is_of_all and (
            len(left_a) == len(left_b)
            or bool(self._a.is_inert[left_a[paired:]].all() and self._b.is_inert[left_b[paired:]].all())
        )
        return Alignment(order, self._widths[0], is_harmless)


def _cosines(ours: Floats, theirs: Floats) -> Floats:
    """The mean over the matrices. A scale that was moved between up and down may be negative."""
    starts = range(0, ours.shape[1], _SKETCH)
    return np.asarray(sum(np.abs(theirs[:, at : at + _SKETCH] @ ours[:, at : at + _SKETCH].T) for at in starts))


def _nearest(ours: Floats, theirs: Floats) -> Order:
    """No channel of A is given twice."""
    order, best = np.empty(len(theirs), np.intp), np.empty(len(theirs))
    for start in range(0, len(theirs), _BLOCK):
        cosines = _cosines(ours, theirs[start : start + _BLOCK])
        order[start : start + _BLOCK], best[start : start + _BLOCK] = cosines.argmax(1), cosines.max(1)
    surest_first = np.argsort(-best, kind="stable")
    _, firsts = np.unique(order[surest_first], return_index=True)
    is_match = np.zeros(len(theirs), bool)
    is_match[surest_first[firsts]] = True
    return np.where(is_match & (best > _SAME_CHANNEL), order, _NONE)


def ties_channels(ffn: LayerFfn, alignment: Alignment) -> bool:
    """Whether something between the projections has a value for each channel, or looks at all of them.

    A rounding's size is the same in any order of the channels.
    """
    is_only_reordered = alignment.relation == "permuted" and _NONE not in alignment.order
    inner = (extra for extra in ffn.extras if not extra.is_of_storage and extra.kind not in ("after_down", "latent"))
    return any(
        extra.kind in ("norm", "sparsity")
        or (extra.kind == "rounding" and not is_only_reordered)
        or "step" in extra.values
        or any(weight.elements > 1 for weight in extra.weights.values())
        for extra in inner
    )
