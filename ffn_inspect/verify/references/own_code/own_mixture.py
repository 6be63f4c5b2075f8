"""Run the MoE module of a repository's model, whose calls follow no convention."""

import inspect
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.containment import Guard, contained
from ffn_inspect.verify.references.mixture_module import Experts, MixtureModule
from ffn_inspect.verify.references.own_code.outputs import returning_states
from ffn_inspect.verify.references.own_code.own_model import OwnModel
from ffn_inspect.verify.references.own_code.sorted_stacks import sorted_stacks
from ffn_inspect.verify.results import UnconfirmedError

_EXPERT_NUMBER = re.compile(r"(expert_?)?(idx|id|index)|expert|e|i")
_TOKEN_COUNTS = re.compile(r"(num_)?tokens_per_expert")
_IS_OFF_IN_INFERENCE = re.compile(r"(output|return)_\w+|(is_)?training")
_ROUTING_WEIGHTS = re.compile(r"(routing_|expert_|gate_)?weights?")
_OF_OTHER_MEDIA = re.compile(r"(image|video|audio)_\w*(indices|positions)")


class OwnExperts(Experts):
    """There are three more shapes: `forward(x, expert_idx)`, `forward(x, tokens_per_expert)` and `SortedStacks`."""

    _whole: OwnModel

    def __init__(self, whole: OwnModel, loaded: LoadedCase, first: Operands) -> None:
        super().__init__(whole, loaded, first)
        self._further_results: tuple[None, ...] = ()
        if isinstance(self.module, nn.ModuleList | nn.ModuleDict):
            with suppress(UnconfirmedError), self.placed.owner.register_forward_hook(self._note_further_results):
                self(torch.zeros(1, first.ffn.down.outputs, device=whole.device))

    def _find_module(self) -> None:
        owner = self.placed.owner
        methods = [name for name, value in vars(type(owner)).items() if _takes_an_expert_number(value)]
        is_listed = all(isinstance(holder, nn.ParameterList) for holder in self.placed.holders)
        self._method = methods[0] if len(methods) == 1 and (is_listed or not self._is_stored_apart) else None
        self.stacks = None if self._is_stored_apart else sorted_stacks(self.placed, self._down_name, self.count)
        self._takes_counts = False
        if self._method is None and self.stacks is None:
            super()._find_module()
            if not self.is_modular and _takes_token_counts(self.module):
                self._takes_counts = self.is_modular = True  # each expert can answer for itself
        else:
            self.module, self.title = owner, type(owner).__name__
            self.is_modular, self.is_told = True, False

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        with self._whole.placement.applied():
            return self._output(x, weights)

    def _output(self, x: Tensor, weights: Tensor | None) -> Tensor:
        if self.stacks:
            return self.stacks.first_expert(x)
        if self._takes_counts:
            counts = torch.zeros(self.count, dtype=torch.long, device=x.device)
            counts[0] = len(x)  # a stack has the expert that is held in front
            with contained(f"running {self.title}"), Guard(self.module, x.device):
                return self.module(x.clone(), counts).reshape(x.shape)  # type: ignore[no-any-return]
        if self._method is None:
            return self._flat_or_batched(x, weights)
        with contained(f"running {self.title}"), Guard(self.module, x.device):
            place = self._held if self._is_stored_apart else 0  # a stack has the expert that is held in front
            output: Tensor = getattr(self.module, self._method)(x.clone(), place)
        return output.reshape(x.shape)

    def _flat_or_batched(self, x: Tensor, weights: Tensor | None) -> Tensor:
        """Some mixtures give each expert a batch of one, and their experts count on its three dimensions."""
        if weights is None and self.is_modular and _needs_routing_weights(self.placed.owner):
            weights = x.new_ones(len(x), 1)
        try:
            return super().__call__(x, weights)
        except UnconfirmedError:
            if self.is_modular and weights is None:
                with suppress(UnconfirmedError):
                    return super().__call__(x[None])[0]
            raise

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        def one(x: Tensor, *number: int, **named: int) -> Tensor:
            (expert,) = *number, *named.values()
            return answer(int(expert), x.reshape(-1, x.shape[-1]), None).reshape(x.shape) if x.numel() else x

        def counted(x: Tensor, *counts: Tensor, **named: Tensor) -> Tensor:
            (sizes,) = *counts, *named.values()
            return torch.cat([one(rows, number) for number, rows in enumerate(x.split([int(n) for n in sizes]))])

        standing_in: AbstractContextManager[object]
        if self.stacks:
            standing_in = self.stacks.answering(answer)
        elif self._takes_counts:
            standing_in = patch.object(self.module, "forward", counted)
        elif self._method:
            standing_in = patch.object(self.module, self._method, one)
        else:
            standing_in = super().answering(answer)
        with standing_in, ExitStack() as hooks:
            for expert in self.module.children() if self._further_results else ():
                hooks.enter_context(expert.register_forward_hook(lambda _, __, y: (y, *self._further_results)))
            yield

    def _note_further_results(self, _: nn.Module, __: object, result: object) -> None:
        """As in Megatron, an expert may return `(output, None)`, and so must what answers in its place."""
        if isinstance(result, tuple) and all(item is None for item in result[1:]):
            self._further_results = result[1:]


