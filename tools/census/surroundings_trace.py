"""Run one layer to see what its FFN reads, and which tensors have no part in what the FFN makes of it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from ffn_inspect.compute.model_code.isolate import Reached, run_isolated
from ffn_inspect.compute.model_code.products import Product, Products
from ffn_inspect.detect.names import matrix_name
from tools.census.observe import TOKENS


class NotMeasured(Exception):
    """The layer would not run, or its FFN reads something from outside it."""


class Layer:
    """A numbered module, and the parameters of one FFN in it. Names are those in memory."""

    def __init__(self, model: nn.Module, path: str, widening: tuple[str, ...], down: str) -> None:
        self.model, self.path, self.widening, self.down = model, path, widening, down
        self.module = model.get_submodule(path)
        self.modules = dict(self.module.named_modules(prefix=path))
        is_stacked = matrix_name(down) not in self.modules and model.get_parameter(down).ndim == 3
        self.is_routed = is_stacked or ".experts." in down
        holder = down.partition(".experts.")[0] if ".experts." in down else down.rpartition(".")[0]
        # Experts run only with their router, which lies beside them.
        self.mixture = holder if self.is_routed else None

    @cached_property
    def input_norm(self) -> str | None:
        """The norm whose output is, value for value, what the FFN is given. `None` if no norm with a weight is."""
        trace = _Trace(self)
        with trace.hooks():
            if self._run_whole_model(trace.attempt):
                return trace.origin()
            for states, keep in self._ways(set(filter(_is_norm, self.modules.values()))):
                if run_isolated(self.module, keep, states, partial(trace.attempt, given=states), self._number) is None:
                    return trace.origin()
        raise NotMeasured

    def _run_whole_model(self, attempt: Callable[[Callable[[], object]], None]) -> bool:
        """Whether a run on text alone gets as far as the FFN."""
        ids = torch.randint(3, 30, (1, TOKENS), generator=torch.Generator().manual_seed(0))
        inputs = {"decoder_input_ids": ids} if getattr(self.model.config, "is_encoder_decoder", False) else {}
        try:
            with torch.no_grad():
                attempt(lambda: self.model(input_ids=ids, use_cache=False, **inputs))
        except Exception as error:  # a model that wants other inputs can fail in any way
            return isinstance(error, Reached)
        return False

    def acts_outside(self, name: str) -> bool:
        """Whether, given the widening projections' input, the down projection's output is the same without it."""
        usual = self._usual_output
        if usual is None:
            return False
        with _spoilt(self.model.state_dict()[name]):
            output = self._output()
        return output is not None and torch.equal(output, usual)

    @cached_property
    def _usual_output(self) -> Tensor | None:
        return self._output()

    def _output(self) -> Tensor | None:
        results: list[Tensor] = []

        def pin(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return torch.randn(args[0].shape, generator=torch.Generator().manual_seed(1)), *args[1:]

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            results.append(_first(output))
            raise Reached

        with ExitStack() as hooks:
            for module in self.projections(self.widening):
                hooks.enter_context(module.register_forward_pre_hook(pin))
            for module in self.projections((self.down,)):
                hooks.enter_context(module.register_forward_hook(stop))
            for states, keep in self._ways(set()):
                if run_isolated(self.module, keep, states, lambda call: call(), self._number) is None:
                    return results[-1]
        return None

    def projections(self, names: tuple[str, ...]) -> list[nn.Module]:
        """Those that are modules, rather than bare parameters."""
        return [self.modules[matrix_name(name)] for name in names if matrix_name(name) in self.modules]

    def _ways(self, norms: set[nn.Module]) -> Iterator[tuple[Tensor, set[nn.Module]]]:
        """Inputs, and the parts that really run: the FFN, with more or less of what is around it."""
        holders = {name.rpartition(".")[0] for name in (*self.widening, self.down)}
        # A projection's parent has whatever acts between the projections.
        roots = {self.mixture} if self.mixture else {holder.rpartition(".")[0] for holder in holders}
        parts = [*holders, *(root for root in roots if root != self.path)]
        if self.mixture == self.path:
            parts += [name for name in self.modules if name.endswith(".router")]
        ffn = {self.modules[name] for name in parts if name in self.modules}
        children = set(self.module.children())
        # Attention needs arguments that are hard to guess.
        plain = {child for child in children if not any(map(_mixes_tokens, child.modules()))}
        sizes = [size for name in self.widening for size in self.model.get_parameter(name).shape if size > 1]
        vectors = [len(p) for p in self.module.parameters() if p.ndim == 1 and len(p) > 1]
        for size in dict.fromkeys([*(size for size in vectors if size in sizes), *sizes, *vectors]):
            states = torch.randn(TOKENS, size, generator=torch.Generator().manual_seed(0))
            for keep in (ffn | plain | norms, ffn | plain, ffn | norms, ffn, children):
                yield states, keep

    @property
    def _number(self) -> int:
        return next(int(word) for word in self.path.split(".") if word.isdecimal())


class _Trace:
    """What the norms of a layer give out in one run, and what its FFN reads."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.products = Products(layer.model, self._watch)
        self.outputs: list[tuple[str | None, Tensor]] = []  # of norms by name, and of what hides its origin
        self.read: list[Tensor] = []  # by the mixture's other matrices, and last by the FFN
        self.has_run: set[nn.Module] = set()
        self.is_isolated = False

    def attempt(self, call: Callable[[], object], given: Tensor | None = None) -> None:
        self.outputs = [] if given is None else [(None, given)]
        self.read, self.has_run, self.is_isolated = [], set(), given is not None
        with self.products:
            call()

    def origin(self) -> str | None:
        """Where experts read a latent or scaled copy of the layer's states, what their router reads counts."""
        for inputs in (self.read[-1], *self.read[:-1]):
            for name, output in reversed(self.outputs):
                if not _share_a_token(inputs, output):
                    continue
                if name is None:
                    raise NotMeasured
                return name if list(self.layer.modules[name].parameters()) else None
        return None

    @contextmanager
    def hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.enter_context(self.layer.module.register_forward_pre_hook(self._before_layer, with_kwargs=True))
            for name, module in self.layer.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(self._after_module, name)))
            for module in self.layer.projections(self.layer.widening):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, args: self._arrive(args[0])))
            yield

    def _before_layer(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor) and value.ndim > 1]
        self.outputs += [(None, value.clone()) for value in given]

    def _after_module(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        self.has_run.add(module)
        if _is_norm(module):
            self.outputs.append((name, _first(output).clone()))
        if "forward" not in vars(module):
            return None
        # A stand-in hands on its input, which would pass for the output of the norm before it.
        states = _first(output).sin()
        if any(map(_is_norm, module.modules())):
            self.outputs.append((None, states))
        return (states, *output[1:]) if isinstance(output, tuple) else states

    def _watch(self, product: Product) -> None:
        if product.parameter in self.layer.widening:
            self._arrive(product.inputs)
        elif self.layer.mixture and product.parameter.startswith(f"{self.layer.mixture}."):
            self.read.append(product.inputs)

    def _arrive(self, inputs: Tensor) -> None:
        if not inputs.numel():  # an expert that no token chose
            return
        if self._skipped_attention():
            raise NotMeasured
        self.read.append(inputs)
        raise Reached

    def _skipped_attention(self) -> bool:
        """A decoder's layer skips its cross-attention, and the norm after it, when it is given no encoder's states."""
        children = dict(self.layer.module.named_children())
        mixing = [name for name, child in children.items() if any(map(_mixes_tokens, child.modules()))]
        holder = self.layer.down[len(self.layer.path) + 1 :].partition(".")[0]
        earlier = list(takewhile(lambda name: name != holder, children)) if self.is_isolated else []
        due = [name for name in mixing if name != holder and (name in earlier or re.search("cross|encoder", name))]
        return len(mixing) > 1 and any(self.has_run.isdisjoint(children[name].modules()) for name in due)


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__ and all(parameter.ndim < 2 for parameter in module.parameters())


def _mixes_tokens(module: nn.Module) -> bool:
    return re.search("Attention|Attn|Mixer$|Mamba|DeltaNet", type(module).__name__) is not None


def _first(output: Any) -> Tensor:
    first: Tensor = output[0] if isinstance(output, tuple) else output
    return first


def _share_a_token(first: Tensor, second: Tensor) -> bool:
    """Channels may come first or last, and an expert is given only some tokens."""
    for ours in _as_rows(first):
        for theirs in _as_rows(second):
            token = ours[ours.abs().sum(1).argmax()]
            if ours.shape[1] == theirs.shape[1] > 1 and (theirs == token).all(1).any():
                return True
    return False


def _as_rows(values: Tensor) -> list[Tensor]:
    return [values.movedim(axis, -1).reshape(-1, values.shape[axis]) for axis in (-1, 1) if values.ndim > 1]


@contextmanager
def _spoilt(tensor: Tensor) -> Iterator[None]:
    original = tensor.clone()
    tensor.fill_(math.nan if tensor.is_floating_point() else 1)
    try:
        yield
    finally:
        tensor.copy_(original)
