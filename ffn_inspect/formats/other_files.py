"""What a folder holds beside, or in place of, weights that can be read."""

from collections.abc import Iterable

from ffn_inspect.errors import InspectError, PipelineError
from ffn_inspect.formats.documents import ADAPTER_CONFIG, PIPELINE_INDEX, read_config
from ffn_inspect.sources.source import Source


def adapter_base(source: Source) -> str | None:
    base = read_config(source, ADAPTER_CONFIG, []).get("base_model_name_or_path")
    return base if isinstance(base, str) and base else None


def adapter_text(source: Source) -> str:
    return f"an adapter for {adapter_base(source) or 'an unnamed base model'}"


def other_weights(source: Source) -> str | None:
    """In words, the weights that are there in place of a model's."""
    files = source.list_files()
    if ADAPTER_CONFIG in files:
        return f"only {adapter_text(source)}"
    if any(file.endswith((".bin", ".pt", ".pth", ".ckpt")) and file != "training_args.bin" for file in files):
        return "only .bin or .pt files that are not named like a whole model's weights"
    if any(file.endswith(".gguf") for file in files):
        return "only GGUF weights, which have their own metadata"
    return None


def nothing_to_read(source: Source, name: str) -> InspectError:
    """Why a folder with neither config nor weights gives no answer, and where to look instead."""
    files = source.list_files()
    base = adapter_base(source) if ADAPTER_CONFIG in files else None
    if base:
        needed = "a base must be a whole model, and an adapter needs its adapter_model.safetensors or .bin"
        return InspectError(f"{name} is an adapter for {base}, not a whole model", needed)
    folders = [file[:-1] for file in files if file.endswith("/") and not file.startswith(".")][:100]
    models = [folder for folder in folders if _holds_config(source, folder)]
    hint = f"choose one with --subfolder: {some_of(models, 12)}" if models else None
    if PIPELINE_INDEX in files:
        error = PipelineError(f"{name} is a diffusers pipeline, with a model in each of several folders", hint)
        listed = read_config(source, PIPELINE_INDEX, [])
        error.components = tuple(folder for folder in models if folder in listed)
        return error
    if other := other_weights(source):
        return InspectError(f"{name} has no config.json and {other}", hint or "give the file that you mean as MODEL")
    return InspectError(f"{name} has no config.json and no weights", hint)


def _holds_config(source: Source, folder: str) -> bool:
    try:
        return source.exists(f"{folder}/config.json")
    except InspectError:
        return False


def some_of(names: Iterable[str], most: int = 4) -> str:
    listed = list(names)
    shown = ", ".join(listed[:most])
    return f"{shown} and {len(listed) - most} more" if len(listed) > most else shown
