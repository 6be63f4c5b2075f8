"""A GGUF file as a folder that transformers can run, made by transformers' own reader of GGUF."""

from pathlib import Path

import transformers
from msgspec.structs import replace
from transformers import modeling_gguf_pytorch_utils as their_reader

from ffn_inspect.activations.loading import download
from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.compute.model_code.classes import on_meta, sealed
from ffn_inspect.compute.model_code.limits import bounded_building, refuse_huge_counts
from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.detect import inspect_model
from ffn_inspect.detect.from_gguf.keys import keys_of
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.files import temporary_folder
from ffn_inspect.progress import Progress

# For each, a test holds the copy's forward pass to that of llama.cpp.
RUNNABLE = ("llama", "qwen2", "qwen3", "qwen3moe")
_USE_THE_SOURCE = "measure its source; ffn-inspect diff tells whether their FFNs agree"
_UNREAD_SIZES = {"head_dim": "attention.key_length", "moe_intermediate_size": "expert_feed_forward_length"}
_ROPE_FACTORS = "rope_"


def runnable_copy(stored: Inspection, progress: Progress) -> Inspection:
    """The copy under the name of the file, with notes on how the two differ. It lasts as long as the process."""
    checkpoint = stored.checkpoint
    if stored.model_type not in RUNNABLE:
        message = f"a GGUF file can be run only if it is {', '.join(RUNNABLE)}, and this is {stored.model_type}"
        raise InspectError(message, _USE_THE_SOURCE)
    if len(checkpoint.files) > 1:
        raise InspectError(f"{checkpoint.name} is split, and transformers reads one file", "llama-gguf-split merges it")
    download(checkpoint, progress)
    file = checkpoint.source.local_folder(checkpoint.files) / checkpoint.files[0]
    folder = temporary_folder()
    progress("dequantizing", 0, 1)
    with sealed(f"transformers cannot read {checkpoint.name}", _USE_THE_SOURCE), bounded_building(checkpoint):
        write_model(checkpoint, file, folder)
        write_tokenizer(file, folder)
    progress("dequantizing", 1, 1)
    copy = inspect_model(folder)
    if _functions(copy) != _functions(stored):
        raise InspectError(f"transformers would give {checkpoint.name} other FFNs than llama.cpp", _USE_THE_SOURCE)
    notes = [f"llama.cpp was not run: transformers' {copy.model_type} ran a dequantized copy, under its own names"]
    if any(weight.name.startswith(_ROPE_FACTORS) for weight in checkpoint.weights):
        notes.append("the file's RoPE factors were not applied, which shows most in long contexts")
    named = replace(copy.checkpoint, name=checkpoint.name, revision=checkpoint.revision)
    return replace(copy, checkpoint=named, model_type=stored.model_type, notes=(*stored.notes, *notes))


def write_model(checkpoint: Checkpoint, file: Path, folder: Path) -> None:
    settings = their_reader.load_gguf_checkpoint(str(file))["config"]
    keys = keys_of(checkpoint.config)
    settings |= {name: keys.count(key) for name, key in _UNREAD_SIZES.items() if keys.count(key)}
    refuse_huge_counts(settings)
    config = transformers.AutoConfig.for_model(**settings)
    model = on_meta(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    with replaced(their_reader, "tqdm", lambda items, **_: items):  # its own bar would write to the terminal
        tensors = their_reader.load_gguf_checkpoint(str(file), return_tensors=True, model_to_load=model)["tensors"]
    model.load_state_dict(tensors, strict=False, assign=True)
    model.tie_weights()
    held = sum(weight.elements for weight in checkpoint.weights if not weight.name.startswith(_ROPE_FACTORS))
    if model.num_parameters() != held or any(parameter.is_meta for parameter in model.parameters()):
        raise InspectError(f"transformers would not run just the tensors of {checkpoint.name}", _USE_THE_SOURCE)
    model.save_pretrained(folder)


def write_tokenizer(file: Path, folder: Path) -> None:
    """From a folder of its own, or the files that lie beside the GGUF file would be read too."""
    alone = temporary_folder()
    (alone / "model.gguf").symlink_to(file)
    transformers.AutoTokenizer.from_pretrained(alone, gguf_file="model.gguf").save_pretrained(folder)


def _functions(inspection: Inspection) -> list[object]:
    return [(ffn.layer, ffn.role, ffn.form, ffn.mixture and ffn.mixture.routing) for ffn in inspection.layer_ffns]
