"""Judge an engine's outputs, and name the mistake that explains them."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.mixture import choose
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.mixture_probes import decisive, summing_errors, weight_errors
from ffn_inspect.compute.probing.probes import TOKENS
from ffn_inspect.compute.probing.rivals import rivals_of
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.verify.engines.answers import Answers
from ffn_inspect.verify.engines.mistaken import Mistaken
from ffn_inspect.verify.judging.ffn import described
from ffn_inspect.verify.judging.outputs import Observed, explained_by, judge, judge_form, largest, search
from ffn_inspect.verify.judging.router import ROUNDING, judge_router, spread
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.recompute import Branches, fields_of, recompute
from ffn_inspect.verify.results import TOLERANCES, Part, UnconfirmedError, Verdict, unconfirmed
from ffn_inspect.wording import counted

_SAFE_IN_FLOAT16 = 30_000.0  # its largest number is 65,504, and a sum may pass through larger ones than its result
_PARTS: dict[str, Part] = {"routed": "routed_sum", "shared": "shared_experts", "output": "sum"}


def judge_engine(loaded: LoadedCase, answers: Answers) -> list[Verdict]:
    verdicts = []
    try:
        loaded.refuse_test_vectors()
        if "router_experts" in answers.fields:
            router = loaded.case.located(_router(loaded, answers), "router")
            verdicts.append(_unless_inputs_are_in_doubt(router, answers, "router_input"))
        if answers.has_outputs:
            found = _mixture(loaded, answers) if loaded.case.is_routed else [_dense(loaded, answers)]
            verdicts += [_unless_inputs_are_in_doubt(verdict, answers, "input") for verdict in found]
    except UnconfirmedError as error:
        verdicts.append(
            loaded.case.located(unconfirmed(error), "sum" if loaded.case.is_routed else loaded.case.ffn.role)
        )
    return [replace(verdict, against=answers.precision) for verdict in verdicts]


def _unless_inputs_are_in_doubt(verdict: Verdict, answers: Answers, field: str) -> Verdict:
    """Only a fit, to the right formula or to a mistake, shows that the engine was given the inputs that we assumed."""
    has_no_fit = verdict.is_unexplained_mismatch or verdict.cause == Mistake(Kind.OTHER_EXPERTS)
    if field in answers.fields or not has_no_fit:
        return verdict
    reason = f"it does not fit the inputs that --export writes ({verdict.reason})"
    return replace(verdict, cause=None).unconfirmed(f"{reason}; to be sure, add {verdict.name}.{field}")


def _router(loaded: LoadedCase, answers: Answers) -> Verdict:
    mixture, count = loaded.routable, len(loaded.expert_numbers)
    tokens = answers.tokens(loaded, "router_")
    choice = answers.choice(tokens, count)
    verdict = judge_router(mixture, loaded.parts, tokens, spread(choice, count), answers.precision)
    return replace(verdict, form=mixture.routing.text, expert_count=count)


def _dense(loaded: LoadedCase, answers: Answers) -> Verdict:
    operands, tokens = loaded.ffn(loaded.case.ffn), answers.tokens(loaded)
    output = answers.outputs(tokens)["output"]
    expected, peaks = recompute(loaded, tokens)
    kept, notes = _within_range(answers, peaks)
    x, form = tokens.x[kept], loaded.form(operands.ffn)
    observed = Observed(output[kept], loaded.ruler(operands).scales_of(x), TOLERANCES[answers.precision])
    verdict = judge_form(observed, operands.on(x), form, rivals_of(operands.ffn, form, of_engine=True))
    if verdict.is_unexplained_mismatch:
        verdict = _with_reason(verdict, observed, expected["output"][kept])
    return described(replace(verdict, notes=notes), loaded, operands.ffn)


def _mixture(loaded: LoadedCase, answers: Answers) -> list[Verdict]:
    mixture, tokens, tolerance = loaded.whole(), answers.tokens(loaded), TOLERANCES[answers.precision]
    outputs = answers.outputs(tokens)
    expected, peaks = recompute(loaded, tokens)
    kept, notes = _within_range(answers, peaks)
    clear = decisive(mixture, loaded.parts, tokens.x, ROUNDING[answers.precision])
    clear &= weight_errors(mixture, loaded.parts, tokens, getattr(torch, answers.precision)) <= tolerance / 2
    ties = int((kept & ~clear).sum())
    if ties:
        notes += (f"left out: {counted(ties, 'token')} whose routing hangs on rounding",)
    kept &= clear
    if not kept.any():
        raise UnconfirmedError(f"in {answers.precision}, the routing of every token hangs on rounding")
    tokens, experts = tokens.only(kept), choose(mixture, loaded.parts, *tokens.only(kept)).by_expert().experts
    outputs = {field: values[kept] for field, values in outputs.items()}
    expected = {field: expected.get(field, expected["output"])[kept] for field in outputs}
    scales = torch.tensor(loaded.mixture_ruler.scales_of(tokens.x), dtype=torch.float64, device=loaded.device)
    # Mistakes are tried on the tokens that share their experts with the worst one, which bounds time and memory.
    misses = sum((outputs[f] - expected[f]).norm(dim=-1) / expected[f].norm(dim=-1) for f in outputs)
    alike = torch.where((experts == experts[torch.as_tensor(misses).nan_to_num(torch.inf).argmax()]).all(-1))[0]
    alike = alike[:: ceil_div(len(alike), TOKENS)]
    mistaken = Mistaken(loaded, tokens.only(alike))

    def observed(field: str, rows: Tensor | slice) -> Observed:
        unavoidable = [] if field == "shared" else summing_errors(loaded.parts, tokens.x[rows])
        return Observed(outputs[field][rows], scales[rows].tolist(), tolerance, unavoidable)

    verdicts = []
    for field in (field for field in _PARTS if field in outputs):
        of_all = observed(field, slice(None))
        verdict = judge(of_all, expected[field], {})
        if verdict.status != "unconfirmed":
            verdict = _studied(verdict, observed(field, alike), expected[field][alike], mistaken, field)
            verdict = _with_reason(verdict, of_all, expected[field]) if verdict.is_unexplained_mismatch else verdict
        verdict = replace(verdict, experts=tuple(experts.unique().tolist()), expert_count=len(loaded.expert_numbers))
        part = _PARTS[field] if loaded.case.ffn.shared else "routed_sum"
        verdicts.append(loaded.case.located(replace(verdict, notes=notes), part))
    return verdicts


def _studied(verdict: Verdict, observed: Observed, expected: Tensor, mistaken: Mistaken, field: str) -> Verdict:
    """The verdict with its rivals and, if it is a mismatch, the first mistake that fits, cheapest first."""

    def output(branches: Callable[[], Branches]) -> Tensor:
        fields = fields_of(mistaken.mixture, mistaken.parts, branches())
        return fields.get(field, fields["output"])[:, : mistaken.channels]

    outputs = {mistake: partial(output, branches) for mistake, branches in mistaken.candidates(field).items()}
    study = judge(observed, expected, outputs)
    verdict = replace(verdict, rivals=study.rivals)
    if verdict.status == "verified":
        return verdict.unconfirmed(study.reason) if study.status == "unconfirmed" else verdict
    if study.cause:
        return replace(verdict, cause=study.cause)
    if observed.distance(expected[:, : mistaken.channels]) <= observed.tolerance:
        return verdict  # the fault lies in tokens or channels on which no mistake is tried
    for mistake, branches in mistaken.with_other_experts() if field != "shared" else ():
        if observed.distance(output(branches)) <= observed.tolerance:
            return replace(verdict, cause=mistake)
    form = mistaken.form
    fit = search(observed, lambda other: output(partial(mistaken.with_form, other)), bool(form.gated), form)
    return explained_by(fit, verdict, form)


def _within_range(answers: Answers, peaks: Tensor) -> tuple[Tensor, tuple[str, ...]]:
    """Which tokens a right engine can compute at its precision."""
    kept = ~(peaks > (_SAFE_IN_FLOAT16 if answers.precision == "float16" else torch.inf))
    if not kept.any():
        raise UnconfirmedError("every token would overflow in float16")
    if kept.all():
        return kept, ()
    return kept, (f"left out: {counted(int((~kept).sum()), 'token')} that may overflow in float16",)


def _with_reason(verdict: Verdict, observed: Observed, expected: Tensor) -> Verdict:
    """What can still be said of a difference that no known mistake explains."""
    if not observed.output.isfinite().all():
        return replace(verdict, reason="the output is not finite")
    if not observed.output.any():
        return replace(verdict, reason="the output is zero")
    factor = float(((observed.output * expected).sum(-1) / expected.square().sum(-1)).nanmedian())
    if observed.distance(expected * factor) <= observed.tolerance < abs(factor - 1):
        return replace(verdict, cause=Mistake(Kind.SCALE, f"{factor:.3g}"))
    coarser = next((name for name, tolerance in TOLERANCES.items() if largest(verdict.errors) <= tolerance), None)
    advice = f"; if the engine rounds as {coarser} does, pass --precision {coarser}" if coarser else ""
    return replace(verdict, reason=f"no known mistake fits{advice}")
