"""Follow a running model's matrix products, and hand each FFN's values to its tally.

Forward hooks would not do: stacked experts have no module between their projections.
"""

from collections import defaultdict
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from ffn_inspect.activations.tally import Tally
from ffn_inspect.checkpoint import EXPERT, Checkpoint, Stored, Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.compute.model_code.products import Product, Products
from ffn_inspect.detect import detect
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.formats.folding import expert_number, fold
from ffn_inspect.forms.formulas import split_fused


def ffns_in_memory(model: nn.Module, checkpoint: Checkpoint) -> tuple[LayerFfn, ...]:
    """Detection on the model's own parameters, whose names and layouts often differ from those on disk."""
    counts: dict[tuple[str, tuple[int, ...]], int] = defaultdict(int)
    for name, parameter in model.named_parameters():
        counts[fold(name), tuple(parameter.shape)] += 1
    weights = tuple(Weight(name, shape, Stored(name, "F32", shape, 0, n)) for (name, shape), n in counts.items())
    return detect(replace(checkpoint, weights=weights, quantization=None)).layer_ffns


def is_convolutional(ffn: LayerFfn) -> bool:
    """Whether its projections see several positions, so that `h` comes with padding around it."""
    return any(extra.kind == "convolution" and not extra.weights for extra in ffn.extras)


class _Place(Struct, frozen=True):
    """What a parameter is to an FFN."""

    tally: Tally
    role: str
    projection: Projection
    expert: int | None  # if each expert has a parameter of its own


class Watcher:
    def __init__(self, model: nn.Module, ffns: tuple[LayerFfn, ...], limit: float | None) -> None:
        self.parameters = dict(model.named_parameters())
        device = next(model.parameters()).device
        self.tallies = [Tally(ffn, limit, device) for ffn in ffns if ffn.is_stored]
        by_weight = {
            (projection.weight.name, projection.weight.shape): (tally, role, projection)
            for tally in self.tallies
            if not is_convolutional(tally.ffn)
            for role, projection in tally.ffn.projections.items()
        }
        self.places: dict[str, _Place] = {}
        for name, parameter in self.parameters.items():
            key = fold(name), tuple(parameter.shape)
            if key not in by_weight:
                continue
            self.places[name] = _Place(*by_weight[key], expert_number(name, key[0]))
            # A product is traced to its parameter and expert by address, but loading may leave views of a fused tensor.
            if parameter.untyped_storage().nbytes() > parameter.nbytes or not parameter.is_contiguous():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        self.products = Products(model, self._see, self.places)
        self.pending: dict[tuple[Tally, int], dict[str, Tensor]] = defaultdict(dict)
        self.real_rows: int | None = None  # set for a model that pads its input by itself

    def _see(self, product: Product) -> None:
        if not len(product.inputs):
            return
        place = self.places[product.parameter]
        first = self._first_expert(place, product)
        parts = zip(product.inputs.chunk(product.batched), product.outputs.chunk(product.batched), strict=True)
        for expert, (inputs, outputs) in enumerate(parts, first):
            outputs = outputs[: self.real_rows].float()
            if place.projection.bias and not product.biased:
                outputs = outputs + self._bias(place, place.projection.bias, expert)
            seen = self.pending[place.tally, expert]
            seen["h" if place.role == "down" else "x"] = inputs[: self.real_rows].float()
            seen[place.role] = outputs
            if place.role == "down":
                self._finish(place.tally, expert, self.pending.pop((place.tally, expert)), product.batched > 1)

    def _first_expert(self, place: _Place, product: Product) -> int:
        if place.expert is not None:
            return place.expert
        return int(product.matrix.storage_offset()) // (place.projection.inputs * place.projection.outputs)

    def _bias(self, place: _Place, bias: Weight, expert: int) -> Tensor:
        """For code that adds it after the product, as gpt-oss and Falcon do."""
        biases = self.parameters[bias.name.replace(EXPERT, str(expert))].reshape(-1, place.projection.outputs)
        return biases[expert if len(biases) > 1 else 0]

    def _finish(self, tally: Tally, expert: int, seen: dict[str, Tensor], batched: bool) -> None:
        if not tally.ffn.projections.keys() <= seen.keys():
            return
        if batched:  # Llama 4 gives every expert every token, and zeroes those that were not routed to it
            routed = seen["x"].any(-1)
            seen = {name: values[routed] for name, values in seen.items()}
        if tally.ffn.fused:
            seen["gate"], seen["up"] = split_fused(seen["up"], tally.ffn.fused)
        for extra in tally.ffn.extras:
            factors: dict[str, Any] = extra.values if extra.kind == "multiplier" else {}
            for role, factor in factors.items():
                scale = self.parameters[extra.weights[role].name] if role in extra.weights else torch.tensor(1.0)
                seen[role] = seen[role] * scale * factor
        if len(seen["h"]):
            tally.add(expert, seen["x"], seen.get("gate"), seen["up"], seen["h"], seen["down"])
