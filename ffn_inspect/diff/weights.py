"""Compare the values of a pair of blocks. torch is imported only once two matrices differ in their bytes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.diff.loose import Loose
from ffn_inspect.diff.matrix import Matrix, Sheet, encoding, parts_of, same_bytes, whole
from ffn_inspect.diff.pairing import Expert, Pair, Side
from ffn_inspect.diff.results import IDENTICAL, Change, Ledger, OutputError, Place, Verdict
from ffn_inspect.diff.structure import misturned

if TYPE_CHECKING:
    from ffn_inspect.diff.member import MemberComparer
    from ffn_inspect.diff.permutation import Search

NEEDS_TORCH = "values that differ need torch: install the verify extra, pip install 'ffn-inspect[verify]'"

_NAMED_FOR_THEIR_DETAIL = ("swapped", "transposed", "permuted")


class Outcome(Struct, frozen=True):
    """Of one FFN or expert. It is `complete` if every part that both sides have has a verdict."""

    verdicts: dict[str, Verdict]
    output_error: float | None
    complete: bool = True

    @property
    def is_same(self) -> bool:
        return all(verdict.is_same for verdict in self.verdicts.values())


class Job(ExitStack):
    """What the comparisons of one run share."""

    def __init__(self, a: Checkpoint, b: Checkpoint, tolerance: float | None, ledger: Ledger) -> None:
        super().__init__()
        self.a = a
        self.b = b
        self.tolerance = tolerance
        self.ledger = ledger
        self.has_torch = find_spec("torch") is not None
        self.last_permutation: dict[int, int] | None = None  # `None` until a sampled layer has been searched in full

    def start_torch(self) -> None:
        """On one thread until the job ends. Slabs are too small to share, and on a busy machine the threads' waiting
        for each other makes the work many times slower.
        """
        import torch

        if (threads := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
            self.callback(torch.set_num_threads, threads)

    def by_bytes(self, place: Place, a: Matrix, b: Matrix) -> Verdict | None:
        """All that can be told without torch about two matrices whose bytes differ."""
        self.ledger.skip(NEEDS_TORCH, place)
        if self.tolerance or encoding(a) != encoding(b) or not a.sheet.item_size:
            return None
        return Verdict("changed", None, "the bytes differ")

    def loose_matrices(self, loose: Loose) -> tuple[Matrix, Matrix]:
        one, other = loose.transposed
        # A quantized matrix of one row has to stay a row, as its scales run along it.
        squeeze = loose.a.shape != loose.b.shape or not (loose.a.layout or loose.b.layout)
        return whole(self.a, loose.a, loose.expert, one, squeeze), whole(self.b, loose.b, loose.expert, other, squeeze)

    def judge_loose(self, loose: Loose, a: Matrix, b: Matrix) -> Verdict | None:
        if same_bytes(a, b):
            return IDENTICAL
        if not self.has_torch:
            return self.by_bytes(loose.place, a, b)
        self.start_torch()
        from ffn_inspect.diff.judge import judge, judge_selection_bias
        from ffn_inspect.diff.values import UndecodableError

        try:
            if loose.part == "selection_bias":
                return judge_selection_bias(a, b, self.tolerance)
            # The numbers of experts are right or wrong.
            return judge(a, b, 0.0 if loose.part == "hash_table" else self.tolerance)[0]
        except UndecodableError as error:
            self.ledger.skip(error.message, loose.place)
            return None

    def compare_loose(self, weights: Iterable[Loose]) -> dict[Loose, Verdict]:
        verdicts = ((loose, self.judge_loose(loose, *self.loose_matrices(loose))) for loose in weights)
        return {loose: verdict for loose, verdict in verdicts if verdict}

    def record_loose(self, verdicts: Mapping[Loose, Verdict]) -> None:
        by_part: dict[tuple[Place, str], dict[Expert, Verdict]] = defaultdict(dict)
        for loose, verdict in verdicts.items():
            by_part[loose.place, loose.part][loose.expert] = verdict
        for (place, part), found in by_part.items():
            self.ledger.changes += _changes(place, part, found)


class BlockComparer:
    def __init__(self, job: Job, pair: Pair) -> None:
        self.job = job
        self.pair = pair
        self.place = pair.a.place
        self.same_function = True  # apart from the matrices and biases

    @cached_property
    def _members(self) -> "MemberComparer":
        self.job.start_torch()
        from ffn_inspect.diff.member import MemberComparer

        return MemberComparer(self.pair, self.job.tolerance)

    @cached_property
    def _search(self) -> "Search":
        self.job.start_torch()
        from ffn_inspect.diff.permutation import Search

        return Search(self)

    def run(self, members: Sequence[Expert], loose: Sequence[Loose], advance: Callable[[], None]) -> None:
        """Put the changes, the output error and the count of this pair in the ledger."""
        a, b, ledger = self.pair.a, self.pair.b, self.job.ledger
        beside = self.job.compare_loose(loose)
        self.same_function = _function(a) == _function(b) and all(
            verdict.relation == "identical" for weight, verdict in beside.items() if weight.place == self.place
        )
        outcomes: dict[Expert, Outcome] = {}
        for number in members:
            ours, theirs = self.parts(a, number), self.parts(b, number)
            outcomes[number] = outcome = self.compare(ours, theirs)
            if number is not None and self.job.has_torch and not outcome.is_same:
                self._search.remember(number, ours, theirs)
            advance()
        sources: dict[int, int] = {}
        followed = None
        if self.job.has_torch and a.ffn.experts and not all(o.is_same for o in outcomes.values()):
            sources, followed = self._search.resolve(outcomes, beside)
        if self.job.has_torch and not sources and not all(verdict.is_same for verdict in beside.values()):
            self._search.resolve_router(beside)
        self._record(outcomes, sources, followed)
        if sources and len(outcomes) == len(b.experts) < len(a.experts):
            self._name_the_pruned({sources.get(number, number) for number in outcomes if number is not None})
        self.job.record_loose(beside)
        done = [outcome for outcome in outcomes.values() if outcome.complete or not outcome.is_same]
        ledger.count(self.place.role, len(a.experts), len(done), sum(not outcome.is_same for outcome in done))

    def parts(self, side: Side, number: Expert) -> dict[str, Matrix]:
        return parts_of(side, side.block, number) if side.block else {}

    def compare(self, a: dict[str, Matrix], b: dict[str, Matrix]) -> Outcome:
        _prefetch([*a.values(), *b.values()])
        shared = [part for part in a if part in b and a[part].shape == b[part].shape]
        reshaped = Verdict("reshaped")
        verdicts = {part: IDENTICAL if part in shared else reshaped for part in a if part in b}
        is_whole = len(shared) == len(a) == len(b) and self.same_function
        if not self.job.has_torch:
            differing = {p: self.job.by_bytes(self.place, a[p], b[p]) for p in shared if not same_bytes(a[p], b[p])}
            told = {part: verdict for part, verdict in (verdicts | differing).items() if verdict}
            return self._with_orientation(
                Outcome(told, 0.0 if is_whole and not differing else None, all(differing.values()))
            )
        if is_whole and all(same_bytes(a[part], b[part]) for part in shared):
            return self._with_orientation(Outcome(verdicts, 0.0))
        from ffn_inspect.diff.values import UndecodableError

        try:
            judged, error = self._members.compare(a, b)
        except UndecodableError as fault:
            self.job.ledger.skip(fault.message, self.place)
            return Outcome({part: IDENTICAL for part in shared if same_bytes(a[part], b[part])}, None, complete=False)
        return self._with_orientation(Outcome(verdicts | judged, error))

    def _with_orientation(self, outcome: Outcome) -> Outcome:
        for part in ("gate", "up", "down"):
            verdict = outcome.verdicts.get(part)
            if verdict and verdict.is_same and (name := misturned(self.pair, part)):
                detail = f"{name} stores it the other way round from its model's code"
                outcome.verdicts[part] = Verdict("transposed", verdict.error, detail)
        return outcome

    def _name_the_pruned(self, kept: set[int]) -> None:
        """The headers could only tell that the highest numbers are gone."""
        pruned = tuple(number for number in self.pair.a.experts if number is not None and number not in kept)
        changes = self.job.ledger.changes
        for at, change in enumerate(changes):
            if (change.place, change.part) == (self.place, "all") and self.pair.b.experts.keys().isdisjoint(
                change.experts
            ):
                changes[at] = replace(change, experts=pruned)

    def _record(self, outcomes: Mapping[Expert, Outcome], sources: Mapping[int, int], followed: bool | None) -> None:
        ledger = self.job.ledger
        for part in dict.fromkeys(part for outcome in outcomes.values() for part in outcome.verdicts):
            verdicts = {number: o.verdicts[part] for number, o in outcomes.items() if part in o.verdicts}
            for change in _changes(self.place, part, verdicts):
                if change.relation == "permuted":
                    permutation = tuple(sources[number] for number in change.experts)
                    change = replace(change, permutation=permutation, router_followed=followed)
                ledger.changes.append(change)
        errors = [outcome.output_error for outcome in outcomes.values() if outcome.output_error is not None]
        if errors and len(errors) == len(outcomes):
            ledger.output_errors.append(OutputError(self.place, math.hypot(*errors) / math.sqrt(len(errors))))


def _function(side: Side) -> object:
    return side.ffn.form, [(extra.kind, extra.values) for extra in side.block.extras] if side.block else None


def _prefetch(matrices: Iterable[Matrix]) -> None:
    """Ask the Hub for all of a member's tensors at once."""
    if remote := list({matrix.sheet: None for matrix in matrices if matrix.sheet.checkpoint.source.repo_id}):
        list(remote[0].checkpoint.source.map(Sheet.prefetch, remote))


def _changes(place: Place, part: str, verdicts: Mapping[Expert, Verdict]) -> list[Change]:
    """One for each relation, in the words of its worst expert."""
    groups: dict[object, dict[Expert, Verdict]] = defaultdict(dict)
    for number, verdict in verdicts.items():
        groups[verdict.relation, verdict.relation in _NAMED_FOR_THEIR_DETAIL and verdict.detail][number] = verdict
    changes = []
    for group in groups.values():
        number, worst = max(group.items(), key=lambda item: math.inf if item[1].error is None else item[1].error)
        is_general = all(verdict.detail == worst.detail for verdict in group.values())
        detail = worst.detail if is_general or not worst.detail else f"expert {number}: {worst.detail}"
        experts = tuple(number for number in group if number is not None)
        changes.append(Change(place, part, worst.relation, worst.error, detail, experts))
    return changes
