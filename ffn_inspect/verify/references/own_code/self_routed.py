"""Run a repository's mixture with all that surrounds its experts loaded, so that it routes in its own way."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.references.whole_model import Placed
from ffn_inspect.verify.results import UnconfirmedError

_LOUD = 4096.0  # so that rounding what the mixture adds to an answer does not show in it
_SAME_TOKEN = 1e-5


class SelfRoutedMixture(OwnMixture):
    """`around` are the tensors by name, the router's first. An expert must have been asked for before it runs."""

    def __init__(self, apart: OwnMixture, loaded: LoadedCase, around: Mapping[str, Tensor], x: Tensor) -> None:
        super().__init__(apart._whole, loaded, apart._shared)
        self._apart, self._around, self._x = apart, around, x

    def pass_on_scope(self) -> None:
        """The reference writes its notes from the mixture that it made itself."""
        apart = self._apart
        apart.drops_tokens, apart.has_second_input = self.drops_tokens, self.has_second_input
        apart.has_addend, apart.has_rounds = self.has_addend, self.has_rounds

    @property
    def _probes(self) -> Tokens:
        return Tokens(self._x)

    @cached_property
    def _parts(self) -> dict[str, Placed]:
        beside = self._experts.placed
        return {name: self._whole.load({name: values}, beside=beside) for name, values in self._around.items()}

    @property
    def _router(self) -> Placed:
        return next(iter(self._parts.values()))

    @cached_property
    def module(self) -> nn.Module:
        return sum(self._parts.values(), self._experts.placed).owner

    def _modality_arguments(self, tokens: Tokens) -> dict[str, Tensor]:
        return {}

    @cached_property
    def _is_loose(self) -> bool:
        return False

    def _refuse_routing_by_sequence(self) -> None:
        """Nothing is claimed about how it routes."""

    def without_experts(self, x: Tensor) -> Tensor:
        return self._run(x, lambda _, rows, __: torch.zeros_like(rows), with_shared=False)

    def routing_weights(self, x: Tensor) -> Tensor:
        """[tokens, experts]. If expert `first + n` answers with the `n`th unit vector, the sum spells them out."""
        channels, rest = torch.arange(self._width, device=x.device), self.without_experts(x)

        def spelt(first: int) -> Tensor:
            def unit(number: int, rows: Tensor, weights: Tensor | None) -> Tensor:
                vectors = torch.zeros_like(rows) + _LOUD * (channels == number - first)
                return vectors if weights is None else weights * vectors

            return (self._run(x, unit, with_shared=False) - rest)[:, : self._experts.count - first] / _LOUD

        return torch.cat([spelt(first) for first in self._firsts], -1)

    def input_factor(self) -> float:
        """By which the tokens are multiplied on their way to the experts."""
        given = [self._x[:0]]

        def note(_: int, rows: Tensor, __: Tensor | None) -> Tensor:
            given.append(rows[rows.any(-1)])
            return torch.zeros_like(rows)

        self._run(self._x, note, with_shared=False)
        rows = torch.cat(given)
        if not len(rows) or rows.shape[-1] != self._x.shape[-1]:
            raise UnconfirmedError("no probe reaches an expert")
        sizes = self._x.norm(dim=-1)
        tokens = (rows @ self._x.T / sizes).argmax(-1)
        return float(f"{float((rows.norm(dim=-1) / sizes[tokens]).median()):.6g}")

    def with_answers(self, x: Tensor, inputs: Tensor, answers: Mapping[int, Tensor], with_shared: bool) -> Tensor:
        """`answers` are each expert's to the `inputs`. Anything else that it is asked gets zero."""

        def answer(number: int, rows: Tensor, weights: Tensor | None) -> Tensor:
            if number not in answers:
                return torch.zeros_like(rows)
            distances, tokens = ((rows[:, None] - inputs).norm(dim=-1) / inputs.norm(dim=-1)).min(-1)
            outputs: Tensor = answers[number][tokens] * (distances < _SAME_TOKEN)[:, None]
            return outputs if weights is None else weights * outputs

        return self._run(x, answer, with_shared)

    def _run(self, x: Tensor, answer: Answer, with_shared: bool) -> Tensor:
        output = self.output(Tokens(x), answer, with_shared)
        if not output.isfinite().all():
            raise UnconfirmedError("the reference's output is not finite")
        return output

    def refuse_further_inputs(self) -> None:
        """Stand-ins read only an expert's tokens and weights, and would hide what else the mixture computes for it."""

        def refuse(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
            states = [tensor for tensor in tensors if tensor.is_floating_point() and tensor.shape[-1:] > (1,)]
            if any(not tensor.equal(states[0]) for tensor in states[1:] if tensor.ndim > 1):
                raise UnconfirmedError(f"{self.title} gives its experts more than their tokens and weights")

        members = self._experts.module.children() if self._experts.is_modular else ()
        standing_in = self._standing_in(lambda _, rows, __: rows, with_shared=False, device=self._x.device)
        with standing_in, ExitStack() as hooks:
            for expert in islice(members, self._experts.count):  # ahead of the hooks that drop the further arguments
                hooks.enter_context(expert.register_forward_pre_hook(refuse, prepend=True, with_kwargs=True))
            self._call(self._probes)
