"""The FFNs of a GGUF file, as llama.cpp will compute them.

None of the transformers catalog applies: the names are llama.cpp's, and so is the code that runs them.
"""

from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.detect.architecture import Architecture
from ffn_inspect.detect.config import is_number
from ffn_inspect.detect.decide_form import form_fields
from ffn_inspect.detect.evidence import Evidence
from ffn_inspect.detect.from_gguf.form import decide_form
from ffn_inspect.detect.from_gguf.keys import Keys, keys_of
from ffn_inspect.detect.from_gguf.mixture import mixture_of
from ffn_inspect.detect.from_gguf.tensors import ENDINGS, Block, Parts, block_of, parts_by_layer
from ffn_inspect.detect.from_tensors import refuse_too_many_experts
from ffn_inspect.detect.inspection import Inspection, entries_of, in_reading_order, stacks_of
from ffn_inspect.detect.layer_ffn import Extra, LayerFfn
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.ownership import unexplained_weights, with_shared_experts

_TOWERS = {"v.blk": "vision", "a.blk": "audio"}
_INPUT_NORM = ("ffn_norm.weight", "ffn_norm.bias", "ffn_norm")  # the last is Falcon-H1's


def detect_gguf(checkpoint: Checkpoint) -> Inspection:
    keys = keys_of(checkpoint.config)
    ffns: list[LayerFfn] = []
    unrecognised: list[Weight] = []
    for (stack, layer), parts in parts_by_layer(checkpoint.weights).items():
        own = _ffns_of_layer(keys, stack, layer, parts)
        understood = {weight.name for ffn in own for weight in (*ffn.inner_weights, *ffn.input_norm)}
        left = [weight for weight in parts.values() if weight.name not in understood]
        unrecognised += [weight for weight in left if len(weight.shape) > 1]
        for ffn in own:
            unreadable = [weight for weight in ffn.inner_weights if weight.has_unknown_packing]
            ffns.append(ffn.with_unexplained(unexplained_weights([*left, *unreadable], f"{stack}.{layer}")))
    refuse_too_many_experts(ffns)
    layer_ffns = in_reading_order(with_shared_experts(ffns))
    return Inspection(
        checkpoint=checkpoint,
        model_type=keys.architecture,
        architecture=Architecture(checkpoint.config, ()),
        layer_ffns=layer_ffns,
        ffns=entries_of(layer_ffns),
        stacks=stacks_of(layer_ffns, Neighbours(checkpoint.weights)),
        declared=(),
        unrecognised=tuple(unrecognised),
        notes=checkpoint.notes,
    )


def _ffns_of_layer(keys: Keys, stack: str, layer: int, parts: Parts) -> list[LayerFfn]:
    with_biases = keys.graph is None or keys.graph.biases
    blocks = [block for role in ENDINGS if (block := block_of(parts, role, with_biases))]
    return [_describe(keys, stack, layer, parts, block) for block in blocks]


def _describe(keys: Keys, stack: str, layer: int, parts: Parts, block: Block) -> LayerFfn:
    decision = decide_form(keys, block, layer)
    module, down = f"ffn{ENDINGS[block.role]}", block.projections["down"]
    ffn = LayerFfn(
        **form_fields(decision),
        stack=stack,
        layer=layer,
        module=module,
        path=f"{stack}.{layer}.{module}",
        tower=_TOWERS.get(stack, "text"),
        scope=(),
        role=block.role,
        mtp=layer in keys.mtp_layers,
        hidden_size=down.outputs,
        intermediate_size=down.inputs,
        experts=block.experts,
        fused="gate_first" if block.is_fused else None,
        projections=block.projections,
        biases=tuple(name for name, projection in block.projections.items() if projection.bias),
        evidence=(Evidence("shapes", block.shapes_text), *decision.evidence),
        extras=_inner_norm(keys, parts),
        input_norm=tuple(parts[name] for name in _INPUT_NORM if name in parts),
    )
    if block.role != "routed_experts":
        return ffn
    mixture = mixture_of(keys, stack, layer, parts, block.experts)
    return replace(ffn, mixture=mixture, experts_per_token=mixture.routing.top_k)


def _inner_norm(keys: Keys, parts: Parts) -> tuple[Extra, ...]:
    weight, eps = parts.get("ffn_sub_norm.weight"), keys.get("attention.layer_norm_rms_epsilon")
    if not (keys.graph and keys.graph.inner_norm and weight and is_number(eps)):
        return ()
    return (Extra("norm", "inner norm: RMSNorm on h", {"type": "rms", "eps": eps}, {"weight": weight}),)
