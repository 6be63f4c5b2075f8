"""What a conversion, merge or quantization did to a model's FFNs."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path

from ffn_inspect.checkpoint import Weight, bases_for
from ffn_inspect.detect import inspect_model
from ffn_inspect.detect.evidence import SURE
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.diff.auxiliary_weights import auxiliary_weights, unrecognised_weights
from ffn_inspect.diff.on_text import errors_on_text, text_request
from ffn_inspect.diff.pairing import Counterparts, is_formless, pair_up
from ffn_inspect.diff.results import Diff, Ledger
from ffn_inspect.diff.structure import compare_structure
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.sources.snapshots import is_cache_entry
from ffn_inspect.wording import counted

__all__ = ["DEFAULT_SAMPLE", "Diff", "diff_models"]

DEFAULT_SAMPLE = 20e9


def diff_models(
    a: str | PathLike[str],
    b: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    revision_b: str | None = None,
    subfolder_b: str | None = None,
    base: str | PathLike[str] | None = None,
    tolerance: float | None = None,
    headers_only: bool = False,
    sample_bytes: float | None = DEFAULT_SAMPLE,
    text: str | PathLike[str] | None = None,
    tokens: int | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = no_progress,
) -> Diff:
    """Compare the FFNs of `b` with those of its source `a`.

    `tolerance` is the relative error that each matrix may have; by default, what the two formats' rounding explains.
    FFNs larger than `sample_bytes` in all are sampled, unless it is `None`.
    With `text`, a UTF-8 file, A's model reads at most `tokens` of it, and layers are ranked by their error on it.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InspectError(f"the tolerance must be 0 or more, not {tolerance}", "0.05 allows each matrix a 5% error")
    if sample_bytes is not None and not sample_bytes > 0:
        raise InspectError("the sample must be larger than 0")
    request = text_request(text, headers_only, tokens=tokens, device=device, trust_remote_code=trust_remote_code)
    revision_a, revision_b = _revisions(a, b, revision, revision_b)
    subfolder_b = subfolder if subfolder_b is None else subfolder_b
    base_a, base_b = bases_for(base, [(a, revision_a, subfolder), (b, revision_b, subfolder_b)])
    one = inspect_model(a, revision=revision_a, subfolder=subfolder, base=base_a, progress=progress)
    other = inspect_model(b, revision=revision_b, subfolder=subfolder_b, base=base_b, progress=progress)
    for inspection in (one, other):
        inspection.checkpoint.require_resolved()
        if not inspection.ffns:
            message = f"{inspection.why_no_ffn}, so there is nothing to compare"
            raise InspectError(message, f"run ffn-inspect {inspection.checkpoint.name}")
    ledger, pairing = Ledger(), pair_up(one, other)
    by_block = pairing  # a text runs whole blocks, so it cannot set experts against parts of a dense FFN
    if not headers_only and one.checkpoint.weights and other.checkpoint.weights:
        from ffn_inspect.diff.moved import follow_moved_layers
        from ffn_inspect.diff.upcycled import follow_upcycling

        by_block = follow_moved_layers(pairing, one, other, ledger)
        pairing = follow_upcycling(by_block, one, other, ledger)
    compare_structure(pairing, one, other, ledger)
    auxiliary = [auxiliary_weights(pair, one.checkpoint, other.checkpoint, ledger) for pair in pairing.pairs]
    unrecognised = unrecognised_weights(one, other, ledger)
    # Before the values are compared, which then come from the Hub's cache.
    on_text = errors_on_text(request, one, other, by_block, progress) if request else None
    bare = [name for name, side in (("A", one), ("B", other)) if not side.checkpoint.weights]
    if bare and not headers_only:
        ledger.skip(f"all values, as there are no weights in {' or '.join(bare)}")
    elif not headers_only:
        from ffn_inspect.diff.job import Job
        from ffn_inspect.diff.values import compare_values

        job = Job(one.checkpoint, other.checkpoint, tolerance, ledger)
        compare_values(job, pairing.pairs, auxiliary, unrecognised, sample_bytes, progress)
    normed = [pair for pair in pairing.pairs if pair.a.input_norm and pair.b.input_norm]
    norms = [w for pair in normed for w in pair.a.input_norm], [w for pair in normed for w in pair.b.input_norm]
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
            _other_tensors(one, [*(found.a for beside in auxiliary for found in beside), *norms[0]]),
            _other_tensors(other, [*(found.b for beside in auxiliary for found in beside), *norms[1]]),
        ),
        notes=tuple(_notes(one, other, pairing.pairs, ledger)),
        text=on_text,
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
    """How many tensors are no part of an FFN or of the norm before it."""
    names = set()
    for weight in (*inspection.ffn_weights, *beside):
        companions = zip(weight.companions, weight.roles, strict=True)
        names |= {weight.values.name, *(stored.name for stored, role in companions if role != "other")}
        names.update(stored.name for transform in weight.transforms for stored in transform.stored)
    return sum(stored.count for stored in inspection.checkpoint.stored if stored.name not in names)


def _notes(a: Inspection, b: Inspection, pairs: Sequence[Counterparts], ledger: Ledger) -> Iterator[str]:
    for name, inspection, ffns in (("A", a, [pair.a for pair in pairs]), ("B", b, [pair.b for pair in pairs])):
        is_nameless = any(is_formless(ffn, inspection) for ffn in inspection.layer_ffns)
        if is_nameless and any(ffn.form.is_known and not ffn.activation_key for ffn in ffns):
            yield f"{name}: its config names no form, so it is taken to have the other's"
    is_swapped = any(change.relation == "swapped" for change in ledger.changes)
    for name, inspection in (("A", a), ("B", b)):
        yield from (f"{name}: {note}" for note in inspection.notes)
        if scope := _adapter_scope(inspection):
            yield f"{name}: {scope}"
        if is_swapped and any(ffn.basis not in SURE and ffn.form.gated for ffn in inspection.ffns):
            yield f"{name}: its code is not in the catalog, so gate and up were told apart by convention"
    if not all(pair.a.form.is_known and pair.b.form.is_known for pair in pairs):
        yield "where the form is unknown, outputs were not compared"


def _adapter_scope(inspection: Inspection) -> str | None:
    """peft's default adapter changes only attention, so equal FFNs are easily mistaken for a proof of its merge."""
    adapter = inspection.checkpoint.adapter
    if adapter is None or any(item.kind == "adapter" for ffn in inspection.layer_ffns for item in ffn.unexplained):
        return None
    norms = (weight for ffn in inspection.layer_ffns for weight in ffn.input_norm)
    inside = adapter.tensors_on([*inspection.ffn_weights, *norms])
    outside = sum(stored.count for stored in adapter.store.stored) - len(inside)
    if not inside:
        return "the adapter changes no FFN, so this comparison cannot tell whether it was merged"
    if outside:
        return f"the merge of the adapter's {counted(outside, 'tensor')} outside the FFNs was not examined"
    return None
