"""Go through the cases. This is where torch and transformers are imported."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ffn_inspect.compute.device import device_title, true_float32
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.progress import Progress
from ffn_inspect.verify.coverage import CoverageCount
from ffn_inspect.verify.engines.answers import Answers
from ffn_inspect.verify.engines.judge_engine import judge_engine
from ffn_inspect.verify.judging.case import verify_case
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.plan import Case, Job, not_covered
from ffn_inspect.verify.references import Reference
from ffn_inspect.verify.references.gguf_twin import TwinReference
from ffn_inspect.verify.references.model_references import reference_for
from ffn_inspect.verify.results import UnconfirmedError, Verdict, Verification
from ffn_inspect.verify.vectors.export import export, vectors_of


def run(
    inspection: Inspection, job: Job, device: torch.device, loaded_cases: Iterable[LoadedCase], progress: Progress
) -> Verification:
    checkpoint = inspection.checkpoint
    reference: Reference
    if checkpoint.format == "gguf":
        reference = TwinReference(checkpoint, device)
    else:
        reference = reference_for(checkpoint, {case.ffn.layer for case in job.cases}, device, job.trust_remote_code)
    verdicts: list[Verdict] = []
    of_engine: list[Verdict] = []
    vectors: dict[str, dict[str, Tensor]] = {}
    unexported, unanswered = [], []
    coverage = CoverageCount(checkpoint, job.possible)
    done = 0  # not by `enumerate`, which would hold on to a case while the next is dequantized
    with true_float32(device):
        for loaded in loaded_cases:
            progress("verifying", done, len(job.cases))
            case = loaded.case
            found = verify_case(loaded, reference, job.all_experts)
            found = [reference.tempered(verdict, case.is_claim_refuted_by(verdict)) for verdict in found]
            verdicts += found
            if job.export:
                try:
                    vectors[case.name] = vectors_of(loaded, found)
                except UnconfirmedError as error:
                    unexported.append(f"{case.name} was not exported: {error}")
            if job.engine:
                fields = job.engine.answers(loaded)
                if fields:
                    of_engine += judge_engine(loaded, Answers(loaded, fields, job.precision))
                else:
                    unanswered.append(f"{case.name}, for which the engine gave no output")
            coverage.add(loaded)
            done += 1
            del loaded
    progress("verifying", done, done)
    verification = Verification(
        inspection=inspection,
        device=device_title(device),
        reference=reference.title if reference.was_loaded else None,
        blocks=tuple(verdicts),
        coverage=coverage.result(),
        engine=tuple(of_engine),
        exported=tuple(vectors),
        is_complete=not (unexported or unanswered or (job.is_of_whole_model and inspection.unformed)),
        not_covered=(*unanswered, *not_covered(inspection, job.possible, job.cases)),
        notes=(*_notes(job.cases, reference, verdicts), *unexported, *inspection.notes),
    )
    if job.export and vectors:
        export(job.export, verification, vectors)
    return verification


def _notes(cases: list[Case], reference: Reference, verdicts: list[Verdict]) -> Iterator[str]:
    if not reference.was_loaded:
        return
    is_detection_wrong = any(verdict.status == "mismatch" and verdict.origin == "detected" for verdict in verdicts)
    yield from reference.notes(is_detection_wrong and any(case.ffn.basis == "catalog" for case in cases))
    weights = [weight for case in cases if not case.unexplained for ffn in case.ffns for weight in ffn.inner_weights]
    layouts = ", ".join(sorted({weight.layout for weight in weights if weight.layout}))
    if layouts:
        yield (
            f"the reference was fed our dequantized weights ({layouts}), "
            "so it confirms the formula and not the dequantization"
        )
    if any(weight.transforms for weight in weights):
        yield (
            "the scheme's run-time transforms were folded into the reference's weights, so it does not confirm them; "
            "expected outputs include them, and an engine has to apply them"
        )
