"""Run the MoE module of a repository's model, whose calls follow no convention."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from unittest.mock import patch

import torch
from torch import Tensor

from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.verify.loaded_case import Operands
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.containment import Guard, contained
from ffn_inspect.verify.references.mixture_module import Experts, MixtureModule

_EXPERT_NUMBER = re.compile(r"(expert_?)?(idx|id|index)|expert|e")


class OwnExperts(Experts):
    """There is a fourth shape: a stack that runs one expert at a time, as in `forward(x, expert_idx)`."""

    def _find_module(self) -> None:
        owner = self.placed.owner
        methods = [name for name, value in vars(type(owner)).items() if _takes_an_expert_number(value)]
        self._method = methods[0] if len(methods) == 1 and not self._is_stored_apart else None
        if self._method is None:
            super()._find_module()
        else:
            self.module, self.title = owner, type(owner).__name__
            self.is_modular, self.is_told = True, False

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if self._method is None:
            return super().__call__(x, weights)
        with contained(f"running {self.title}"), Guard(self.module, x.device):
            output: Tensor = getattr(self.module, self._method)(x.clone(), 0)  # the place of the expert that is held
        return output.reshape(x.shape)

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        def one(x: Tensor, *number: int, **named: int) -> Tensor:
            (expert,) = *number, *named.values()
            return answer(int(expert), x.reshape(-1, x.shape[-1]), None).reshape(x.shape) if x.numel() else x

        with super().answering(answer) if self._method is None else patch.object(self.module, self._method, one):
            yield


def _takes_an_expert_number(method: object) -> bool:
    names = list(inspect.signature(method).parameters) if inspect.isfunction(method) else []
    return len(names) == 3 and bool(_EXPERT_NUMBER.fullmatch(names[2]))


class OwnMixture(MixtureModule):
    drops_tokens = False  # once it has been seen to

    def _new_experts(self, first: Operands) -> Experts:
        return OwnExperts(self._whole, self._loaded, first)

    def output(self, tokens: Tokens, answer: Answer, with_shared: bool) -> Tensor:
        if not self._has_a_capacity:
            return super().output(tokens, answer, with_shared)
        # A token alone finds every expert empty. Each expert is still asked once, for all of its tokens.
        asked: dict[int, list[tuple[Tensor, Tensor | None]]] = {}

        def note(number: int, x: Tensor, weights: Tensor | None) -> Tensor:
            asked.setdefault(number, []).append((x.clone(), weights))
            return torch.zeros_like(x)

        self._one_by_one(tokens, note, with_shared=False)
        answers: dict[int, Iterator[Tensor]] = {}
        for number, calls in asked.items():
            inputs, weights = [x for x, _ in calls], [w for _, w in calls if w is not None]
            together = answer(number, torch.cat(inputs), torch.cat(weights) if weights else None)
            answers[number] = iter(together.split([len(x) for x in inputs]))
        return self._one_by_one(tokens, lambda number, *_: next(answers[number]).clone(), with_shared)

    def _one_by_one(self, tokens: Tokens, answer: Answer, with_shared: bool) -> Tensor:
        with self._standing_in(answer, with_shared, tokens.x.device):
            positions = torch.arange(len(tokens.x), device=tokens.x.device).split(1)
            return torch.cat([self._call(tokens.only(position)) for position in positions])

    @cached_property
    def _has_a_capacity(self) -> bool:
        """Whether copies of one token, which all want the same experts, fare differently from that token alone."""
        probes = self._loaded.router_probes
        first = torch.zeros(len(probes.x), dtype=torch.long, device=probes.x.device)

        def ones(_: int, x: Tensor, weights: Tensor | None) -> Tensor:
            return torch.ones_like(x) * (1 if weights is None else weights)

        crowded, alone = (super(OwnMixture, self).output(probes.only(some), ones, False) for some in (first, first[:1]))
        self.drops_tokens = not torch.allclose(crowded, alone, rtol=1e-3, atol=1e-6, equal_nan=True)
        return self.drops_tokens
