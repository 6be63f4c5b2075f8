"""What detection finds: FFN blocks, the mixtures that they form, and the answer for a whole model."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT, Checkpoint, Weight
from ffn_inspect.detect.catalog import Fused, Site
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.forms import Form

Role = Literal["dense", "routed_experts", "shared_experts"]
Basis = Literal["catalog", "inferred", "unknown"]


class Projection(Struct, frozen=True):
    """One matrix of a block, or of each of its experts.

    Experts are one tensor each (`weight.per_expert`), or equal slices of the first axis of one tensor. Such a slice
    reshapes to `[outputs, inputs]`, or to `[inputs, outputs]` if `transposed`.
    """

    weight: Weight
    bias: Weight | None
    inputs: int
    outputs: int  # of both halves, if gate and up are fused
    transposed: bool = False
    variants: tuple[Weight, ...] = ()  # of the experts whose matrix or bias has another dtype or layout than most

    @property
    def matrices(self) -> list[Weight]:
        return [self.weight, *(variant for variant in self.variants if variant.name == self.weight.name)]

    @property
    def biases(self) -> list[Weight]:
        if self.bias is None:
            return []
        return [self.bias, *(variant for variant in self.variants if variant.name == self.bias.name)]

    def of_expert(self, checkpoint: Checkpoint, expert: int | None) -> "Projection":
        """With the variants that hold this expert."""
        if not self.variants or expert is None:
            return self

        def holder(weights: list[Weight]) -> Weight:
            for weight in weights:
                tensor = checkpoint.tensor(weight.values.name.replace(EXPERT, str(expert)))
                if tensor and (tensor.dtype, tensor.shape) == (weight.values.dtype, weight.values.shape):
                    return weight
            return weights[0]

        return replace(self, weight=holder(self.matrices), bias=holder(self.biases) if self.bias else None)


def expert_numbers(checkpoint: Checkpoint, variants: list[Weight]) -> list[int]:
    return sorted(number for weight in variants for number in checkpoint.expert_ids(weight))


class Extra(Struct, frozen=True):
    """Something that a block does besides its form.

    | `kind` | `values` | `weights` |
    |---|---|---|
    | `norm`, of `h` | `type` (`rms`, `layer` or `l2`) and `eps`, where known | `weight`, `bias`, where it has them |
    | `multiplier` | factors on `gate`, `up`, `down` | per-channel factors on `gate`, `up` |
    | `sparsity` | `share` of the gate that a Gaussian cut-off zeroes | |
    | `clipping` | | bounds such as `up.input_min` and `down.output_max` |
    | `learned_activation` | | the activation's, by their last name |
    | `convolution`, `adapter`, `after_down` | | all of them, by their name within the block |
    """

    kind: Literal[
        "norm", "multiplier", "sparsity", "clipping", "learned_activation", "convolution", "adapter", "after_down"
    ]
    text: str
    values: dict[str, float | str] = {}
    weights: dict[str, Weight] = {}


class Block(Struct, frozen=True):
    """The tensors of one FFN, or of one layer's experts. With a fused matrix, `gate` is `None` and `up` holds both."""

    layer: int
    path: str  # what the names of its tensors begin with, such as `model.layers.3.mlp.experts`
    gate: Projection | None
    up: Projection
    down: Projection
    extras: tuple[Extra, ...] = ()
    site: Site | None = None  # what the catalog expects at this place, whether or not the tensors agree

    @property
    def projections(self) -> dict[str, Projection]:
        return ({"gate": self.gate} if self.gate else {}) | {"up": self.up, "down": self.down}

    @property
    def weights(self) -> list[Weight]:
        matrices = [weight for p in self.projections.values() for weight in (*p.matrices, *p.biases)]
        return matrices + [weight for extra in self.extras for weight in extra.weights.values()]

    def is_loaded_transposed(self, role: str) -> bool | None:
        """How the model's code expects a matrix, if that is known. Quantizers make GPT-2's `Conv1D` a `Linear`."""
        if not self.site:
            return None
        weight = self.projections[role].weight
        is_linear = len(weight.shape) == 2 and (weight.layout or "").startswith(("bnb", "gptq", "awq"))
        return ("down" if role == "down" else "up") in self.site.transposed and not is_linear


class Ffn(Struct, frozen=True, kw_only=True):
    """The layers of a stack whose FFNs are alike in all else. From a config alone it has no `blocks`."""

    stack: str  # what comes before the layer number, such as `model.layers`
    module: str  # what comes after it, such as `mlp.experts`
    tower: str  # `text`, `vision`, `audio` or `other`
    scope: tuple[str, ...]  # the keys that lead to the part of the config that governs it
    layers: tuple[int, ...]
    role: Role
    mtp: bool = False
    form: Form
    hidden_size: int | None
    intermediate_size: int | None  # one branch of one expert
    experts: int | None = None
    experts_per_token: int | None = None
    fused: Fused | None = None
    is_countable: bool = True  # from a config alone: whether the sizes give the number of weights
    biases: tuple[str, ...] = ()  # the projections that have one
    extras: tuple[str, ...] = ()
    basis: Basis
    evidence: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()  # what the evidence leaves open, and why
    activation_key: str | None = None  # the config key that decided the activation, if one did
    ignored_keys: tuple[str, ...] = ()  # config keys that suggest another form, and have no effect
    blocks: tuple[Block, ...] = ()  # one for each of `layers`


class Stack(Struct, frozen=True):
    """A numbered run of layers that holds FFNs. `layers` has those without one too."""

    name: str
    tower: str
    layers: tuple[int, ...]
    mtp_layers: tuple[int, ...] = ()  # those of `layers` that predict further tokens


class Inspection(Struct, frozen=True):
    checkpoint: Checkpoint
    model_type: str | None
    ffns: tuple[Ffn, ...]
    stacks: tuple[Stack, ...]
    mixtures: tuple[Mixture, ...] = ()
    unrecognised: tuple[Weight, ...] = ()  # named like part of an FFN, but fitting no block
    notes: tuple[str, ...] = ()
