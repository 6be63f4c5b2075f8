"""What a conversion, merge or quantization did to a model's FFNs."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from os import PathLike
from pathlib import Path

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.snapshots import is_cache_entry
from ffn_inspect.detect import inspect_model
from ffn_inspect.detect.blocks import Inspection
from ffn_inspect.diff.loose import Loose, loose_weights, unrecognised_weights
from ffn_inspect.diff.pairing import Pair, pair_up
from ffn_inspect.diff.results import Diff, Ledger
from ffn_inspect.diff.sampling import choose_members, member_size, shared_members
from ffn_inspect.diff.structure import compare_structure
from ffn_inspect.errors import InspectError
from ffn_inspect.layouts.families import UNUSED_ROLES
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.wording import counted, short_bytes

__all__ = ["DEFAULT_SAMPLE", "Diff", "diff_models"]

DEFAULT_SAMPLE = 20e9

_METHOD_NOTES = {
    "awq": "AWQ rescales channels and the norm before them, which counts as a change here",
    "gptq": "GPTQ can move a few rows far on purpose, to correct the output on its calibration text",
}


def diff_models(
    a: str | PathLike[str],
    b: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    revision_b: str | None = None,
    subfolder_b: str | None = None,
    tolerance: float | None = None,
    headers_only: bool = False,
    sample_bytes: float | None = DEFAULT_SAMPLE,
    progress: Progress = no_progress,
) -> Diff:
    """Compare the FFNs of `b` with those of its source `a`.

    `tolerance` is the relative error that each matrix may have; by default, what the two formats' rounding explains.
    FFNs larger than `sample_bytes` in all are sampled, unless it is `None`.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InspectError(f"the tolerance must be 0 or more, not {tolerance}", "0.05 allows each matrix a 5% error")
    if sample_bytes is not None and not sample_bytes > 0:
        raise InspectError("the sample must be larger than 0")
    revision_a, revision_b = _revisions(a, b, revision, revision_b)
    one = inspect_model(a, revision=revision_a, subfolder=subfolder, progress=progress)
    subfolder_b = subfolder if subfolder_b is None else subfolder_b
    other = inspect_model(b, revision=revision_b, subfolder=subfolder_b, progress=progress)
    for inspection in (one, other):
        inspection.checkpoint.require_resolved()
        if not inspection.ffns:
            name = inspection.checkpoint.name
            raise InspectError(f"no FFN was found in {name}, so there is nothing to compare", f"run ffn-inspect {name}")
    ledger, pairing = Ledger(), pair_up(one, other)
    compare_structure(pairing, one, other, ledger)
    loose = [loose_weights(pair, ledger) for pair in pairing.pairs]
    unrecognised = unrecognised_weights(one, other, ledger)
    if not headers_only:
        if bare := [name for name, side in (("A", one), ("B", other)) if not side.checkpoint.weights]:
            ledger.skip(f"all values, as there are no safetensors weights in {' or '.join(bare)}")
        else:
            _compare_values(one, other, pairing.pairs, loose, unrecognised, tolerance, sample_bytes, ledger, progress)
    return Diff(
        a=one,
        b=other,
        headers_only=headers_only,
        tolerance=tolerance,
        structure=tuple(ledger.structure),
        changes=tuple(ledger.changes),
        gaps=tuple(ledger.gaps),
        output_errors=tuple(sorted(ledger.output_errors, key=lambda found: -found.error)),
        tallies=ledger.tallies,
        other_tensors=(
            _other_tensors(one, (found.a for beside in loose for found in beside)),
            _other_tensors(other, (found.b for beside in loose for found in beside)),
        ),
        notes=tuple(_notes(one, other, pairing.pairs, ledger)),
    )


def _revisions(
    a: str | PathLike[str], b: str | PathLike[str], revision: str | None, revision_b: str | None
) -> tuple[str | None, str | None]:
    """`revision` is for the sides that have revisions. If neither has, both get it, and refuse it."""
    if _has_revisions(a) == _has_revisions(b):
        return revision, revision_b or revision
    if _has_revisions(a):
        return revision, revision_b
    return None, revision_b or revision


def _has_revisions(model: str | PathLike[str]) -> bool:
    # Unlike Path's methods, these do not raise for an unknown user or an overlong name.
    path = os.path.expanduser(model)  # noqa: PTH111
    return not os.path.exists(path) or is_cache_entry(Path(path))  # noqa: PTH110


def _other_tensors(inspection: Inspection, beside: Iterable[Weight]) -> int:
    """How many tensors belong to no FFN, or are its activation scales."""
    weights = [weight for ffn in inspection.ffns for block in ffn.blocks for weight in block.weights]
    weights += [weight for mixture in inspection.mixtures for weight in mixture.weights.values()]
    names = set()
    for weight in (*weights, *inspection.unrecognised, *beside):
        companions = zip(weight.companions, weight.roles, strict=True)
        names |= {weight.values.name, *(stored.name for stored, role in companions if role not in UNUSED_ROLES)}
    return sum(stored.count for stored in inspection.checkpoint.stored if stored.name not in names)


def _compare_values(
    a: Inspection,
    b: Inspection,
    pairs: Sequence[Pair],
    loose: Sequence[list[Loose]],
    unrecognised: list[Loose],
    tolerance: float | None,
    sample_bytes: float | None,
    ledger: Ledger,
    progress: Progress,
) -> None:
    from ffn_inspect.diff.weights import BlockComparer, Job

    chosen = choose_members(pairs, sample_bytes)
    total, done = sum(member_size(pair) * len(members) for pair, members in zip(pairs, chosen, strict=True)), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("comparing weights", done, total)

    with Job(a.checkpoint, b.checkpoint, tolerance, ledger) as job:
        for pair, members, beside in zip(pairs, chosen, loose, strict=True):
            BlockComparer(job, pair).run(members, beside, partial(advance, member_size(pair)))
        job.record_loose(job.compare_loose(unrecognised))
    left_out = {"expert": 0, "FFN": 0}
    for pair, members in zip(pairs, chosen, strict=True):
        left_out["expert" if pair.a.ffn.role == "routed_experts" else "FFN"] += len(shared_members(pair)) - len(members)
    if names := [counted(count, noun) for noun, count in left_out.items() if count]:
        ledger.skip(f"{' and '.join(names)} that a sample of {short_bytes(total)} left out; --all reads them")


def _notes(a: Inspection, b: Inspection, pairs: Sequence[Pair], ledger: Ledger) -> Iterator[str]:
    for name, sides in (("A", [pair.a for pair in pairs]), ("B", [pair.b for pair in pairs])):
        if any(side.is_formless and side.ffn.form.name != "unknown" for side in sides):
            yield f"{name}: its config names no form, so it is taken to have the other's"
    for name, inspection in (("A", a), ("B", b)):
        yield from (f"{name}: {note}" for note in inspection.notes)
        is_guessed = any(ffn.basis != "catalog" and ffn.form.gated for ffn in inspection.ffns)
        if is_guessed and any(change.relation == "swapped" for change in ledger.changes):
            yield f"{name}: its code is not in the catalog, so gate and up were told apart by convention"
        scheme = inspection.checkpoint.quantization
        if (
            scheme
            and scheme.method in _METHOD_NOTES
            and any(c.relation == "changed" and c.error for c in ledger.changes)
        ):
            yield f"{name}: {_METHOD_NOTES[scheme.method]}; --tolerance sets what is allowed"
    if any(side.ffn.form.name == "unknown" for pair in pairs for side in (pair.a, pair.b)):
        yield "where the form is unknown, outputs were not compared"
