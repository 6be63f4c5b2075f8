"""How far B's FFNs are from A's on the inputs that a text gives them. Nothing here needs torch."""

from msgspec import Struct

from ffn_inspect.diff.results import Gap, Place


class TextError(Struct, frozen=True):
    """Of a dense FFN, or of a whole mixture with its router and shared experts."""

    place: Place
    error: float  # the mean over tokens of ‖y_B − y_A‖ / ‖y_A‖
    pooled_error: float  # the same ratio for all tokens together, which a few huge outputs can decide
    rerouted: float | None  # the share of tokens for which B's router chooses other experts


class TextErrors(Struct, frozen=True, kw_only=True):
    file: str
    tokens: int
    context: int
    device: str
    dtype: str  # in which A's model made the inputs; the FFNs are compared in float32
    errors: tuple[TextError, ...]  # the largest first
    not_measured: tuple[Gap, ...]
    notes: tuple[str, ...]

    @property
    def mean_error(self) -> float | None:
        return sum(found.error for found in self.errors) / len(self.errors) if self.errors else None
