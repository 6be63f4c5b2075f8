"""Prove what a checkpoint's FFNs compute, and test an engine against that."""

from collections.abc import Collection
from os import PathLike
from pathlib import Path

from msgspec.structs import replace

from ffn_inspect.detect import inspect_model
from ffn_inspect.errors import InspectError, require_verify_extra
from ffn_inspect.forms.spec import parse_spec
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.trained.settling import with_gates_settled
from ffn_inspect.verify.engines.doubts import without_unfounded_blame
from ffn_inspect.verify.engines.opening import Against, is_file, open_engine
from ffn_inspect.verify.plan import Job, all_cases, chosen, named
from ffn_inspect.verify.results import TOLERANCES, Precision, Verification
from ffn_inspect.verify.start import start
from ffn_inspect.verify.vectors.replacing import refuse_to_overwrite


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
    against: Against | None = None,
    precision: Precision | None = None,
    progress: Progress = no_progress,
) -> Verification:
    """Recompute one layer of each kind from the raw tensors, and compare it with the architecture's own code.

    `claim` is a SPEC to test in place of the detected form. `against` is an engine to test: a function
    `engine(name, x)`, its name as `module:function`, or a file with its outputs for the test vectors that `export`
    writes. `precision` is the engine's, where its values do not show it.
    """
    require_verify_extra("verify")
    has_answer_file = against is not None and is_file(against)
    if sum(map(bool, (layers, all_layers, has_answer_file))) > 1:
        raise InspectError("--layer, --all-layers and --against FILE each choose the layers; give only one")
    if export and against is not None:
        raise InspectError("--export and --against are two steps; give only one")
    if precision and (against is None or precision not in TOLERANCES):
        raise InspectError(f"--precision goes with --against, and is one of {', '.join(TOLERANCES)}")
    spec = None if claim is None else parse_spec(claim)
    target = None if export is None else Path(export)
    if target:
        refuse_to_overwrite(target)
    engine = None if against is None else open_engine(against)
    inspection = inspect_model(model, revision=revision, subfolder=subfolder, base=base, progress=progress)
    inspection.checkpoint.require_resolved()
    inspection.checkpoint.require_chosen_code(trust_remote_code)
    inspection = replace(inspection, layer_ffns=with_gates_settled(inspection.checkpoint, inspection.layer_ffns))
    possible = all_cases(inspection, spec)
    cases = named(possible, engine.names) if engine and engine.names else chosen(possible, layers, all_layers)
    job = Job(
        cases=cases,
        possible=possible,
        is_of_whole_model=not (layers or has_answer_file),
        all_experts=all_experts,
        trust_remote_code=trust_remote_code,
        export=target,
        engine=engine,
        precision=precision,
    )
    return without_unfounded_blame(start(inspection, job, device, progress), cases)
