"""See how a model's MoE blocks route, by spying on what their experts are given. No routing key is consulted."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ffn_inspect.compute.probing.routing_mistakes import identify_routing
from ffn_inspect.compute.routing import Choice
from ffn_inspect.detect.config import Config, Scope
from ffn_inspect.detect.routing.rule import Routing
from fixtures.tiny import build, parse
from tools.census.ffns import scope_of_module as scope_of

TOKENS = 96


class Seen(NamedTuple):
    routing: Routing
    output_scale: float
    output_norm: bool


@dataclass(frozen=True)
class Place:
    """Enough to build one MoE block without the model around it."""

    kind: type[nn.Module]
    layer: int
    scope: Scope
    scope_type: str | None

    def parsed(self, config: Config) -> Any:
        return reduce(getattr, self.scope, parse(config))

    def block(self, config: Config) -> nn.Module:
        part = self.parsed(config)
        part._experts_implementation = "eager"
        takes_layer = "layer_idx" in inspect.signature(self.kind).parameters
        return self.kind(part, **({"layer_idx": self.layer} if takes_layer else {})).eval()


def moe_blocks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The modules that hold a router beside their experts."""
    for name, module in model.named_modules():
        children = dict(module.named_children())
        if children.keys() & {"gate", "router"} and children.keys() & {"experts", "input_linear"}:
            yield name, module


def places(config: Config) -> list[Place]:
    """The last block of each part of the config: the first ones may be routed by hash."""
    model = build(config, device="meta")
    found = {}
    for name, module in moe_blocks(model):
        scope, scope_type = scope_of(model, name)
        layer = int(next(word for word in reversed(name.split(".")) if word.isdecimal()))
        found[scope] = Place(type(module), layer, scope, scope_type)
    return list(found.values())


@torch.no_grad()
def see(block: nn.Module, likes: list[Routing]) -> Seen | None:
    """`None` if no `Routing` fits. `likes` suggest what may be done to the logits."""
    random = torch.Generator().manual_seed(0)
    tensors = {name: t for name, t in block.state_dict().items() if t.is_floating_point()}
    for name, tensor in tensors.items():
        tensor.zero_() if name.endswith("bias") else tensor.fill_(1)
    router = next(t for name, t in tensors.items() if name.startswith(("gate.", "router.")) and name.endswith("weight"))
    router.normal_(0, 1.5 / router.shape[1] ** 0.5, generator=random)
    bias = next((t for name, t in tensors.items() if name.endswith(("correction_bias", "expert_bias"))), None)
    if bias is not None:  # low enough that some winners rank below 0
        bias.normal_(-0.6, 0.15, generator=random)
    x = torch.randn(1, TOKENS, router.shape[1], generator=random)
    (silent, choice), (routed, _), (shared, _) = (_run(block, x, *outputs) for outputs in ((0, 0), (1, 0), (0, 1)))
    routed_factor, shared_factor = _factor(routed - silent), _factor(shared - silent)
    is_normed = _run(block, x, 2, 0)[0].allclose(routed, rtol=1e-3)
    output_scale = 1.0 if is_normed else shared_factor or 1.0
    choice = Choice(choice.experts, choice.weights * (1.0 if is_normed else (routed_factor or 1.0) / output_scale))
    rules = (identify_routing(like, x[0] @ router.T, bias, choice) for like in [Routing(), *likes])
    if (routing := next(filter(None, rules), None)) is None:
        return None
    return Seen(replace(routing, scale=float(f"{routing.scale:.5g}")), output_scale, is_normed)


def _run(block: nn.Module, x: Tensor, routed: float, shared: float) -> tuple[Tensor, Choice]:
    """The block's output when its routed and its shared experts answer with these constants."""
    choices = []

    def experts(states: Tensor, *chosen: Tensor) -> Tensor:
        choices.append(Choice(*sorted(chosen, key=Tensor.is_floating_point)))
        return torch.full_like(states, routed)

    block.get_submodule("experts").forward = experts
    for name, child in block.named_children():
        if name.startswith("shared") and not name.endswith("gate"):
            child.forward = lambda states: torch.full_like(states, shared)
        elif name.endswith(("latent_proj", "expert_proj", "expert_norm")):
            child.forward = lambda states: states
    output = block(x)
    return output[0] if isinstance(output, tuple) else output, choices[0]


def _factor(values: Tensor) -> float | None:
    """The one value that they all have, if they do."""
    first = values.flatten()[0]
    return float(first) if values.allclose(first.expand_as(values)) else None
