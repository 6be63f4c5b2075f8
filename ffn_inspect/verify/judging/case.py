"""Verify one case: an FFN, or each part of a mixture and then their sum."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property, partial

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ffn_inspect.compute.mixture import choose, combined, routed_output, shared_output
from ffn_inspect.compute.probing.mixture_probes import Tokens, decisive, summing_errors
from ffn_inspect.compute.probing.rivals import Variant
from ffn_inspect.compute.probing.routing_mistakes import SCALED_TWICE, UNSCALED
from ffn_inspect.compute.routing import Choice
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.verify.judging.ffn import described, located, of_all_experts, of_unexplained, unconfirmed, verify_block
from ffn_inspect.verify.judging.outputs import Observed, judge
from ffn_inspect.verify.judging.router import ROUNDING, judge_router, spread
from ffn_inspect.verify.loaded_case import Layer, Operands
from ffn_inspect.verify.recompute import recompute
from ffn_inspect.verify.references.ffn_module import ReferenceFfn
from ffn_inspect.verify.references.mixture_module import ReferenceExperts, ReferenceMixture
from ffn_inspect.verify.references.whole_model import Reference
from ffn_inspect.verify.results import Part, UnconfirmedError, Verdict

_EXPERTS_WITHOUT_A_ROUTER = 2


def verify_case(layer: Layer, reference: Reference, all_experts: bool) -> list[Verdict]:
    if layer.case.unexplained:
        return [of_unexplained(layer)]
    try:
        if layer.case.is_routed:
            return _MixtureCase(layer, reference).verify(all_experts)
        return [_verify_ffn(layer, layer.case.ffn, reference, [])]
    finally:
        reference.free()


def _verify_ffn(layer: Layer, ffn: LayerFfn, reference: Reference, modules: list[nn.Module]) -> Verdict:
    """The reference's module is added to `modules`."""

    def run(x: Tensor) -> tuple[str, Tensor]:
        theirs = ReferenceFfn(reference, layer.block(ffn))
        modules.append(theirs.module)
        return theirs.title, theirs(x)

    try:
        verdict = verify_block(layer, layer.block(ffn), run)
    except UnconfirmedError as error:
        verdict = unconfirmed(error)
    return described(verdict, layer, ffn)


