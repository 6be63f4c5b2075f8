"""What a block does besides its form, from the weights that lie beside its matrices and from the catalog."""

import math
import re
from collections.abc import Iterator

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.catalog.special_cases import (
    AFTER_DOWN,
    CLIPPABLE_ENDING,
    FURTHER_TENSORS,
    LEARNED_TENSORS,
    gemma3n_sparsity,
    zamba2_adapter,
)
from ffn_inspect.detect.catalog.steps import NormStep, norm_steps_for
from ffn_inspect.detect.config import LAYER_COUNT_KEYS, Config, is_number, lookup, part_of, size_of
from ffn_inspect.detect.form_keys import setting_value
from ffn_inspect.detect.layer_ffn import Extra
from ffn_inspect.detect.names import matrix_name, sounds_like_norm
from ffn_inspect.forms import LEARNED_ACTIVATIONS, Form
from ffn_inspect.wording import counted

_BOUND = r"\.(input|output)_(min|max)$"
_NORM_TITLES = {"rms": "RMSNorm on h", "layer": "LayerNorm on h", "l2": "L2 norm on h", "other": "of its own kind"}
_STEP_TITLES = {
    "batch_norm": "BatchNorm",
    "grn": "global response normalisation",
    "rms_norm": "RMSNorm",
    "prescaled_rms_norm": "× (1 + weight), then RMSNorm,",
}
_STEP_TENSORS = {
    "batch_norm": ("weight", "bias", "running_mean", "running_var"),
    "grn": ("weight", "bias"),
    "rms_norm": ("weight", "scale"),
    "prescaled_rms_norm": ("weight",),
}


class Tensors(Struct, frozen=True):
    """What is stored of an FFN. Without any of it, the extras are those that the catalog and the config tell of."""

    projections: dict[str, Projection] = {}
    beside: dict[str, Weight] = {}  # the other weights of its module, by their names within it
    kernel: int = 1  # how many neighbouring tokens a projection sees
    groups: int = 1  # how many blocks along its diagonal each matrix is stored as
    seen_type: str | None = None  # the model type, if the catalog has seen the code that runs this FFN

    @property
    def inner(self) -> dict[str, Weight]:
        """A weight is inside the FFN if it is as wide as `h`, which only tells where the hidden size is another."""
        if not self.beside:
            return {}
        up, down = self.projections["up"], self.projections["down"]
        widths = {down.inputs, up.outputs} - {down.outputs}
        return {name: weight for name, weight in self.beside.items() if widths & set(weight.shape)}

    def further(self, weights: dict[str, Weight], pattern: str) -> dict[str, Weight]:
        """Those named so, unless the model's code is known not to have them."""
        named = _named(weights, pattern)
        if self.seen_type is None:
            return named
        own = FURTHER_TENSORS.get(self.seen_type)
        return _named(named, f"^({own})$") if own else {}


def find_extras(tensors: Tensors, form: Form, site: Site | None, config: Config, layer: int) -> tuple[Extra, ...]:
    steps = list(_norm_steps(tensors, site, config)) if site else []
    extras = steps or list(_inner_norm(tensors, site, config))
    extras += [*_adapters(tensors, config, layer), *_from_weights(tensors, form, site), *_convolutions(tensors)]
    up, down = tensors.projections.get("up"), tensors.projections.get("down")
    if site and up and down and up.inputs != down.outputs:
        extras.append(Extra("resizing", f"the input has {up.inputs} channels, and the output {down.outputs}"))
    if site:
        extras += _from_config(site, config, layer)
    for role, projection in tensors.projections.items():
        extras += [Extra("transform", f"{role}: {transform.text}") for transform in projection.weight.transforms]
    return tuple(extras)


