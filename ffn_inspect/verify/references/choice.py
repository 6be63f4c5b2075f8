"""Whose code a checkpoint is compared with."""

import torch
import transformers

from ffn_inspect.detect.config import has_own_code, model_type_of
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.verify.plan import Job
from ffn_inspect.verify.references import Reference
from ffn_inspect.verify.references.gguf_twin import TwinReference
from ffn_inspect.verify.references.library import LibraryReference
from ffn_inspect.verify.references.model_references import TransformersReference
from ffn_inspect.verify.references.own_code.building import Builder
from ffn_inspect.verify.references.own_code.files import find_script
from ffn_inspect.verify.references.own_code.own_model import OwnModel
from ffn_inspect.verify.references.own_code.reference import OwnReference


def reference_for(inspection: Inspection, job: Job, device: torch.device) -> Reference:
    checkpoint = inspection.checkpoint
    if checkpoint.format == "gguf":
        return TwinReference(checkpoint, device)
    if inspection.library:
        return LibraryReference(checkpoint, inspection.library)
    is_named = has_own_code(checkpoint.config)
    is_in_transformers = model_type_of(checkpoint.config) in transformers.CONFIG_MAPPING
    if not job.trust_remote_code:
        script = None if is_named or is_in_transformers else find_script(checkpoint.source)
        return TransformersReference(checkpoint, device, script.file if script else None)
    script = None if is_named else find_script(checkpoint.source)
    if is_named or script:
        model = OwnModel(Builder(checkpoint, script, device), {case.ffn.layer for case in job.cases}, device)
        # Some scripts run only on a checkpoint that has been converted to their names.
        if is_named or not is_in_transformers or all(model.has_module(case.ffn.path) for case in job.cases):
            return OwnReference(model)
    return TransformersReference(checkpoint, device)
