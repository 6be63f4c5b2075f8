"""From a checkpoint's config and tensor shapes to its FFNs. Nothing here reads a weight."""

from os import PathLike

from ffn_inspect.checkpoint import Checkpoint, open_checkpoint
from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.blocks import Ffn, Inspection
from ffn_inspect.detect.config import model_type_of
from ffn_inspect.detect.declared import declared_ffns, declared_stacks
from ffn_inspect.detect.grouping import merged, stacks_of, unrecognised, with_lone_shared_as_dense
from ffn_inspect.detect.mixture_layers import with_mixtures
from ffn_inspect.detect.stored import Neighbours, stored_ffns
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, no_progress

MOST_EXPERTS_IN_A_LAYER = 65_536
MOST_EXPERTS = 1_000_000


def inspect_model(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    progress: Progress = no_progress,
) -> Inspection:
    """Tell what each FFN of a model computes, from its config and headers."""
    return detect(open_checkpoint(model, revision=revision, subfolder=subfolder, progress=progress))


def detect(checkpoint: Checkpoint) -> Inspection:
    architecture = architecture_of(checkpoint.config)
    neighbours = Neighbours(checkpoint.weights)
    declared = () if checkpoint.weights else declared_ffns(architecture)
    stored = with_lone_shared_as_dense(list(stored_ffns(checkpoint.weights, neighbours, architecture)))
    _refuse_too_many_experts(stored)
    ffns = merged([*stored, *(entry.ffn for entry in declared)])
    ffns, mixtures = with_mixtures(ffns, neighbours, architecture)
    return Inspection(
        checkpoint,
        model_type_of(checkpoint.config),
        ffns,
        declared_stacks(declared, ffns) if declared else stacks_of(ffns, neighbours),
        mixtures,
        unrecognised(checkpoint.weights, ffns, mixtures),
        checkpoint.notes,
    )


def _refuse_too_many_experts(stored: list[Ffn]) -> None:
    """A stacked tensor can claim any number of experts in a few bytes of header, and commands list them."""
    counts = [ffn.experts or 0 for ffn in stored]
    if max(counts, default=0) > MOST_EXPERTS_IN_A_LAYER:
        raise InspectError(f"a layer has {max(counts):,} experts; the limit is {MOST_EXPERTS_IN_A_LAYER:,}")
    if sum(counts) > MOST_EXPERTS:
        raise InspectError(f"the model has {sum(counts):,} experts; the limit is {MOST_EXPERTS:,}")
