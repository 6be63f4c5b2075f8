"""Judge an engine's outputs, and name the mistake that explains them."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.mixture import choose
from ffn_inspect.compute.probing.mixture_probes import decisive, summing_errors, weight_errors
from ffn_inspect.compute.probing.probes import TOKENS
from ffn_inspect.compute.probing.rivals import difference
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.verify.engines.answers import Answers
from ffn_inspect.verify.judging.ffn import described, located, unconfirmed
from ffn_inspect.verify.judging.outputs import Observed, judge, judge_form, largest, search
from ffn_inspect.verify.judging.router import ROUNDING, WRONG_EXPERTS, judge_router, spread
from ffn_inspect.verify.loaded_case import Layer
from ffn_inspect.verify.recompute import Branches, Mistaken, fields_of, recompute
from ffn_inspect.verify.results import TOLERANCES, Part, UnconfirmedError, Verdict
from ffn_inspect.wording import counted

_SAFE_IN_FLOAT16 = 30_000.0  # its largest number is 65,504, and a sum may pass through larger ones than its result
_PARTS: dict[str, Part] = {"routed": "routed_sum", "shared": "shared_experts", "output": "sum"}


def judge_engine(layer: Layer, answers: Answers) -> list[Verdict]:
    verdicts = []
    try:
        layer.refuse_test_vectors()
        if "router_experts" in answers.fields:
            router = located(_router(layer, answers), layer, "router")
            verdicts.append(_unless_inputs_are_in_doubt(router, answers, "router_input"))
        if answers.has_outputs:
            found = _mixture(layer, answers) if layer.case.is_routed else [_dense(layer, answers)]
            verdicts += [_unless_inputs_are_in_doubt(verdict, answers, "input") for verdict in found]
    except UnconfirmedError as error:
        verdicts.append(located(unconfirmed(error), layer, "sum" if layer.case.is_routed else layer.case.ffn.role))
    return [replace(verdict, against=answers.precision) for verdict in verdicts]


def _unless_inputs_are_in_doubt(verdict: Verdict, answers: Answers, field: str) -> Verdict:
    """Only a fit, to the right formula or to a mistake, shows that the engine was given the inputs that we assumed."""
    if field in answers.fields or not (_unexplained(verdict) or verdict.mistake == WRONG_EXPERTS):
        return verdict
    reason = (
        f"it does not fit the inputs that --export writes ({verdict.reason}); to be sure, add {verdict.name}.{field}"
    )
    return replace(verdict, status="unconfirmed", reason=reason, mistake=None)


def _router(layer: Layer, answers: Answers) -> Verdict:
    mixture, count = layer.routable(), len(layer.expert_numbers)
    tokens = answers.tokens(layer, "router_")
    choice = answers.choice(tokens, count)
    verdict = judge_router(mixture, layer.parts, tokens, spread(choice, count), answers.precision)
    return replace(verdict, form=mixture.routing.text, expert_count=count)


def _dense(layer: Layer, answers: Answers) -> Verdict:
    operands, tokens = layer.block(layer.case.ffn), answers.tokens(layer)
    output = answers.outputs(tokens)["output"]
    expected, peaks = recompute(layer, tokens)
    kept, notes = _within_range(answers, peaks)
    x, form = tokens.x[kept], layer.form(operands.ffn)
    observed = Observed(output[kept], layer.ruler(operands).scales_of(x), TOLERANCES[answers.precision])
    verdict = judge_form(observed, operands.on(x), form, operands.rivals(form))
    if _unexplained(verdict):
        verdict = _with_reason(verdict, observed, expected["output"][kept])
    return described(replace(verdict, notes=notes), layer, operands.ffn)


def _mixture(layer: Layer, answers: Answers) -> list[Verdict]:
    mixture, tokens, tolerance = layer.whole(), answers.tokens(layer), TOLERANCES[answers.precision]
    outputs = answers.outputs(tokens)
    expected, peaks = recompute(layer, tokens)
    kept, notes = _within_range(answers, peaks)
    clear = decisive(mixture, layer.parts, tokens.x, ROUNDING[answers.precision])
    clear &= weight_errors(mixture, layer.parts, tokens, getattr(torch, answers.precision)) <= tolerance / 2
    if ties := int((kept & ~clear).sum()):
        notes += (f"left out: {counted(ties, 'token')} whose routing hangs on rounding",)
    if not (kept := kept & clear).any():
        raise UnconfirmedError(f"in {answers.precision}, the routing of every token hangs on rounding")
    tokens, experts = tokens.only(kept), choose(mixture, layer.parts, *tokens.only(kept)).by_expert().experts
    outputs = {field: values[kept] for field, values in outputs.items()}
    expected = {field: expected.get(field, expected["output"])[kept] for field in outputs}
    scales = torch.tensor(layer.mixture_ruler.scales_of(tokens.x), dtype=torch.float64, device=layer.device)
    # Mistakes are tried on the tokens that share their experts with the worst one, which bounds time and memory.
    misses = sum((outputs[f] - expected[f]).norm(dim=-1) / expected[f].norm(dim=-1) for f in outputs)
    alike = torch.where((experts == experts[torch.as_tensor(misses).nan_to_num(torch.inf).argmax()]).all(-1))[0]
    alike = alike[:: ceil_div(len(alike), TOKENS)]
    mistaken = Mistaken(layer, tokens.only(alike))

    def observed(field: str, rows: Tensor | slice) -> Observed:
        unavoidable = [] if field == "shared" else summing_errors(layer.parts, tokens.x[rows])
        return Observed(outputs[field][rows], scales[rows].tolist(), tolerance, unavoidable)

    verdicts = []
    for field in (field for field in _PARTS if field in outputs):
        of_all = observed(field, slice(None))
        verdict = judge(of_all, expected[field], {})
        if verdict.status != "unconfirmed":
            verdict = _studied(verdict, observed(field, alike), expected[field][alike], mistaken, field)
            verdict = _with_reason(verdict, of_all, expected[field]) if _unexplained(verdict) else verdict
        verdict = replace(verdict, experts=tuple(experts.unique().tolist()), expert_count=len(layer.expert_numbers))
        verdicts.append(
            located(replace(verdict, notes=notes), layer, _PARTS[field] if layer.case.ffn.shared else "routed_sum")
        )
    return verdicts


def _studied(verdict: Verdict, observed: Observed, expected: Tensor, mistaken: Mistaken, field: str) -> Verdict:
    """The verdict with its rivals and, if it is a mismatch, the first mistake that fits, cheapest first."""

    def output(branches: Callable[[], Branches]) -> Tensor:
        fields = fields_of(mistaken.mixture, mistaken.parts, branches())
        return fields.get(field, fields["output"])[:, : mistaken.channels]

    outputs = {name: partial(output, branches) for name, branches in mistaken.candidates(field).items()}
    study = judge(observed, expected, outputs)
    verdict = replace(verdict, rivals=study.rivals)
    if verdict.status == "verified":
        return replace(verdict, status=study.status, reason=study.reason) if study.status == "unconfirmed" else verdict
    if study.mistake:
        return replace(verdict, mistake=study.mistake)
    if observed.distance(expected[:, : mistaken.channels]) <= observed.tolerance:
        return verdict  # the fault lies in tokens or channels on which no mistake is tried
    for name, branches in mistaken.with_other_experts() if field != "shared" else ():
        if observed.distance(output(branches)) <= observed.tolerance:
            return replace(verdict, mistake=name)
    form = mistaken.form
    fit = search(observed, lambda other: output(partial(mistaken.with_form, other)), bool(form.gated), form)
    return replace(verdict, mistake=difference(form, fit), fits=fit.spec) if fit else verdict


def _within_range(answers: Answers, peaks: Tensor) -> tuple[Tensor, tuple[str, ...]]:
    """Which tokens a right engine can compute at its precision."""
    kept = ~(peaks > (_SAFE_IN_FLOAT16 if answers.precision == "float16" else torch.inf))
    if not kept.any():
        raise UnconfirmedError("every token would overflow in float16")
    return kept, (f"left out: {counted(int((~kept).sum()), 'token')} that may overflow in float16",) * (not kept.all())


def _unexplained(verdict: Verdict) -> bool:
    return verdict.status == "mismatch" and verdict.mistake is None


def _with_reason(verdict: Verdict, observed: Observed, expected: Tensor) -> Verdict:
    """What can still be said of a difference that no known mistake explains."""
    if not observed.output.isfinite().all():
        return replace(verdict, reason="the output is not finite")
    if not observed.output.any():
        return replace(verdict, reason="the output is zero")
    factor = float(((observed.output * expected).sum(-1) / expected.square().sum(-1)).nanmedian())
    if observed.distance(expected * factor) <= observed.tolerance < abs(factor - 1):
        return replace(verdict, mistake=f"wrong scale: {factor:.3g} times the right output")
    coarser = next((name for name, tolerance in TOLERANCES.items() if largest(verdict.errors) <= tolerance), None)
    advice = f"; if the engine rounds as {coarser} does, pass --precision {coarser}" if coarser else ""
    return replace(verdict, reason=f"no known mistake fits{advice}")
