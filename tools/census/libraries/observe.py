"""Find the FFNs of a model that has no weights, and what they compute, by running its blocks.

Each product, norm and depthwise convolution returns fresh noise. What the next one receives is then a function of
that noise, which can be identified link by link, from a narrowing matrix back to the widening ones.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import permutations, product
from typing import Any
from unittest.mock import patch

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ffn_inspect.compute.model_code.hollow import Hollow, Multiply, as_rows, calls, channel_axis
from ffn_inspect.compute.probing.identify import identify
from ffn_inspect.detect.catalog.libraries import LibrarySite, Step
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import split_fused
from tools.census.libraries.steps import identify_step, is_step
from tools.census.observe import SCALES, TOLERANCE, depends_as_a_gate_would, distance_to

TOKENS = 9  # fewer than any model has channels, which tells the two axes apart
NAMED_FFN = re.compile("FeedForward|MLP|Mlp|FFN|Ffn|GLU|Glu|Experts")
_UP_SHARES = (None, (3, 0), (0, 3))
_DOWN_SHARES = (None, (1, 0), (0, 1))
# Gemma 4 clips around its projections, which detection sees in the tensors.
_BOUNDS = {"input_min": -torch.inf, "input_max": torch.inf, "output_min": -torch.inf, "output_max": torch.inf}
_MOST_MATRICES = 16  # in a block; more make a whole stage
_LOOK_BACK = 8
_SAMPLED = 128  # channels

_seen: dict[object, list[LibrarySite]] = {}


@dataclass(frozen=True, eq=False)
class Event:
    """A product or a step that ran. Its inputs and outputs are [tokens, channels]."""

    name: str
    inputs: Tensor
    outputs: Tensor
    is_product: bool


@dataclass(frozen=True)
class Link:
    """How some values follow from the outputs of one or two earlier events."""

    form: Form
    up: Event
    gate: Event | None = None
    fused: Any = None
    shared: tuple[int, int] | None = None


def matrices_of(module: nn.Module) -> dict[str, Tensor]:
    """By module, the weights that treat each token alone."""
    return {
        name: part.weight
        for name, part in module.named_modules(remove_duplicate=False)
        if isinstance(part, nn.Linear)
        or (isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) and part.groups == 1 and max(part.kernel_size) == 1)
    }


def observe(model: nn.Module) -> list[LibrarySite]:
    """Each FFN, with its own path as `at`."""
    return _observe(model, "", matrices_of(model))


def _observe(module: nn.Module, path: str, free: dict[str, Tensor]) -> list[LibrarySite]:
    """Innermost modules first, so that each FFN is run with as little around it as can be."""
    sites = []
    for name, child in module._modules.items():  # also a second name of one module, under which it is stored again
        inside = {key.removeprefix(f"{name}."): value for key, value in free.items() if key.startswith(f"{name}.")}
        if len(inside) > 1:
            before = set(inside)
            sites += _observe(child, f"{path}.{name}".lstrip("."), inside)
            for key in before - inside.keys():
                del free[f"{name}.{key}"]
    is_block = path and _is_callable(module) and len(free) <= _MOST_MATRICES
    if not is_block or not (pairs := fitting_pairs(module, free)):
        return sites
    key = _signature(module), tuple(pairs)
    if key not in _seen:
        _seen[key] = _run(module, free, pairs)
    for site in _seen[key]:
        sites.append(replace(site, at=path))
        for name in (site.gate, site.up, site.down):
            free.pop(name, None)
    return sites


def _is_callable(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


def fitting_pairs(module: nn.Module, matrices: dict[str, Tensor]) -> list[tuple[str, str, float]]:
    """Matrices whose shapes could be an up and a down projection, with the ratio of their widths."""
    near = {name: matrix for name, matrix in matrices.items() if name.count(".") < 3}
    children = [name.partition(".")[0] for name in matrices]
    is_named = NAMED_FFN.search(type(module).__name__) is not None
    pairs = []
    for (first, up), (second, down) in permutations(near.items(), 2):
        size = up.shape[1]
        holders = {first.partition(".")[0], second.partition(".")[0]}
        spans_two_blocks = len(holders) == 2 and all(children.count(holder) > 1 for holder in holders)
        was_tried = len(holders) == 1 and _is_callable(module.get_submodule(*holders))
        if len(down) != size or spans_two_blocks or was_tried:
            continue
        for outputs, width in product((len(up), len(up) - 3 * size), (down.shape[1], down.shape[1] - size)):
            if outputs in (width, 2 * width) and width > (0 if is_named else size):
                pairs.append((first, second, outputs / width))
                break
    return pairs


def _signature(module: nn.Module) -> tuple[object, ...]:
    """Equal for blocks that differ only in their sizes."""

    def settings(part: nn.Module) -> Iterator[object]:
        for name, value in vars(part).items():
            if name in ("stride", "dilation") or (isinstance(value, str | bool | float) and "drop" not in name):
                yield name, value
            elif callable(value):
                yield name, getattr(value, "__qualname__", type(value)), str(getattr(value, "keywords", ""))
        yield tuple(name for name, value in part._parameters.items() if value is not None)

    return tuple((name, type(part), *settings(part)) for name, part in module.named_modules())


def _run(module: nn.Module, free: dict[str, Tensor], pairs: list[tuple[str, str, float]]) -> list[LibrarySite]:
    downs = {down for _, down, _ in pairs}
    # A block may change the size before its FFN.
    first = next((weight for weight in module.parameters() if weight.ndim > 1 and weight.shape[1] > 1), None)
    sizes = dict.fromkeys([*(free[up].shape[1] for up, _, _ in pairs), first.shape[1]])
    for size in sizes:
        for call in calls(module, _noise((TOKENS, size)) / 40):
            events = _record(module, call)
            ends = {event.name: event for event in events[::-1] if event.name in downs}
            sites = [_site(module, events[: events.index(end)], end) for end in ends.values()]
            if found := [site for site in sites if site and site.up in free]:
                return found
    return []


def _noise(shape: Any) -> Tensor:
    return torch.randn(shape) * torch.tensor(SCALES)[torch.randint(len(SCALES), shape)]


def _record(module: nn.Module, call: Any) -> list[Event]:
    events: list[Event] = []
    matrices = matrices_of(module)

    def watch(name: str, inputs: Tensor, multiply: Multiply) -> Tensor:
        name, outputs = name.removesuffix(".weight"), _noise(multiply(inputs).shape)
        if name in matrices:
            axis = channel_axis(matrices[name])
            events.append(Event(name, as_rows(inputs, axis).clone(), as_rows(outputs, axis).clone(), True))
        return outputs

    def stand_in(name: str, part: nn.Module, inputs: Tensor) -> Tensor:
        outputs = _noise(inputs.shape)
        axis = inputs.shape.index(max(inputs.shape))
        events.append(Event(name, as_rows(inputs, axis).clone(), as_rows(outputs, axis).clone(), False))
        return getattr(part, "act", nn.Identity())(outputs)  # timm has norms that end in an activation

    with ExitStack() as stack:
        zeros = {name: torch.zeros(bias.shape) for name, bias in _bare_biases(module).items()}
        stack.enter_context(patch.dict(module._parameters, zeros))
        for name, part in module.named_modules():
            if is_step(part):
                stack.enter_context(patch.object(part, "forward", partial(stand_in, name, part)))
            for bound in _BOUNDS.keys() & part._buffers.keys():
                stack.enter_context(patch.dict(part._buffers, {bound: torch.tensor(_BOUNDS[bound])}))
        # A wrong guess at the call can fail in any way, and so may what follows the FFN.
        with suppress(Exception), torch.no_grad(), Hollow(module, watch, 1.0, torch.device("cpu")):
            call()
    return events


def _site(module: nn.Module, events: list[Event], down: Event) -> LibrarySite | None:
    size = down.outputs.shape[1]
    # A convolution that takes part of its input from elsewhere joins the branches of a stage.
    can_share = isinstance(module.get_submodule(down.name), nn.Linear)
    for shared in _DOWN_SHARES if can_share else (None,):
        values = _own_part(down.inputs, shared, size)
        if values.shape[1] and (site := _traced(module, events, values, size)):
            biases = [name for name, bias in _bare_biases(module).items() if bias.shape == values.shape[1:]]
            steps = (*(Step("up", "affine", name) for name in biases), *site.steps)
            site = replace(site, down=down.name, down_shared=shared, steps=steps)
            return _with_surroundings(module, site)
    return None


def _bare_biases(module: nn.Module) -> dict[str, Tensor]:
    """Where up shares a matrix with an attention that has no bias, the block holds up's bias itself."""
    return {name: bias for name, bias in module.named_parameters(recurse=False) if name.endswith("bias")}


