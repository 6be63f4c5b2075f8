"""Run the MoE module of a repository's model, whose calls follow no convention."""

from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ffn_inspect.compute.device import is_gpu_fault
from ffn_inspect.compute.model_code.isolate import other_parts
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.verify.loaded_case import Operands
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.ffn_module import are_same
from ffn_inspect.verify.references.mixture_module import Experts, MixtureModule
from ffn_inspect.verify.references.own_code import arguments
from ffn_inspect.verify.references.own_code.enclosure import Enclosure, enclosure
from ffn_inspect.verify.references.own_code.outputs import returning_states
from ffn_inspect.verify.references.own_code.own_experts import OwnExperts
from ffn_inspect.verify.references.own_code.own_model import OwnModel
from ffn_inspect.verify.results import UnconfirmedError

_IN_A_SEQUENCE = 16  # tokens
_CHANGED = 1e-3


class OwnMixture(MixtureModule):
    _whole: OwnModel
    drops_tokens = False  # once it has been seen to
    has_second_input = has_addend = has_rounds = False
    _addend: Tensor | None = None  # zeros, except while it is tried
    _is_one_sequence = False  # each token is a sequence of its own, except while the other way is tried

    def _new_experts(self, first: Operands) -> Experts:
        return OwnExperts(self._whole, self._loaded, first)

    @property
    def _probes(self) -> Tokens:
        return self._loaded.router_probes

    @cached_property
    def _is_loose(self) -> bool:
        """Other experts are run by the layer itself, which is then the module around them."""
        return self._experts.is_told and super()._is_loose

    @cached_property
    def _enclosure(self) -> Enclosure | None:
        placed = [self._experts.placed, *self._parts.values()]
        kept = {self._experts.module, *self._shared, *(holder for some in placed for holder in some.holders)}
        others = list(other_parts(self.module, kept))
        token = self._probes.only(torch.arange(1, device=self._loaded.device))
        return enclosure(others, self._router.owner, token.x, partial(self._call_whole, token.ids))

    def _call(self, tokens: Tokens) -> Tensor:
        call = partial(self._call_whole, tokens.ids)
        with self._whole.placement.applied():
            if self._is_loose:
                return super()._call(tokens)
            return self._enclosure.output(tokens.x, call) if self._enclosure else call(tokens.x)

    def _call_whole(self, ids: Tensor | None, x: Tensor) -> Tensor:
        streams = [name for name in arguments.further_parameters(self.module) if arguments.TOKENS.fullmatch(name)]
        self.has_second_input = bool(streams)

        def lay_out(is_flat: bool, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, object]) -> Any:
            states = args[0].transpose(0, 1).contiguous() if self._is_one_sequence else args[0]
            states = states.flatten(0, 1) if is_flat else states
            addend = torch.zeros_like(states) if self._addend is None else self._addend.reshape(states.shape)
            given = dict.fromkeys(streams, states) | dict.fromkeys(self._addends, addend)
            return (states,), kwargs | {name: tensor.clone() for name, tensor in given.items()}

        def call(is_flat: bool) -> Tensor:
            with self.module.register_forward_pre_hook(partial(lay_out, is_flat), with_kwargs=True):
                return super(OwnMixture, self)._call(Tokens(x, ids))

        with returning_states(self.module, x.shape[-1]):
            try:
                return call(is_flat=False)
            except (ValueError, RuntimeError, IndexError, AssertionError) as error:
                if is_gpu_fault(error):
                    raise
                # The layer may flatten the batch, so that the module can say `tokens, width = x.shape`.
                with suppress(ValueError, RuntimeError, IndexError, AssertionError):
                    return call(is_flat=True)
                raise

    def _other_arguments(self, required: list[str]) -> dict[str, object]:
        names = [name for name in arguments.further_parameters(self.module) if name != "input_ids"]
        others = {name: arguments.plain_text_argument(name, self._loaded.case.ffn.layer) for name in names}
        rounds = [name for name in names if arguments.ROUND.fullmatch(name)]
        if len(rounds) == 1 and self._router_number is not None:
            others[rounds[0]] = self._router_number
            self.has_rounds = True
        return others

    @cached_property
    def _router_number(self) -> arguments.RouterNumber | None:
        """Its place in the mixture's list of routers, if it lies in one."""
        lists = [child for child in self.module.children() if isinstance(child, nn.ModuleList)]
        for routers in lists:
            for number, router in enumerate(routers):
                if router is not None and self._router.owner in router.modules():
                    return arguments.RouterNumber(routers, number)
        return None

    @cached_property
    def _addends(self) -> list[str]:
        return [name for name in arguments.further_parameters(self.module) if arguments.ADDEND.fullmatch(name)]

    def output(self, tokens: Tokens, answer: Answer, with_shared: bool) -> Tensor:
        if self._addends and not self._at_most_adds_its_addend:
            raise UnconfirmedError(f"{self.title} does more with {self._addends[0]} than add it to its output")
        if self._adds_its_input:
            raise UnconfirmedError(f"{self.title} adds its input to the output of its experts")
        if self._enclosure and not self._lies_between_its_norms:
            raise UnconfirmedError(f"the mixture cannot be run apart from the rest of {self.title}")
        if not self._has_a_capacity:
            self._refuse_routing_by_sequence()
            return super().output(tokens, answer, with_shared)
        with self._standing_in(answer, with_shared, tokens.x.device):  # a token alone finds every expert empty
            positions = torch.arange(len(tokens.x), device=tokens.x.device).split(1)
            return torch.cat([self._call(tokens.only(position)) for position in positions])

    def expert_weights(self, tokens: Tokens) -> Tensor:
        weights = super().expert_weights(tokens)
        if self.drops_tokens and weights.shape[-1] > 2 and weights.all():
            raise UnconfirmedError(f"every expert of {self.title} takes a lone token, so the experts choose the tokens")
        return weights

    def _refuse_routing_by_sequence(self) -> None:
        if self._heeds_the_sequence:
            raise UnconfirmedError(f"{self.title} treats a token according to the others in its sequence")

    @cached_property
    def _heeds_the_sequence(self) -> bool:
        """As a router does that reads the mean of a sequence. With a token to each, it looks like any other."""
        probes = self._probes
        tokens = probes.only(torch.arange(len(probes.x), device=probes.x.device)[:_IN_A_SEQUENCE])
        apart = super().output(tokens, _distinct, with_shared=False)
        try:
            with patch.object(self, "_is_one_sequence", True):
                together = super().output(tokens, _distinct, with_shared=False)
        except UnconfirmedError:  # its further arguments have a row for each token
            return False
        # Rounding may tip the choice for a token or two.
        is_changed = (together - apart).norm(dim=-1) > _CHANGED * apart.norm(dim=-1)
        return bool(4 * is_changed.sum() > len(is_changed))

    @cached_property
    def _at_most_adds_its_addend(self) -> bool:
        """If so, zeros in its place hide nothing of the router or the experts."""
        addend = self._probes.x.flip(-1)
        without, given_without = self._run_with_addend(torch.zeros_like(addend))
        output, given = self._run_with_addend(addend)
        if len(given) != len(given_without) or not all(map(torch.equal, given, given_without)):
            return False
        if output.equal(without):
            return True
        errors = (output - without - addend).norm(dim=-1)
        bounds = self._loaded.tolerance() * (without.norm(dim=-1) + addend.norm(dim=-1))
        self.has_addend = bool((errors <= bounds).all())
        return self.has_addend

    def _run_with_addend(self, addend: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The output, and each tensor that the experts were given, as their stand-ins read only the first."""
        given: list[Tensor] = []

        def note(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            given.extend(value.clone() for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor))

        probes = self._probes
        standing_in = self._standing_in(_distinct, with_shared=True, device=probes.x.device)
        with patch.object(self, "_addend", addend), standing_in, ExitStack() as hooks:
            for module in self._experts.module.modules():  # ahead of the hooks that drop the further arguments
                hooks.enter_context(module.register_forward_pre_hook(note, prepend=True, with_kwargs=True))
            return self._call(probes), given

    @cached_property
    def _adds_its_input(self) -> bool:
        """A residual is no part of the mixture, and would pass for a fault in it."""
        probes = self._probes
        tokens = probes.only(torch.arange(2, device=probes.x.device))
        output = super().output(tokens, lambda _, x, __: torch.zeros_like(x), with_shared=False)
        factor = (output * tokens.x).sum() / tokens.x.square().sum()  # DeepNorm scales it
        return bool(output.any()) and are_same(output, factor * tokens.x)

    @cached_property
    def _lies_between_its_norms(self) -> bool:
        """Whether the probes reach its router and its experts, and their answers the place where output is taken."""
        probes = self._probes
        tokens = probes.only(torch.arange(2, device=probes.x.device))
        of_router: list[Tensor] = []
        of_experts: list[Tensor] = []

        def ones(_: int, x: Tensor, __: Tensor | None) -> Tensor:
            of_experts.append(x)
            return torch.ones_like(x)

        def note(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            of_router.extend(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))

        with self._router.owner.register_forward_pre_hook(note, with_kwargs=True):
            output = super().output(tokens, ones, with_shared=False)
        return all(any(x.any() for x in seen) for seen in (of_router, of_experts, [output]))

    @cached_property
    def _has_a_capacity(self) -> bool:
        """Whether copies of one token, which all want the same experts, fare differently from that token alone."""
        probes = self._probes
        first = torch.zeros(len(probes.x), dtype=torch.long, device=probes.x.device)

        def ones(_: int, x: Tensor, weights: Tensor | None) -> Tensor:
            return torch.ones_like(x) * (1 if weights is None else weights)

        # JetMoE reads its stacks directly for a single token, so that nothing could answer in their place.
        few = first[:2] if isinstance(self._experts, OwnExperts) and self._experts.stacks else first[:1]
        crowded, alone = (super(OwnMixture, self).output(probes.only(some), ones, False) for some in (first, few))
        self.drops_tokens = not torch.allclose(crowded, alone[:1], rtol=1e-3, atol=1e-6, equal_nan=True)
        return self.drops_tokens


def _distinct(number: int, x: Tensor, weights: Tensor | None) -> Tensor:
    """Answers by which the output tells the experts apart."""
    return x.roll(number + 1, -1) * (1 if weights is None else weights)
