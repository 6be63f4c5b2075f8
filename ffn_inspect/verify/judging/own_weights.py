"""Where no rule gives a router's weights: verify the experts, and that the mixture is their sum by the code's own."""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.probes import probes_for
from ffn_inspect.compute.probing.rivals import Variant
from ffn_inspect.detect.evidence import SURE
from ffn_inspect.detect.routing.rule import Routing
from ffn_inspect.verify.around_experts import tensors_of, weights_around_experts
from ffn_inspect.verify.judging.case import verify_ffn
from ffn_inspect.verify.judging.ffn import described, judge_ffn, of_all_experts
from ffn_inspect.verify.judging.outputs import Observed, judge
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import Reference
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.references.own_code.self_routed import SelfRoutedMixture
from ffn_inspect.verify.results import Part, UnconfirmedError, Verdict, unconfirmed

_NO_RULE = "the router's rule was not identified"
_FORM = "the experts' sum by the code's own routing weights"
_MOST_EXPERTS = 16  # that are read for the sum, unless one token meets more
_CHANNELS_PER_UNKNOWN = 4  # with fewer, a fit says little


def without_a_rule(
    loaded: LoadedCase, reference: Reference, earlier: list[Verdict], all_experts: bool
) -> list[Verdict]:
    """No verdicts, unless the earlier ones left the mixture unconfirmed and this way verifies all but its router."""
    case, statuses = loaded.case, {verdict.status for verdict in earlier}
    mixture = case.ffn.mixture
    if mixture is None or "unconfirmed" not in statuses or "mismatch" in statuses or mixture.modality:
        return []
    if (mixture.basis in SURE and not case.unexplained) or any(e.is_left_out for f in case.ffns for e in f.extras):
        return []
    try:
        weights = weights_around_experts(loaded.checkpoint, case, mixture)
        around = tensors_of(loaded.checkpoint, weights, loaded.device)
    except UnconfirmedError:
        return []
    # Without a rule, the case is neither exported nor compared with an engine.
    by_name = {weight.name: weight for weight in weights if weight not in mixture.weights.values()}
    unruled = replace(mixture, routing=Routing(), obstacle=_NO_RULE, weights=mixture.weights | by_name)
    shared = tuple(replace(ffn, unexplained=()) for ffn in case.ffn.shared)
    loaded.reinterpret(replace(case.ffn, mixture=unruled, shared=shared, unexplained=()))
    try:
        verdicts = _SelfRoutedCase(loaded, reference, around).verdicts(all_experts)
    except UnconfirmedError:
        loaded.reinterpret(case.ffn)
        return []
    finally:
        reference.free()
    reason = f"{_NO_RULE}; the experts and their sum agree with the code, by its own routing weights"
    notes = [item.text for item in case.unexplained]
    if any(verdict.is_wrong_guess and verdict.part == "router" for verdict in earlier):
        notes.append(f"the code does not follow the rule that show infers ({mixture.routing.text})")
    return [case.located(replace(unconfirmed(reason), notes=tuple(notes)), "router"), *verdicts]


