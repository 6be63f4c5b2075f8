"""A whole mixture as we compute it, and as each mistake would."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ffn_inspect.compute.mixture import Parts, choose, combined, routed_output, shared_output
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.rivals import Trial, Variant
from ffn_inspect.compute.routing import Choice
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.forms import Form
from ffn_inspect.verify.judging.outputs import CHANNELS
from ffn_inspect.verify.judging.router import mistaken_choices
from ffn_inspect.verify.loaded_case import Layer, Operands


class Branches(NamedTuple):
    routed: Tensor
    shared: Tensor | None


Candidates = dict[str, Callable[[], Branches]]


class Recomputation(NamedTuple):
    fields: dict[str, Tensor]  # `output` and, where there are shared experts, `routed` and `shared`
    peaks: Tensor  # [tokens]: the largest number on the way


def recompute(layer: Layer, tokens: Tokens) -> Recomputation:
    """Any tokens through a dense block or a mixture, whose experts are streamed, in the tokens' precision."""
    peaks = tokens.x.abs().amax(-1)

    def output(operands: Operands, x: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        trial, variant = operands.on(x), Variant(layer.computable_form(operands))
        y = trial.output(variant)
        for values in (trial.gate, trial.up, trial.hidden(variant), y):
            peaks[rows] = peaks[rows] if values is None else peaks[rows].maximum(values.abs().amax(-1))
        return y

    if not layer.case.is_routed:
        return Recomputation({"output": output(layer.block(layer.case.ffn), tokens.x)}, peaks)
    mixture = layer.whole()
    parts = {role: w.to(tokens.x.dtype) if w.is_floating_point() else w for role, w in layer.parts.items()}
    choice = choose(mixture, parts, *tokens)
    with closing(layer.experts(choice.experts.unique().tolist())) as experts:
        routed = routed_output(
            mixture, parts, tokens.x, choice, lambda n, x: output(next(experts), x, torch.where(choice.experts == n)[0])
        )
    shared = None
    for ffn in layer.case.ffn.shared:
        shared = shared_output(mixture, parts, tokens.x, output(layer.block(ffn), tokens.x))
    fields = fields_of(mixture, parts, Branches(routed, shared))
    return Recomputation(fields, peaks.maximum(fields["output"].abs().amax(-1)))


def fields_of(mixture: Mixture, parts: Parts, branches: Branches) -> dict[str, Tensor]:
    output = combined(mixture, parts, *branches)
    if branches.shared is None:
        return {"output": output}
    return {"routed": branches.routed, "shared": branches.shared, "output": output}


class Mistaken:
    """The branches that mistakes give, for tokens that share their experts. Only the first `channels` are computed."""

    def __init__(self, layer: Layer, tokens: Tokens) -> None:
        self.layer, self.tokens, self.mixture, self.parts = layer, tokens, layer.whole(), layer.parts
        self.choice = choose(self.mixture, self.parts, *tokens)
        self.channels = None if self.parts.keys() & {"latent_norm", "latent_up", "output_norm"} else CHANNELS
        self.form = layer.form(layer.case.ffn)
        self._trials: dict[int, Trial] = {}
        self._shared = [(operands := layer.block(ffn), operands.on(tokens.x)) for ffn in layer.case.ffn.shared]
        self.routed, self.shared = cache(self._routed), cache(self._shared_branch)
        self.right = Branches(self.routed(Variant(self.form)), self.shared(None))

    def candidates(self, field: str) -> Candidates:
        """The mistakes that bear on one output, and need no other experts than the right ones."""
        routed = self.layer.expert(int(self.choice.experts.max())).rivals(self.form) if field != "shared" else {}
        shared: dict[str, Variant] = {}
        for operands, _ in self._shared if field != "routed" else ():
            shared = operands.rivals(self.layer.form(operands.ffn))
        found: Candidates = {}
        for name in routed | shared:
            if not (routed and shared) or (name in routed and name in shared):
                found[name] = partial(self._branches, routed.get(name), shared.get(name))
            if name in routed and shared:
                found[f"{name}, in the routed experts"] = partial(self._branches, routed[name], None)
            if name in shared and routed:
                found[f"{name}, in the shared experts"] = partial(self._branches, None, shared[name])
        for name, choice in mistaken_choices(self.mixture, self.parts, self.tokens).items() if routed else ():
            if self._has_the_right_experts(choice):
                found[name] = partial(self._rerouted, choice)
        return found | (self._around_the_shared() if shared else {})

    def _around_the_shared(self) -> Candidates:
        (routed, shared), scale = self.right, self.mixture.routing.scale
        if shared is None:
            return {}
        found: Candidates = {
            "shared experts left out": lambda: Branches(routed, shared * 0),
            "shared experts added twice": lambda: Branches(routed, shared * 2),
        }
        if scale != 1:
            found["routed scale applied to the shared experts too"] = lambda: Branches(routed, shared * scale)
        if "shared_gate" in self.parts:
            found["shared experts' gate ignored"] = lambda: Branches(routed, self._shared_branch(None, parts={}))
        return found

    def with_other_experts(self) -> Iterator[tuple[str, Callable[[], Branches]]]:
        """These cost reading, so they are tried last."""
        in_string_order = torch.tensor(sorted(self.layer.expert_numbers, key=str), device=self.layer.device)
        choices = mistaken_choices(self.mixture, self.parts, self.tokens)
        choices["experts in string order, 10 before 2"] = Choice(
            in_string_order[self.choice.experts], self.choice.weights
        )
        for name, choice in choices.items():
            if not self._has_the_right_experts(choice):
                yield f"wrong experts: {name}", partial(self._rerouted, choice)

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
                trial = self.layer.expert(number).on(x)
            elif not trial.x.equal(x):
                trial = Trial(trial.matrices, trial.extras, x)
            if choice is None:
                self._trials[number] = trial
            return self._padded(trial, variant)

        return routed_output(self.mixture, self.parts, self.tokens.x, choice or self.choice, answer)

    def _shared_branch(self, variant: Variant | None, parts: Mapping[str, Tensor] | None = None) -> Tensor | None:
        for operands, trial in self._shared:
            y = self._padded(trial, variant or Variant(self.layer.form(operands.ffn)))
            return shared_output(self.mixture, self.parts if parts is None else parts, self.tokens.x, y)
        return None

    def _padded(self, trial: Trial, variant: Variant) -> Tensor:
        y = trial.output(variant, self.channels)
        return pad(y, (0, trial.x.shape[1] - y.shape[1]))