def _own_part(values: Tensor, shared: tuple[int, int] | None, size: int) -> Tensor:
    before, after = shared or (0, 0)
    return values[:, before * size : max(0, values.shape[1] - after * size)]


def _traced(module: nn.Module, events: list[Event], values: Tensor, size: int) -> LibrarySite | None:
    """Back from the down projection: steps on `h`, the form, then each branch's steps."""
    steps: list[Step] = []
    while (link := _link(events, values, size)) and _is_identity(link) and not link.up.is_product:
        step, activation = identify_step(module, link.up.name, "hidden", values.shape[1])
        steps.insert(0, step)
        events, values = events[: events.index(link.up)], link.up.inputs
        if activation and (link := _link(events, values, size)) and _is_identity(link):  # such as StarReLU
            link = Link(Form(False, activation), link.up)
            break
    if link is None or _is_identity(link):
        return None
    up, up_steps = _branch(module, events, link.up, "up", size)
    gate, gate_steps = _branch(module, events, link.gate, "gate", size) if link.gate else (None, [])
    if up is None or up.inputs.shape[1] != size or (link.gate and not (gate and gate.inputs.equal(up.inputs))):
        return None
    is_convolving = any(step.type in ("activation", "depthwise") for step in (*up_steps, *steps))
    if is_convolving and not (link.form.gated or NAMED_FFN.search(type(module).__name__)):
        return None  # a convolution block, such as a MobileNet's
    return LibrarySite(
        at="",
        gate=gate and gate.name,
        up=up.name,
        down="",
        fused=link.fused,
        activation=link.form.activation,
        constants=link.form.constants,
        steps=(*gate_steps, *up_steps, *steps),
        up_shared=link.shared,
    )


