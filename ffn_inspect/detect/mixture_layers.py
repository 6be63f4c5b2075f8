"""One `Mixture` for each layer that has routed experts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.detect.config import Config, part_of, quoted
from ffn_inspect.detect.grouping import merged
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.detect.mixture_parts import (
    fault_of_router,
    faults_of_parts,
    faults_of_rule,
    find_parts,
    module_of,
    unmodelled,
)
from ffn_inspect.detect.routing import Ruling, ruling_for
from ffn_inspect.detect.routing_keys import for_layer, hashing_key, meaning, varies_by_layer
from ffn_inspect.detect.stored import Neighbours


def with_mixtures(
    ffns: Sequence[Ffn], neighbours: Neighbours, architecture: Architecture
) -> tuple[tuple[Ffn, ...], tuple[Mixture, ...]]:
    """The FFNs with their `experts_per_token`, and the mixtures by stack and layer."""
    routed = [ffn for ffn in ffns if ffn.role == "routed_experts"]
    if not routed:
        return tuple(ffns), ()
    claimed = {id(weight) for ffn in ffns for block in ffn.blocks for weight in block.weights}
    stacks: dict[str, dict[int, Mixture]] = defaultdict(dict)
    entries = [ffn for ffn in ffns if ffn.role != "routed_experts"]
    for ffn in routed:
        if not ffn.layers:  # a config may not tell which layers they are
            ruling = ruling_for(architecture, ffn, part_of(architecture.config, ffn.scope), None)
            entries.append(replace(ffn, experts_per_token=ruling.routing.top_k))
        alike: dict[tuple[int | None, tuple[str, ...]], set[int]] = defaultdict(set)
        for mixture in _mixtures(ffn, neighbours, claimed, architecture):
            stacks[ffn.stack].setdefault(mixture.layer, mixture)
            alike[mixture.routing.top_k, (*ffn.extras, *_latent_extra(ffn, mixture))].add(mixture.layer)
        for (top_k, extras), layers in alike.items():
            blocks = tuple(block for block in ffn.blocks if block.layer in layers)
            entries.append(replace(ffn, experts_per_token=top_k, extras=extras, layers=tuple(layers), blocks=blocks))
    return merged(entries), tuple(stack[layer] for stack in stacks.values() for layer in sorted(stack))


def _latent_extra(ffn: Ffn, mixture: Mixture) -> Iterator[str]:
    if down := mixture.weights.get("latent_down"):
        back = "normed and projected back" if "latent_norm" in mixture.weights else "projected back"
        yield f"latent: the input is projected from {down.shape[-1]} to {ffn.hidden_size}, the experts' sum {back}"


def _mixtures(ffn: Ffn, neighbours: Neighbours, claimed: set[int], architecture: Architecture) -> Iterator[Mixture]:
    module, part = module_of(ffn), part_of(architecture.config, ffn.scope)
    varies = varies_by_layer(part)
    by_config = ruling_for(architecture, ffn, part, None)
    rulings: dict[bool | None, Ruling] = {None: by_config}
    # In a plain softmax router, `gate.bias` is most likely just the bias of a linear layer.
    is_plain = not by_config.row and by_config.routing.score == "softmax" and not by_config.routing.selection_bias
    for layer in ffn.layers:
        layer_path = f"{ffn.stack}.{layer}"
        parts = find_parts(layer_path, module, neighbours, claimed) if ffn.blocks else {}
        if is_plain and "selection_bias" in parts and parts["selection_bias"].name.endswith(".gate.bias"):
            parts["router_bias"] = parts.pop("selection_bias")
        has_bias = "selection_bias" in parts if ffn.blocks else None
        if varies or has_bias not in rulings:
            rulings[has_bias] = ruling_for(architecture, ffn, for_layer(part, layer) if varies else part, has_bias)
        ruling = _with_hashing(rulings[has_bias], ffn, part, layer, parts)
        # That norm is stored beside the module that applies it.
        if ruling.row and ruling.row.output_norm and (norm := neighbours.under(f"{layer_path}.post_mlp_layernorm")):
            parts["output_norm"] = norm[0]
        yield _mixture(ffn, layer, f"{layer_path}.{module}".rstrip("."), ruling, part, parts)


def _with_hashing(ruling: Ruling, ffn: Ffn, part: Config, layer: int, parts: dict[str, Weight]) -> Ruling:
    row = ruling.row
    if ffn.mtp or (row and row.hash_layers is None):
        return ruling
    hashed, key = hashing_key(part, layer, (row and row.hash_layers) or 0)
    if not ("hash_table" in parts if ffn.blocks and not row else hashed):
        return ruling
    evidence = (quoted(part, key), *ruling.evidence) if key else ruling.evidence
    return replace(ruling, routing=replace(ruling.routing, hashed=True), evidence=evidence)


def _mixture(ffn: Ffn, layer: int, path: str, ruling: Ruling, part: Config, parts: dict[str, Weight]) -> Mixture:
    routing, row = ruling.routing.simplified(), ruling.row
    if ffn.blocks and not row and (fault := fault_of_router(parts, ffn.experts)):  # so it is none of the usual kind
        routing, obstacles = replace(routing, score=None).simplified(), [fault]
    elif routing.score is None or routing.top_k is None:
        missing = "score" if routing.score is None else "number of experts per token"
        obstacles = [(row and row.reason) or f"the config does not tell the router's {missing}"]
    else:
        obstacles = [*faults_of_rule(routing, ffn.experts)]
        obstacles += faults_of_parts(routing, parts, ffn.experts) if ffn.blocks else ()
    ruling = replace(ruling, routing=routing, doubts=(*ruling.doubts, *obstacles))
    obstacles += [f"the part that {parts[name].name} plays is not modelled" for name in unmodelled(parts)]
    extras = (extra for block in ffn.blocks[:1] for extra in block.extras if extra.kind == "after_down")
    obstacles += [f"{extra.text} is not modelled" for extra in extras]
    eps = meaning("eps", part.get("rms_norm_eps", row and row.norm_eps))
    if eps is None and parts.keys() & {"router_scale", "latent_norm", "output_norm"}:
        obstacles.append("the config does not tell the epsilon of the layer's norm")
    return Mixture(
        stack=ffn.stack,
        layer=layer,
        path=path,
        routing=routing,
        basis=ruling.basis,
        evidence=ruling.evidence,
        doubts=ruling.doubts,
        weights=parts,
        output_scale=row.output_scale if row else 1.0,
        norm_eps=eps or 0.0,
        obstacle=next(iter(obstacles), None),
    )
