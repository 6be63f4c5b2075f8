"""From two outputs to a verdict. Agreement counts only if wrong answers would have disagreed."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.probing.identify import identify
from ffn_inspect.compute.probing.mistakes import Mistake
from ffn_inspect.compute.probing.probes import errors_by_scale
from ffn_inspect.compute.probing.rivals import Trial, Variant, difference
from ffn_inspect.forms import Form
from ffn_inspect.verify.results import TOLERANCES, Rival, Verdict

CHANNELS = 256  # of the output, on which rivals are tried
MOST_EXCUSED = 3e-3  # so that absurd weights cannot make any output pass
ALL_ZERO = "the output is zero, which any formula would give"

Outputs = Mapping[Mistake, Callable[[], Tensor]]
"""What each mistake would give."""


class Observed(Struct, frozen=True):
    """What the other side returned."""

    output: Tensor
    scales: list[float]  # of each token
    tolerance: float = TOLERANCES["float32"]
    unavoidable: Sequence[float] = ()  # for each token, an error that a right answer may have

    def errors(self, candidate: Tensor) -> dict[float, float]:
        """A candidate may have only the first channels. Where the tolerance is too tight, errors count for less."""
        errors = errors_by_scale(self.output[:, : candidate.shape[1]], candidate, self.scales)
        slack = dict.fromkeys(errors, 1.0)
        for scale, error in zip(self.scales, self.unavoidable, strict=False):
            slack[scale] = max(slack.get(scale, 1.0), min(error, MOST_EXCUSED) / self.tolerance)
        return {scale: error / slack[scale] for scale, error in errors.items()}

    def distance(self, candidate: Tensor) -> float:
        return max(self.errors(candidate).values(), default=0.0)


def judge(observed: Observed, ours: Tensor, rivals: Outputs) -> Verdict:
    errors = observed.errors(ours)
    verdict = Verdict(status="verified", errors=errors, tolerance=observed.tolerance)
    if not ours.isfinite().all():
        return replace(verdict, status="unconfirmed", reason="the recomputed output is not finite", errors={})
    if not errors:
        return verdict.unconfirmed(ALL_ZERO)
    distances = {mistake: observed.distance(output()) for mistake, output in rivals.items()}
    return weigh_rivals(verdict, max(errors.values()), distances)


def weigh_rivals(verdict: Verdict, error: float, distances: Mapping[Mistake, float]) -> Verdict:
    rivals = tuple(Rival(mistake.text, off, off > verdict.tolerance, mistake) for mistake, off in distances.items())
    verdict = replace(verdict, rivals=rivals)
    if error > verdict.tolerance:
        closest = min(rivals, key=lambda rival: rival.error, default=None)
        if closest and not closest.refuted and closest.error < error / 2:
            return replace(verdict, status="mismatch", cause=closest.mistake)
        return replace(verdict, status="mismatch")
    if 4 * sum(rival.refuted for rival in rivals) < len(rivals):
        return verdict.unconfirmed("most wrong formulas give the same output here")
    return verdict


def judge_form(observed: Observed, trial: Trial, form: Form, rivals: Mapping[Mistake, Variant]) -> Verdict:
    outputs = {mistake: partial(trial.output, variant, CHANNELS) for mistake, variant in rivals.items()}
    verdict = judge(observed, trial.output(Variant(form)), outputs)
    if verdict.status != "mismatch":
        return verdict
    # A fault may lie in channels that the rivals were not tried on.
    rival = rivals[verdict.cause] if verdict.cause else None
    if rival and observed.distance(trial.output(rival)) <= observed.tolerance:
        return replace(verdict, fits=None if rival.slip else rival.form.spec)
    return explained_by(form_behind(observed, trial, form), verdict, form)


def explained_by(fit: Form | None, verdict: Verdict, form: Form) -> Verdict:
    """A mismatch with `form`, given the form that the other side was found to compute."""
    if fit is None or fit == form:
        return replace(verdict, cause=None)
    return replace(verdict, cause=difference(form, fit), fits=fit.spec)


def form_behind(observed: Observed, trial: Trial, hint: Form) -> Form | None:
    fit = search(observed, lambda form: trial.output(Variant(form), CHANNELS), trial.gate is not None, hint)
    return fit if fit and observed.distance(trial.output(Variant(fit))) <= observed.tolerance else None


def search(observed: Observed, output_of: Callable[[Form], Tensor], gated: bool, hint: Form) -> Form | None:
    if not observed.output.isfinite().all() or not observed.output.any():
        return None
    hints = [hint] if hint.activation == "situ" or hint.limit else []

    def distance(form: Form) -> float:
        """Smooth in the constants, as the largest error is not."""
        return math.hypot(*observed.errors(output_of(form)).values())

    fit = identify(distance, gated=gated, tolerance=observed.tolerance, hints=hints)
    return fit.form if fit else None


def largest(errors: Mapping[float, float]) -> float:
    return max(errors.values(), default=math.inf)
