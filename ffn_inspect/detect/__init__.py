"""From a checkpoint's config and tensor shapes to its FFNs. No weight is read."""

from os import PathLike

from ffn_inspect.checkpoint import Checkpoint, open_checkpoint, with_expert_lists
from ffn_inspect.detect.architecture import architecture_of
from ffn_inspect.detect.config import model_type_of
from ffn_inspect.detect.from_code import read_code
from ffn_inspect.detect.from_code.answers import with_forms_from_code, with_sites_from_code
from ffn_inspect.detect.from_code.composed_weights import composed_weights, with_replaced_matrices
from ffn_inspect.detect.from_code.declarations import notes_on_unread_parts, with_declared_by_code
from ffn_inspect.detect.from_code.projection_extras import with_projection_extras
from ffn_inspect.detect.from_config import declared_ffns
from ffn_inspect.detect.from_library import library_declarations, library_ffns
from ffn_inspect.detect.from_library.loaded_towers import with_usual_forms
from ffn_inspect.detect.from_library.towers import with_timm_towers
from ffn_inspect.detect.from_tensors import stored_ffns
from ffn_inspect.detect.inspection import Inspection, entries_of, in_reading_order, stacks_of
from ffn_inspect.detect.library_model import library_model
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.detect.networks import notes_on_networks
from ffn_inspect.detect.ownership import Ownership, with_shared_experts, with_unexplained_scheme
from ffn_inspect.detect.reconcile import from_config_alone, in_unknown_packing, with_declarations
from ffn_inspect.detect.routing.mixtures import with_mixtures
from ffn_inspect.progress import Progress, no_progress


def inspect_model(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> Inspection:
    """Tell what each FFN of a model computes, from its config and headers."""
    return detect(open_checkpoint(model, revision=revision, subfolder=subfolder, base=base, progress=progress))


def detect(checkpoint: Checkpoint) -> Inspection:
    if checkpoint.format == "gguf":
        from ffn_inspect.detect.from_gguf import detect_gguf

        return detect_gguf(checkpoint)
    code = read_code(checkpoint)
    checkpoint = with_expert_lists(checkpoint, code.expert_lists, code.networks)
    neighbours = Neighbours(checkpoint.weights)
    code = with_replaced_matrices(code, neighbours)
    architecture = with_sites_from_code(architecture_of(checkpoint.config), code)
    library = library_model(checkpoint.config)
    of_library = with_timm_towers(library_ffns(checkpoint, library, neighbours), code.towers, checkpoint, neighbours)
    declared = library_declarations(checkpoint, library, architecture) if library else declared_ffns(architecture)
    declared = with_declared_by_code(declared, code, architecture, checkpoint.weights)
    if checkpoint.weights:
        weights = composed_weights(of_library.rest, code)
        ffns = of_library.ffns + stored_ffns(weights, checkpoint.quantization, neighbours, architecture)
        ffns = with_usual_forms(with_forms_from_code(ffns, code), code, architecture.config)
        ffns = with_projection_extras(ffns, code, neighbours)
        ffns += in_unknown_packing(checkpoint, ffns, declared, architecture)
        ffns = with_declarations(ffns, declared)
    else:
        ffns = from_config_alone(declared)
    ffns = with_mixtures(ffns, neighbours, architecture, code.routers)
    ownership = Ownership(checkpoint, ffns, neighbours, architecture)
    ffns = with_unexplained_scheme(ownership.completed(), checkpoint.quantization)
    if checkpoint.adapter:
        from ffn_inspect.detect.adapter import with_adapter_applied

        checkpoint, ffns = with_adapter_applied(checkpoint, checkpoint.adapter, ffns)
    layer_ffns = in_reading_order(with_shared_experts(ffns))
    notes = [*checkpoint.notes, *code.notes, *notes_on_networks(layer_ffns, checkpoint.weights)]
    if not checkpoint.weights:
        notes += notes_on_unread_parts(code, declared)
    return Inspection(
        checkpoint=checkpoint,
        model_type=model_type_of(checkpoint.config),
        architecture=architecture,
        layer_ffns=layer_ffns,
        ffns=entries_of(layer_ffns),
        stacks=stacks_of(layer_ffns, neighbours if checkpoint.weights else None),
        declared=declared,
        unrecognised=of_library.unrecognised(ownership.unrecognised, layer_ffns),
        library=library,
        misfits=of_library.misfits,
        notes=tuple(notes),
    )
