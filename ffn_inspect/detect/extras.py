"""What a block does besides its form, from the weights that lie beside its matrices and from the catalog."""

import math
import re
from collections.abc import Iterator

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.activation import setting_value
from ffn_inspect.detect.blocks import Extra
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.config import LAYER_COUNT_KEYS, Config, is_number, lookup, part_of, size_of
from ffn_inspect.detect.geometry import Reading
from ffn_inspect.detect.names import matrix_name
from ffn_inspect.forms import LEARNED_ACTIVATIONS, Form

_NORM = re.compile(r"norm|(^|[._])(ln|grn)($|[._])")
_BOUND = re.compile(r"\.(input|output)_(min|max)$")
_NORM_TITLES = {"rms": "RMSNorm on h", "layer": "LayerNorm on h", "l2": "L2 norm on h", "other": "of its own kind"}
_AFTER_DOWN = {
    "post_expert_norm": "a norm on each expert's output",
    "expert_output_norm": "a norm on each expert's output",
    "receptance": "a sigmoid gate on the output",
}


def find_extras(
    beside: dict[str, Weight], reading: Reading, form: Form, site: Site | None, config: Config, layer: int
) -> tuple[Extra, ...]:
    """`beside` has the other weights of the block's module, by their names within it."""
    extras = [*_from_weights(beside, reading, form, site, config)]
    if reading.kernel > 1:
        extras.append(Extra("convolution", f"the projections are convolutions over {reading.kernel} positions"))
    if reading.groups > 1:
        extras.append(Extra("convolution", f"the projections are split into {reading.groups} groups of channels"))
    return (*extras, *_from_config(site, config, layer)) if site else tuple(extras)


def _from_weights(
    beside: dict[str, Weight], reading: Reading, form: Form, site: Site | None, config: Config
) -> Iterator[Extra]:
    # A weight is inside the FFN if it is as wide as `h`, which only tells where the hidden size is another.
    widths = {reading.width, reading.up.outputs} - {reading.hidden_size}
    inner = {name: weight for name, weight in beside.items() if widths & set(weight.shape)}
    norms = _by_last_word({n: w for n, w in inner.items() if _NORM.search(n) and "running" not in n})
    if norm := site and site.norm:
        eps = norm.eps and setting_value(config, norm.eps)
        norms = norms or _by_last_word({n: w for n, w in beside.items() if re.search("sub_norm|ffn_layernorm", n)})
        values = {"type": norm.type} | ({"eps": eps} if eps and is_number(eps) else {})
        yield Extra("norm", f"inner norm: {_NORM_TITLES[norm.type]}", values, norms)
    elif norms and not site:
        yield Extra("norm", "inner norm: of a kind that shapes do not tell", {}, norms)
    if convolution := {name: weight for name, weight in inner.items() if re.search("dw_?conv|depth_?wise", name)}:
        yield Extra("convolution", "a depthwise convolution before the activation", weights=convolution)
    if adapter := {name: weight for name, weight in beside.items() if re.search("adapter_list|lora_", name)}:
        yield Extra("adapter", "a low-rank adapter on the projections", weights=adapter)
    if site and site.channel_scales:
        scales = {role: beside[name] for role, name in site.channel_scales.items() if name in beside}
        factors: dict[str, float | str] = dict.fromkeys(site.channel_scales, math.sqrt(reading.hidden_size))
        yield Extra("multiplier", "g and u are multiplied by learned scales and √hidden", factors, scales)
    if bounds := _bounds(beside, reading):
        yield Extra("clipping", "each projection clips its inputs and outputs to stored bounds", weights=bounds)
    if form.activation in LEARNED_ACTIVATIONS:
        learned = _by_last_word({name: weight for name, weight in beside.items() if re.search("act", name)})
        yield Extra("learned_activation", f"{form.activation} has learned constants", weights=learned)
    # Ergo keeps its routed and its shared experts in one module.
    sharing = "shared_" if reading.up.weight.name.rpartition(".")[2].startswith("shared_") else ""
    for word, text in _AFTER_DOWN.items():
        if after := {name: weight for name, weight in beside.items() if name.startswith(sharing + word)}:
            yield Extra("after_down", text, weights=after)


def _bounds(beside: dict[str, Weight], reading: Reading) -> dict[str, Weight]:
    projections = {"gate": reading.gate, "up": reading.up, "down": reading.down}
    role_at = {matrix_name(p.weight.name): role for role, p in projections.items() if p}
    bounds = ((*weight.name.rpartition("."), weight) for weight in beside.values() if _BOUND.search(weight.name))
    return {f"{role_at[module]}.{last}": weight for module, _, last, weight in bounds if module in role_at}


def _by_last_word(weights: dict[str, Weight]) -> dict[str, Weight]:
    return {name.rpartition(".")[2]: weight for name, weight in weights.items()}


def _from_config(site: Site, config: Config, layer: int) -> Iterator[Extra]:
    match site.multipliers and lookup(config, site.multipliers):
        case [gate, down] if is_number(gate) and is_number(down) and (gate, down) != (1, 1):
            yield Extra("multiplier", f"multipliers: g × {gate:g}, output × {down:g}", {"gate": gate, "down": down})
    shares = site.sparsity and lookup(config, site.sparsity)
    if site.sparsity and shares is None:  # Gemma 3n, whose 35 layers are a default too, derives it from the depth
        depth = size_of(part_of(config, site.scope), LAYER_COUNT_KEYS) or 35
        shares = 0.95 if layer < 10 < depth else 0.0
    share = shares[layer] if isinstance(shares, list) and layer < len(shares) else shares
    if isinstance(share, float) and 0 < share < 1:
        yield Extra("sparsity", f"sparsity: a Gaussian cut-off zeroes {share:.0%} of g", {"share": share})