class _SelfRoutedCase:
    def __init__(self, loaded: LoadedCase, reference: Reference, around: dict[str, Tensor]) -> None:
        self._loaded, self._reference, ffn = loaded, reference, loaded.case.ffn
        if list(loaded.expert_numbers) != list(range(ffn.experts or 0)) or not loaded.expert_numbers:
            raise UnconfirmedError("some experts are absent")
        self._first = loaded.expert(0)
        self._ruler = loaded.ruler(self._first)
        self._probes = probes_for(self._first.matrices, self._ruler)
        self._vectors = [values.flatten() for values in around.values() if values.numel() == ffn.down.outputs]
        apart = reference.mixture(loaded)
        if not isinstance(apart, OwnMixture):
            raise UnconfirmedError("only a repository's own code is left to route by itself")
        self._theirs = SelfRoutedMixture(apart, loaded, around, self._probes)
        self._by_expert: dict[int, Verdict] = {}

    def verdicts(self, all_experts: bool) -> list[Verdict]:
        """It raises unless each is verified."""
        loaded, theirs = self._loaded, self._theirs
        # Nothing else is loaded yet, so an FFN that reads one of the other tensors is refused.
        shared = [verify_ffn(loaded, ffn, self._reference) for ffn in loaded.case.ffn.shared]
        self._check(self._first)
        _require_verified([*shared, *self._by_expert.values()])
        x, factor = self._tokens(), theirs.input_factor()
        theirs.refuse_further_inputs()
        weights = theirs.routing_weights(x)
        chosen, answers = weights.any(0).nonzero().flatten().tolist(), {}
        with closing(loaded.experts(loaded.expert_numbers if all_experts else chosen)) as experts:
            for expert in experts:
                self._check(expert)
                if expert.expert in chosen:
                    answers[int(expert.expert or 0)] = self._output(expert, factor * x)
        of_experts = described(of_all_experts(self._by_expert), loaded, loaded.case.ffn)
        _require_verified([of_experts])
        sums = _require_verified(list(self._sums(x, factor, weights[:, chosen], answers)))
        theirs.pass_on_scope()
        return [of_experts, *shared, *sums]

    def _sums(self, x: Tensor, factor: float, weights: Tensor, answers: dict[int, Tensor]) -> Iterator[Verdict]:
        """`weights` have a column for each of the `answers`."""
        theirs, ffns = self._theirs, self._loaded.case.ffn.shared
        if not answers:
            raise UnconfirmedError("no probe reaches an expert")
        outputs, rest = torch.stack(list(answers.values()), -1), theirs.without_experts(x)
        notes = [] if factor == 1 else [f"the code multiplies the experts' input by {factor:g}"]
        if rest.any():  # as zero experts and constant ones do
            rest = _nearest(rest, [x, *(vector.expand_as(x) for vector in self._vectors)])
            notes.append("the code also adds multiples of its input or of stored vectors, by weights of its own")
        if not theirs.adds_shared:
            notes.append(f"not covered: the adding of the shared experts, which happens outside {theirs.title}")

        def total(by: Tensor) -> Tensor:
            return (outputs * by[:, None]).sum(-1) + rest

        wrong = {
            "routed experts left out": total(weights * 0),
            "routing weights ignored": total((weights != 0).to(weights.dtype)),
            "routing weights given to other experts": total(weights.roll(1, -1)),
        }
        routed = theirs.with_answers(x, factor * x, answers, with_shared=False)
        yield self._judged("routed_sum", x, routed, total(weights), wrong, notes)
        if not ffns or not theirs.adds_shared:
            return
        whole = theirs.with_answers(x, factor * x, answers, with_shared=True)
        of_shared = [self._output(self._loaded.ffn(ffn), x) for ffn in ffns]
        wrong = {"shared experts left out": total(weights)}
        verdict = self._judged("sum", x, whole, sum(of_shared, total(weights)), wrong, notes=[])
        if verdict.status != "verified":
            ours = total(weights) + _nearest(whole - routed, of_shared)
            verdict = self._judged("sum", x, whole, ours, wrong, ["the shared experts' weights are the code's own too"])
        yield verdict

    def _judged(
        self, part: Part, x: Tensor, theirs: Tensor, ours: Tensor, wrong: dict[str, Tensor], notes: list[str]
    ) -> Verdict:
        loaded = self._loaded
        rivals = {Mistake(Kind.MIXTURE, name): output.clone for name, output in wrong.items()}
        verdict = replace(
            judge(Observed(theirs, self._ruler.scales_of(x), loaded.tolerance()), ours, rivals),
            form=_FORM,
            against=self._theirs.title,
            experts=tuple(sorted(self._by_expert)),
            expert_count=loaded.case.ffn.experts,
            notes=tuple(notes),
            uses_their_routing=True,
        )
        return loaded.case.located(verdict, part)

    def _tokens(self) -> Tensor:
        """As many probes as go to few experts between them."""
        is_chosen = self._theirs.routing_weights(self._probes) != 0
        kept: list[int] = []
        for token in is_chosen.any(-1).nonzero().flatten().tolist():
            most = max(_MOST_EXPERTS, int(is_chosen[kept or [token]].any(0).sum()))
            if is_chosen[[*kept, token]].any(0).sum() <= most:
                kept.append(token)
        if not kept:
            raise UnconfirmedError("no probe reaches an expert")
        return self._probes[kept]

    def _check(self, expert: Operands) -> None:
        number = int(expert.expert or 0)
        if number not in self._by_expert:
            build = partial(self._theirs.expert, expert)
            self._by_expert[number] = judge_ffn(self._loaded, expert, build, with_rivals=not self._by_expert)

    def _output(self, operands: Operands, x: Tensor) -> Tensor:
        return operands.on(x).output(Variant(self._loaded.computable_form(operands)))


def _require_verified(verdicts: list[Verdict]) -> list[Verdict]:
    for verdict in verdicts:
        if verdict.status != "verified":
            raise UnconfirmedError(verdict.reason or "the outputs differ")
    return verdicts


def _nearest(target: Tensor, vectors: list[Tensor]) -> Tensor:
    """For each token, the weighted sum of its vectors that is nearest to its target."""
    basis = torch.stack(vectors, -1).double().cpu()
    if _CHANNELS_PER_UNKNOWN * len(vectors) > target.shape[-1] or not basis.isfinite().all():
        raise UnconfirmedError("too many weights would have to be fitted")
    weights = torch.linalg.lstsq(basis, target.double().cpu()[..., None], driver="gelsd").solution
    return torch.squeeze(basis @ weights, -1).to(target)
