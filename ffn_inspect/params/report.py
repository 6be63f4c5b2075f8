"""The result of counting."""

from typing import Literal

from msgspec import Struct

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.params.ffn_sizes import Budget, budgets
from ffn_inspect.params.parts import Part

CountBasis = Literal["headers", "one_shard", "config"]


class Step(Struct, frozen=True):
    """One line of a sum. `count` is negative for what is taken away."""

    kind: str
    text: str
    count: int
    nbytes: int | None = None
    names: tuple[str, ...] = ()  # the patterns of the tensors concerned


class Layer(Struct, frozen=True):
    stack: str
    layer: int
    mtp: bool
    parts: dict[Part, int]


class AdapterCounts(Struct, frozen=True, kw_only=True):
    """What an adapter's file holds. Merging it adds nothing to the model's total."""

    total: int
    ffn: int  # of those, for the FFNs' matrices and biases
    nbytes: int
    share: float | None  # of the model's total


class Params(Struct, frozen=True, kw_only=True):
    """`None` stands for what cannot be told; `notes` then says why."""

    inspection: Inspection
    basis: CountBasis
    total: int | None = None  # as `num_parameters()` counts the unquantized model
    active: int | None = None
    ffn: int | None = None
    mtp: int | None = None
    parts: dict[Part, int] = {}  # adds up to `total`, where there is one
    towers: dict[str, dict[Part, int]] = {}
    layers: tuple[Layer, ...] = ()
    reconciliation: tuple[Step, ...] = ()  # the stored elements and bytes, then what leads from them to `total`
    active_steps: tuple[Step, ...] = ()  # what leads from `total` to `active`
    active_text: int | None = None  # `active` without the input embeddings and the towers other than text
    ffn_flops: int | None = None  # for one token
    bits_per_weight: float | None = None  # scales included
    ffn_bits_per_weight: float | None = None  # likewise, of the FFNs alone
    adapter: AdapterCounts | None = None
    notes: tuple[str, ...] = ()

    @property
    def stored(self) -> Step | None:
        """The elements and bytes of all tensors, as they lie in the files."""
        return self.reconciliation[0] if self.reconciliation else None

    @property
    def budgets(self) -> list[Budget]:
        return budgets(self.inspection.ffns)
