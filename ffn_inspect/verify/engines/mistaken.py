"""A whole mixture as each known mistake would compute it."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from ffn_inspect.compute.mixture import choose, routed_output, shared_output
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.rivals import Trial, Variant, rivals_of
from ffn_inspect.compute.routing import Choice
from ffn_inspect.forms import Form
from ffn_inspect.verify.judging.outputs import CHANNELS
from ffn_inspect.verify.judging.router import mistaken_choices
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.recompute import Branches

Candidates = dict[Mistake, Callable[[], Branches]]


class Mistaken:
    """The branches that mistakes give, for tokens that share their experts. Only the first `channels` are computed."""

    def __init__(self, loaded: LoadedCase, tokens: Tokens) -> None:
        self.loaded, self.tokens, self.mixture, self.parts = loaded, tokens, loaded.whole(), loaded.parts
        self.choice = choose(self.mixture, self.parts, *tokens)
        self.channels = None if self.parts.keys() & {"latent_norm", "latent_up", "output_norm"} else CHANNELS
        self.form = loaded.form(loaded.case.ffn)
        self._trials: dict[int, Trial] = {}
        self._shared = [(ffn, loaded.ffn(ffn).on(tokens.x)) for ffn in loaded.case.ffn.shared]
        self.routed, self.shared = cache(self._routed), cache(self._shared_branch)
        self.right = Branches(self.routed(Variant(self.form)), self.shared(None))

    def candidates(self, field: str) -> Candidates:
        """The mistakes that bear on one output, and need no other experts than the right ones."""
        routed = rivals_of(self.loaded.case.ffn, self.form, of_engine=True) if field != "shared" else {}
        shared: dict[Mistake, Variant] = {}
        for ffn, _ in self._shared if field != "routed" else ():
            shared = rivals_of(ffn, self.loaded.form(ffn), of_engine=True)
        found: Candidates = {}
        for mistake in routed | shared:
            if not (routed and shared) or (mistake in routed and mistake in shared):
                found[mistake] = partial(self._branches, routed.get(mistake), shared.get(mistake))
            if mistake in routed and shared:
                found[replace(mistake, branch="routed")] = partial(self._branches, routed[mistake], None)
            if mistake in shared and routed:
                found[replace(mistake, branch="shared")] = partial(self._branches, None, shared[mistake])
        for mistake, choice in mistaken_choices(self.mixture, self.parts, self.tokens).items() if routed else ():
            if self._has_the_right_experts(choice):
                found[mistake] = partial(self._rerouted, choice)
        return found | (self._around_the_shared() if shared else {})

    def _around_the_shared(self) -> Candidates:
        routed, shared = self.right
        scale = self.mixture.routing.scale
        if shared is None:
            return {}
        found = {
            "shared experts left out": lambda: Branches(routed, shared * 0),
            "shared experts added twice": lambda: Branches(routed, shared * 2),
        }
        if scale != 1:
            found["routed scale applied to the shared experts too"] = lambda: Branches(routed, shared * scale)
        if "shared_gate" in self.parts:
            found["shared experts' gate ignored"] = lambda: Branches(routed, self._shared_branch(None, parts={}))
        return {Mistake(Kind.MIXTURE, name): branches for name, branches in found.items()}

    def with_other_experts(self) -> Iterator[tuple[Mistake, Callable[[], Branches]]]:
        """These cost reading, so they are tried last."""
        in_string_order = torch.tensor(sorted(self.loaded.expert_numbers, key=str), device=self.loaded.device)
        choices = mistaken_choices(self.mixture, self.parts, self.tokens)
        misordered = Choice(in_string_order[self.choice.experts], self.choice.weights)
        choices[Mistake(Kind.MIXTURE, "experts in string order, 10 before 2")] = misordered
        for mistake, choice in choices.items():
            if not self._has_the_right_experts(choice):
                yield replace(mistake, kind=Kind.MISCHOSEN), partial(self._rerouted, choice)

    def with_form(self, form: Form) -> Branches:
        return Branches(self._routed(Variant(form)), self._shared_branch(Variant(form)))

    def _has_the_right_experts(self, choice: Choice) -> bool:
        return choice.by_expert().experts.equal(self.choice.by_expert().experts)

    def _branches(self, routed: Variant | None, shared: Variant | None) -> Branches:
        return Branches(self.routed(routed or Variant(self.form)), self.shared(shared))

    def _rerouted(self, choice: Choice) -> Branches:
        return Branches(self._routed(Variant(self.form), choice), self.right.shared)

    def _routed(self, variant: Variant, choice: Choice | None = None) -> Tensor:
        def answer(number: int, x: Tensor) -> Tensor:
            trial = self._trials.get(number)
            if trial is None:
                trial = self.loaded.expert(number).on(x)
            elif not trial.x.equal(x):
                trial = Trial(trial.matrices, trial.extras, x, trial.untransformed)
            if choice is None:
                self._trials[number] = trial
            return self._padded(trial, variant)

        return routed_output(self.mixture, self.parts, self.tokens.x, choice or self.choice, answer)

    def _shared_branch(self, variant: Variant | None, parts: Mapping[str, Tensor] | None = None) -> Tensor | None:
        for ffn, trial in self._shared:
            y = self._padded(trial, variant or Variant(self.loaded.form(ffn)))
            return shared_output(self.mixture, self.parts if parts is None else parts, self.tokens.x, y)
        return None

    def _padded(self, trial: Trial, variant: Variant) -> Tensor:
        y = trial.output(variant, self.channels)
        return pad(y, (0, trial.x.shape[1] - y.shape[1]))
