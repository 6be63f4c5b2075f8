"""What the code shows of a projection that is more than one plain matrix. Names are from the FFN's path on."""

from msgspec import Struct

from ffn_inspect.forms.rounding import Rounding


class NamedFactor(Struct, frozen=True):
    name: str
    transposed: bool  # stored [inputs, outputs]


class Composition(Struct, frozen=True, kw_only=True):
    """A matrix that is stored as factors, or as the blocks of its diagonal."""

    role: str
    name: str  # that the whole matrix goes by
    factors: tuple[NamedFactor, ...]  # in the order in which the input meets them; blocks are one
    bias: str | None
    obstacle: str | None = None  # why the factors cannot be multiplied out, to follow a name in a sentence
    is_assumed: bool = False  # from the shapes of the stored tensors

    @property
    def doubt(self) -> str:
        return f"{self.role} {self.obstacle}"


class InputNorm(Struct, frozen=True):
    type: str  # `rms` or `layer`
    eps: float
    weight: str | None = None
    bias: str | None = None


class Preparation(Struct, frozen=True):
    """What a projection's own module does before it multiplies, in this order."""

    norm: InputNorm | None = None
    of_inputs: Rounding | None = None
    of_weights: Rounding | None = None
