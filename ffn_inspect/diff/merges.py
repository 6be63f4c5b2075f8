"""Whether a matrix holds an adapter's update and, if not, how the merge went wrong."""

import math

from msgspec.structs import replace

from ffn_inspect.checkpoint.adapter import LowRank
from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.mapped import Mapped
from ffn_inspect.diff.merge_fit import TWICE, Fit, Merge, differ_by_casts_alone, is_plain
from ffn_inspect.diff.results import Place, Verdict
from ffn_inspect.layouts import storage_of
from ffn_inspect.layouts.dtypes import limits

# By how much of the update a sound merge may be off. A quantizer's errors depend somewhat on the weights.
_MARGIN, _QUANTIZED_MARGIN = 0.02, 0.2
_STANDARD_ERRORS = 5
_NEAR = 0.1  # an estimate this close to a known mistake, as a share of itself, gets that mistake's name
_SPREAD_TO_NAME = 0.04  # with a larger standard error, no update cannot be told from a quarter of it
_LEAST_KEPT = 0.5
_QUANTIZED_ROW_NOISE = 0.02
_SLABS_TO_NAME, _REFINEMENTS = 4, 5
_FEWEST_LINES = 8  # with fewer, a scale for each row and column absorbs the update
_NOTHING = 0.0, False  # of `_suspects`
_HARDLY_THERE = "little or none of the update is there"


class _UntestedError(Exception):
    """The matrices agree, but might do so without the update."""


def judge_merge(job: Job, place: Place, a: Matrix, b: Matrix, verdict: Verdict) -> Verdict:
    """`verdict` is the one that takes an adapted matrix for any other. A doubt goes in the ledger."""
    try:
        return _judged(a, b, verdict, job.tolerance)
    except _UntestedError as why:
        job.ledger.skip(f"whether the adapter's update is there, as {why}", place)
        return verdict


def _judged(a: Matrix, b: Matrix, verdict: Verdict, tolerance: float | None) -> Verdict:
    is_offset = isinstance(a, Mapped) and a.relation == "close"
    if isinstance(a, Mapped):  # the verdict tells what was done to it
        a = Matrix(a.stored, a.rows)
    adapted, merged = (a, b) if a.stored.update else (b, a)
    update = adapted.stored.update
    if update is None or not verdict.error or not math.isfinite(verdict.error):
        return verdict
    if tolerance is not None and adapted is b:  # the user has said how much the adapter may change
        return verdict
    is_rescaled = verdict.relation == "rescaled"
    is_in_place = verdict.relation in ("close", "changed") or (is_rescaled and min(a.shape) >= _FEWEST_LINES)
    if not is_in_place or is_offset or a.shape != b.shape:
        if verdict.is_same:
            change = "offset" if is_offset else verdict.relation
            raise _UntestedError(f"the weights were {change}")
        return verdict
    is_exact = tolerance is None and not is_rescaled and differ_by_casts_alone(adapted, merged)
    merge = Merge(adapted, update, merged, is_exact=is_exact, is_rescaled=is_rescaled)
    fit = merge.fit(list(adapted.slabs()))
    if not math.isfinite(fit.distance):
        return verdict
    if not (is_exact or verdict.is_same) and _STANDARD_ERRORS * fit.spread > _LEAST_KEPT:
        return verdict  # what else differs may be all that the fit has found
    if fault := _fault(merge, fit, is_reversed=adapted is b):
        return Verdict("changed", verdict.error, fault)
    if not _agrees(merge, fit):
        return _unnamed(verdict)
    if not (is_exact or verdict.is_same):
        return verdict
    if _margin(merge, fit) > _LEAST_KEPT:
        raise _UntestedError("it is too small beside the rounding")
    if is_exact:
        return Verdict("close", verdict.error, "the update is merged" if fit.size else None)
    return replace(verdict, detail=verdict.detail or "the update is merged") if fit.size else verdict


def _margin(merge: Merge, fit: Fit) -> float:
    return (_MARGIN if merge.is_exact else _QUANTIZED_MARGIN) + _STANDARD_ERRORS * fit.spread


def _agrees(merge: Merge, fit: Fit) -> bool:
    """A merge loses between none and all of what rounding would take from the plain sum."""
    margin = _margin(merge, fit)
    return not fit.beyond and min(0, -fit.loss) - margin <= fit.excess <= max(0, -fit.loss) + margin


def _unnamed(verdict: Verdict) -> Verdict:
    detail = None if verdict.is_same else verdict.detail
    return Verdict("changed", verdict.error, detail or "not the base with the update, nor with a multiple of it")


