"""The record that every command works on: one FFN of one layer, with every tensor under its path."""

from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.detect.catalog import Site
from ffn_inspect.detect.evidence import Basis, Evidence, Origins
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.forms import Form
from ffn_inspect.forms.fusion import Fused
from ffn_inspect.layouts import layout_of

if TYPE_CHECKING:
    from ffn_inspect.checkpoint.matrices import Matrix

Role = Literal["dense", "routed_experts", "shared_experts"]
ExtraKind = Literal[
    "norm",
    "multiplier",
    "sparsity",
    "clipping",
    "learned_activation",
    "activation",
    "convolution",
    "adapter",
    "after_down",
    "latent",
    "modality",
    "resizing",
    "transform",
    "zero_biases",
    "factors",
    "rounding",
]


class Extra(Struct, frozen=True):
    """Something that an FFN does besides its form.

    | `kind` | `values` | `weights` |
    |---|---|---|
    | `norm`, of `h` | `type` (`rms`, `layer` or `l2`) and `eps`, where known | `weight`, `bias`, where it has them |
    | `norm`, of inputs | the same, and the `projections` that have it | `gate.weight`, `up.bias` and so on |
    | `rounding` | a `Rounding`'s, the `projections`, `of` (`inputs` or `weights`), and how they are `stored` | |
    | `multiplier` | factors on `gate`, `up`, `down` | per-channel factors on `gate`, `up` |
    | `sparsity` | `share` of the gate that a Gaussian cut-off zeroes | |
    | `clipping` | | bounds such as `up.input_min` and `down.output_max` |
    | `learned_activation` | | the activation's, by their last name |
    | `convolution` | `kernel` or `groups`, if the projections are such | a depthwise one's, by their names in the FFN |
    | `adapter` | `rank`, if it is on the fused matrix; `other_layers`, if theirs | `a` and `b` with `rank`; else all |
    | `after_down` | those of a step, if it is known | all of them, by their names in the FFN |
    | `latent`, `modality` | | none: they are the mixture's |
    | `resizing`, where the output has another width than the input | | |
    | `transform`, `factors`, `zero_biases` | | none: they are the projections', and `LayerFfn.zero_biases` |

    A step of the catalog has its type as `step`, its operand as `on`, its `eps`, and `fused` if it acts on both halves
    or `by_expert` if each expert has a row of its weight. Such extras come in their order.
    """

    kind: ExtraKind
    text: str
    values: dict[str, float | str] = {}
    weights: dict[str, Weight] = {}

    @property
    def is_of_storage(self) -> bool:
        """Whether it only says how the matrices are stored, so that it is no part of what the FFN computes."""
        return self.kind in ("transform", "factors", "zero_biases")

    @property
    def projections(self) -> list[str]:
        """The roles of those whose own modules take this step before they multiply."""
        return str(self.values.get("projections", "")).split()

    @property
    def is_left_out(self) -> bool:
        """Whether the FFN is recomputed without it, which a verdict has to say."""
        return (self.kind == "after_down" and "step" not in self.values) or "other_layers" in self.values


class Unexplained(Struct, frozen=True):
    """Something that may change what an FFN computes, in a way that we do not know."""

    kind: Literal["tensor", "packing", "scheme", "adapter"]
    name: str  # a tensor's, from after the layer number; or a key of the quantization scheme or of an adapter
    text: str  # a sentence that names it
    weight: Weight | None = None


class Description(Struct, frozen=True, kw_only=True):
    """What the FFNs of several layers can have in common."""

    stack: str  # what comes before the layer number, such as `model.layers`
    module: str  # what comes after it, such as `mlp.experts`
    tower: str  # `text`, `vision`, `audio` or `other`
    scope: tuple[str, ...]  # the keys that lead to the part of the config that governs it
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
    basis: Basis
    doubts: tuple[str, ...] = ()  # what the evidence leaves open, and why
    activation_key: str | None = None  # the config key that decided the activation, if one did
    ignored_keys: tuple[str, ...] = ()  # config keys that suggest another form, and have no effect

    def description(self) -> dict[str, Any]:
        """These fields alone, to make another record of the same FFN."""
        return dict(zip(Description.__struct_fields__, _described(self), strict=True))


_described = attrgetter(*Description.__struct_fields__)


