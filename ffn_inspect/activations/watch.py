"""Follow a running model's matrix products through its FFNs.

Forward hooks would not do: stacked experts have no module between their projections.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from ffn_inspect.activations.input_scales.meter import Meter
from ffn_inspect.activations.tally import Tally
from ffn_inspect.checkpoint import EXPERT, Checkpoint, Stored, Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.compute.model_code.products import Product, Products
from ffn_inspect.detect import detect
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.formats.folding import expert_number, fold_lists, lists_in
from ffn_inspect.forms.formulas import split_fused
from ffn_inspect.trained.stored_scales import ScaleReader


def ffns_in_memory(model: nn.Module, checkpoint: Checkpoint) -> tuple[LayerFfn, ...]:
    """Detection on the model's own parameters, whose names and layouts often differ from those on disk."""
    counts: dict[tuple[str, tuple[int, ...]], int] = defaultdict(int)
    # The model in memory may have a head that the checkpoint lacks, and with it one more word in its names.
    prefixes = ["", *(f"{child}." for child, _ in model.named_children())]
    lists = {prefix + path for prefix in prefixes for path in checkpoint.store.expert_lists}
    networks = {prefix + path for prefix in prefixes for path in checkpoint.store.networks}
    for name, parameter in model.named_parameters():
        counts[fold_lists(name, lists, networks), tuple(parameter.shape)] += 1
    weights = tuple(Weight(name, shape, Stored(name, "F32", shape, 0, n)) for (name, shape), n in counts.items())
    return detect(replace(checkpoint, weights=weights, quantization=None)).layer_ffns


def counterpart(ffn: LayerFfn, others: Iterable[LayerFfn]) -> LayerFfn | None:
    """The same FFN on disk as in memory, or the reverse. Loading renames tensors, so names only break a tie."""

    def position(each: LayerFfn) -> tuple[object, ...]:
        return each.layer, each.mtp, each.tower, each.role, each.hidden_size, each.intermediate_size

    wanted = position(ffn)
    candidates = [each for each in others if each.is_stored and position(each) == wanted]
    if len(candidates) > 1:
        candidates = [each for each in candidates if ffn.path.endswith(each.path) or each.path.endswith(ffn.path)]
    return candidates[0] if len(candidates) == 1 else None


def is_convolutional(ffn: LayerFfn) -> bool:
    """Whether its projections see several positions, so that `h` comes with padding around it."""
    return any(extra.kind == "convolution" and not extra.weights for extra in ffn.extras)


class _Place(Struct, frozen=True):
    """What a parameter is to an FFN."""

    number: int  # of the FFN
    role: str
    projection: Projection
    expert: int | None  # if each expert has a parameter of its own


class Passage(Struct, frozen=True, kw_only=True):
    """Some tokens on their way through one FFN or expert."""

    number: int  # of the FFN
    expert: int
    values: dict[str, Tensor]  # in float32: `x`, `h`, and each projection's output with its bias, by its role
    down: Tensor  # [outputs, inputs]
    down_bias: Tensor | None  # if the product itself adds it
    is_batched: bool  # whether all experts were multiplied at once


