"""Find which expert of A each changed expert of B holds, and whether the router went with them.

Experts are matched by short fingerprints and each match is then confirmed in full, so reading stays linear.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.diff.loose import Loose, router_of
from ffn_inspect.diff.matrix import Matrix
from ffn_inspect.diff.pairing import Expert
from ffn_inspect.diff.rearranged import FAR, fingerprint, nearest
from ffn_inspect.diff.results import Verdict
from ffn_inspect.diff.values import UndecodableError, values

if TYPE_CHECKING:
    from ffn_inspect.diff.weights import BlockComparer, Outcome

_MATRICES = ("down", "gate", "up")
_CHOOSERS = ("router", "router_bias", "selection_bias", "hash_table", "expert_scale")

Prints = dict[str, dict[int, Tensor]]  # by part and expert


class Search:
    def __init__(self, block: "BlockComparer") -> None:
        self.block = block
        self.job = block.job
        self.ours: Prints = defaultdict(dict)
        self.theirs: Prints = defaultdict(dict)

    def remember(self, number: int, a: Mapping[str, Matrix], b: Mapping[str, Matrix]) -> None:
        """Take fingerprints while the values are at hand."""
        shared = [part for part in _MATRICES if part in a and part in b and a[part].shape == b[part].shape]
        with suppress(UndecodableError):
            for part in shared:
                self.ours[part][number], self.theirs[part][number] = fingerprint(a[part]), fingerprint(b[part])

    def resolve(
        self, outcomes: dict[Expert, "Outcome"], beside: dict[Loose, Verdict]
    ) -> tuple[dict[int, int], bool | None]:
        """Mend the verdicts in place. Gives the source of each moved expert, and whether the router followed."""
        a, b = self.block.pair.a, self.block.pair.b
        matches = self._matches()
        far = [n for n, o in outcomes.items() if any((verdict.error or 0) > FAR for verdict in o.verdicts.values())]
        if strays := [number for number in far if number is not None and number not in matches]:
            self._widen(strays, is_sampled=len(outcomes) < sum(map(bool, map(b.experts.get, a.experts))))
            matches = self._matches()
        sources, errors = {}, {}
        for number, source in matches.items():
            before = outcomes[number]
            after = self.block.compare(self.block.parts(a, source), self.block.parts(b, number))
            if better := _improved(before.verdicts, after.verdicts):
                sources[number], errors[number] = source, after.output_error
                outcomes[number] = replace(before, verdicts=before.verdicts | better)
        if not sources:
            return {}, None
        if self.job.last_permutation is not None:
            self.job.last_permutation |= sources
        known = {number: number for number in outcomes if number is not None} | sources
        followed = self._router_followed(known, beside)
        if followed:
            outcomes |= {number: replace(outcomes[number], output_error=error) for number, error in errors.items()}
        return sources, followed

    def _matches(self) -> dict[int, int]:
        found: dict[int, int] = {}
        for part in self.theirs:
            found = nearest(self.ours[part], self.theirs[part]) | found
        return found

    def _widen(self, strays: list[int], is_sampled: bool) -> None:
        """Add the experts of A that were unchanged, dropped or not sampled.

        Searching every sampled layer in full would undo the sampling. A converter repeats its mistake, so one layer
        is searched and the others try what it found.
        """
        side, last = self.block.pair.a, self.job.last_permutation
        candidates: Iterable[Expert] = side.experts
        if is_sampled and last is not None:
            candidates = [last.get(number) for number in strays]
        elif is_sampled:
            self.job.last_permutation = {}
        for number in candidates:
            if number is not None and side.experts.get(number) and number not in self.ours["down"]:
                parts = self.block.parts(side, number)
                with suppress(UndecodableError):
                    for part in self.theirs:
                        self.ours[part][number] = fingerprint(parts[part])
        if is_sampled and last is None:
            self._learn_permutation()

    def _learn_permutation(self) -> None:
        """Only worth reading B's other experts for if some sampled one was found elsewhere in A."""
        side = self.block.pair.b
        if self._matches():
            numbers = [number for number, whole in side.experts.items() if number is not None and whole]
            prints = {number: fingerprint(self.block.parts(side, number)["down"]) for number in numbers}
            self.job.last_permutation = nearest(self.ours["down"], prints)

    def _router_followed(self, known: Mapping[int, int], beside: dict[Loose, Verdict]) -> bool | None:
        """`known` has the source of each expert that was read. `None` if there is no router to look at."""
        verdicts = {}
        for loose in router_of(self.block.pair, _CHOOSERS):
            a, b = self.job.loose_matrices(loose)
            if loose.part == "hash_table":
                moved = _table_followed(a, b, known)
            elif max(known.values()) < a.shape[0] and max(known) < b.shape[0] and a.shape[1] == b.shape[1]:
                moved = self._rows_followed(loose, a, b, known)
            else:
                continue
            verdicts[loose] = moved
        for loose, moved in verdicts.items():
            if moved and loose in beside and not beside[loose].is_same:
                beside[loose] = Verdict("permuted", moved.error, "in the order of the experts")
        return all(verdicts.values()) if verdicts else None

    def _rows_followed(self, loose: Loose, a: Matrix, b: Matrix, known: Mapping[int, int]) -> Verdict | None:
        theirs = Matrix(b.sheet, list(known))
        moved = self.job.judge_loose(loose, Matrix(a.sheet, list(known.values())), theirs)
        if moved is None or moved.relation == "identical" or max(known) >= a.shape[0]:
            return moved if moved and moved.is_same else None
        stayed = self.job.judge_loose(loose, Matrix(a.sheet, list(known)), theirs)
        return moved if stayed and _is_better(moved, stayed) else None

    def resolve_router(self, beside: dict[Loose, Verdict]) -> None:
        """The reverse fault: the router's rows were reordered, and the experts were not."""
        for loose, verdict in beside.items():
            if loose.part == "router" and not verdict.is_same and verdict.error:
                a, b = self.job.loose_matrices(loose)
                sources = nearest(dict(enumerate(values(a))), dict(enumerate(values(b))))
                known = {row: sources.get(row, row) for row in range(a.shape[0])}
                if sources and (moved := self._rows_followed(loose, a, b, known)):
                    order = ", ".join(f"{number}←{source}" for number, source in sources.items())
                    beside[loose] = Verdict("permuted", moved.error, f"the experts did not follow: {order}")


def _table_followed(a: Matrix, b: Matrix, known: Mapping[int, int]) -> Verdict | None:
    """A hash table holds the experts' numbers as its values."""
    if a.shape != b.shape:
        return None
    ours, theirs = values(a), values(b)
    agrees = all(torch.equal(theirs == number, ours == source) for number, source in known.items())
    return Verdict("identical", 0.0) if agrees else None


def _is_better(after: Verdict, before: Verdict) -> bool:
    return after.error is not None and before.error is not None and after.error < FAR * min(before.error, 1)


def _improved(before: Mapping[str, Verdict], after: Mapping[str, Verdict]) -> dict[str, Verdict]:
    """The parts that fit the other expert better. One that was also swapped or transposed says so."""
    improved = {}
    for part, verdict in after.items():
        if part in before and not before[part].is_same and _is_better(verdict, before[part]):
            also = None if verdict.is_same else verdict.detail or "also changed"
            improved[part] = Verdict("permuted", verdict.error, also)
    return improved
