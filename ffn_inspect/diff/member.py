"""Compare the values of one FFN or one expert, and its output on shared probes, in one pass over each matrix.

Only where that finds a difference are they read again, to see if an order or a scale of the channels explains it.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import Matrix, open_weight
from ffn_inspect.compute.extras import Extras, load_extras
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.basis import Basis
from ffn_inspect.diff.channel_scales import fit_scales, not_undone, obstacle, own_factors, with_scales
from ffn_inspect.diff.channels import Alignment, Channels, Mask, ties_channels
from ffn_inspect.diff.classify_change import classify, left_behind
from ffn_inspect.diff.distance import Distance, relative_error
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.mapped import Mapped, products, scaled_columns, scaled_rows
from ffn_inspect.diff.pairing import Counterparts
from ffn_inspect.diff.quantization import scaled_lines
from ffn_inspect.diff.rearranged import FAR, find_rearrangement
from ffn_inspect.diff.results import Verdict
from ffn_inspect.diff.rotation import rotated_alone
from ffn_inspect.diff.rounding import is_requantized
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import hidden
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.wording import ranges

PROBES = 16
_SMALLEST_SHARD = 1 / 40  # of the channels; the catalogue cuts them into at most 32
ROLES = ("gate", "up", "down")

_WITH_CHANNELS = (*ROLES, "gate_bias", "up_bias")

Parts = Mapping[str, Matrix]


class Function(Struct, frozen=True):
    """All that one side does around the products of its matrices."""

    form: Form
    extras: Extras


def function_of(checkpoint: Checkpoint, ffn: LayerFfn) -> Function | None:
    """`None` if the FFN cannot be recomputed. Its weights can still be compared."""
    has_misfit_bias = any(p.bias and p.bias.shape[-1:] != (p.stored_outputs,) for p in ffn.projections.values())
    if ffn.form.name == "unknown" or has_misfit_bias or ffn.extra("convolution"):
        return None
    try:
        return Function(ffn.form, load_extras(ffn.extras, lambda w: open_weight(checkpoint, w).stored.whole()))
    except InspectError:
        return None


@lru_cache(4)
def probes(hidden_size: int) -> Floats:
    """Of unit variance, as a norm before the FFN leaves them."""
    return np.random.default_rng(0).standard_normal((PROBES, hidden_size), np.float32)


class MemberComparison:
    """Of two FFNs or experts. `functions` is empty unless both can be recomputed."""

    def __init__(
        self, job: Job, pair: Counterparts, a: Parts, b: Parts, basis: Basis, functions: Sequence[Function]
    ) -> None:
        self._job, self._pair, self._basis, self._functions = job, pair, basis, functions
        self._a, self._b = a, b
        self._in_basis = {part: _in_basis(part, a, basis) for part in a}
        self._expected = {part: self._in_basis[part] for part in a if part in b}  # what B should hold
        self._verdicts: dict[str, Verdict] = {}
        self._distances: dict[str, Distance] = {}
        self._misaligned: dict[str, Verdict] = {}  # for parts that no known mistake of conversion explains

    def run(self) -> tuple[dict[str, Verdict], float | None]:
        """A verdict on each part, and the error of the output if it can be computed."""
        error = None
        if self._functions and ("gate" in self._a) == ("gate" in self._b):
            expected, found = self._outputs()
            error = 0.0 if np.array_equal(found, expected) else relative_error(found, expected)
        for part in self._expected:
            if part not in self._verdicts:
                self._classify(part)
        if not self._is_same(*self._verdicts) and ("gate" in self._a) == ("gate" in self._b):
            self._explain_by_channels()
        verdicts = {part: self._explained(part, verdict) for part, verdict in self._verdicts.items()}
        return verdicts | self._beside_a_broken_partner(verdicts), error

    def _is_same(self, *parts: str) -> bool:
        return all(self._verdicts[part].is_same for part in parts if part in self._verdicts)

    def _outputs(self) -> list[Floats]:
        x = self._basis.inputs(probes(self._a["up"].shape[1]))
        gates = self._project("gate", x) if "gate" in self._a else [None, None]
        ups = self._project("up", x)
        sides: Iterable[tuple[Function, Any, Any]] = zip(self._functions, gates, ups, strict=True)
        h: list[Any] = [hidden(function.form, gate, up, function.extras.learned) for function, gate, up in sides]
        return self._project("down", h)

    def _project(self, role: str, inputs: Sequence[Floats]) -> list[Floats]:
        """Both sides' projections of their inputs. The matrices are judged on the way."""
        arriving = tuple(f.extras.before(role, x) for f, x in zip(self._functions, inputs, strict=True))
        sides: tuple[Parts, Parts] = {**self._a, **self._expected}, self._b
        self._classify(role, arriving)
        if role in self._distances:
            unbiased = self._distances[role].products
        else:
            unbiased = tuple(products(parts[role], x) for parts, x in zip(sides, arriving, strict=True))
        outputs = []
        for function, parts, y in zip(self._functions, sides, unbiased, strict=True):
            if f"{role}_bias" in parts:
                y = y + parts[f"{role}_bias"].values().flatten()
            outputs.append(function.extras.after(role, y))
        return outputs

    def _classify(self, part: str, inputs: tuple[Floats, ...] = ()) -> None:
        if self._expected[part].shape == self._b[part].shape:
            self._verdicts[part], self._distances[part] = self._judge(part, self._expected[part], inputs)
        else:
            self._verdicts[part] = Verdict("reshaped")

    def _judge(self, part: str, expected: Matrix, inputs: tuple[Floats, ...] = ()) -> tuple[Verdict, Distance]:
        judged = classify(expected, self._b[part], self._job.tolerance, inputs)
        expected.stored.release()
        self._b[part].stored.release()
        return judged

    def _adopt(self, part: str, expected: Matrix, judged: tuple[Verdict, Distance]) -> None:
        """A bias of zeros is the same under any order and scale."""
        self._expected[part], self._distances[part] = expected, judged[1]
        if self._verdicts[part].relation != "identical" or not judged[0].is_same:
            self._verdicts[part] = judged[0]

    def _explain_by_channels(self) -> None:
        if any(extra.kind == "convolution" and not extra.weights for extra in self._pair.a.extras):
            return  # the projections are wide or grouped convolutions, so down's columns are not the channels
        roles = [role for role in ROLES if role in self._expected]
        if not any(self._has_strange_channels(role) for role in roles):
            self._try_scales()
            return
        channels = Channels(self._expected, self._b, (self._pair.a, self._pair.b))
        alignment = channels.alignment(roles)
        if alignment is None:
            self._name_misalignment({role: channels.alignment([role]) for role in roles})
            return
        if _moves_channels(alignment):
            self._align(alignment)
        self._try_scales()
        if _moves_channels(alignment) and (not alignment.is_harmless or ties_channels(self._pair.b, alignment)):
            for role in filter(self._is_same, roles):
                detail = self._verdicts[role].detail
                if alignment.is_harmless:
                    detail = f"{detail}, which matters to what lies between the projections"
                self._verdicts[role] = replace(self._verdicts[role], harmless=False, detail=detail)

    def _has_strange_channels(self, role: str) -> bool:
        if role not in self._distances:
            return True
        return not self._is_same(role) and self._strange_channels(role).sum() > 1

    def _strange_channels(self, part: str) -> Mask:
        """Those that have little of A's."""
        lines = self._distances[part].columns if part == "down" else self._distances[part].rows
        return (np.abs(lines.cosines) < FAR) & (lines.delta > 0)

    def _align(self, alignment: Alignment) -> None:
        for part in _WITH_CHANNELS:
            axis = 1 if part == "down" else 0
            if part not in self._expected or self._expected[part].shape[axis] != alignment.width:
                continue
            if self._b[part].shape[axis] != len(alignment.order):
                continue
            expected = alignment.applied(part, self._expected[part], self._b[part])
            verdict, found = self._judge(part, expected)
            if not verdict.is_same and self._is_same(part):
                verdict = Verdict("permuted", found.error, "it keeps A's order of channels, and the other parts do not")
            self._adopt(part, expected, (verdict, found))

    def _name_misalignment(self, alignments: Mapping[str, Alignment | None]) -> None:
        """Each matrix has A's channels, but not the same ones in the same places."""
        found = {role: alignment for role, alignment in alignments.items() if alignment}
        for role, alignment in found.items():
            others = [other for other in found if (found[other].order == alignment.order).mean() < 0.9]
            if not others or not _moves_channels(alignment):
                continue
            verdict, _ = self._judge(role, alignment.applied(role, self._expected[role], self._b[role]))
            if (verdict.error or 0) < FAR:
                what = {"pruned": "keeps other channels than", "padded": "is padded in other places than"}
                detail = what.get(alignment.relation, "has its channels in another order than")
                self._misaligned[role] = Verdict(
                    alignment.relation, verdict.error, f"it {detail} {' and '.join(others)}"
                )

    def _try_scales(self) -> None:
        """A scale explains a difference only if up has it and down undoes it, so both have to come nearer."""
        if self._is_same("up", "down", "up_bias") or not {"up", "down"} <= self._distances.keys():
            return
        if not (self._distances["up"].error and self._distances["down"].error):
            return
        scales = fit_scales(self._distances["up"], self._distances.get("gate"))
        moved = with_scales(self._expected, scales, self._pair.b)
        judged = {}
        for part in ("down", "up"):
            judged[part] = self._judge(part, moved[part])
            gain = 0.98 if is_requantized(self._a[part], self._b[part]) else 0.7
            if not judged[part][1].error < gain * self._distances[part].error:
                return
        rounding = judged["up"][1].error
        if "up_bias" in moved and "up_bias" in self._distances:
            # The scales are known only as well as up was rounded.
            moved["up_bias"] = replace(moved["up_bias"], slack=rounding)
            judged["up_bias"] = self._judge("up_bias", moved["up_bias"])
        for part, result in judged.items():
            self._adopt(part, moved[part], result)
        if fault := self._fault_of_scales(scales, rounding):
            for part in ("up", "down"):
                self._verdicts[part] = Verdict("rescaled", self._verdicts[part].error, fault)
        elif not self._pair.b.form.is_known:
            self._job.ledger.skip("whether the unknown form allows the scales between up and down", self._pair.place)

    def _not_undone(self, part: str) -> list[int]:
        return not_undone(self._expected[part], self._b[part], self._distances[part].columns)

    def _fault_of_scales(self, scales: Floats, rounding: float) -> str | None:
        channels = self._not_undone("down")
        if channels and self._job.tolerance is None:
            return f"down does not undo the scale that up has in channel {ranges(channels, most=3)}"
        if in_the_way := obstacle(self._pair.b, scales, rounding):
            return f"a scale was moved between up and down, but it does not pass through {in_the_way}"
        return None

    def _explained(self, part: str, verdict: Verdict) -> Verdict:
        if verdict.relation == "reshaped":
            return self._misaligned.get(part, verdict)
        a, b = self._a, self._b
        if a[part].shape != b[part].shape:
            return verdict
        if verdict.is_same and self._job.tolerance is None and is_requantized(a[part], b[part]):
            return self._hidden_by_rounding(part) or verdict
        if verdict.relation not in ("changed", "unrelated"):
            return verdict
        expected = self._in_basis[part]
        if isinstance(expected, Mapped) and (stale := left_behind(a[part], expected, b[part], self._job.tolerance)):
            return stale
        if rearranged := _rearranged(part, self._in_basis, b):
            return rearranged
        scaled = scaled_lines(self._distances[part])
        if scaled and verdict.detail == scaled.text and (cause := _lost_partner(part, scaled.axis)):
            return replace(verdict, detail=f"{scaled.text}, {cause}")
        return self._misaligned.get(part) or rotated_alone(part, expected, b[part], verdict, self._basis)

    def _beside_a_broken_partner(self, verdicts: Mapping[str, Verdict]) -> dict[str, Verdict]:
        """Under AWQ, a fault in up or down hides the scales between them. The other one is not to blame for that."""
        if not all(part in self._distances and not verdicts[part].is_same for part in ("up", "down")):
            return {}
        if self._a["up"].stored.update or self._b["up"].stored.update:  # DoRA scales rows too, and `merges` tells
            return {}
        errors = {part: self._error_under_own_scales(part) for part in ("up", "down")}
        for part, partner in (("up", "down"), ("down", "up")):
            if verdicts[part].relation == "changed" and errors[part] is not None and errors[partner] is None:
                detail = (
                    f"it only has a scale for each channel, and the fault of {partner} hides whether that is undone"
                )
                return {part: Verdict("rescaled", errors[part], detail)}
        return {}

    def _error_under_own_scales(self, part: str) -> float | None:
        """`None` unless a scale for each channel is all that sets the matrix apart."""
        found = self._distances[part]
        lines = found.columns if part == "down" else found.rows
        if lines.explained.sum() < lines.delta.sum() / 30:  # which spares a pass over every fine-tuned matrix
            return None
        scaled = scaled_columns if part == "down" else scaled_rows
        verdict, _ = self._judge(part, scaled(self._expected[part], own_factors(lines), "of its own"))
        return verdict.error if verdict.is_same else None

    def _hidden_by_rounding(self, part: str) -> Verdict | None:
        """GPTQ is allowed errors as large as those of a lost shard, or of one wrong value in a rescaled norm."""
        found = self._distances[part]
        if part in ("gate", "up") and self._basis.gains is not None and (inputs := self._not_undone(part)):
            detail = f"it does not undo the scale that the norm before it has in input {ranges(inputs, most=3)}"
            return Verdict("changed", found.error, detail)
        if part in ROLES and self._strange_channels(part).mean() > _SMALLEST_SHARD:
            return _rearranged(part, self._in_basis, self._b)
        return None


def _lost_partner(part: str, axis: str) -> str | None:
    """What should have undone the scales that a matrix has."""
    if axis == "columns" and part in ("gate", "up"):
        return "and the norm before it does not make up for that, as when norms are put back after AWQ or SmoothQuant"
    if (part, axis) in (("up", "rows"), ("down", "columns")):
        return f"and {'down' if part == 'up' else 'up'} does not make up for that"
    return None


def _rearranged(part: str, a: Parts, b: Parts) -> Verdict | None:
    role = part.removesuffix("_bias")
    suffix = part.removeprefix(role)
    halves = {half: a[half + suffix] for half in ("gate", "up") if half + suffix in a}
    is_half = role in halves and [matrix.shape for matrix in halves.values()] == [b[part].shape] * 2
    return find_rearrangement(role, halves if is_half else {role: a[part]}, b[part])


def _moves_channels(alignment: Alignment) -> bool:
    return not np.array_equal(alignment.order, np.arange(alignment.width))


def _in_basis(part: str, parts: Parts, basis: Basis) -> Matrix:
    if part.startswith("down"):
        return basis.writer(parts[part])
    if part.endswith("_bias"):
        return basis.bias(parts[part], of=parts[part.removesuffix("_bias")])
    return basis.reader(parts[part])
