"""Experts that are no module: their block has a stack for each projection, and applies the activation itself."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from unittest.mock import patch

import torch
from torch import Tensor, nn

from ffn_inspect.compute.model_code.isolate import Reached
from ffn_inspect.verify.references import Answer
from ffn_inspect.verify.references.containment import Guard, contained
from ffn_inspect.verify.references.whole_model import Placed
from ffn_inspect.verify.results import UnconfirmedError


class SortedStacks:
    """As in JetMoE, each stack is given the tokens in the order of their experts, and how many each expert has."""

    def __init__(self, block: nn.Module, up: nn.Module, down: nn.Module, count: int) -> None:
        self._block, self._up, self._down, self._count = block, up, down, count

    def first_expert(self, x: Tensor) -> Tensor:
        """The block runs up to its down projection. Whatever its router chose, all of `x` goes to expert 0."""
        sizes = [len(x)] + [0] * (self._count - 1)
        guard, outputs = Guard(self._block, x.device, is_strict=False), []

        def feed(*_: object) -> tuple[Tensor, list[int]]:
            guard.is_strict = True
            return x.clone(), sizes

        def take(_: nn.Module, __: object, output: Tensor) -> None:
            outputs.append(output)
            raise Reached

        title = type(self._block).__name__
        with contained(f"running {title}"), ExitStack() as hooks, suppress(Reached):
            hooks.enter_context(self._up.register_forward_pre_hook(feed))
            hooks.enter_context(self._down.register_forward_pre_hook(lambda _, args: (args[0], sizes)))
            hooks.enter_context(self._down.register_forward_hook(take))
            with guard:
                self._block(x[None, :1].repeat(1, 2, 1))  # a single token may take a path that avoids the stacks
        if not outputs:
            raise UnconfirmedError(f"the output of {title}'s experts cannot be seen")
        return outputs[0]

    @contextmanager
    def answering(self, answer: Answer) -> Iterator[None]:
        arrived: list[Tensor] = []
        widen = self._up.forward

        def note(x: Tensor, sizes: list[int]) -> Tensor:
            arrived.append(x)
            return widen(x, sizes)  # type: ignore[no-any-return]

        def narrow(_: Tensor, sizes: list[int]) -> Tensor:
            by_expert = enumerate(arrived[-1].split(sizes))
            return torch.cat([answer(number, rows, None) for number, rows in by_expert if len(rows)])

        with patch.object(self._up, "forward", note), patch.object(self._down, "forward", narrow):
            yield
        if not arrived:
            raise UnconfirmedError(f"{type(self._block).__name__} does not call its stacks of experts")


def sorted_stacks(placed: Placed, down_name: str, count: int) -> SortedStacks | None:
    """`None` if the experts have another shape."""
    holders = placed.holders
    if len(holders) != 2 or not all(map(_takes_sizes, holders)):
        return None
    down = getattr(placed.owner, down_name.split(".")[-2], None)
    if down not in holders:
        return None
    holders.remove(down)
    return SortedStacks(placed.owner, holders[0], down, count)


def _takes_sizes(module: nn.Module) -> bool:
    return list(inspect.signature(module.forward).parameters)[1:] in (["expert_size"], ["expert_sizes"])
