"""Run one FFN of the reference, whether or not it is a module of its own."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import ParametrizationList

from ffn_inspect.compute.model_code.isolate import Reached, run_isolated
from ffn_inspect.verify.loaded_case import Operands
from ffn_inspect.verify.references.containment import Guard, contained, not_loaded
from ffn_inspect.verify.references.whole_model import WholeModel
from ffn_inspect.verify.results import UnconfirmedError


class FfnModule:
    """The probes replace the inputs of the widening projections. Only a factor before those is part of the FFN.

    The output is the module's if it holds nothing but the FFN and adds no residual, and else the down projection's,
    or that of a norm that follows it.
    """

    def __init__(self, model: WholeModel, operands: Operands) -> None:
        ffn, tensors = operands.ffn, _as_the_model_has_them(operands)
        self.placed = model.load(tensors)
        self.module = self.placed.owner

        bounds = {key: w for extra in ffn.extras if extra.kind == "clipping" for key, w in extra.weights.items()}

        def modules_of(*roles: str) -> list[nn.Module]:
            """Loading a projection again shows where it went. One that clips is a module around its matrix."""
            outermost = -1 if "down" in roles else 0  # of a product's factors
            matrices = [p.weight.parts[outermost] for role, p in ffn.projections.items() if role in roles]
            own_bounds = [weight for key, weight in bounds.items() if key.partition(".")[0] in roles]
            placed = model.load({w.name: tensors[w.name] for w in matrices + own_bounds}, beside=self.placed)
            return [module for module in placed.holders if not any(module in o.children() for o in placed.holders)]

        self._widening, self._down = modules_of("gate", "up"), modules_of("down")[0]
        after = [w.name for e in ffn.extras if e.values.get("on") == "down" for w in e.weights.values()]
        self._last = model.load({n: tensors[n] for n in after}, beside=self.placed).owner if after else self._down
        self._layer = ffn.layer
        self._others_kept: set[nn.Module] = set()
        self.title = type(self.module).__name__
        # An adapter that was left out is within a projection, and no sign that the module holds more than the FFN.
        weights = self.module.state_dict().items()
        self._is_whole = not any(weight.is_meta and ".parametrizations." not in name for name, weight in weights)

    def __call__(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        try:
            return self._output(x)
        except UnconfirmedError as error:
            failure = error
        # Some of BERT's descendants have a layer that cannot run in part, around the same two halves as BERT's.
        own = {*self._widening, self._down}
        halves = {name: part for name, part in self.module.named_children() if own & {*part.modules()}}
        names = list(halves)
        if len(names) == 2 and (names[0] == "intermediate" or type(halves[names[0]]).__name__.endswith("Intermediate")):
            return self._by_halves(halves[names[0]], x)
        with suppress(UnconfirmedError), self._beside_other_parts(x.shape[-1]):
            return self._output(x)
        raise failure

    def _by_halves(self, first_half: nn.Module, x: Tensor) -> Tensor:
        """I-BERT's modules also take and give a scaling factor, which is `None` outside its integer mode."""
        parameters = inspect.signature(first_half.forward).parameters
        factors = {name: None for name in parameters if name.endswith("scaling_factor")}
        with contained(f"running {self.title}"), Guard(first_half, x.device):
            hidden = first_of(first_half(_laid_out(x, self._widening[0], None), **factors))
            return self._as_rows(first_of(self._down(hidden)), x)

    @contextmanager
    def _beside_other_parts(self, width: int) -> Iterator[None]:
        """For a layer that needs more of its other parts than one tensor passed through.

        A matrix that changes the width runs, as one of ones. A larger part returns each stream that it is given.
        """

        def streams(*args: object, **kwargs: object) -> tuple[object, ...]:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
            return *(tensor for tensor in tensors if tensor.shape[-1] == width), None

        with ExitStack() as stand_ins:
            stand_ins.callback(self._others_kept.clear)
            for child in self.module.children():
                if not set(child.modules()).isdisjoint(self.placed.holders):
                    continue
                if isinstance(child, nn.Linear):
                    self._others_kept.add(child)
                elif any(isinstance(part, nn.Linear) for part in child.children()):
                    self._others_kept.add(child)
                    stand_ins.enter_context(patch.object(child, "forward", streams))
            yield

    def _as_rows(self, output: Tensor, x: Tensor) -> Tensor:
        return (output.movedim(1, -1) if isinstance(self._down, _ConvNd) else output).reshape(len(x), -1)

    def _output(self, x: Tensor) -> Tensor:
        with contained(f"running {type(self.module).__name__}"):
            narrowed, returned = self._run(x, x)
            if narrowed is None and returned is not None and returned.numel() == x.numel():
                return returned.reshape(x.shape)
            if narrowed is None:
                raise UnconfirmedError(f"the output of {type(self.module).__name__}'s FFN cannot be seen")
            if returned is not None and returned.shape == narrowed.shape and not returned.equal(narrowed):
                has_residual = not are_same(self._run(x, -x)[1], returned)
                narrowed = narrowed if has_residual else returned
            return self._as_rows(narrowed, x)

    def _run(self, x: Tensor, outer_input: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """What the down projection gives and, if it is run to its end, what the module gives."""
        guard, seen = Guard(self.module, x.device), dict[str, Any]()
        lists = [module for module in self.module.modules() if isinstance(module, ParametrizationList)]
        parametrizations = [module for of_a_weight in lists for module in of_a_weight]

        def feed(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            guard.is_strict = seen["fed"] = True
            if self._is_whole and isinstance(module, _ConvNd) and max(module.kernel_size) > 1:
                return args  # the module may have padded them
            factor = _factor(args[0], outer_input) if self._is_whole else 1.0
            return _laid_out(factor * x, module, args[0]), *args[1:]

        def take(module: nn.Module, args: object, output: Any) -> None:
            if "fed" in seen and "narrowed" not in seen:
                if isinstance(output, tuple) and all(item is None for item in output[1:]):  # as in Megatron
                    output = output[0]
                seen["narrowed"] = output.clone()
                if not self._is_whole:
                    raise Reached

        def refuse(module: nn.Module, args: object) -> None:
            # Such a module has been stood in for, so the guard would not see it. A parametrization really runs.
            if "fed" in seen and module not in parametrizations:
                raise not_loaded(self.module, next(module.parameters()))

        def attempt(call: Callable[[], object]) -> None:
            seen.clear()
            guard.is_strict = self._is_whole
            try:
                with guard:
                    result = call()
            except UnconfirmedError as error:
                seen["refusal"] = error
                raise Reached from error
            if self._is_whole:
                seen["returned"] = first_of(result)
                raise Reached

        with ExitStack() as hooks:
            if self.module not in (*self._widening, self._down):
                for module in self._widening:
                    hooks.enter_context(module.register_forward_pre_hook(feed))
                hooks.enter_context(self._last.register_forward_hook(take))
            for module in self.module.modules():
                weights = list(module.parameters())
                if weights and all(weight.is_meta for weight in weights):
                    hooks.enter_context(module.register_forward_pre_hook(refuse))
            kept = {*self.placed.holders, *self._others_kept}
            failure = run_isolated(self.module, kept, outer_input, attempt, self._layer)
        if failure := seen.get("refusal", failure):
            raise failure
        return seen.get("narrowed"), seen.get("returned")


def _as_the_model_has_them(operands: Operands) -> dict[str, Tensor]:
    """A quantizer that makes GPT-2's `Conv1D` a `Linear` stores its matrix the other way round."""
    ffn, tensors = operands.ffn, dict(operands.tensors)
    for role, projection in ffn.projections.items():
        is_conv1d = ffn.site and ("down" if role == "down" else "up") in ffn.site.transposed
        if is_conv1d and not ffn.is_loaded_transposed(role):
            tensors[projection.weight.name] = tensors[projection.weight.name].T
    return tensors


def _laid_out(x: Tensor, projection: nn.Module, like: object) -> Tensor:
    if isinstance(projection, _ConvNd):
        side = math.isqrt(len(x))
        return x.T.reshape(1, -1, *{1: (len(x),), 2: (side, side), 3: (1, side, side)}[len(projection.kernel_size)])
    if isinstance(like, Tensor) and like.numel() == x.numel() and like.shape[-1] == x.shape[-1]:
        return x.reshape(like.shape).clone()
    if isinstance(like, Tensor) and like.ndim == 4:  # an image, over which a norm may sum
        return x.reshape(1, math.isqrt(len(x)), -1, x.shape[-1]).clone()
    return x[None].clone()


def _factor(arrived: Tensor, given: Tensor) -> float:
    """What a module multiplied its input by, if that is all that it did. Unlike a norm, this is part of the FFN."""
    if arrived.numel() != given.numel():
        return 1.0
    arrived, given = arrived.flatten().double(), given.flatten().double()
    factor = float(arrived @ given / (given @ given))
    return factor if torch.allclose(arrived, factor * given, rtol=1e-6, atol=0) else 1.0


def first_of(result: Any) -> Tensor:
    output: Tensor = result[0] if isinstance(result, tuple) else result
    return output


def are_same(first: Tensor | None, second: Tensor) -> bool:
    return first is not None and torch.allclose(first, second, rtol=1e-6, atol=0)