class Follower(ABC):
    """Within `products`, calls `passed` whenever the model has computed a down projection of one of `ffns`."""

    def __init__(self, model: nn.Module, ffns: list[LayerFfn]) -> None:
        self.ffns, self.parameters = ffns, dict(model.named_parameters())
        by_weight = {
            (projection.weight.name, projection.weight.shape): (number, role, projection)
            for number, ffn in enumerate(ffns)
            if not is_convolutional(ffn)
            for role, projection in ffn.projections.items()
        }
        expert_lists = lists_in(name for name, _ in by_weight)
        self.places: dict[str, _Place] = {}
        for name, parameter in self.parameters.items():
            shape = tuple(parameter.shape)
            key = (name if (name, shape) in by_weight else fold_lists(name, expert_lists)), shape
            if key not in by_weight:
                continue
            self.places[name] = _Place(*by_weight[key], expert_number(name, key[0]))
            # A product is traced to its parameter and expert by address, but loading may leave views of a fused tensor.
            if parameter.untyped_storage().nbytes() > parameter.nbytes or not parameter.is_contiguous():
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        self.products = Products(model, self._see, self.places)
        self.pending: dict[tuple[int, int], dict[str, Tensor]] = defaultdict(dict)

    @abstractmethod
    def passed(self, passage: Passage) -> Tensor | None:
        """What it returns, if anything, replaces the down projection's product."""

    def _see(self, product: Product) -> Tensor | None:
        if not len(product.inputs):
            return None
        place = self.places[product.parameter]
        parts = zip(product.inputs.chunk(product.batched), product.outputs.chunk(product.batched), strict=True)
        answers = [self._see_expert(place, product, at, *part) for at, part in enumerate(parts)]
        replacements = [answer for answer in answers if answer is not None]
        return torch.cat(replacements) if replacements else None

    def _see_expert(self, place: _Place, product: Product, at: int, inputs: Tensor, outputs: Tensor) -> Tensor | None:
        """`at` counts the experts within the product."""
        matrix, size = product.matrix, place.projection.inputs * place.projection.outputs
        offset = int(matrix.storage_offset()) + at * size
        expert = offset // size if place.expert is None else place.expert
        bias = self._bias(place, expert)
        seen = self.pending[place.number, expert]
        seen["h" if place.role == "down" else "x"] = inputs.float()
        # Some code adds the bias after the product, as gpt-oss and Falcon do.
        seen[place.role] = outputs.float() if bias is None or product.biased else outputs.float() + bias
        if place.role != "down":
            return None
        del self.pending[place.number, expert]
        if not self.ffns[place.number].projections.keys() <= seen.keys():
            return None
        passage = Passage(
            number=place.number,
            expert=expert,
            values=seen,
            down=matrix.as_strided(matrix.shape, matrix.stride(), offset),
            down_bias=bias if product.biased else None,
            is_batched=product.batched > 1,
        )
        return self.passed(passage)

    def _bias(self, place: _Place, expert: int) -> Tensor | None:
        if not place.projection.bias:
            return None
        name = place.projection.bias.name.replace(EXPERT, str(expert))
        biases = self.parameters[name].reshape(-1, place.projection.outputs)
        return biases[expert if len(biases) > 1 else 0]


class Watcher(Follower):
    """Hands each FFN's values to its tally, and to the meter of its input scales."""

    def __init__(self, model: nn.Module, stored: Inspection, limit: float | None) -> None:
        super().__init__(model, [ffn for ffn in ffns_in_memory(model, stored.checkpoint) if ffn.is_stored])
        device = next(model.parameters()).device
        self.tallies = [Tally(ffn, limit, device) for ffn in self.ffns]
        self.scales = ScaleReader(stored.checkpoint)
        self.meters = [Meter(ffn, self.scales.of(counterpart(ffn, stored.layer_ffns)), device) for ffn in self.ffns]
        self.real_rows: int | None = None  # set for a model that pads its input by itself
        for ffn in self.ffns:
            if ffn.mixture and ffn.mixture.routing.spare_choices and not ffn.down.weight.per_expert:
                _pass_over_unweighted(model.get_submodule(ffn.path))

    def passed(self, passage: Passage) -> None:
        tally = self.tallies[passage.number]
        seen = {name: values[: self.real_rows] for name, values in passage.values.items()}
        if passage.is_batched:  # Llama 4 gives every expert every token, and zeroes those that were not routed to it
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
            tally.add(passage.expert, seen["x"], seen.get("gate"), seen["up"], seen["h"], seen["down"])
            self.meters[passage.number].add(passage.expert, seen["x"], seen["h"])


def _pass_over_unweighted(experts: nn.Module) -> None:
    """transformers sends a token that chose a zero expert or a skip to a stored expert, with a weight of 0."""
    forward = experts.forward

    def weighted_only(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        tokens, ranks = weights.nonzero(as_tuple=True)
        outputs = forward(x[tokens], chosen[tokens, ranks, None], weights[tokens, ranks, None])
        return torch.zeros_like(x).index_add_(0, tokens, outputs)

    experts.forward = weighted_only