def _norm_steps(tensors: Tensors, site: Site, config: Config) -> Iterator[Extra]:
    if not tensors.seen_type:
        return
    for step in norm_steps_for(tensors.seen_type) or norm_steps_for(site.scope_type):
        names = [f"{step.module}.{last}" for last in _STEP_TENSORS[step.type]]
        weights = {name: tensors.beside[name] for name in names if name in tensors.beside}
        up, down = tensors.projections["up"], tensors.projections["down"]
        channels = {"up": up.outputs, "hidden": down.inputs, "down": down.outputs}[step.on]
        # One of another size is left unexplained.
        weights = {name: weight for name, weight in weights.items() if _has_channels(weight, channels, step.by_expert)}
        eps = setting_value(part_of(config, site.scope), step.eps)
        if weights and step.up in (None, site.up) and eps is not None and is_number(eps):
            yield _norm_step(step, eps, weights)


def _has_channels(weight: Weight, channels: int, by_expert: bool) -> bool:
    return weight.shape[1:] == (channels,) if by_expert else weight.elements == channels


def _norm_step(step: NormStep, eps: float | str, weights: dict[str, Weight]) -> Extra:
    values: dict[str, float | str] = {"step": step.type, "on": step.on, "eps": eps}
    title = _STEP_TITLES[step.type]
    if step.on != "down":
        return Extra("norm", f"inner norm: {title} on {step.on[0]}", values, _by_last_word(weights))
    if step.by_expert:
        return Extra("after_down", f"each expert's own {title} on its output", values | {"by_expert": 1}, weights)
    return Extra("after_down", f"{title} on the output", values, weights)


def _convolutions(tensors: Tensors) -> Iterator[Extra]:
    """Shapes do not tell the padding or the order of groups, so the values are given only for code that was seen."""
    values: dict[str, float | str] = {}
    if tensors.kernel > 1:
        if tensors.seen_type and len(tensors.projections["up"].weight.shape) == 3 and "gate" not in tensors.projections:
            values = {"kernel": tensors.kernel}
        yield Extra("convolution", f"the projections are convolutions over {tensors.kernel} positions", values)
    if tensors.groups > 1:
        if tensors.seen_type and tensors.projections["up"].weight.shape[-1] == 1:
            values = {"groups": tensors.groups}
        yield Extra("convolution", f"the projections are split into {tensors.groups} groups of channels", values)


def _adapters(tensors: Tensors, config: Config, layer: int) -> Iterator[Extra]:
    weights = tensors.further(tensors.beside, "adapter_list|lora_[ABab]")
    if not weights:
        return
    module = zamba2_adapter(config, layer) if tensors.seen_type else None
    a, b = weights.get(f"{module}.0.weight"), weights.get(f"{module}.1.weight")
    up = tensors.projections["up"]
    if not (a and b and a.shape[1:] == (up.inputs,) and b.shape == (up.outputs, a.shape[0])):
        yield Extra("adapter", "a low-rank adapter on the projections", weights=weights)
        return
    rank = a.shape[0]
    yield Extra("adapter", f"a low-rank adapter of rank {rank} is added to g and u", {"rank": rank}, {"a": a, "b": b})
    others: dict[str, Weight] = {}
    for name in weights:  # one that lacks its other half, or has another shape, is left unexplained
        halves = [f"{name.removesuffix('.0.weight')}.{side}.weight" for side in (0, 1)]
        shapes = [weights[half].shape for half in halves if half in weights]
        if shapes == [a.shape, b.shape] and weights[name] != a:
            others |= {half: weights[half] for half in halves}
    if others:
        count = len(others) // 2
        text = f"the adapters of {counted(count, 'other layer')} that this FFN serves too"
        yield Extra("adapter", text, {"other_layers": count}, others)


