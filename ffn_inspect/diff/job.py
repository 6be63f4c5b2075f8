"""What the comparisons of one run share."""

from functools import cached_property

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.diff.results import Ledger
from ffn_inspect.layouts.dtypes import Floats


class Job(Struct, dict=True):
    a: Checkpoint
    b: Checkpoint
    tolerance: float | None
    ledger: Ledger
    last_permutation: dict[int, int] | None = None  # `None` until a sampled layer has been searched in full
    rotations: dict[str, Floats] = {}  # by A's stack: B's residual stream is A's times this
    rotation_errors: dict[str, float] = {}  # the relative error of each, as it was fitted to rounded values

    @cached_property
    def neighbours(self) -> tuple[Neighbours, Neighbours]:
        return Neighbours(self.a.weights), Neighbours(self.b.weights)
