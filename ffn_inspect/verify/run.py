"""Go through the cases. This is where torch and transformers are imported."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.device import device_title, true_float32
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.progress import Progress
from ffn_inspect.trained.settling import settling_notes
from ffn_inspect.verify.coverage import CoverageCount
from ffn_inspect.verify.engines.judge_engine import EngineTest
from ffn_inspect.verify.judging.case import verify_case
from ffn_inspect.verify.judging.guesses import with_guesses_settled
from ffn_inspect.verify.judging.own_weights import without_a_rule
from ffn_inspect.verify.judging.weights import judge_weights
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.plan import Case, Job, not_covered
from ffn_inspect.verify.references import Reference
from ffn_inspect.verify.references.choice import reference_for
from ffn_inspect.verify.references.own_code.reference import OwnReference
from ffn_inspect.verify.results import UnconfirmedError, Verdict, Verification
from ffn_inspect.verify.vectors.export import export, vectors_of


def run(
    inspection: Inspection, job: Job, device: torch.device, loaded_cases: Iterable[LoadedCase], progress: Progress
) -> Verification:
    checkpoint = inspection.checkpoint
    reference = reference_for(inspection, job, device)
    verdicts: list[Verdict] = []
    engine_test = EngineTest(job)
    vectors: dict[str, dict[str, Tensor]] = {}
    unexported = []
    coverage = CoverageCount(checkpoint, job.possible)
    done = 0  # not by `enumerate`, which would hold on to a case while the next is dequantized
    with true_float32(device):
        for loaded in loaded_cases:
            progress("verifying", done, len(job.cases))
            case = loaded.case
            found = _verdicts(loaded, reference, job.all_experts)
            found = [reference.tempered(verdict, case.is_claim_refuted_by(verdict)) for verdict in found]
            found += judge_weights(loaded, inspection.layer_ffns)
            verdicts += found
            if job.export:
                try:
                    vectors[case.name] = vectors_of(loaded, found)
                except UnconfirmedError as error:
                    unexported.append(f"{case.name} was not exported: {error}")
            engine_test.add(loaded, found)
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
        engine=tuple(engine_test.verdicts),
        exported=tuple(vectors),
        is_complete=engine_test.is_complete and not (unexported or _leaves_out_matrices(inspection, job)),
        not_covered=(*engine_test.not_covered, *not_covered(inspection, job.possible, job.cases)),
        notes=(*_notes(checkpoint, job.cases, reference, verdicts), *unexported, *inspection.notes),
    )
    if job.export and vectors:
        export(job.export, verification, vectors)
    return verification


def _verdicts(loaded: LoadedCase, reference: Reference, all_experts: bool) -> list[Verdict]:
    verify = partial(verify_case, loaded, reference, all_experts)
    if not isinstance(reference, OwnReference):
        return verify()
    verdicts = with_guesses_settled(loaded, reference, verify)
    return without_a_rule(loaded, reference, verdicts, all_experts) or verdicts


def _leaves_out_matrices(inspection: Inspection, job: Job) -> bool:
    """Whether the layers that were asked for hold an FFN's matrices that form none."""
    layers = tuple(f"{case.ffn.stack}.{case.ffn.layer}." for case in job.cases)
    return any(job.is_of_whole_model or weight.name.startswith(layers) for weight in inspection.unformed)


def _notes(checkpoint: Checkpoint, cases: list[Case], reference: Reference, verdicts: list[Verdict]) -> Iterator[str]:
    yield from settling_notes([ffn for case in cases for ffn in case.ffns])
    if not reference.was_loaded:
        return
    of_formulas = [verdict for verdict in verdicts if verdict.part != "weights"]
    is_detection_wrong = any(verdict.status == "mismatch" and verdict.origin == "detected" for verdict in of_formulas)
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
    if checkpoint.adapter and checkpoint.adapter.tensors_on(weights):
        yield "the reference was fed our adapted weights, so it confirms the formula and not the adapter's update"