def _branch(module: nn.Module, events: list[Event], last: Event, on: Any, size: int) -> tuple[Event | None, list[Step]]:
    """The product from which these outputs come, and the steps on the way."""
    steps: list[Step] = []
    while not last.is_product:
        steps.insert(0, identify_step(module, last.name, on, last.inputs.shape[1])[0])
        link = _link(events[: events.index(last)], last.inputs, size)
        if link is None or link.form.gated or link.shared:
            return None, []
        if not _is_identity(link):
            steps.insert(0, Step(on, "activation", activation=link.form.activation))
        last = link.up
    return last, steps


def _is_identity(link: Link) -> bool:
    return link.form == Form(False, "linear")


def _link(events: list[Event], h: Tensor, size: int) -> Link | None:
    sample = slice(None, None, max(1, h.shape[1] // _SAMPLED))
    for link, g, u in _readings([e for e in events[::-1] if len(e.outputs) == len(h)][:_LOOK_BACK], h.shape[1], size):
        g, u = None if g is None else g[:, sample], u[:, sample]
        if depends_as_a_gate_would(g, u, h[:, sample]) and _closes(g, h[:, sample]) and h[:, sample].any():
            distance = distance_to(g, u, h[:, sample])
            if fit := identify(distance, gated=g is not None, tolerance=TOLERANCE):
                return Link(fit.form, link.up, link.gate, link.fused, link.shared)
    return None


def _closes(g: Tensor | None, h: Tensor) -> bool:
    """Spares the search for constants where `g` is no gate at all."""
    return g is None or bool((h[g < -20].abs() < 1e-2).all())


def _readings(events: list[Event], width: int, size: int) -> Iterator[tuple[Link, Tensor | None, Tensor]]:
    """Each way to take earlier outputs as `g` and `u`."""
    unknown = Form(None, None)
    for event, shared in product(events, _UP_SHARES):
        values = _own_part(event.outputs, shared, size)
        if values.shape[1] == width:
            yield Link(unknown, event, shared=shared), None, values
        elif values.shape[1] == 2 * width:
            for order in ("gate_first", "up_first", "interleaved"):
                yield Link(unknown, event, fused=order, shared=shared), *split_fused(values, order)
    for gate, up in permutations([event for event in events if event.outputs.shape[1] == width], 2):
        yield Link(unknown, up, gate), gate.outputs, up.outputs


def _with_surroundings(module: nn.Module, site: LibrarySite) -> LibrarySite:
    """The links leave no room for any other tensor to act between the projections."""
    own = {site.gate, site.up, site.down, *(step.module for step in site.steps)} - {None}
    inline = bool(matrices_of(module).keys() - own)
    children = {name.partition(".")[0] for name in own}
    others = [name for name in holders_in(module) if name not in own]
    outside = [name for name in others if not inline or name.partition(".")[0] in children]
    return replace(site, inline=inline, outside=tuple(outside))


def holders_in(module: nn.Module) -> list[str]:
    """Its parts that have tensors, and its own tensors."""
    names = (name for name in module.state_dict() if name.rpartition(".")[2] not in _BOUNDS)
    return list(dict.fromkeys(name.rpartition(".")[0] or name for name in names))
