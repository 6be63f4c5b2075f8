"""A weight seen as one projection of an FFN: its sizes, its orientation and its bias."""

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT, Checkpoint, Weight


class Projection(Struct, frozen=True):
    """One matrix of an FFN, or of each of its experts.

    Experts are one tensor each (`weight.per_expert`), or equal slices of the first axis of one tensor. Such a slice
    reshapes to `[outputs, inputs]`, or to `[inputs, outputs]` if `transposed`.
    """

    weight: Weight
    bias: Weight | None
    inputs: int
    outputs: int  # of both halves, if gate and up are fused
    transposed: bool = False
    variants: tuple[Weight, ...] = ()  # of the experts whose matrix or bias has another dtype or layout than most
    # Where attention shares the matrix, the FFN's part of it. `inputs` and `outputs` are then the sizes of that part.
    rows: range | None = None
    columns: range | None = None

    @property
    def stored_outputs(self) -> int:
        return self.outputs if self.rows is None else self.weight.shape[0]

    def shared_elements(self, weight: Weight) -> int:
        """How many values of this weight are attention's. The bias of a shared sum counts as the FFN's."""
        if weight.name == self.weight.name and (self.rows or self.columns):
            return weight.elements - self.inputs * self.outputs
        return self.stored_outputs - self.outputs if weight == self.bias else 0

    @property
    def matrices(self) -> list[Weight]:
        """As the checkpoint has them, so a product is given as its factors."""
        return [part for weight in self.wholes for part in weight.parts]

    @property
    def wholes(self) -> list[Weight]:
        """The matrix, and its variants."""
        return [self.weight, *(variant for variant in self.variants if variant.name == self.weight.name)]

    @property
    def biases(self) -> list[Weight]:
        if self.bias is None:
            return []
        return [self.bias, *(variant for variant in self.variants if variant.name == self.bias.name)]

    def expert_numbers(self, checkpoint: Checkpoint) -> list[int]:
        """Of the experts that have this matrix as a tensor of their own."""
        return sorted(number for weight in self.wholes for number in checkpoint.expert_ids(weight))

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

        return replace(self, weight=holder(self.wholes), bias=holder(self.biases) if self.bias else None)
