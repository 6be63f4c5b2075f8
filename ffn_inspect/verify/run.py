"""Go through the cases. This is where torch and transformers are imported."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect import __version__
from ffn_inspect.compute.device import device_title, true_float32
from ffn_inspect.detect.catalog import measured
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.progress import Progress
from ffn_inspect.verify.coverage import CoverageCount
from ffn_inspect.verify.engines.answers import Answers
from ffn_inspect.verify.engines.judge_engine import judge_engine
from ffn_inspect.verify.judging.case import verify_case
from ffn_inspect.verify.loaded_case import Layer
from ffn_inspect.verify.plan import Case, Job
from ffn_inspect.verify.references.whole_model import Reference
from ffn_inspect.verify.results import UnconfirmedError, Verdict, Verification
from ffn_inspect.verify.vectors.export import provenance, vectors_of
from ffn_inspect.verify.vectors.file_format import has_answers, read_fields
from ffn_inspect.verify.vectors.replacing import write_export


def run(
    inspection: Inspection, job: Job, device: torch.device, layers: Iterable[Layer], progress: Progress
) -> Verification:
    checkpoint = inspection.checkpoint
    reference = Reference(checkpoint, {case.ffn.layer for case in job.cases}, device, job.trust_remote_code)
    verdicts: dict[str, list[Verdict]] = {}
    engine: list[Verdict] = []
    vectors: dict[str, dict[str, Tensor]] = {}
    notes: list[str] = []
    coverage = CoverageCount(checkpoint, job.possible)
    with true_float32(device):
        for layer in layers:
            progress("verifying", len(verdicts), len(job.cases))
            name, found = layer.case.name, verify_case(layer, reference, job.all_experts)
            verdicts[name] = [_tempered(verdict, reference, layer.case) for verdict in found]
            if job.export:
                try:
                    vectors[name] = vectors_of(layer, verdicts[name])
                except UnconfirmedError as error:
                    notes.append(f"{name} was not exported: {error}")
            if job.against and has_answers(job.answered[name]):
                answers = Answers(layer, read_fields(job.against, job.answered[name]), job.precision)
                engine += judge_engine(layer, answers)
            coverage.add(layer)
            del layer  # before the next one is dequantized
    progress("verifying", len(job.cases), len(job.cases))
    blocks = tuple(verdict for some in verdicts.values() for verdict in some)
    verification = Verification(
        inspection=inspection,
        device=device_title(device),
        reference=reference.title if reference.was_loaded else None,
        blocks=blocks,
        coverage=coverage.result(),
        engine=tuple(engine),
        exported=tuple(vectors),
        is_complete=not job.export or len(vectors) == len(job.cases),
        notes=(*_notes(job.cases, reference, blocks), *notes, *inspection.notes),
    )
    if job.export and vectors:
        _export(job.export, verification, vectors, verdicts)
    return verification


def _tempered(verdict: Verdict, reference: Reference, case: Case) -> Verdict:
    """A namesake of the repository's own code confirms nothing: a fork may keep every name and change the FFN."""
    if not reference.is_namesake or verdict.status == "unconfirmed":
        return verdict
    refutes_a_claim = case.claim is not None and any(ffn.form.spec == verdict.fits for ffn in case.ffns)
    if reference.is_the_only_code and (verdict.status == "verified" or refutes_a_claim):
        return verdict
    outcome = "agrees" if verdict.status == "verified" else "disagrees"
    return replace(verdict, status="unconfirmed", reason=f"transformers {outcome}, but {reference.doubt}")


def _notes(cases: list[Case], reference: Reference, blocks: Iterable[Verdict]) -> Iterator[str]:
    if not reference.was_loaded:
        return
    if reference.is_namesake and reference.is_the_only_code:
        yield "the config points at code that is not in the repository, so transformers' class of that name was run"
    is_detection_wrong = any(verdict.status == "mismatch" and verdict.origin == "detected" for verdict in blocks)
    source = measured("ffns.json").source
    is_other_release = not reference.is_own_code and not source.endswith(reference.title)
    if is_detection_wrong and is_other_release and any(case.ffn.basis == "catalog" for case in cases):
        yield f"the catalog describes another release of transformers, whose code may differ ({source})"
    weights = [weight for case in cases for ffn in case.ffns for weight in ffn.weights]
    if layouts := sorted({weight.layout for weight in weights if weight.layout}):
        yield (
            f"the reference was fed our dequantized weights ({', '.join(layouts)}), "
            "so it confirms the formula and not the dequantization"
        )


def _export(
    path: Path, verification: Verification, vectors: dict[str, dict[str, Tensor]], verdicts: dict[str, list[Verdict]]
) -> None:
    checkpoint = verification.inspection.checkpoint
    metadata = {
        "producer": f"ffn-inspect {__version__}",
        "model": checkpoint.name.encode(errors="replace").decode(),
        "revision": checkpoint.revision or "",
        "device": verification.device,
        "reference": verification.reference or "",
        "blocks": msgspec.json.encode({name: provenance(verdicts[name]) for name in vectors}).decode(),
    }
    write_export(path, {name: values for some in vectors.values() for name, values in some.items()}, metadata)