class Grounded(Description, frozen=True, kw_only=True):
    """With the evidence and the extras as values, where an entry for readers has only their words."""

    evidence: tuple[Evidence, ...] = ()
    extras: tuple[Extra, ...] = ()

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for the records that a reader sees as one entry."""
        return *_described(self), self.evidence, tuple(extra.text for extra in self.extras)


class Declared(Grounded, frozen=True, kw_only=True):
    """What the config says of the FFNs that some layers have alike."""

    layers: tuple[int, ...]  # empty if it does not say which
    depth: int | None  # how many layers its stack has, with or without this FFN, apart from MTP layers
    site: Site | None
    origins: Origins


class LayerFfn(Grounded, frozen=True, kw_only=True):
    """A dense FFN, a layer's shared experts, or its routed experts with the mixture around them.

    Its sizes are the stored ones. Where no matrices could be read, it has no `projections` and they are the config's.
    """

    layer: int
    is_placed: bool = True  # false if a config does not say which layers have it; `layer` is then 0
    path: str  # what the names of its tensors begin with, such as `model.layers.3.mlp.experts`
    projections: dict[str, Projection] = {}  # `gate`, `up`, `down`; a fused matrix is `up`, and there is no `gate`
    is_gate_assumed: bool = False  # neither the catalog nor a name says which matrix, or which half, is the gate
    mixture: Mixture | None = None  # of routed experts
    shared: tuple["LayerFfn", ...] = ()  # the shared experts of that mixture, which are records of their own too
    own_paths: tuple[str, ...] = ()  # the modules whose tensors are all its own, if the catalog tells them
    input_norm: tuple[Weight, ...] = ()  # of the norm that feeds it, if that is known
    outside: tuple[Weight, ...] = ()  # under its path, but acting before or after it
    zero_biases: tuple[Weight, ...] = ()  # a quantizer's, where the model has none
    unpaired_biases: tuple[Weight, ...] = ()  # its own, where an unknown packing leaves it without `projections`
    unexplained: tuple[Unexplained, ...] = ()
    site: Site | None = None  # what the catalog expects at this place, whether or not the tensors agree
    declared: Declared | None = None  # what the config declares for it
    declared_stack: tuple[Declared, ...] = ()  # and for its whole stack

    @property
    def is_stored(self) -> bool:
        return bool(self.projections)

    @property
    def gate(self) -> Projection | None:
        return self.projections.get("gate")

    @property
    def has_gate(self) -> bool:
        """Whether a gate is stored, whatever the form says."""
        return self.fused is not None or self.gate is not None

    @property
    def up(self) -> Projection:
        return self.projections["up"]

    @property
    def down(self) -> Projection:
        return self.projections["down"]

    @property
    def weights(self) -> list[Weight]:
        """Those that compute it: its matrices, its biases and those of its extras."""
        projections = [weight for p in self.projections.values() for weight in (*p.matrices, *p.biases)]
        return projections + [weight for extra in self.extras for weight in extra.weights.values()]

    @property
    def inner_weights(self) -> list[Weight]:
        """All that it owns, but for `input_norm` and `outside`."""
        of_mixture = self.mixture.all_weights if self.mixture else ()
        weights = [*self.weights, *of_mixture, *self.zero_biases, *self.unpaired_biases]
        if not self.unexplained:
            return weights
        return list(dict.fromkeys([*weights, *(item.weight for item in self.unexplained if item.weight)]))

    def shared_elements(self, weight: Weight) -> int:
        """How many values of one of its weights are attention's."""
        return sum(projection.shared_elements(weight) for projection in self.projections.values())

    def extra(self, kind: ExtraKind) -> Extra | None:
        return next((extra for extra in self.extras if extra.kind == kind), None)

    def matrices(self, checkpoint: Checkpoint, expert: int | None = None) -> dict[str, "Matrix"]:
        """`gate`, `up` and `down`, then `gate_bias` and so on, ready to be read by rows."""
        from ffn_inspect.checkpoint.matrices import open_projections

        return open_projections(
            checkpoint, self.projections, fused=self.fused, experts=self.experts or 1, expert=expert
        )

    def doubt_about_zero_biases(self, checkpoint: Checkpoint, expert: int | None = None) -> str | None:
        """Headers cannot show that they are zero, so whoever reads the FFN's values has to look."""
        from ffn_inspect.checkpoint.matrices import open_weight

        for bias in self.zero_biases:
            stored = open_weight(checkpoint, bias, expert=expert).stored
            if checkpoint.tensor(stored.name) and stored.whole().any():
                return f"{stored.name} is not zero, though the config declares no bias, so loaders differ on it"
        return None

    def is_loaded_transposed(self, role: str) -> bool | None:
        """How the model's code expects a matrix, if that is known."""
        if not self.site:
            return None
        return ("down" if role == "down" else "up") in loaded_transposed(self.site, self.projections)

    def with_unexplained(self, items: list[Unexplained]) -> "LayerFfn":
        if not items:
            return self
        return replace(
            self,
            unexplained=(*self.unexplained, *items),
            doubts=(*self.doubts, *dict.fromkeys(item.text for item in items)),
            basis="unknown" if self.basis == "unknown" else "inferred",
        )


def loaded_transposed(site: Site, projections: dict[str, Projection]) -> tuple[str, ...]:
    """Which of `up` and `down` their loader expects as `[inputs, outputs]`."""
    return tuple(role for role in site.transposed if not is_made_linear(projections[role].weight))


def is_made_linear(weight: Weight) -> bool:
    """Whether its quantizer stores it `[outputs, inputs]` even where the model has a `Conv1D`, as GPT-2 does."""
    return len(weight.shape) == 2 and layout_of(weight).makes_conv1d_linear
