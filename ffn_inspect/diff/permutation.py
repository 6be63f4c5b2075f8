"""Find which expert of A each changed expert of B holds, and whether the router went with them.

Experts are matched by short fingerprints and each match is then confirmed in full, so reading stays linear.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint.matrices import Matrix, UndecodableError
from ffn_inspect.diff.auxiliary_weights import Auxiliary, router_of
from ffn_inspect.diff.comparer import FfnComparer, Outcome, judge
from ffn_inspect.diff.mapped import picked_rows
from ffn_inspect.diff.member import Parts
from ffn_inspect.diff.pairing import Expert
from ffn_inspect.diff.rearranged import FAR, fingerprint, nearest
from ffn_inspect.diff.results import IDENTICAL, Verdict
from ffn_inspect.layouts.dtypes import Floats

_MATRICES = ("down", "gate", "up")
_WITH_THE_EXPERTS = "in the order of the experts"
_CHOOSERS = ("router", "router_bias", "selection_bias", "hash_table", "expert_scale")

Fingerprints = dict[str, tuple[Floats, Floats]]
"""Of one expert: by part, A's and B's."""


def fingerprints(a: Parts, b: Parts) -> Fingerprints:
    """They are taken while the values are at hand."""
    shared = [part for part in _MATRICES if part in a and part in b and a[part].shape == b[part].shape]
    try:
        return {part: (fingerprint(a[part]), fingerprint(b[part])) for part in shared}
    except UndecodableError:
        return {}


class Search:
    def __init__(self, comparer: FfnComparer) -> None:
        self._comparer = comparer
        self._pair = comparer.pair
        self._job = comparer.job
        self._ours: dict[str, dict[int, Floats]] = defaultdict(dict)  # by part and expert
        self._theirs: dict[str, dict[int, Floats]] = defaultdict(dict)

    def remember(self, number: Expert, prints: Fingerprints) -> None:
        if number is not None:
            for part, (ours, theirs) in prints.items():
                self._ours[part][number] = ours
                self._theirs[part][number] = theirs

    def resolve(
        self, outcomes: dict[Expert, Outcome], beside: dict[Auxiliary, Verdict]
    ) -> tuple[dict[int, int], bool | None]:
        """Mend the verdicts in place. Gives the source of each moved expert, and whether the router followed."""
        matches = self._matches()
        far = [number for number, outcome in outcomes.items() if _is_far(outcome)]
        strays = [number for number in far if number is not None and number not in matches]
        if strays:
            comparable = sum(bool(self._pair.members_b.get(number)) for number in self._pair.members_a)
            self._widen(strays, is_sampled=len(outcomes) < comparable)
            matches = self._matches()
        sources, moved = {}, {}
        for number, source in matches.items():
            before = outcomes[number]
            after = self._comparer.compare(self._comparer.parts_of_a(source), self._comparer.parts_of_b(number))
            if better := _improved(before.verdicts, after.verdicts):
                sources[number] = source
                moved[number] = after
                outcomes[number] = replace(before, verdicts=before.verdicts | better)
        if not sources:
            return {}, None
        if self._job.last_permutation is not None:
            self._job.last_permutation |= sources
        known = {number: number for number in outcomes if number is not None} | sources
        choosers = self._choosers(known)
        followed = all(choosers.values()) if choosers else None
        is_harmless = (
            all(verdict and verdict.is_same for verdict in choosers.values())
            and all(after.is_same and after.complete for after in moved.values())
            and bool(followed)
            and self._keeps_routing(known)
        )
        for both, verdict in choosers.items():
            if verdict and both in beside and not beside[both].is_same:
                beside[both] = Verdict("permuted", verdict.error, _WITH_THE_EXPERTS, verdict.allowed, is_harmless)
        for number, after in moved.items() if followed else ():
            verdicts = outcomes[number].verdicts
            if is_harmless:
                verdicts = verdicts | {
                    part: Verdict("permuted", verdict.error, allowed=verdict.allowed, harmless=True)
                    for part, verdict in after.verdicts.items()
                    if not verdicts[part].is_same
                }
            outcomes[number] = replace(outcomes[number], verdicts=verdicts, output_error=after.output_error)
        return sources, followed

    def resolve_router(self, beside: dict[Auxiliary, Verdict]) -> None:
        """The reverse fault: the router's rows were reordered, and the experts were not."""
        for both, verdict in beside.items():
            if both.part != "router" or verdict.is_same or not verdict.error:
                continue
            a, b = self._comparer.open(both)
            sources = nearest(dict(enumerate(a.values())), dict(enumerate(b.values())))
            known = {row: sources.get(row, row) for row in range(a.shape[0])}
            if sources and (moved := self._rows_followed(both, a, b, known)):
                order = ", ".join(f"{number}←{source}" for number, source in sources.items())
                beside[both] = Verdict("permuted", moved.error, f"the experts did not follow: {order}")

    def _matches(self) -> dict[int, int]:
        found: dict[int, int] = {}
        for part in self._theirs:
            found = nearest(self._ours[part], self._theirs[part]) | found
        return found

    def _widen(self, strays: list[int], is_sampled: bool) -> None:
        """Add the experts of A that were unchanged, dropped or not sampled.

        Searching every sampled layer in full would undo the sampling. A converter repeats its mistake, so one layer
        is searched and the others try what it found.
        """
        members, last = self._pair.members_a, self._job.last_permutation
        candidates: Iterable[Expert] = members
        if is_sampled and last is not None:
            candidates = [last.get(number) for number in strays]
        elif is_sampled:
            self._job.last_permutation = {}
        for number in candidates:
            if number is not None and members.get(number) and number not in self._ours["down"]:
                parts = self._comparer.parts_of_a(number)
                with suppress(UndecodableError):
                    for part in self._theirs:
                        self._ours[part][number] = fingerprint(parts[part])
        if is_sampled and last is None:
            self._learn_permutation()

    def _learn_permutation(self) -> None:
        """Only worth reading B's other experts for if some sampled one was found elsewhere in A."""
        if self._matches():
            numbers = [number for number, is_whole in self._pair.members_b.items() if number is not None and is_whole]
            prints = {number: fingerprint(self._comparer.parts_of_b(number)["down"]) for number in numbers}
            self._job.last_permutation = nearest(self._ours["down"], prints)

    def _keeps_routing(self, known: Mapping[int, int]) -> bool:
        """Whether each expert of A is there once, and among the same others where the router first picks groups."""
        mixture, count = self._pair.a.mixture, self._pair.a.experts
        if not mixture or count is None or count != self._pair.b.experts or len(set(known.values())) < len(known):
            return False
        first_fixed = count - mixture.routing.fixed_experts
        if any((number < first_fixed) != (source < first_fixed) for number, source in known.items()):
            return False
        if not mixture.routing.is_known:
            self._job.ledger.skip("whether the unknown routing rule allows the experts' new order", self._pair.place)
        size = max(1, count // mixture.routing.simplified().groups)
        groups = {(number // size, source // size) for number, source in known.items()}
        return len(groups) == len({group for group, _ in groups})

    def _choosers(self, known: Mapping[int, int]) -> dict[Auxiliary, Verdict | None]:
        """`known` has the source of each expert that was read. A weight that did not follow them has `None`."""
        verdicts = {}
        of_network = self._pair.a.mixture.routing.roles_by_expert if self._pair.a.mixture else []
        for both in router_of(self._pair, (*_CHOOSERS, *of_network)):
            a, b = self._comparer.open(both)
            if both.part == "hash_table":
                verdicts[both] = _table_followed(a, b, known)
            elif max(known.values()) < a.shape[0] and max(known) < b.shape[0] and a.shape[1] == b.shape[1]:
                verdicts[both] = self._rows_followed(both, a, b, known)
        return verdicts

    def _rows_followed(self, both: Auxiliary, a: Matrix, b: Matrix, known: Mapping[int, int]) -> Verdict | None:
        theirs = picked_rows(b, list(known))
        moved = judge(self._job, both, picked_rows(a, list(known.values())), theirs)
        if moved is None or moved.relation == "identical" or max(known) >= a.shape[0]:
            return moved if moved and moved.is_same else None
        stayed = judge(self._job, both, picked_rows(a, list(known)), theirs)
        return moved if stayed and _is_better(moved, stayed) else None


def _is_far(outcome: Outcome) -> bool:
    return any((verdict.error or 0) > FAR for verdict in outcome.verdicts.values())


def _table_followed(a: Matrix, b: Matrix, known: Mapping[int, int]) -> Verdict | None:
    """A hash table holds the experts' numbers as its values."""
    if a.shape != b.shape:
        return None
    ours, theirs = a.values(), b.values()
    agrees = all(np.array_equal(theirs == number, ours == source) for number, source in known.items())
    return IDENTICAL if agrees else None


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
