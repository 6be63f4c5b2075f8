"""Verify one case: an FFN, or each part of a mixture and then their sum."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.mixture import choose, combined, experts_to_run, routed_output, shared_output
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.mixture_probes import Tokens, decisive, routing_errors
from ffn_inspect.compute.probing.rivals import Variant
from ffn_inspect.compute.probing.routing_mistakes import SCALED_TWICE, UNSCALED
from ffn_inspect.compute.routing import Choice
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.verify.judging.experts import agreements
from ffn_inspect.verify.judging.ffn import described, judge_ffn, of_all_experts
from ffn_inspect.verify.judging.outputs import Observed, judge
from ffn_inspect.verify.judging.router import ALL_TIED, ROUNDING, judge_router, spread
from ffn_inspect.verify.judging.whole_mixture import WholeCase
from ffn_inspect.verify.loaded_case import Batch, LoadedCase, Operands
from ffn_inspect.verify.recompute import recompute
from ffn_inspect.verify.references import Answer, MixtureReference, Reference, Runnable
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.results import Part, UnconfirmedError, Verdict, unconfirmed

_EXPERTS_WITHOUT_A_ROUTER = 2
_OF_THE_SCALE = Mistake(Kind.MIXTURE, SCALED_TWICE), Mistake(Kind.MIXTURE, UNSCALED)


def verify_case(loaded: LoadedCase, reference: Reference, all_experts: bool) -> list[Verdict]:
    case = loaded.case
    if case.unexplained:  # both sides would leave the same thing out, so their agreement would prove nothing
        first, *others = case.unexplained
        reason = f"{first.text} (and {len(others):,} more)" if others else first.text
        return [case.located(unconfirmed(reason), case.ffn.role)]
    try:
        if case.is_routed:
            return _MixtureCase(loaded, reference).verify(all_experts)
        return [verify_ffn(loaded, case.ffn, reference)]
    finally:
        reference.free()


def verify_ffn(loaded: LoadedCase, ffn: LayerFfn, reference: Reference) -> Verdict:
    try:
        operands = loaded.ffn(ffn)
        verdict = judge_ffn(loaded, operands, partial(reference.ffn, operands))
    except UnconfirmedError as error:
        verdict = unconfirmed(error)
    return described(verdict, loaded, ffn)


def _answers(expert: Runnable, calls: list[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, ...]:
    """A mixture may call an expert for each token, or for each rank of its choices. Here it runs once for all."""
    inputs, weights = [x for x, _ in calls], [weights for _, weights in calls if weights is not None]
    outputs = expert(torch.cat(inputs), torch.cat(weights) if weights else None)
    return torch.split(outputs, [len(x) for x in inputs])


class _MixtureCase:
    """Each expert is read once: while it is at hand, both sides run it on its own probes and on the mixture's."""

    def __init__(self, loaded: LoadedCase, reference: Reference) -> None:
        self.loaded, self.reference = loaded, reference
        self._whole: Part = "sum" if loaded.case.ffn.shared else "routed_sum"
        self.by_expert: dict[int, Verdict] = {}
        self.our_answers: dict[int, Tensor] = {}
        self.their_answers: dict[int, tuple[Tensor, ...]] = {}  # one for each time that the expert is called
        self._theirs: MixtureReference = reference.mixture(loaded)

    def verify(self, all_experts: bool) -> list[Verdict]:
        loaded, case = self.loaded, self.loaded.case
        shared = [verify_ffn(loaded, ffn, self.reference) for ffn in case.ffn.shared]
        is_alone = case.ffn.mixture is None and case.ffn.experts == 1
        sums = [] if is_alone else self._attempt(self._sums, self._whole)
        router = [] if is_alone else self._attempt(self._router, "router")
        try:
            wanted = loaded.expert_numbers if all_experts else loaded.expert_numbers[:_EXPERTS_WITHOUT_A_ROUTER]
            remaining = [number for number in wanted if number not in self.by_expert]
            self._check_until_a_mismatch(remaining if all_experts or not self.by_expert else [])
            experts = of_all_experts(self.by_expert)
        except UnconfirmedError as error:
            experts = unconfirmed(error)
        apart = [*router, described(experts, loaded, case.ffn), *sums]
        verdicts = apart if is_alone else self._as_a_whole(apart, all_experts)
        return [*verdicts[: len(router) + 1], *shared, *verdicts[len(router) + 1 :]]

    def _as_a_whole(self, apart: list[Verdict], all_experts: bool) -> list[Verdict]:
        """In place of those verdicts, if the code failed to run part by part and runs with all its experts."""
        could_not_run = any(
            verdict.status == "unconfirmed" and verdict.against in (None, "float64") for verdict in apart
        )
        if isinstance(self._theirs, OwnMixture) and could_not_run and all(v.status != "mismatch" for v in apart):
            with suppress(UnconfirmedError):
                return WholeCase(self.loaded, self._theirs).verdicts(all_experts)
        return apart

    def _attempt(self, verify: Callable[[], dict[Part, Verdict]], part: Part) -> list[Verdict]:
        try:
            verdicts = verify()
        except UnconfirmedError as error:
            verdicts = {part: unconfirmed(error)}
        case = self.loaded.case
        rule = case.ffn.mixture.routing.text if case.ffn.mixture else None
        return [
            case.located(replace(verdict, form=rule, expert_count=case.ffn.experts), judged)
            for judged, verdict in verdicts.items()
        ]

    def _check_until_a_mismatch(self, numbers: list[int]) -> None:
        with closing(self.loaded.batches(numbers)) as batches:
            for batch in batches:
                if not self._check(batch):
                    return

    def _check(self, batch: Batch) -> bool:
        """Whether none of them is a mismatch. The first to be verified is also set against the rival forms."""
        agreed = {} if self._needs_rivals else agreements(self.loaded, batch, self._theirs.expert)
        for number, expert in zip(batch.numbers, batch.experts, strict=True):
            build = partial(self._theirs.expert, expert)
            self.by_expert[number] = agreed.get(number) or judge_ffn(self.loaded, expert, build, self._needs_rivals)
            if self.by_expert[number].status == "mismatch":
                return False
        return True

    @property
    def _needs_rivals(self) -> bool:
        return not any(verdict.rivals for verdict in self.by_expert.values())

    def _router(self) -> dict[Part, Verdict]:
        loaded, mixture = self.loaded, self.loaded.routable
        observed = self._theirs.expert_weights(loaded.router_probes)
        # Some modules scale the weights, and others the experts' sum. The check of that sum settles the scale.
        ours = spread(choose(mixture, loaded.parts, *loaded.router_probes), observed.shape[1])
        factors = (ours.sum(-1) / observed.sum(-1))[ours.any(-1)]
        if torch.isclose(factors, factors.median(), rtol=1e-4).float().mean() > 0.9:
            observed = observed * factors.median()
        verdict = judge_router(mixture, loaded.parts, loaded.router_probes, observed)
        if verdict.status == "mismatch" and mixture.obstacle:
            raise UnconfirmedError(mixture.obstacle)
        rivals = tuple(rival for rival in verdict.rivals if rival.mistake not in _OF_THE_SCALE)
        return {"router": replace(verdict, against=self._theirs.title, rivals=rivals)}

    def _sums(self) -> dict[Part, Verdict]:
        loaded, mixture = self.loaded, self.loaded.whole()
        tokens = loaded.probes
        tokens = tokens.only(decisive(mixture, loaded.parts, tokens.x, ROUNDING["float32"]))
        if not len(tokens.x):
            raise UnconfirmedError(ALL_TIED)
        choice, scales = choose(mixture, loaded.parts, *tokens), loaded.mixture_ruler.scales_of(tokens.x)
        routed = self._run_experts(tokens, choice)
        try:
            return self._compare_sums(tokens, scales, choice, routed)
        except UnconfirmedError as error:
            rounded, exact = (recompute(loaded, Tokens(x, tokens.ids)).fields for x in (tokens.x, tokens.x.double()))
            errors = Observed(rounded["output"], scales).errors(exact["output"])
            return {self._whole: replace(unconfirmed(error), against="float64", errors=errors)}

    def _compare_sums(self, tokens: Tokens, scales: list[float], choice: Choice, routed: Tensor) -> dict[Part, Verdict]:
        loaded, mixture, parts, theirs = self.loaded, self.loaded.whole(), self.loaded.parts, self._theirs
        for of_expert in self.by_expert.values():
            if of_expert.against == "float64":
                raise UnconfirmedError(str(of_expert.reason))

        def verdict(ours: Tensor, rivals: dict[str, Callable[[], Tensor]], with_shared: bool) -> Verdict:
            output = theirs.output(tokens, self._answering(), with_shared)
            if not output.isfinite().all():
                raise UnconfirmedError("the reference's output is not finite")
            observed = Observed(output, scales, loaded.tolerance(), routing_errors(mixture, parts, tokens))
            found = judge(observed, ours, {Mistake(Kind.MIXTURE, name): rival for name, rival in rivals.items()})
            return replace(found, against=theirs.title, experts=tuple(self.our_answers))

        total = partial(combined, mixture, parts)
        nothing = torch.zeros_like(routed) if loaded.case.ffn.shared else None

        def rerouted(weights: Tensor) -> Tensor:
            again = Choice(choice.experts, weights)
            return total(routed_output(mixture, parts, tokens.x, again, lambda n, _: self.our_answers[n]), nothing)

        rivals: dict[str, Callable[[], Tensor]] = {"routed experts left out": lambda: total(routed * 0, nothing)}
        if mixture.routing.scale != 1 and not mixture.routing.weighs_input:
            rivals[SCALED_TWICE] = lambda: rerouted(choice.weights * mixture.routing.scale)
        verdicts: dict[Part, Verdict] = {"routed_sum": verdict(total(routed, nothing), rivals, with_shared=False)}
        if not theirs.adds_shared:
            note = f"not covered: the adding of the shared experts, which happens outside {theirs.title}"
            return {"routed_sum": replace(verdicts["routed_sum"], notes=(note,))}
        for ffn in loaded.case.ffn.shared:
            shared = shared_output(mixture, parts, tokens.x, self._output(loaded.shared(ffn, tokens.x), tokens.x))
            rivals = {"shared experts left out": lambda: total(routed, nothing)}
            verdicts["sum"] = verdict(total(routed, shared), rivals, with_shared=True)
        return verdicts

    def _run_experts(self, tokens: Tokens, choice: Choice) -> Tensor:
        """Our routed output. On the way each expert is checked, and the reference's answers are gathered."""
        asked: dict[int, list[tuple[Tensor, Tensor | None]]] = {}

        def note(number: int, x: Tensor, weights: Tensor | None) -> Tensor:
            asked.setdefault(number, []).append((x.clone(), weights))
            return torch.zeros_like(x)

        with suppress(UnconfirmedError):  # our side is recomputed all the same
            self._theirs.output(tokens, note, with_shared=False)
        with closing(self.loaded.experts(experts_to_run(self.loaded.whole(), choice))) as experts:

            def answer(number: int, x: Tensor) -> Tensor:
                expert = next(experts)
                self._check(Batch([number], expert.matrices, [expert]))
                if number in asked:
                    self.their_answers[number] = _answers(self._theirs.expert(expert), asked[number])
                self.our_answers[number] = self._output(expert, x)
                return self.our_answers[number]

            return routed_output(self.loaded.whole(), self.loaded.parts, tokens.x, choice, answer)

    def _answering(self) -> Answer:
        """For one run. An expert that only the reference chose was not read: its zero makes the sums differ."""
        remaining = {number: iter(answers) for number, answers in self.their_answers.items()}

        def answer(number: int, x: Tensor, _: Tensor | None) -> Tensor:
            if number not in remaining:
                return torch.zeros_like(x)
            output = next(remaining[number], None)
            if output is None or len(output) != len(x):
                raise UnconfirmedError(f"{self._theirs.title} gives its experts other tokens each time that it runs")
            return output.clone()

        return answer

    def _output(self, operands: Operands, x: Tensor) -> Tensor:
        return operands.on(x).output(Variant(self.loaded.computable_form(operands)))
