"""Set one FFN, or each of a layer's experts, against the reference."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.probing.probes import probes_for
from ffn_inspect.compute.probing.rivals import Trial, Variant, difference
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.forms import Form
from ffn_inspect.verify.judging.outputs import ALL_ZERO, Observed, form_behind, judge_form, largest
from ffn_inspect.verify.loaded_case import Layer, Operands
from ffn_inspect.verify.results import UnconfirmedError, Verdict, worst
from ffn_inspect.wording import ranges

Run = Callable[[Tensor], tuple[str, Tensor]]
"""Gives the name of the reference's class and its output for some probes, or raises `UnconfirmedError`."""


def verify_block(layer: Layer, operands: Operands, run: Run, with_rivals: bool = True) -> Verdict:
    ffn, ruler = operands.ffn, layer.ruler(operands)
    x = probes_for(operands.matrices, ruler)
    trial, scales, form = operands.on(x), ruler.scales_of(x), layer.form(ffn)
    try:
        against, output = run(x)
        if not output.isfinite().all():
            raise UnconfirmedError("the reference's output is not finite; ffn-inspect check --weights looks for why")
    except UnconfirmedError as error:
        if not operands.can_compute(form):
            return Verdict(status="unconfirmed", reason=str(error))
        errors = _rounding_errors(operands, trial, form, scales)
        return Verdict(status="unconfirmed", reason=str(error), against="float64", errors=errors)
    observed = Observed(output, scales)
    if not operands.can_compute(form):
        fit = form_behind(observed, trial, ffn.form)
        if layer.case.claim:
            return Verdict(status="mismatch", against=against, fits=fit.spec if fit else None)
        if fit is None:
            return Verdict(status="unconfirmed", against=against, reason="the form is unknown, and no known form fits")
        layer.adopt(ffn, form := fit)
    rivals = operands.rivals(form) if with_rivals else {}
    # A claim that the probes cannot tell from another detected form has not been shown to be the right one.
    detected = ffn.form
    contested = difference(form, detected) if form != detected and operands.can_compute(detected) else None
    if contested and with_rivals:
        rivals[contested] = Variant(detected)
    verdict = replace(judge_form(observed, trial, form, rivals), against=against)
    if verdict.status == "verified" and any(r.name == contested and not r.refuted for r in verdict.rivals):
        return replace(verdict, status="unconfirmed", reason=f"it cannot be told from {detected.spec} here")
    is_unexplained = verdict.status == "mismatch" and not verdict.mistake
    if is_unexplained and largest(_rounding_errors(operands, trial, form, scales)) > largest(verdict.errors) / 4:
        return replace(verdict, status="unconfirmed", reason="float32 rounding is as large as the difference")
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
    notes = [f"left out for an output of zero: experts {ranges(dead)}"] * (0 < len(dead) < len(verdicts))
    notes += [f"this concerns only experts {ranges(telling)}"] * (len(telling) < len(live))
    return replace(
        live[telling[0]],
        errors={scale: max(verdict.errors.get(scale, 0.0) for verdict in live.values()) for scale in scales},
        experts=tuple(sorted(live)),
        notes=tuple(notes),
    )


def described(verdict: Verdict, layer: Layer, ffn: LayerFfn) -> Verdict:
    """With what was tested, and where."""
    form = layer.form(ffn)
    origin = "claimed" if layer.case.claim else "detected" if form == ffn.form else "identified"
    notes = [f"not covered: {extra.text}" for extra in ffn.extras if extra.kind == "after_down"]
    fields: dict[str, Any] = {"form": form.spec, "formula": form.formula, "origin": origin}
    verdict = replace(verdict, expert_count=ffn.experts, notes=(*verdict.notes, *notes), **fields)
    return located(verdict, layer, ffn.role)


def located(verdict: Verdict, layer: Layer, part: Any) -> Verdict:
    case = layer.case
    return replace(verdict, name=case.name, stack=case.ffn.stack, layer=case.ffn.layer, part=part)


def unconfirmed(error: UnconfirmedError) -> Verdict:
    return Verdict(status="unconfirmed", reason=str(error))


def of_unexplained(layer: Layer) -> Verdict:
    """Both sides would leave the same thing out, so their agreement would prove nothing."""
    first, *others = layer.case.unexplained
    reason = first.text
    if others:
        reason += f" (and {len(others):,} more)"
    return located(Verdict(status="unconfirmed", reason=reason), layer, layer.case.ffn.role)
