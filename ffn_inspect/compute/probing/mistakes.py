"""What a black box does wrong, as values. Their text is derived, and nothing reads it back."""

from enum import Enum
from typing import Literal

from msgspec import Struct


class Kind(Enum):
    """Each value is the wording, with `{}` for a mistake's detail."""

    GATE = "gate {}"
    ACTIVATION = "wrong activation: {}"
    CONSTANT = "wrong {}"
    CONSTANT_MISSING = "{} missing"
    CLAMP_ADDED = "clamp added at {}"
    CLAMP_MISPLACED = "clamp misplaced: {}"
    SWAPPED = "gate and up swapped"
    INTERLEAVING = "interleaving misread: {}"
    BIASES = "biases left out"
    MIXTURE = "{}"  # in the router's rule, or in how the experts' outputs are summed
    OTHER_RULE = "another rule: {}"
    OTHER_EXPERTS = "wrong experts"  # where no mistake tells why
    MISCHOSEN = "wrong experts: {}"
    SCALE = "wrong scale: {} times the right output"
    FACTOR = "{}"  # on a branch or a bias
    WEIGHTS = "weights misread: {}"
    ROUNDED = "weights rounded to {}"


class Mistake(Struct, frozen=True):
    kind: Kind
    detail: str = ""
    branch: Literal["routed", "shared"] | None = None  # if only some of a mixture's experts make it
    also: tuple["Mistake", ...] = ()  # where a form differs in several ways
    matrices: tuple[str, ...] = ()  # such as `down`, if it is made in only some
    alternatives: tuple["Mistake", ...] = ()  # others that fit the same outputs

    @property
    def text(self) -> str:
        words = [self.kind.value.format(self.detail), *(other.text for other in self.also)]
        if self.matrices:
            words.append(f"in {' and '.join(self.matrices)}")
        if self.branch:
            words.append(f"in the {self.branch} experts")
        text = ", ".join(words)
        if not self.alternatives:
            return text
        return f"{text}; or else, as it fits too: {'; or '.join(other.text for other in self.alternatives)}"
