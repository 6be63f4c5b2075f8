"""Run the reference's MoE module while it holds one expert at a time.

The module runs with its experts stood in for: once to note what each would receive, and again, after each has really
been run on that, with their answers.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from itertools import islice
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ffn_inspect.checkpoint.mlx import is_for_mlx
from ffn_inspect.compute.mixture import choose
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.detect.config import has_own_code
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.references import Answer, Runnable
from ffn_inspect.verify.references.containment import Guard, contained
from ffn_inspect.verify.references.ffn_module import first_of
from ffn_inspect.verify.references.whole_model import Placed, WholeModel, only_around_experts
from ffn_inspect.verify.results import UnconfirmedError

_TOKENS_AT_ONCE = 32  # Llama 4 copies every token for every expert
_LONGEST_SEQUENCE = 4097
# llm-compressor and code for transformers 4 give each expert a module, and mlx-lm stacks each projection by itself.
_SPLIT = re.compile(
    r"(?P<mixture>.+)\.(experts(\.\d+)?|switch_mlp)\.(?P<role>gate|up|down)_proj\.(?P<kind>weight|bias)"
)


class Experts:
    """Experts come in three shapes: a module each, a stack that is told the router's choice, or one that is not."""

    def __init__(self, whole: WholeModel, loaded: LoadedCase, first: Operands) -> None:
        self._whole, self.count = whole, len(loaded.expert_numbers)
        self._joins = False
        try:
            self.placed = self._load(first.tensors, None)
        except UnconfirmedError:
            modules = (module for model in whole.models for module in model.modules())
            self._stack = next((module for module in modules if "is_concatenated" in vars(module)), None)
            checkpoint = loaded.checkpoint
            has_an_installed_stack = self._stack is not None and has_own_code(checkpoint.config)
            may_be_split = checkpoint.quantization or is_for_mlx(checkpoint) or has_an_installed_stack
            joined = _joined(first.tensors, self._stack) if may_be_split else None
            if not joined:
                raise
            self.placed = whole.load(joined, self.count)
            self._joins = whole.has_joined_experts = True
        self._held = first.expert
        # A norm after each expert that we do not recompute is no part of the comparison.
        self._skips_norm = any(extra.is_left_out for extra in first.ffn.extras)
        self._is_stored_apart = first.ffn.down.weight.per_expert
        self._down_name = first.ffn.down.weight.name
        self._find_module()

    def _find_module(self) -> None:
        model, path = self.placed.model, self.placed.path
        outer = path.rpartition(".")[0]
        self.is_modular = isinstance(model.get_submodule(outer), nn.ModuleList | nn.ModuleDict) and "expert" in outer
        self.path = outer if self.is_modular or outer.endswith("experts") else path
        self.module = model.get_submodule(self.path)
        arguments = inspect.signature(self.module.forward).parameters
        self.is_told = not self.is_modular and len(arguments) >= 3
        if not self.is_modular and not self.path.endswith("experts"):
            raise UnconfirmedError(f"the experts of {type(self.module).__name__} cannot be run apart from its router")
        self.title = type(self.placed.owner if self.is_modular else self.module).__name__

    def _load(self, tensors: dict[str, Tensor], beside: Placed | None) -> Placed:
        with only_around_experts(beside) if beside else nullcontext():
            return self._whole.load(tensors, self.count, beside)

    def hold(self, expert: Operands) -> None:
        if expert.expert != self._held:
            self.placed.free()
            tensors = _joined(expert.tensors, self._stack) if self._joins else expert.tensors
            self.placed = self._load(tensors, self.placed)
            self._held = expert.expert

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        module = self.placed.owner if self.is_modular else self.module
        with contained(f"running {self.title}"), self._without_left_out_norm(module), Guard(module, x.device):
            if not self.is_told:
                arguments = [x.clone()] if weights is None else [x.clone(), weights]
                return first_of(module(*arguments)).reshape(x.shape)
            # The stack has been cut down to this expert, which is therefore number 0.
            first = torch.zeros(len(x), 1, dtype=torch.long, device=x.device)
            weights = torch.ones(len(x), 1, device=x.device) if weights is None else weights
            return first_of(module(x.clone(), first, weights)).reshape(x.shape)

    @contextmanager
    def _without_left_out_norm(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as stand_ins:
            for name, child in module.named_children() if self._skips_norm else ():
                if name.startswith("post") and name.endswith("norm"):
                    stand_ins.enter_context(patch.object(child, "forward", lambda y, *_: y))
            yield

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        def one(number: int, x: Tensor, weights: Tensor | None = None) -> Tensor:
            """DeepSeek's scripts let each expert apply its routing weights."""
            return answer(number, x.reshape(-1, x.shape[-1]), weights).reshape(x.shape) if x.numel() else x

        def told(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
            rows = x.reshape(-1, x.shape[-1])
            chosen, weights, y = chosen.reshape(len(rows), -1), weights.reshape(len(rows), -1), torch.zeros_like(rows)
            for number in chosen.unique().tolist():
                tokens, ranks = torch.where(chosen == number)
                y.index_add_(0, tokens, answer(number, rows[tokens], weights[tokens, ranks, None]))
            return y.reshape(x.shape)

        def untold(x: Tensor) -> Tensor:
            copies = x.reshape(self.count, -1, x.shape[-1])
            return torch.cat([answer(n, rows, None) if rows.any() else rows for n, rows in enumerate(copies)])

        with ExitStack() as stand_ins:
            # Zero experts may follow in the list, and answer for themselves.
            for number, expert in enumerate(islice(self.module.children(), self.count) if self.is_modular else ()):
                stand_ins.enter_context(patch.object(expert, "forward", partial(one, number)))
            if not self.is_modular:
                stand_ins.enter_context(patch.object(self.module, "forward", told if self.is_told else untold))
            yield


def _joined(tensors: dict[str, Tensor], stack: nn.Module | None) -> dict[str, Tensor]:
    """One expert as a stack of the shape that transformers keeps in memory; nothing if its names are others.

    `stack` is such a module, and says how it keeps them, so the order that we detected does not reach it.
    """
    matches = [_SPLIT.fullmatch(name) for name in tensors]
    found = {(match["role"], match["kind"]): tensors[match.string] for match in matches if match}
    kinds = {kind for _, kind in found}
    if not matches[0] or "weight" not in kinds or not len(found) == len(tensors) == 3 * len(kinds):
        return {}
    joined = {}
    for kind in kinds:
        gate, up, down = (
            found[role, kind].flatten(0, -2 if kind == "weight" else -1) for role in ("gate", "up", "down")
        )
        is_concatenated = getattr(stack, "is_concatenated", True)
        gate_up = torch.cat([gate, up]) if is_concatenated else torch.stack([gate, up], 1).flatten(0, 1)
        for name, tensor in (("gate_up_proj", gate_up), ("down_proj", down)):
            if kind == "bias":
                joined[f"{name}_bias"] = tensor
            else:
                joined[name] = tensor.T if getattr(stack, "is_transposed", False) else tensor
    return {f"{matches[0]['mixture']}.experts.{name}": tensor[None].contiguous() for name, tensor in joined.items()}


class MixtureModule:
    """Each part is loaded when it is first needed, so that experts can be compared where their router cannot."""

    def __init__(self, whole: WholeModel, loaded: LoadedCase, shared: list[nn.Module]) -> None:
        self._whole, self._loaded, self._shared = whole, loaded, shared
        self._width = loaded.case.ffn.down.outputs
        self._loaded_experts: Experts | None = None

    def expert(self, expert: Operands) -> Runnable:
        if self._loaded_experts is None:
            self._loaded_experts = self._new_experts(expert)
        self._loaded_experts.hold(expert)
        return self._loaded_experts

    def _new_experts(self, first: Operands) -> Experts:
        return Experts(self._whole, self._loaded, first)

    @property
    def _experts(self) -> Experts:
        if self._loaded_experts is None:
            self._loaded_experts = self._new_experts(self._loaded.leading_expert())
        return self._loaded_experts

    @cached_property
    def _parts(self) -> dict[str, Placed]:
        weights, beside = self._loaded.routable.weights, self._experts.placed
        parts = {}
        for role, values in self._loaded.stored_parts.items():
            try:
                parts[role] = self._whole.load({weights[role].name: values.to(self._loaded.device)}, beside=beside)
            except UnconfirmedError:
                if not weights[role].name.endswith(f".{role}"):  # one without a role may well be unused
                    raise
        return parts

    @property
    def _router(self) -> Placed:
        return self._parts[self._loaded.routable.routing.matrix_roles[0]]

    @cached_property
    def _is_loose(self) -> bool:
        """Gemma 4's router and experts lie in the decoder layer, with no module around just the two."""
        both = self._router + self._experts.placed
        return both.path.endswith(f".{self._loaded.case.ffn.layer}") and "Layer" in type(both.owner).__name__

    @cached_property
    def module(self) -> nn.Module:
        router = self._router
        around = (router + self._experts.placed).owner
        if self._is_loose:
            return next(child for child in around.children() if router.owner in child.modules())
        return around

    @property
    def title(self) -> str:
        return type(self.module).__name__

    @property
    def adds_shared(self) -> bool:
        return all(module in self.module.modules() for module in self._shared)

    def output(self, tokens: Tokens, answer: Answer, with_shared: bool) -> Tensor:
        with self._standing_in(answer, with_shared, tokens.x.device):
            return self._call(tokens)

    @contextmanager
    def _standing_in(self, answer: Answer, with_shared: bool, device: torch.device) -> Iterator[None]:
        with contained(f"running {self.title}"), ExitStack() as stand_ins:
            for module in () if with_shared else self._shared:
                stand_ins.enter_context(patch.object(module, "forward", lambda x, *_, **__: torch.zeros_like(x)))
            stand_ins.enter_context(self._experts.answering(answer))
            with Guard(self.module, device):
                yield

    def expert_weights(self, tokens: Tokens) -> Tensor:
        routing = self._loaded.routable.routing
        if routing.capacity:
            self._confirm_capacity(tokens, routing.capacity)
        if routing.zero_experts:
            try:
                return self._weights_from_the_router(tokens, self._experts.count + routing.zero_experts)
            except UnconfirmedError:  # the router's module returns something else than choices and weights
                if not self._experts.is_modular:
                    raise
                return self._weights_with_zero_experts(tokens, routing.zero_experts)
        if self._experts.is_modular:
            weights = torch.cat([self._weights_in_the_sum(tokens, first) for first in self._firsts], -1)
        else:
            positions = torch.arange(len(tokens.x), device=tokens.x.device).split(_TOKENS_AT_ONCE)
            weights = torch.cat([self._weights_on_arrival(tokens.only(some)) for some in positions])
        return pad(weights, (0, routing.skips))

    def _confirm_capacity(self, tokens: Tokens, capacity: int) -> None:
        """Copies of one token all want the same expert, so the first should be served and the last dropped."""
        length = min(capacity + 1, _LONGEST_SEQUENCE)
        with self._standing_in(lambda _, x, __: torch.ones_like(x), False, tokens.x.device):
            is_served = first_of(self.module(tokens.x[:1].repeat(length, 1)[None]))[0].any(-1).tolist()
        if is_served != [position < capacity for position in range(length)]:
            found = f"an expert of {self.title} takes {sum(is_served)} of {length} tokens"
            raise UnconfirmedError(f"{found}, which a capacity of {capacity} does not explain")

    @property
    def _firsts(self) -> range:
        """One output can spell out the weights of as many experts as it has channels."""
        return range(0, self._experts.count, self._width)

    def _weights_with_zero_experts(self, tokens: Tokens, zero_experts: int) -> Tensor:
        """Only the sum of their weights has an effect. It is shared out among them as our rule has it."""
        count, loaded = self._experts.count, self._loaded
        passed = self.output(tokens, lambda _, x, __: torch.zeros_like(x), with_shared=False)
        stored = [self._weights_in_the_sum(tokens, first) - passed[:, : count - first] for first in self._firsts]
        total = (passed * tokens.x).sum(-1, keepdim=True) / tokens.x.square().sum(-1, keepdim=True)
        choice = choose(loaded.routable, loaded.parts, *tokens)
        ours = passed.new_zeros(len(passed), count + zero_experts).scatter_add(-1, *choice)[:, count:]
        shares = (ours / ours.sum(-1, keepdim=True)).nan_to_num(1 / zero_experts)
        return torch.cat([*stored, total * shares], -1)

    def _weights_from_the_router(self, tokens: Tokens, choices: int) -> Tensor:
        """The stored experts never hear of the zero experts' weights."""
        results: list[Tensor] = []

        def note(module: nn.Module, args: object, returned: tuple[Tensor, ...]) -> None:
            results.extend(returned)
            raise _SeenEnough("the router has chosen")

        router = next(child for child in self.module.children() if self._router.owner in child.modules())
        with router.register_forward_hook(note), suppress(_SeenEnough):
            self.output(tokens, lambda _, x, __: x, with_shared=False)
        with contained(f"reading the choices of {self.title}"):
            (chosen,) = (result for result in results if not result.is_floating_point())
            *_, weights = (result for result in results if result.is_floating_point() and result.shape == chosen.shape)
            return tokens.x.new_zeros(len(tokens.x), choices).scatter_add(-1, chosen.long(), weights.float())

    def _weights_on_arrival(self, tokens: Tokens) -> Tensor:
        arrived: list[Tensor] = []

        def note(module: nn.Module, args: tuple[Tensor, ...]) -> None:
            arrived.extend(args)
            raise _SeenEnough("the experts were reached")

        with self._experts.module.register_forward_pre_hook(note), suppress(_SeenEnough):
            self.output(tokens, lambda _, x, __: x, with_shared=False)
        count, x = self._experts.count, tokens.x
        with contained(f"reading the choices of {self.title}"):
            if not self._experts.is_told:
                return torch.div(arrived[0].reshape(count, *x.shape).norm(dim=-1), x.norm(dim=-1)).T
            _, chosen, weights = (tensor.reshape(len(x), -1) for tensor in arrived)
            return x.new_zeros(len(x), count).scatter_add(-1, chosen.long(), weights.float())

    def _weights_in_the_sum(self, tokens: Tokens, first: int) -> Tensor:
        """If expert `first + n` answers with the `n`th unit vector, the weighted sum spells out the weights."""
        channels, summed = torch.arange(self._width, device=tokens.x.device), list[Tensor]()

        def unit(number: int, x: Tensor, weights: Tensor | None) -> Tensor:
            vectors = torch.zeros_like(x) + (channels == number - first)
            return vectors if weights is None else weights * vectors

        with ExitStack() as hooks:
            for role in self._parts.keys() & {"latent_norm", "latent_up", "output_norm"}:
                module = self._parts[role].owner
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: summed.append(args[0].clone())))
            for name in self._parts["output_bias"].names if "output_bias" in self._parts else ():
                bias = self._parts["output_bias"].model.get_parameter(name)
                hooks.callback(setattr, bias, "data", bias.data)
                bias.data = torch.zeros_like(bias)
            summed.append(self.output(tokens, unit, with_shared=False))
        return summed[0].reshape(len(tokens.x), -1)[:, : self._experts.count - first]

    def _call(self, tokens: Tokens) -> Tensor:
        if self._is_loose:
            *_, weights, chosen = self.module(tokens.x.clone())
            return first_of(self._experts.module(tokens.x.clone(), chosen, weights))
        ids = {} if tokens.ids is None else {"input_ids": tokens.ids[:, None]}
        parameters = inspect.signature(self.module.forward).parameters
        required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
        if not ids and "input_ids" in required:  # for the layers that route by them
            ids = {"input_ids": torch.zeros(len(tokens.x), 1, dtype=torch.long, device=tokens.x.device)}
        others = self._other_arguments(required) | self._modality_arguments(tokens)
        if (state := self._loaded.parts.get("carried_state")) is not None:
            # Without such a parameter the call fails, and the block is unconfirmed.
            name = next((name for name in parameters if "router" in name and "states" in name), "router_states")
            others[name] = state.expand(len(tokens.x), 1, -1)
        # Each token is a sequence of its own, as some routers drop tokens beyond an expert's capacity in one.
        return first_of(self.module(tokens.x[:, None].clone(), **ids, **others)).reshape(tokens.x.shape)

    def _modality_arguments(self, tokens: Tokens) -> dict[str, Tensor]:
        if self._loaded.routable.modality:
            raise UnconfirmedError(f"{self.title} cannot be told whether the tokens are text or images")
        return {}

    def _other_arguments(self, required: list[str]) -> dict[str, object]:
        return dict.fromkeys(name for name in required if name.endswith("mask"))


class _SeenEnough(UnconfirmedError):
    """Ends a run early, and passes through `contained`."""
