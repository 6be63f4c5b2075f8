"""Set one FFN, or each of a layer's experts, against the reference."""

from collections.abc import Callable

from msgspec.structs import replace

from ffn_inspect.compute.probing.probes import probes_for
from ffn_inspect.compute.probing.rivals import Trial, Variant, difference, rivals_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.forms import Form
from ffn_inspect.verify.judging.outputs import ALL_ZERO, Observed, form_behind, judge_form, largest
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import Runnable
from ffn_inspect.verify.results import UnconfirmedError, Verdict, unconfirmed, worst
from ffn_inspect.verify.rounded import probes_far_from_ties
from ffn_inspect.wording import ranges

NO_FORM_FITS = "the form is unknown, and no known form fits"
_ANY_FITS = "the form is unknown, and most formulas give the same output here"


def judge_ffn(
    loaded: LoadedCase, operands: Operands, build: Callable[[], Runnable], with_rivals: bool = True
) -> Verdict:
    """`build` gives the reference's version of it."""
    ffn, ruler = operands.ffn, loaded.ruler(operands)
    x, form = probes_for(operands.matrices, ruler), loaded.form(ffn)
    if operands.extras.roundings:
        computable = form if operands.can_compute(form) else None
        x = probes_far_from_ties(ffn, operands.matrices, operands.extras, ruler, computable)
    trial, scales = operands.on(x), ruler.scales_of(x)
    try:
        theirs = build()
        against, output = theirs.title, theirs(x)
        if not output.isfinite().all():
            raise UnconfirmedError("the reference's output is not finite; ffn-inspect check --weights looks for why")
    except UnconfirmedError as error:
        if not operands.can_compute(form):
            return unconfirmed(error)
        errors = _rounding_errors(operands, trial, form, scales)
        return replace(unconfirmed(error), against="float64", errors=errors)
    observed = Observed(output, scales, loaded.tolerance())
    if not operands.can_compute(form):
        fit = form_behind(observed, trial, ffn.form)
        if loaded.case.claim:
            return Verdict(status="mismatch", against=against, fits=fit.spec if fit else None)
        if fit is None:
            return Verdict(status="unconfirmed", against=against, reason=NO_FORM_FITS)
        verdict = replace(judge_form(observed, trial, fit, rivals_of(ffn, fit)), against=against)
        if verdict.status != "verified":  # so the fit is only the first of many
            return Verdict(status="unconfirmed", against=against, reason=_ANY_FITS)
        loaded.adopt(ffn, fit)
        return verdict
    rivals = rivals_of(ffn, form) if with_rivals else {}
    # A claim that the probes cannot tell from another detected form has not been shown to be the right one.
    detected = ffn.form
    contested = difference(form, detected) if form != detected and operands.can_compute(detected) else None
    if contested and with_rivals:
        rivals[contested] = Variant(detected)
    verdict = replace(judge_form(observed, trial, form, rivals), against=against)
    if verdict.status == "verified" and any(r.mistake == contested and not r.refuted for r in verdict.rivals):
        return verdict.unconfirmed(f"it cannot be told from {detected.spec} here")
    if verdict.is_unexplained_mismatch:
        rounding = largest(_rounding_errors(operands, trial, form, scales))
        if rounding > largest(verdict.errors) / 4:
            return verdict.unconfirmed("float32 rounding is as large as the difference")
    return verdict


def _rounding_errors(operands: Operands, trial: Trial, form: Form, scales: list[float]) -> dict[float, float]:
    exact = operands.on(trial.x.double()).output(Variant(form))
    return Observed(trial.output(Variant(form)), scales).errors(exact)


def of_all_experts(verdicts: dict[int, Verdict]) -> Verdict:
    """One verdict from each expert's. A dead expert, of which real models have some, is left out and named."""
    dead = [number for number, verdict in verdicts.items() if verdict.reason == ALL_ZERO]
    live = {number: verdict for number, verdict in verdicts.items() if number not in dead} or verdicts
    status = worst(verdict.status for verdict in live.values())
    telling = [number for number, verdict in live.items() if verdict.status == status]
    scales = sorted({scale for verdict in live.values() for scale in verdict.errors})
    notes = []
    if 0 < len(dead) < len(verdicts):
        notes.append(f"left out for an output of zero: experts {ranges(dead)}")
    if len(telling) < len(live):
        notes.append(f"this concerns only experts {ranges(telling)}")
    return replace(
        live[telling[0]],
        errors={scale: max(verdict.errors.get(scale, 0.0) for verdict in live.values()) for scale in scales},
        experts=tuple(sorted(live)),
        notes=tuple(notes),
    )


def described(verdict: Verdict, loaded: LoadedCase, ffn: LayerFfn) -> Verdict:
    """With what was tested, and where."""
    form = loaded.form(ffn)
    if loaded.case.claim:
        verdict = replace(verdict, origin="claimed")
    elif form != ffn.form:
        verdict = replace(verdict, origin="identified")
    notes = (*verdict.notes, *(f"not covered: {extra.text}" for extra in ffn.extras if extra.is_left_out))
    verdict = replace(verdict, tested=form, form=form.spec, formula=form.formula, expert_count=ffn.experts, notes=notes)
    return loaded.case.located(verdict, ffn.role)