class _MixtureCase:
    """Each expert is read once: while it is at hand, both sides run it on its own probes and on the mixture's."""

    def __init__(self, layer: Layer, reference: Reference) -> None:
        self.layer, self.reference = layer, reference
        self._whole: Part = "sum" if layer.case.ffn.shared else "routed_sum"
        self.shared_modules: list[nn.Module] = []
        self.by_expert: dict[int, Verdict] = {}
        self.our_answers: dict[int, Tensor] = {}
        self.their_answers: dict[int, Tensor] = {}
        self._their_experts: ReferenceExperts | UnconfirmedError | None = None

    def verify(self, all_experts: bool) -> list[Verdict]:
        layer, case = self.layer, self.layer.case
        shared = [_verify_ffn(layer, ffn, self.reference, self.shared_modules) for ffn in case.ffn.shared]
        sums = self._attempt(self._sums, self._whole)
        router = self._attempt(self._router, "router")
        try:
            wanted = layer.expert_numbers if all_experts else layer.expert_numbers[:_EXPERTS_WITHOUT_A_ROUTER]
            remaining = [number for number in wanted if number not in self.by_expert]
            for expert in layer.experts(remaining if all_experts or not self.by_expert else []):
                if self._check(expert).status == "mismatch":
                    break
            experts = of_all_experts(self.by_expert)
        except UnconfirmedError as error:
            experts = unconfirmed(error)
        rule = case.ffn.mixture.routing.text if case.ffn.mixture else None
        count = case.ffn.experts
        router, sums = ([replace(v, form=rule, expert_count=count) for v in some] for some in (router, sums))
        return [*router, described(experts, layer, case.ffn), *shared, *sums]

    def _attempt(self, verify: Callable[[], dict[Part, Verdict]], part: Part) -> list[Verdict]:
        try:
            verdicts = verify()
        except UnconfirmedError as error:
            verdicts = {part: unconfirmed(error)}
        return [located(verdict, self.layer, part) for part, verdict in verdicts.items()]

    def _experts_of_reference(self, at_hand: Operands) -> ReferenceExperts:
        if self._their_experts is None:
            try:
                self._their_experts = ReferenceExperts(self.reference, self.layer, at_hand)
            except UnconfirmedError as error:
                self._their_experts = error
        if isinstance(self._their_experts, UnconfirmedError):
            raise UnconfirmedError(str(self._their_experts))
        return self._their_experts

    @cached_property
    def _theirs(self) -> ReferenceMixture:
        experts = self._experts_of_reference(self.layer.leading_expert())
        return ReferenceMixture(self.reference, self.layer, experts, self.shared_modules)

    def _check(self, expert: Operands) -> Verdict:
        def run(x: Tensor) -> tuple[str, Tensor]:
            theirs = self._experts_of_reference(expert)
            return theirs.title, theirs.run(expert, x)

        needs_rivals = not any(verdict.rivals for verdict in self.by_expert.values())
        verdict = self.by_expert[expert.expert or 0] = verify_block(self.layer, expert, run, needs_rivals)
        return verdict

    def _router(self) -> dict[Part, Verdict]:
        layer, mixture = self.layer, self.layer.routable()
        observed = self._theirs.expert_weights(layer.router_probes)
        # Some modules scale the weights, and others the experts' sum. The check of that sum settles the scale.
        ours = spread(choose(mixture, layer.parts, *layer.router_probes), observed.shape[1])
        factors = ours.sum(-1) / observed.sum(-1)
        if torch.isclose(factors, factors.median(), rtol=1e-4).float().mean() > 0.9:
            observed = observed * factors.median()
        verdict = judge_router(mixture, layer.parts, layer.router_probes, observed)
        if verdict.status == "mismatch" and mixture.obstacle:
            raise UnconfirmedError(mixture.obstacle)
        rivals = tuple(rival for rival in verdict.rivals if rival.name not in (SCALED_TWICE, UNSCALED))
        return {"router": replace(verdict, against=self._theirs.title, rivals=rivals)}

    def _sums(self) -> dict[Part, Verdict]:
        layer, mixture = self.layer, self.layer.whole()
        tokens = layer.probes
        tokens = tokens.only(decisive(mixture, layer.parts, tokens.x, ROUNDING["float32"]))
        if not len(tokens.x):
            raise UnconfirmedError("the router's scores tie, or are not finite, for every token")
        choice, scales = choose(mixture, layer.parts, *tokens), layer.mixture_ruler.scales_of(tokens.x)
        routed = self._run_experts(tokens, choice)
        try:
            return self._compare_sums(tokens, scales, choice, routed)
        except UnconfirmedError as error:
            rounded, exact = (recompute(layer, Tokens(x, tokens.ids)).fields for x in (tokens.x, tokens.x.double()))
            errors = Observed(rounded["output"], scales).errors(exact["output"])
            return {self._whole: replace(unconfirmed(error), against="float64", errors=errors)}

    def _compare_sums(self, tokens: Tokens, scales: list[float], choice: Choice, routed: Tensor) -> dict[Part, Verdict]:
        layer, mixture, parts, theirs = self.layer, self.layer.whole(), self.layer.parts, self._theirs
        if unusable := next((v.reason for v in self.by_expert.values() if v.against == "float64"), None):
            raise UnconfirmedError(unusable)

        def verdict(ours: Tensor, rivals: dict[str, Callable[[], Tensor]], with_shared: bool) -> Verdict:
            output = theirs.output(tokens, self._their_answer, with_shared)
            if not output.isfinite().all():
                raise UnconfirmedError("the reference's output is not finite")
            found = judge(Observed(output, scales, unavoidable=summing_errors(parts, tokens.x)), ours, rivals)
            return replace(found, against=theirs.title, experts=tuple(self.our_answers))

        total = partial(combined, mixture, parts)
        nothing = torch.zeros_like(routed) if layer.case.ffn.shared else None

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
        for ffn in layer.case.ffn.shared:
            shared = shared_output(mixture, parts, tokens.x, self._output(layer.block(ffn), tokens.x))
            rivals = {"shared experts left out": lambda: total(routed, nothing)}
            verdicts["sum"] = verdict(total(routed, shared), rivals, with_shared=True)
        return verdicts

    def _run_experts(self, tokens: Tokens, choice: Choice) -> Tensor:
        """Our routed output. On the way each expert is checked, and the reference's answers are gathered."""
        asked: dict[int, tuple[Tensor, Tensor | None]] = {}

        def note(number: int, x: Tensor, weights: Tensor | None) -> Tensor:
            asked[number] = x.clone(), weights
            return torch.zeros_like(x)

        with suppress(UnconfirmedError):  # our side is recomputed all the same
            self._theirs.output(tokens, note, with_shared=False)
        with closing(self.layer.experts(choice.experts.unique().tolist())) as experts:

            def answer(number: int, x: Tensor) -> Tensor:
                self._check(expert := next(experts))
                if number in asked:
                    self.their_answers[number] = self._experts_of_reference(expert).run(expert, *asked[number])
                self.our_answers[number] = self._output(expert, x)
                return self.our_answers[number]

            return routed_output(self.layer.whole(), self.layer.parts, tokens.x, choice, answer)

    def _their_answer(self, number: int, x: Tensor, _: Tensor | None) -> Tensor:
        """An expert that only the reference chose was not read. Its zero makes the sums differ, as they should."""
        return self.their_answers[number].clone() if number in self.their_answers else torch.zeros_like(x)

    def _output(self, operands: Operands, x: Tensor) -> Tensor:
        return operands.on(x).output(Variant(self.layer.computable_form(operands)))
