"""Prove what a checkpoint's FFNs compute, and test an engine against that."""

from collections.abc import Collection
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path

from msgspec.structs import replace

from ffn_inspect.compute.model_code.process import TURN
from ffn_inspect.detect import inspect_model
from ffn_inspect.errors import InspectError, require_verify_extra
from ffn_inspect.forms.spec import parse_spec
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.threads import read_ahead
from ffn_inspect.trained.settling import with_gates_settled
from ffn_inspect.verify.plan import Job, all_cases, chosen, named
from ffn_inspect.verify.reading import interruptible, read_case
from ffn_inspect.verify.results import TOLERANCES, Precision, Verification
from ffn_inspect.verify.vectors.file_format import AnswerFile
from ffn_inspect.verify.vectors.replacing import refuse_to_overwrite

_CASES_AHEAD = 2


def verify_model(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | PathLike[str] | None = None,
    layers: Collection[int] = (),
    all_layers: bool = False,
    all_experts: bool = False,
    claim: str | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    export: str | PathLike[str] | None = None,
    against: str | PathLike[str] | None = None,
    precision: Precision | None = None,
    progress: Progress = no_progress,
) -> Verification:
    """Recompute one layer of each kind from the raw tensors, and compare it with the architecture's own code.

    `claim` is a SPEC to test in place of the detected form. `export` is a file to write test vectors to, and `against`
    one with an engine's outputs for them; `precision` is the engine's, where its values do not show it.
    """
    require_verify_extra("verify")
    if sum(map(bool, (layers, all_layers, against))) > 1:
        raise InspectError("--layer, --all-layers and --against each choose the layers; give only one")
    if export and against:
        raise InspectError("--export and --against are two steps; give only one")
    if precision and (not against or precision not in TOLERANCES):
        raise InspectError(f"--precision goes with --against, and is one of {', '.join(TOLERANCES)}")
    spec = None if claim is None else parse_spec(claim)
    target = None if export is None else Path(export)
    if target:
        refuse_to_overwrite(target)
    engine = None if against is None else AnswerFile(Path(against))
    inspection = inspect_model(model, revision=revision, subfolder=subfolder, base=base, progress=progress)
    inspection.checkpoint.require_resolved()
    inspection = replace(inspection, layer_ffns=with_gates_settled(inspection.checkpoint, inspection.layer_ffns))
    possible = all_cases(inspection, spec)
    cases = named(possible, engine.names) if engine and engine.names else chosen(possible, layers, all_layers)
    job = Job(
        cases=cases,
        possible=possible,
        is_of_whole_model=not (layers or against),
        all_experts=all_experts,
        trust_remote_code=trust_remote_code,
        export=target,
        engine=engine,
        precision=precision,
    )
    with (
        interruptible(progress) as watch,
        read_ahead(lambda case: read_case(inspection.checkpoint, case, watch), cases, _CASES_AHEAD) as raws,
        TURN,
    ):
        # The weights arrive while torch is imported, and the first become float32 while transformers is.
        from ffn_inspect.compute.device import choose_device
        from ffn_inspect.verify.loaded_case import LoadedCase

        place = choose_device(device)
        loaded_cases = map(partial(LoadedCase, inspection.checkpoint, place, progress), raws)
        with read_ahead(next, [loaded_cases], 1) as first:
            from ffn_inspect.verify.run import run

            return run(inspection, job, place, chain(first, loaded_cases), progress)