def _fault(merge: Merge, fit: Fit, is_reversed: bool) -> str | None:
    """`is_reversed` if the adapter is B, so that what A lacks is what the adapter changes."""
    slabs = list(merge.adapted.slabs())
    # A few rows name the fault, unless the update has to be found beneath a quantizer's errors.
    slabs = slabs[:1] if merge.is_exact else slabs[:: max(1, len(slabs) // _SLABS_TO_NAME)]
    if not _agrees(merge, fit):
        return _named_fault(merge, slabs, is_reversed)
    if _lacks_magnitudes(merge, slabs[0]):
        return "DoRA's magnitudes were not applied"
    if fit.size and fit.kept + _STANDARD_ERRORS * fit.spread < _LEAST_KEPT:
        if is_reversed:
            return _what_it_changes(merge)
        if not merge.is_exact:
            return _HARDLY_THERE
        return f"the update was lost in rounding to {merge.dtype}: {max(0, fit.kept):.0%} of it is left"
    return None


def _lacks_magnitudes(merge: Merge, slab: slice) -> bool:
    if not merge.update.is_dora or merge.is_rescaled:
        return False
    change, share = merge.magnitudes_in(slab)
    # peft takes the norms in the model's dtype, so a smaller change may be no more than their rounding.
    noise = max(limits(merge.base_dtype).eps / 2, 1e-5) if merge.is_exact else _QUANTIZED_ROW_NOISE
    return change > noise and abs(share) < _LEAST_KEPT


def _named_fault(merge: Merge, slabs: list[slice], is_reversed: bool) -> str | None:
    estimate, best = _estimate(merge, slabs)
    margin = _margin(merge, best)
    if not (best.size and math.isfinite(estimate)):
        return None
    is_requantized = not (is_plain(merge.adapted) or is_plain(merge.merged) or merge.merged.stored.update)
    if is_requantized and not is_reversed and -margin < estimate < 1 - margin:
        how = "was not applied, or was lost" if estimate < margin else "was partly lost"
        left = f"{max(0, estimate):.0%} of it is left"
        return f"the update {how} in requantization to {storage_of(merge.merged.weight)}: {left}"
    if not merge.is_exact and best.spread > _SPREAD_TO_NAME:
        if estimate + 2 * best.spread < _LEAST_KEPT and estimate > -margin:
            return _what_it_changes(merge) if is_reversed else _HARDLY_THERE
        return f"the update was scaled by {estimate:z.1f} ± {2 * best.spread:.1f}"
    suspects = _suspects(merge, is_reversed)
    if merge.is_exact:
        near = margin + _NEAR * abs(estimate) + abs(best.loss)
        fits = {one: merge.fit(slabs, *one) for one in suspects if abs(one[0] - estimate) <= near}
        misfits = {one: fit.distance for one, fit in fits.items() if _agrees(merge, fit)}
    else:
        near = _NEAR * max(1, abs(estimate)) + abs(best.loss)
        misfits = {one: abs(one[0] - estimate) for one in suspects if abs(one[0] - estimate) <= near}
    if not merge.is_exact and _NOTHING in misfits:  # a tiny multiple cannot be told from none
        return suspects[_NOTHING]
    if misfits:
        return suspects[min(misfits, key=misfits.__getitem__)]
    if _agrees(merge, best) and abs(estimate - 1) > margin:
        return f"the update was scaled by {estimate:.2g}"
    return None


def _estimate(merge: Merge, slabs: list[slice]) -> tuple[float, Fit]:
    """The multiple of the update that is there. Rounding takes more of a smaller one, so it is found in steps."""
    estimate, fit = 1.0, merge.fit(slabs)
    for _ in range(_REFINEMENTS):
        step = fit.excess + (fit.loss if merge.is_exact and not merge.update.is_dora else 0)
        if abs(step) < _MARGIN / 10:
            break
        estimate += step
        fit = merge.fit(slabs, estimate)
    return estimate, fit


def _suspects(merge: Merge, is_reversed: bool) -> dict[tuple[float, bool], str]:
    """By the multiple of the update, and whether DoRA's magnitudes are applied."""
    suspects = {}
    term = merge.update.terms[0]
    if isinstance(term, LowRank) and term.scale.value:
        root, scale = math.sqrt(term.scale.rank), term.scale.value
        suspects[1 / scale, True] = f"the update was scaled by {1 / scale:.3g}, as when lora_alpha is ignored"
        if term.scale.is_rank_stabilized:
            suspects[1 / root, True] = f"the update was scaled by {1 / root:.3g}, as when use_rslora is ignored"
        else:
            suspects[root, True] = f"the update was scaled by {root:.3g}, as if the adapter were rsLoRA"
    suspects[TWICE, True] = "the update was applied twice, or scaled by 2"
    suspects.pop((1.0, True), None)
    if merge.update.is_dora:
        suspects[1.0, False] = "DoRA's magnitudes were not applied"
    if is_reversed:
        suspects[_NOTHING] = _what_it_changes(merge)
    elif merge.adapted.stored.expert is None:
        suspects[_NOTHING] = "the update was not applied"
    else:
        suspects[_NOTHING] = "the update was not applied: the merge missed the experts"
    return suspects


def _what_it_changes(merge: Merge) -> str:
    term = merge.update.terms[0]
    if isinstance(term, LowRank):
        return f"by the adapter's update of rank {term.scale.rank}"
    return "by the adapter's bias" if term.scale else "replaced by the adapter"