def _needs_routing_weights(expert: nn.Module) -> bool:
    """As in the first Mixtral, where each expert multiplies its output by them."""
    others = list(inspect.signature(expert.forward).parameters.values())[1:]
    return any(other.default is other.empty and _ROUTING_WEIGHTS.fullmatch(other.name) for other in others[:1])


def _takes_token_counts(module: nn.Module) -> bool:
    """As in Megatron, one module is given the tokens in the order of their experts, and how many each has."""
    others = list(inspect.signature(module.forward).parameters)[1:]
    return len(others) == 1 and bool(_TOKEN_COUNTS.fullmatch(others[0]))


def _takes_an_expert_number(method: object) -> bool:
    names = list(inspect.signature(method).parameters) if inspect.isfunction(method) else []
    return len(names) == 3 and bool(_EXPERT_NUMBER.fullmatch(names[2]))


class OwnMixture(MixtureModule):
    _whole: OwnModel
    drops_tokens = False  # once it has been seen to

    def _new_experts(self, first: Operands) -> Experts:
        return OwnExperts(self._whole, self._loaded, first)

    def _call(self, tokens: Tokens) -> Tensor:
        with self._whole.placement.applied(), returning_states(self.module):
            try:
                return super()._call(tokens)
            except ValueError:  # as in `tokens, width = x.shape`, where the layer has flattened the batch
                with self.module.register_forward_pre_hook(lambda _, args: (args[0].flatten(0, 1), *args[1:])):
                    return super()._call(tokens)

    def _other_arguments(self, required: list[str]) -> dict[str, object]:
        """A block may be told where the tokens of images or sound lie. The probes are text, so there are none."""
        spans = [name for name in required if _OF_OTHER_MEDIA.fullmatch(name)]
        arguments = super()._other_arguments(required) | {name: [] for name in spans}
        arguments |= {name: False for name in required if _IS_OFF_IN_INFERENCE.fullmatch(name)}
        return arguments | {name: self._loaded.case.ffn.layer for name in required if name in ("layer_idx", "layer_id")}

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

        # JetMoE reads its stacks directly for a single token, so that nothing could answer in their place.
        few = first[:2] if isinstance(self._experts, OwnExperts) and self._experts.stacks else first[:1]
        crowded, alone = (super(OwnMixture, self).output(probes.only(some), ones, False) for some in (first, few))
        self.drops_tokens = not torch.allclose(crowded, alone[:1], rtol=1e-3, atol=1e-6, equal_nan=True)
        return self.drops_tokens
