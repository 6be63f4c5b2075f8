"""Run one module of a model without the rest of it.

Many FFNs are not a module of their own: BERT's is spread over two, and BART's matrices sit in the layer beside its
attention. Their code can still be run, by calling the module around them with its other parts stood in for.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Reached(Exception):
    """Raised by a caller's hook once it has seen what it came for."""


def run_isolated(
    module: nn.Module, keep: Collection[nn.Module], states: Tensor, attempt: Callable[[Callable[[], object]], None]
) -> Exception | None:
    """Try the ways in which such a module is called until one raises `Reached`; else return the first error.

    `states` is [tokens, hidden], with a square number of tokens so that it can pass for an image. `attempt` is given
    each call to make. Parts of `module` that hold matrices, and neither are nor hold one of `keep`, do not run.
    """
    others = list(_others(module, keep))
    first_error = None
    # Attention returns its output alone, or in a tuple of a length that only its caller knows.
    for results in (2, 0, 3, 4) if others else (0,):
        for shaped in _layouts(states):
            try:
                with torch.no_grad(), _stood_in(others, results):
                    attempt(lambda shaped=shaped: module(**_arguments(module, shaped, len(states))))  # type: ignore[misc]
            except Reached:
                return None
            except Exception as error:  # a wrong guess can fail in any way
                first_error = first_error or error
    return first_error or RuntimeError(f"{type(module).__name__} ran without using the FFN")


def _layouts(states: Tensor) -> list[Tensor]:
    side = math.isqrt(len(states))
    image = states.reshape(1, side, side, -1)
    return [states[None], states, states.T[None], image, image.permute(0, 3, 1, 2)]


def _arguments(module: nn.Module, states: Tensor, tokens: int) -> dict[str, Any]:
    first, *rest = inspect.signature(module.forward).parameters.values()
    required = [p for p in rest if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {first.name: states.clone()} | {p.name: _argument(p.name, states, tokens) for p in required}


def _argument(name: str, states: Tensor, tokens: int) -> Any:
    side = math.isqrt(tokens)
    if name in ("height", "width"):
        return side
    if name.endswith(("dimensions", "resolution", "hw")):
        return side, side
    if name.endswith(("_index", "_indices", "experts")):  # every token goes to expert 0
        return torch.zeros(tokens, 1, dtype=torch.long, device=states.device)
    if name.endswith(("weights", "gammas")):
        return torch.ones(tokens, 1, device=states.device)
    if name.endswith("_idx"):
        return 0
    return None if "mask" in name or "position" in name else states.clone()


def _others(module: nn.Module, keep: Collection[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if child in keep:
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or any(part in keep for part in child.modules()):
            yield from _others(child, keep)
        elif any(weight.ndim > 1 or weight.is_meta for weight in child.parameters()):
            yield child


@contextmanager
def _stood_in(modules: list[nn.Module], results: int) -> Iterator[None]:
    def passing_through(is_leaf: bool) -> Callable[..., Any]:
        def forward(*args: Any, **kwargs: Any) -> Any:
            states = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            return states if is_leaf or not results else (states, *[None] * (results - 1))

        return forward

    for module in modules:
        module.forward = passing_through(next(module.children(), None) is None)
    try:
        yield
    finally:
        for module in modules:
            vars(module).pop("forward", None)
