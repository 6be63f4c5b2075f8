"""From an inspection to its parameter counts."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from ffn_inspect.checkpoint import Weight, is_bookkeeping
from ffn_inspect.checkpoint.adapter import Adapter
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.families import is_packed
from ffn_inspect.params.active import active_steps, ffn_flops, text_only
from ffn_inspect.params.ffn_sizes import entry_size
from ffn_inspect.params.parameter_kinds import parameter_kinds, unstored, with_aliases_tied
from ffn_inspect.params.parts import FFN_PARTS, PARTS, Part, Placed, placed_weights
from ffn_inspect.params.reconciliation import bytes_of, reconciliation
from ffn_inspect.params.report import AdapterCounts, CountBasis, Layer, Params
from ffn_inspect.params.zero_biases import zero_biases_elsewhere, zero_biases_in_ffns

_MATRIX = re.compile(r"weight|proj|experts|mlp\.(?!gate\.)")


def count(inspection: Inspection) -> Params:
    """Count the parameters of a model that has been inspected."""
    report = _from_headers(inspection) if inspection.checkpoint.weights else _from_config(inspection)
    if adapter := inspection.checkpoint.adapter:
        return replace(report, adapter=_adapter_counts(adapter, report))
    return report


def _adapter_counts(adapter: Adapter, report: Params) -> AdapterCounts:
    in_ffns = adapter.tensors_on(weight for ffn in report.inspection.layer_ffns for weight in ffn.weights)
    total = sum(math.prod(stored.shape) * stored.count for stored in adapter.store.stored)
    return AdapterCounts(
        total=total,
        ffn=sum(math.prod(tensor.shape) for tensor in in_ffns),
        nbytes=sum(stored.nbytes * stored.count for stored in adapter.store.stored),
        share=total / report.total if report.total else None,
    )


def _from_headers(inspection: Inspection) -> Params:
    checkpoint = inspection.checkpoint
    weights = list(placed_weights(inspection))
    notes = []
    zero_biases = zero_biases_in_ffns(inspection)
    if zero_biases:
        try:
            zero_biases |= zero_biases_elsewhere(inspection)
        except InspectError:
            notes.append("the biases outside the FFNs could not be read, so any that the quantizer added are counted")
    by_kind = defaultdict(list)
    kinds = parameter_kinds(weights, checkpoint.config, zero_biases)
    kinds = with_aliases_tied(weights, kinds, inspection)
    for placed, kind in zip(weights, kinds, strict=True):
        by_kind[kind].append(placed)
    counted, further = by_kind["parameter"], by_kind["mtp"]
    computed = {} if checkpoint.partial else dict(unstored(weights, checkpoint.config))
    amounts: list[tuple[str, Part, int]] = [(p.tower, part, size) for p in counted for part, size in p.by_part]
    amounts += [(weights[0].tower, "embeddings", size) for size in computed.values()]
    parts, towers = _by_part_and_tower(amounts)
    total = sum(parts.values())
    basis: CountBasis = "one_shard" if checkpoint.partial else "headers"
    steps = tuple(reconciliation(by_kind, computed))
    if opaque := next((placed.weight for placed in weights if _hides_its_size(placed.weight)), None):
        note = f"there is no parameter count, as the logical size of {opaque.name} ({opaque.values.dtype}) is not known"
        return Params(inspection=inspection, basis=basis, reconciliation=steps[:1], notes=(note,))
    idle = None if checkpoint.partial else active_steps(counted, inspection)
    active = None if idle is None else total + sum(step.count for step in idle)
    if idle is None and not checkpoint.partial:
        notes.append("the number of experts that a token meets is not known, nor is the active count")
    return Params(
        inspection=inspection,
        basis=basis,
        total=total,
        active=active,
        ffn=sum(parts.get(part, 0) for part in FFN_PARTS),
        mtp=sum(placed.size for placed in further),
        parts=parts,
        towers=towers,
        layers=tuple(_layers(counted, further)),
        reconciliation=steps,
        active_steps=idle or (),
        active_text=active and text_only(counted, inspection),
        ffn_flops=None if checkpoint.partial else ffn_flops(inspection),
        bits_per_weight=_bits_per_weight(counted),
        ffn_bits_per_weight=_bits_per_weight([placed for placed in counted if placed.part in FFN_PARTS]),
        notes=tuple(notes),
    )


def _bits_per_weight(weights: list[Placed]) -> float | None:
    size = sum(placed.size for placed in weights)
    return 8 * sum(bytes_of(placed.weight) for placed in weights) / size if size else None


def _hides_its_size(weight: Weight) -> bool:
    """Whether it is packed in a way that is not known. Integers that are named like no matrix are masks or indices."""
    if weight.layout or len(weight.shape) < 2 or not is_packed(weight.values):
        return weight.has_unknown_packing
    return not is_bookkeeping(weight.name) and _MATRIX.search(weight.name) is not None


def _from_config(inspection: Inspection) -> Params:
    """A config gives the FFNs' sizes. The rest of a model varies too much to be summed without seeing it."""
    sizes = [(ffn, entry_size(ffn)) for ffn in inspection.ffns if not ffn.mtp]
    if not sizes or any(size is None for _, size in sizes):
        return Params(inspection=inspection, basis="config", notes=("too few sizes are known to count anything",))
    parts, towers = _by_part_and_tower((ffn.tower, ffn.role, size or 0) for ffn, size in sizes)
    layers: dict[tuple[str, int], Counter[Part]] = defaultdict(Counter)
    for ffn, size in sizes:
        for layer in ffn.layers:
            layers[ffn.stack, layer][ffn.role] += (size or 0) // len(ffn.layers)
    return Params(
        inspection=inspection,
        basis="config",
        ffn=sum(parts.values()),
        parts=parts,
        towers=towers,
        layers=tuple(Layer(*place, False, _in_order(own)) for place, own in sorted(layers.items())),
        ffn_flops=ffn_flops(inspection),
    )


def _by_part_and_tower(amounts: Iterable[tuple[str, Part, int]]) -> tuple[dict[Part, int], dict[str, dict[Part, int]]]:
    towers: dict[str, Counter[Part]] = defaultdict(Counter)
    for tower, part, size in amounts:
        towers[tower][part] += size
    largest_first = sorted(towers, key=lambda tower: -towers[tower].total())
    return _in_order(sum(towers.values(), Counter())), {tower: _in_order(towers[tower]) for tower in largest_first}


def _in_order(parts: Counter[Part]) -> dict[Part, int]:
    return {part: parts[part] for part in PARTS if parts[part]}


def _layers(counted: list[Placed], further: list[Placed]) -> Iterator[Layer]:
    layers: dict[tuple[str, int, bool], Counter[Part]] = defaultdict(Counter)
    for placed in counted + further:
        if placed.stack is not None and placed.layer is not None:
            layers[placed.stack, placed.layer, placed.mtp].update(dict(placed.by_part))
    for (stack, layer, mtp), parts in sorted(layers.items()):
        yield Layer(stack, layer, mtp, _in_order(parts))
