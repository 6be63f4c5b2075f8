"""transformers' mixtures that need more than `MixtureModule` does."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ffn_inspect.checkpoint import EXPERT
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.detect.catalog.special_cases import MAY_IGNORE_ITS_ROUTER
from ffn_inspect.detect.config import model_type_of
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.mixture_module import Experts, MixtureModule
from ffn_inspect.verify.references.own_code.sorted_stacks import sorted_stacks
from ffn_inspect.verify.references.whole_model import Placed, WholeModel
from ffn_inspect.verify.results import UnconfirmedError
from ffn_inspect.wording import ranges


def mixture_module(whole: WholeModel, loaded: LoadedCase, shared: list[nn.Module]) -> MixtureModule:
    mixture = loaded.case.ffn.mixture
    if mixture and mixture.modality:
        return _OfOneModality(whole, loaded, shared)
    if model_type_of(loaded.checkpoint.config) in MAY_IGNORE_ITS_ROUTER:
        return _MayIgnoreItsRouter(whole, loaded, shared)
    return _OfAnyShape(whole, loaded, shared)


class _OfAnyShape(MixtureModule):
    def _new_experts(self, first: Operands) -> Experts:
        return _PerhapsSortedStacks(self._whole, self._loaded, first)


class _PerhapsSortedStacks(Experts):
    """JetMoE's block has a stack for each projection, as it had in its own repository."""

    def _find_module(self) -> None:
        self._stacks = None if self._is_stored_apart else sorted_stacks(self.placed, self._down_name, self.count)
        if self._stacks is None:
            super()._find_module()
            return
        self.module, self.title = self.placed.owner, type(self.placed.owner).__name__
        self.is_modular, self.is_told = True, False
        for stack in self.placed.holders:  # each loops over its experts, of which it holds one
            vars(stack)["num_experts"] = 1

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self._stacks.first_expert(x) if self._stacks else super().__call__(x, weights)

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        with self._stacks.answering(answer) if self._stacks else super().answering(answer):
            yield


class _MayIgnoreItsRouter(MixtureModule):
    """The router is judged by the weights that it hands on. A sum that does not follow them proves nothing."""

    def expert_weights(self, tokens: Tokens) -> Tensor:
        return self._handed_and_applied(tokens)[0]

    def output(self, tokens: Tokens, answer: Answer, with_shared: bool) -> Tensor:
        handed, applied = self._handed_and_applied(tokens)
        if not torch.allclose(_shares(handed), _shares(applied), rtol=1e-4, atol=0):
            run = ranges(applied.any(0).nonzero().flatten().tolist())
            fault = f"transformers' {self.title} runs experts {run} in place of those that its router chose"
            raise UnconfirmedError(f"{fault}; that is a fault of transformers, and not of this checkpoint")
        return super().output(tokens, answer, with_shared)

    def _handed_and_applied(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        arguments: list[Tensor] = []
        with self._experts.module.register_forward_pre_hook(lambda _, args: arguments.extend(args)):
            applied = self._plain.expert_weights(tokens)
        is_handed = bool(arguments) and arguments[-1].shape == applied.shape and arguments[-1].is_floating_point()
        return arguments[-1] if is_handed else applied, applied

    @cached_property
    def _plain(self) -> MixtureModule:
        plain = MixtureModule(self._whole, self._loaded, self._shared)
        plain._loaded_experts = self._experts
        return plain


class _OfOneModality(MixtureModule):
    """The block around both mixtures is told each token's type. The other mixture holds NaN, so its use would show."""

    def _new_experts(self, first: Operands) -> Experts:
        kind = _HalfOfTheExperts if first.ffn.down.weight.per_expert else Experts
        return kind(self._whole, self._loaded, first)

    @cached_property
    def module(self) -> nn.Module:
        self._parts  # noqa: B018  (this loads the routers)
        placed = self._experts.placed
        path = placed.path
        while path:
            path = path.rpartition(".")[0]
            if _token_types_argument(placed.model.get_submodule(path)):
                return placed.model.get_submodule(path)
        raise UnconfirmedError("no module around the experts is told the tokens' types")

    def _modality_arguments(self, tokens: Tokens) -> dict[str, Tensor]:
        is_image = self._loaded.routable.modality == "image"
        types = torch.full((len(tokens.x), 1), int(is_image), device=tokens.x.device)
        return {str(_token_types_argument(self.module)): types}

    @contextmanager
    def _standing_in(self, answer: Answer, with_shared: bool, device: torch.device) -> Iterator[None]:
        own = next(child for child in self.module.children() if self._experts.module in child.modules())
        others = [child for child in self.module.children() if type(child) is type(own) and child is not own]
        with ExitStack() as stand_ins:
            for part in (part for other in others for part in other.modules()):
                unusable = {name: _not_a_number(w.shape, device) for name, w in part.named_parameters(recurse=False)}
                stand_ins.enter_context(patch.dict(part._parameters, unusable))
            with super()._standing_in(answer, with_shared, device):
                yield


class _HalfOfTheExperts(Experts):
    """transformers splits one list of experts between two mixtures, so each is loaded with one of the other half."""

    def __init__(self, whole: WholeModel, loaded: LoadedCase, first: Operands) -> None:
        checkpoint = loaded.checkpoint
        own_shapes = {weight.name: weight.shape for weight in first.ffn.weights}
        others = [w for w in checkpoint.weights if own_shapes.get(w.name, w.shape) != w.shape]
        self._companion = {
            w.name.replace(EXPERT, str(min(checkpoint.expert_ids(w)))): _not_a_number(w.shape, loaded.device)
            for w in others
        }
        super().__init__(whole, loaded, first)

    def _load(self, tensors: dict[str, Tensor], beside: Placed | None) -> Placed:
        both = self._whole.load(tensors | self._companion, self.count, beside)
        own = (name for name in both.names if not both.model.get_parameter(name).isnan().all())
        return Placed(both.model, tuple(own))


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True)


def _token_types_argument(module: nn.Module) -> str | None:
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in parameters if name.endswith("token_type_ids")), None)


def _not_a_number(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.full((), torch.nan, device=device).expand(shape)
