"""An engine's output for some tokens, set against ours and against what each mistake would give."""

from functools import cached_property

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.probing.mistakes import Mistake
from ffn_inspect.verify.engines.choices import ties
from ffn_inspect.verify.engines.mistaken import Mistaken, Way
from ffn_inspect.verify.judging.outputs import Observed


class Evidence:
    def __init__(self, block: Mistaken, observed: Observed, expected: Tensor, rounding: float) -> None:
        """`rounding` is how far the engine's precision may move a router's logit."""
        self.block, self.observed, self.expected, self._rounding = block, observed, expected, rounding

    def sample(self, rows: Tensor, channels: int) -> "Evidence":
        block = Mistaken(self.block.loaded, self.block.tokens.only(rows), self.block.field, channels)
        return Evidence(block, self._only(rows), self.expected[rows], self._rounding)

    def errors_of(self, rows: Tensor) -> dict[float, float]:
        return self._only(rows).errors(self.expected[rows])

    def misses(self, ours: Tensor) -> Tensor:
        """[tokens]: the relative error of each."""
        theirs, ours = self.observed.output[:, : ours.shape[1]].double(), ours.double()
        errors = ((theirs - ours).norm(dim=-1) / ours.norm(dim=-1)).nan_to_num()
        return torch.where(theirs.isfinite().all(-1), errors, torch.inf)

    def fit(self, way: Way, must_show: bool) -> float | None:
        """The distance to a mistake's output, if that is within the tolerance.

        With `must_show`, the right output has to be beyond it, and clearly further.
        """
        observed, wrong = self.observed, self.block.output(way)
        right = self.expected[:, : wrong.shape[1]]
        if way.routing:
            counts = ~self._ties[way.routing] | (self.misses(wrong) <= observed.tolerance)
            observed, wrong, right = self._only(torch.where(counts)[0]), wrong[counts], right[counts]
        distance = observed.distance(wrong)
        if distance > observed.tolerance:
            return None
        if not must_show:
            return distance
        # Just beyond the tolerance, a mistake without effect would fit by chance.
        error = observed.distance(right)
        return distance if error > max(observed.tolerance, 2 * distance) else None

    @cached_property
    def _ties(self) -> dict[Mistake, Tensor]:
        loaded = self.block.loaded
        return ties(loaded.whole(), loaded.parts, self.block.tokens, self._rounding)

    def _only(self, rows: Tensor) -> Observed:
        observed, numbers = self.observed, rows.tolist()
        return replace(
            observed,
            output=observed.output[rows],
            scales=[observed.scales[number] for number in numbers],
            unavoidable=[observed.unavoidable[number] for number in numbers if observed.unavoidable],
        )