def _inner_norm(tensors: Tensors, site: Site | None, config: Config) -> Iterator[Extra]:
    is_rms = site and site.norm and site.norm.type == "rms"
    ending = r"\.(weight|gamma|scale)$" if is_rms else r"\.(weight|gamma|scale|bias|beta)$"
    named = {name: weight for name, weight in _named(tensors.inner, ending).items() if sounds_like_norm(name)}
    norms = _by_last_word(named)
    if site and site.norm:
        # A norm within the down projection's own module is a second one.
        norms = _by_last_word({name: weight for name, weight in named.items() if not name.startswith(f"{site.down}.")})
        values: dict[str, float | str] = {"type": site.norm.type}
        eps = site.norm.eps and setting_value(config, site.norm.eps)
        if eps and is_number(eps):
            values["eps"] = eps
        weights = norms or _by_last_word(_named(tensors.beside, f"(sub_norm|ffn_layernorm){ending}"))
        yield Extra("norm", f"inner norm: {_NORM_TITLES[site.norm.type]}", values, weights)
    elif norms and not site:
        yield Extra("norm", "inner norm: of a kind that shapes do not tell", weights=norms)


def _from_weights(tensors: Tensors, form: Form, site: Site | None) -> Iterator[Extra]:
    beside = tensors.beside
    if convolution := tensors.further(tensors.inner, "dw_?conv|depth_?wise"):
        yield Extra("convolution", "a depthwise convolution before the activation", weights=convolution)
    if site and site.channel_scales:
        scales = {role: beside[name] for role, name in site.channel_scales.items() if name in beside}
        hidden_size = tensors.projections["down"].outputs if tensors.projections else 0
        factors: dict[str, float | str] = dict.fromkeys(site.channel_scales, math.sqrt(hidden_size))
        yield Extra("multiplier", "g and u are multiplied by learned scales and √hidden", factors, scales)
    if bounds := _bounds(tensors):
        yield Extra("clipping", "each projection clips its inputs and outputs to stored bounds", weights=bounds)
    if form.activation in LEARNED_ACTIVATIONS:
        learned = _by_last_word(_named(beside, rf"act\w*\.({LEARNED_TENSORS[form.activation]})$"))
        yield Extra("learned_activation", f"{form.activation} has learned constants", weights=learned)
    if beside:
        # Where routed and shared experts lie in one module, the names of the shared ones' tensors all begin alike.
        is_shared = tensors.projections["up"].weight.name.rpartition(".")[2].startswith("shared_")
        for word, text in AFTER_DOWN.items():
            if after := tensors.further(beside, f"^shared_{word}" if is_shared else f"^{word}"):
                yield Extra("after_down", text, weights=after)


def _named(weights: dict[str, Weight], pattern: str) -> dict[str, Weight]:
    return {name: weight for name, weight in weights.items() if re.search(pattern, name)}


def _bounds(tensors: Tensors) -> dict[str, Weight]:
    bounds = {}
    for weight in _named(tensors.beside, _BOUND).values():
        module, _, last = weight.name.rpartition(".")
        for role, projection in tensors.projections.items():
            can_clip = not tensors.seen_type or projection.weight.name.endswith(CLIPPABLE_ENDING)
            if can_clip and matrix_name(projection.weight.name) == module:
                bounds[f"{role}.{last}"] = weight
    return bounds


def _by_last_word(weights: dict[str, Weight]) -> dict[str, Weight]:
    return {name.rpartition(".")[2]: weight for name, weight in weights.items()}


def _from_config(site: Site, config: Config, layer: int) -> Iterator[Extra]:
    match site.multipliers and lookup(config, site.multipliers):
        case [gate, down] if is_number(gate) and is_number(down) and (gate, down) != (1, 1):
            yield Extra("multiplier", f"multipliers: g × {gate:g}, output × {down:g}", {"gate": gate, "down": down})
    shares = site.sparsity and lookup(config, site.sparsity)
    if site.sparsity and shares is None:
        shares = gemma3n_sparsity(layer, size_of(part_of(config, site.scope), LAYER_COUNT_KEYS))
    share = shares[layer] if isinstance(shares, list) and layer < len(shares) else shares
    if isinstance(share, float) and 0 < share < 1:
        yield Extra("sparsity", f"sparsity: a Gaussian cut-off zeroes {share:.0%} of g", {"share": share})
