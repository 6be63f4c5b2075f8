"""Go through the values of all paired FFNs on several threads, and enter what is found in the ledger."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import tee
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from ffn_inspect.diff.activation_scales import compare_activation_scales
from ffn_inspect.diff.auxiliary_weights import Auxiliary
from ffn_inspect.diff.comparer import FfnComparer, Outcome, judge, open_both
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.pairing import Counterparts, Expert
from ffn_inspect.diff.permutation import Fingerprints, Search, fingerprints
from ffn_inspect.diff.results import Change, Ledger, OutputError, Place, Verdict
from ffn_inspect.diff.rotation import find_rotations
from ffn_inspect.diff.sampling import choose_members, member_size, shared_members
from ffn_inspect.progress import Progress
from ffn_inspect.threads import read_ahead
from ffn_inspect.wording import counted, short_bytes

Key = TypeVar("Key")

_MOST_THREADS = 4  # more would wait for the interpreter, and each holds a member in memory
_LARGE_BLOCK = 24 << 20
_NAMED_FOR_THEIR_DETAIL = ("swapped", "transposed", "missharded", "misread", "permuted")


def compare_values(
    job: Job,
    pairs: Sequence[Counterparts],
    auxiliary: Sequence[list[Auxiliary]],
    unrecognised: list[Auxiliary],
    sample_bytes: float | None,
    progress: Progress,
) -> None:
    chosen = choose_members(pairs, sample_bytes)
    total = sum(member_size(pair) * len(members) for pair, members in zip(pairs, chosen, strict=True) if members)
    done = 0
    if job.tolerance == 0:  # as in `_by_values_alone`, for upcycled experts
        job.ledger.changes = [replace(change, harmless=False) for change in job.ledger.changes]
    _keep_slabs_in_the_heap()
    with np.errstate(all="ignore"):
        find_rotations(job, pairs, chosen)
    comparers, ahead = tee(FfnComparer(job, pair, beside) for pair, beside in zip(pairs, auxiliary, strict=True))
    work = ((comparer, number) for comparer, members in zip(ahead, chosen, strict=True) for number in members)
    with (
        np.errstate(all="ignore"),
        threadpool_limits(1, user_api="blas"),  # slabs are too small to share, so BLAS threads would only wait
        read_ahead(_compare_member, work, min(os.cpu_count() or 1, _MOST_THREADS)) as results,
    ):
        for comparer, members in zip(comparers, chosen, strict=True):
            outcomes, search = {}, Search(comparer)
            size = member_size(comparer.pair) if members else 0
            for number in members:
                outcomes[number], prints = next(results)
                search.remember(number, prints)
                done += size
                progress("comparing weights", done, total)
            _conclude(comparer, outcomes, search)
        verdicts = {both: judge(job, both, *open_both(job, both)) for both in unrecognised}
        _record_auxiliary({both: verdict for both, verdict in verdicts.items() if verdict}, job.ledger)
    _record_sampling(pairs, chosen, total, job.ledger)


def _keep_slabs_in_the_heap() -> None:
    """glibc gives freed memory back to the system once it exceeds twice the largest block that it has freed.

    Without one large block, each slab's temporaries would be mapped afresh, which costs more than all the arithmetic.
    """
    np.empty(_LARGE_BLOCK, np.uint8)


def _compare_member(work: tuple[FfnComparer, Expert]) -> tuple[Outcome, Fingerprints]:
    comparer, number = work
    a, b = comparer.parts_of_a(number), comparer.parts_of_b(number)
    with np.errstate(all="ignore"):  # NaNs and infinities are findings, not accidents
        comparer.confirm_zero_biases(number)
        outcome = comparer.compare(a, b)
        may_have_moved = number is not None and not outcome.is_same
        return outcome, fingerprints(a, b) if may_have_moved else {}


def _conclude(comparer: FfnComparer, outcomes: dict[Expert, Outcome], search: Search) -> None:
    pair, beside, ledger = comparer.pair, comparer.beside, comparer.job.ledger
    sources: dict[int, int] = {}
    followed = None
    if pair.a.experts and not all(outcome.is_same for outcome in outcomes.values()):
        sources, followed = search.resolve(outcomes, beside)
    if not sources and not all(verdict.is_same for verdict in beside.values()):
        search.resolve_router(beside)
    norm = comparer.norm
    if comparer.job.tolerance == 0:
        norm, beside = _by_values_alone(norm), _by_values_alone(beside)
        outcomes = {n: replace(each, verdicts=_by_values_alone(each.verdicts)) for n, each in outcomes.items()}
    # Members that a sample left out leave the whole unconfirmed.
    is_kept = all(outcome.is_same and outcome.complete for outcome in outcomes.values())
    if pair.a.intermediate_size != pair.b.intermediate_size and shared_members(pair) and is_kept:
        ledger.excuse(pair.place, "width")
    verdicts = (*norm.values(), *(verdict for outcome in outcomes.values() for verdict in outcome.verdicts.values()))
    are_inputs_kept = not any(verdict.relation in ("rescaled", "rotated") for verdict in verdicts)
    sound = [number for number, outcome in outcomes.items() if outcome.is_same]  # only these tell the inputs' size
    for part, found in compare_activation_scales(comparer.job, pair, sound, sources, are_inputs_kept).items():
        ledger.changes += _changes(pair.place, part, found)
    for part, verdict in norm.items():
        ledger.changes += _changes(pair.place, part, {None: verdict})
    for change in _changes_by_part(pair.place, outcomes):
        if change.relation == "permuted" and change.experts and sources.keys() >= set(change.experts):
            permutation = tuple(sources[number] for number in change.experts)
            change = replace(change, permutation=permutation, router_followed=followed)
        ledger.changes.append(change)
    errors = [outcome.output_error for outcome in outcomes.values() if outcome.output_error is not None]
    if errors and len(errors) == len(outcomes):
        ledger.output_errors.append(OutputError(pair.place, math.hypot(*errors) / math.sqrt(len(errors))))
    if sources and len(outcomes) == len(pair.members_b) < len(pair.members_a):
        _name_the_pruned(pair, {sources.get(number, number) for number in outcomes if number is not None}, ledger)
    _record_auxiliary(beside, ledger)
    judged = [outcome for outcome in outcomes.values() if outcome.complete or not outcome.is_same]
    changed = sum(not outcome.is_same for outcome in judged)
    ledger.count(pair.a.role, total=len(pair.members_a), compared=len(judged), changed=changed)


def _by_values_alone(verdicts: Mapping[Key, Verdict]) -> dict[Key, Verdict]:
    """A tolerance of 0 demands equal values, so no change is harmless."""
    return {key: replace(verdict, harmless=False) for key, verdict in verdicts.items()}


def _name_the_pruned(pair: Counterparts, kept: set[int], ledger: Ledger) -> None:
    """The headers could only tell that the highest numbers are gone."""
    pruned = tuple(number for number in pair.members_a if number is not None and number not in kept)
    for at, change in enumerate(ledger.changes):
        if (change.place, change.part) == (pair.place, "all") and pair.members_b.keys().isdisjoint(change.experts):
            ledger.changes[at] = replace(change, experts=pruned)


def _record_auxiliary(verdicts: Mapping[Auxiliary, Verdict], ledger: Ledger) -> None:
    by_part: dict[tuple[Place, str], dict[Expert, Verdict]] = defaultdict(dict)
    for both, verdict in verdicts.items():
        by_part[both.place, both.part][both.expert] = verdict
    for (place, part), found in by_part.items():
        ledger.changes += _changes(place, part, found)


def _record_sampling(pairs: Sequence[Counterparts], chosen: list[list[Expert]], total: int, ledger: Ledger) -> None:
    left_out = {"expert": 0, "FFN": 0}
    for pair, members in zip(pairs, chosen, strict=True):
        noun = "expert" if pair.a.role == "routed_experts" else "FFN"
        left_out[noun] += len(shared_members(pair)) - len(members)
    names = [counted(count, noun) for noun, count in left_out.items() if count]
    if names:
        ledger.skip(f"{' and '.join(names)} that a sample of {short_bytes(total)} left out; --all reads them")


def _changes_by_part(place: Place, outcomes: Mapping[Expert, Outcome]) -> Iterator[Change]:
    by_part: dict[str, dict[Expert, Verdict]] = defaultdict(dict)
    for number, outcome in outcomes.items():
        for part, verdict in outcome.verdicts.items():
            by_part[part][number] = verdict
    for part, verdicts in by_part.items():
        yield from _changes(place, part, verdicts)


def _changes(place: Place, part: str, verdicts: Mapping[Expert, Verdict]) -> Iterator[Change]:
    """One for each relation, in the words of its worst expert."""
    groups: dict[object, dict[Expert, Verdict]] = defaultdict(dict)
    for number, verdict in verdicts.items():
        telling_detail = verdict.detail if verdict.relation in _NAMED_FOR_THEIR_DETAIL else None
        groups[verdict.relation, verdict.harmless, telling_detail][number] = verdict
    for group in groups.values():
        number, worst = max(group.items(), key=lambda item: math.inf if item[1].error is None else item[1].error)
        detail = worst.detail
        if detail and any(verdict.detail != detail for verdict in group.values()):
            detail = f"expert {number}: {detail}"
        experts = tuple(number for number in group if number is not None)
        yield Change(
            place,
            part,
            worst.relation,
            error=worst.error,
            detail=detail,
            experts=experts,
            allowed=worst.allowed,
            harmless=worst.harmless,
        )
