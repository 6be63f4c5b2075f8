"""Verify a mixture whose experts cannot be run one by one. Only its output is seen, so that has to show every part."""

from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.mixture import choose, combined, experts_to_run, routed_output, shared_output
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.mixture_probes import Tokens, decisive, routing_errors
from ffn_inspect.compute.probing.rivals import Variant, rivals_of
from ffn_inspect.compute.routing import Choice
from ffn_inspect.verify.judging.ffn import described
from ffn_inspect.verify.judging.outputs import Observed, judge
from ffn_inspect.verify.judging.router import ROUNDING, mistaken_choices, untried
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.references.own_code.whole_mixture import WholeMixture
from ffn_inspect.verify.results import Part, UnconfirmedError, Verdict

_MOST_WEIGHTS = 500_000_000  # both sides hold them in float32
_NOISE = 1e-5  # of weights that are solved for, relative to a token's largest
_AS_A_WHOLE = "the code does not run its experts one by one, so they and the router were compared by their sum"


class WholeCase:
    def __init__(self, loaded: LoadedCase, apart: OwnMixture) -> None:
        self._loaded, self._mixture, ffn = loaded, loaded.whole(), loaded.case.ffn
        numbers = list(loaded.expert_numbers)
        if len(numbers) * ffn.down.inputs * ffn.down.outputs * (2 + ffn.has_gate) > _MOST_WEIGHTS:
            raise UnconfirmedError("the experts are too large to be held all at once")
        self._experts = list(loaded.experts(numbers))
        self._form = loaded.computable_form(self._experts[0])
        self._theirs = WholeMixture(apart, loaded, self._experts)

    def verdicts(self, all_experts: bool) -> list[Verdict]:
        """Of the router, the experts and the sums. A disagreement that nothing explains raises."""
        loaded, mixture, tokens = self._loaded, self._mixture, self._tokens()
        choice = choose(mixture, loaded.parts, *tokens)
        chosen = tuple(experts_to_run(mixture, choice))
        if all_experts and len(chosen) < len(self._experts):
            raise UnconfirmedError("no probe reaches some of the experts")
        observed, ours = self._observed(tokens, with_shared=False), self._output(tokens.x, choice)
        variants = rivals_of(loaded.case.ffn, self._form)
        forms = {mistake: partial(self._output, tokens.x, choice, variant) for mistake, variant in variants.items()}
        experts = replace(judge(observed, ours, forms), against=self._theirs.title, experts=chosen)
        if experts.status == "mismatch" and experts.cause:
            rival = variants[experts.cause]
            return [described(replace(experts, fits=None if rival.slip else rival.form.spec), loaded, loaded.case.ffn)]
        if experts.status == "mismatch" and mixture.basis == "inferred" and self.expert_weights() is not None:
            return [self._of_the_rule(replace(experts, reason="the weights differ", rivals=()), "router")]
        if experts.status != "verified":
            raise UnconfirmedError("the outputs differ")
        rules = mistaken_choices(mixture, loaded.parts, tokens)
        router = judge(observed, ours, {mistake: partial(self._output, tokens.x, c) for mistake, c in rules.items()})
        router = replace(router, errors={1.0: max(router.errors.values())}, notes=tuple(untried(mixture, choice)))
        return [
            self._of_the_rule(replace(router, experts=chosen), "router"),
            described(replace(experts, notes=(_AS_A_WHOLE,)), loaded, loaded.case.ffn),
            *self._sums(tokens, choice, replace(experts, rivals=())),
        ]

    def expert_weights(self) -> Tensor | None:
        """[router probes, experts], by which our experts add up to their output. `None` if no weights do that."""
        tokens = self._loaded.router_probes
        if 2 * len(self._experts) > tokens.x.shape[1]:  # so many would fit any output
            return None
        output, first = self._theirs.run(tokens, with_shared=False), torch.zeros_like(tokens.x[:, :1])
        alone = [self._output(tokens.x, Choice(first.long() + n, first + 1)) for n in range(len(self._experts))]
        answers, total = torch.stack(alone, -1).double().cpu(), output.double().cpu()[..., None]
        if not (answers.isfinite().all() and total.isfinite().all()):
            return None
        weights = torch.linalg.lstsq(answers, total).solution
        if (answers @ weights - total).norm() > self._loaded.tolerance() * total.norm():
            return None
        weights = weights.masked_fill(weights.abs() < _NOISE * weights.abs().amax(1, keepdim=True), 0)
        return torch.squeeze(weights, -1).to(output)

    def _sums(self, tokens: Tokens, choice: Choice, routed: Verdict) -> list[Verdict]:
        loaded, mixture, parts = self._loaded, self._mixture, self._loaded.parts
        if not self._theirs.adds_shared:
            note = f"not covered: the adding of the shared experts, which happens outside {self._theirs.title}"
            return [self._of_the_rule(replace(routed, notes=(note,)), "routed_sum")]
        verdicts = [self._of_the_rule(routed, "routed_sum")]
        for ffn in loaded.case.ffn.shared:
            operands = loaded.shared(ffn, tokens.x)
            y = operands.on(tokens.x).output(Variant(loaded.computable_form(operands)))
            ours = self._output(tokens.x, choice, shared=shared_output(mixture, parts, tokens.x, y))
            rivals = {Mistake(Kind.MIXTURE, "shared experts left out"): partial(self._output, tokens.x, choice)}
            verdict = judge(self._observed(tokens, with_shared=True), ours, rivals)
            if verdict.status != "verified":
                raise UnconfirmedError("the outputs differ")
            verdicts.append(self._of_the_rule(replace(verdict, experts=routed.experts), "sum"))
        return verdicts

    def _tokens(self) -> Tokens:
        """The probes at every scale, and those of the router whose weights rounding leaves alone."""
        loaded, mixture = self._loaded, self._mixture
        errors = torch.tensor(routing_errors(mixture, loaded.parts, loaded.router_probes), device=loaded.device)
        both = loaded.probes, loaded.router_probes.only(errors <= loaded.tolerance())
        ids = [some.ids for some in both if some.ids is not None]
        tokens = Tokens(torch.cat([some.x for some in both]), torch.cat(ids) if ids else None)
        if not len(both[1].x):
            raise UnconfirmedError("the weights of every probe hang on rounding")
        return tokens.only(decisive(mixture, loaded.parts, tokens.x, ROUNDING["float32"]))

    def _observed(self, tokens: Tokens, with_shared: bool) -> Observed:
        loaded, output = self._loaded, self._theirs.run(tokens, with_shared)
        unavoidable = routing_errors(self._mixture, loaded.parts, tokens)
        return Observed(output, loaded.mixture_ruler.scales_of(tokens.x), loaded.tolerance(), unavoidable)

    def _output(
        self, x: Tensor, choice: Choice, variant: Variant | None = None, shared: Tensor | None = None
    ) -> Tensor:
        def expert(number: int, inputs: Tensor) -> Tensor:
            return self._experts[number].on(inputs).output(variant or Variant(self._form))

        routed = routed_output(self._mixture, self._loaded.parts, x, choice, expert)
        if shared is None and self._loaded.case.ffn.shared:
            shared = torch.zeros_like(routed)
        return combined(self._mixture, self._loaded.parts, routed, shared)

    def _of_the_rule(self, verdict: Verdict, part: Part) -> Verdict:
        rule, count = self._mixture.routing.text, self._loaded.case.ffn.experts
        return self._loaded.case.located(
            replace(verdict, form=rule, expert_count=count, against=self._theirs.title), part
        )
