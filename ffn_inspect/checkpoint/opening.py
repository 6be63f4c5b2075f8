"""From a MODEL string to a checkpoint."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from ffn_inspect.checkpoint.adapter import Adapter
from ffn_inspect.checkpoint.checkpoint import Checkpoint
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.adapter_files import adapter_file, read_adapter
from ffn_inspect.formats.documents import ADAPTER_CONFIG, CONFIG
from ffn_inspect.formats.interface import StoredModel
from ffn_inspect.formats.other_files import adapter_text, other_weights
from ffn_inspect.formats.problems import Problem
from ffn_inspect.formats.registry import read_model
from ffn_inspect.formats.store import Store
from ffn_inspect.formats.tensors import EXPERT
from ffn_inspect.layouts.families import is_packed
from ffn_inspect.layouts.recognition import logical_weights
from ffn_inspect.layouts.scheme import Quantization, read_quantization
from ffn_inspect.layouts.weight import Weight
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.sources.locate import Location, locate
from ffn_inspect.sources.source import Source
from ffn_inspect.wording import counted


def open_checkpoint(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | os.PathLike[str] | None = None,
    tolerant: bool = False,
    progress: Progress = no_progress,
) -> Checkpoint:
    """Read the config and headers of a Hub id or URL, a folder, a cache entry, a config, an index or one file.

    A PEFT adapter opens as its base, which `base` overrides; `detect` applies it to the weights.

    Damage that leaves part of the model unknown raises `InspectError`. With `tolerant` it is only recorded in
    `problems`, and the files are searched for every lesser problem too.
    """
    location = locate(os.fspath(model), revision, subfolder, progress)
    if file := adapter_file(location):
        return _open_adapter(location, file, base, tolerant, progress)
    if base is not None:
        raise InspectError(f"--base is for a PEFT adapter, and {location.name} is not one")
    return _open_model(location, tolerant, progress)


def _open_model(location: Location, tolerant: bool, progress: Progress, notes_adapter: bool = True) -> Checkpoint:
    source = location.source
    stored = read_model(location, tolerant, progress)
    notes = [*source.notes, *stored.notes]
    problems = list(stored.problems)
    files = tuple(summary.file for summary in stored.files)
    if source.unlisted and not source.unresolved and _lacks_weights(source, stored):
        source.unresolved = source.unlisted
    is_gguf = stored.format == "gguf"  # which owes nothing to the files beside it
    quantization = None if is_gguf else read_quantization(source, stored.config, stored.config_file, problems)
    if not tolerant:
        _refuse_fatal(location, problems)
    if not files and not is_gguf:
        notes.append(_config_alone_note(source))
    elif notes_adapter and not is_gguf and source.exists(ADAPTER_CONFIG):
        _note_adapter(source, stored.index_file or files[0], notes, problems)

    store = Store(source, stored.files)
    if is_gguf:
        from ffn_inspect.layouts.ggml import ggml_weights

        weights = ggml_weights(store.stored)
    else:
        weights, quantization = logical_weights(store, quantization)
    if _has_unknown_packing(weights, quantization):
        notes.append("some weights are packed in a layout that is not known, so their sizes are the stored ones")
    elif not any(problem.fatal for problem in problems):
        for file in files:
            source.keep(file)  # the small tensors in which some layouts state a shape
    return Checkpoint(
        name=location.name,
        revision=source.commit,
        format=stored.format,
        config=stored.config,
        config_file=stored.config_file,
        lacks_config=stored.lacks_config,
        files=files,
        index_file=stored.index_file,
        weights=weights,
        aliases=tuple(stored.aliases),
        quantization=quantization,
        partial=stored.partial,
        notes=tuple(notes),
        problems=tuple(problems),
        store=store,
    )


def with_expert_lists(checkpoint: Checkpoint, expert_lists: frozenset[str], networks: frozenset[str]) -> Checkpoint:
    """Only a model's code can tell that a list with a name of its own holds experts. It may show networks too."""
    store = checkpoint.store
    names = (weight.name for weight in checkpoint.weights)
    has_folded_networks = bool(networks) and any(name.partition(EXPERT)[0] in networks for name in names)
    if not has_folded_networks and (not expert_lists or store.expert_lists):
        return checkpoint
    store = store.with_expert_lists(expert_lists, networks)
    return replace(checkpoint, store=store, weights=logical_weights(store, checkpoint.quantization)[0])


def _open_adapter(
    location: Location, file: str, given: str | os.PathLike[str] | None, tolerant: bool, progress: Progress
) -> Checkpoint:
    source = location.source
    stored = read_adapter(location, file, tolerant, progress)
    problems = list(stored.problems)
    if not tolerant or not stored.config:
        _refuse_fatal(location, problems)
    notes = [*source.notes, *stored.notes]
    beside = _model_beside(location, tolerant, progress)
    # transformers takes the weights beside an adapter for its base, but only in a folder on this machine.
    is_beside = beside is not None and given is None and source.commit is None
    if beside and is_beside:
        base = beside
        notes.append("its base is the full weights beside it, as in transformers; give config.json for those alone")
    elif given is not None:
        base = _open_model(locate(os.fspath(given), None, None, progress), tolerant, progress, notes_adapter=False)
    else:
        base = _open_named_base(location, stored.config, tolerant, progress)
    if beside:
        problems.append(_leftover_adapter(source))
    if beside and not is_beside:
        notes.append("the full weights beside the adapter are not used; give config.json for those alone")
    if base.format == "gguf":
        raise InspectError(f"{base.name} is GGUF, and a PEFT adapter needs a base with transformers' names")
    is_readable = not any(problem.fatal for problem in problems)
    if is_readable:
        source.keep(file)
    adapter = Adapter(
        base=base.name,
        base_revision=base.revision,
        names_its_base=given is None and not is_beside,
        config=stored.config,
        store=Store(source, stored.files if is_readable else ()),
    )
    notes.insert(0, f"{adapter.method} adapter on {base.name}")
    return replace(
        base,
        name=location.name,
        revision=source.commit,
        adapter=adapter,
        notes=tuple(dict.fromkeys([*notes, *base.notes])),
        problems=(*problems, *base.problems),
    )


def _model_beside(adapter: Location, tolerant: bool, progress: Progress) -> Checkpoint | None:
    if not adapter.source.exists(CONFIG):
        return None
    model = _open_model(replace(adapter, file=None), tolerant, progress, notes_adapter=False)
    return model if model.files and model.format != "gguf" else None


def _open_named_base(adapter: Location, config: dict[str, Any], tolerant: bool, progress: Progress) -> Checkpoint:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    hint = "give the base with --base"
    if not (name and isinstance(name, str)):
        raise InspectError(f"{adapter.name} is an adapter that does not name its base", hint)
    # Unlike Path's methods, these do not raise for an unknown user or an overlong name.
    is_path = "\0" not in name and os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111
    # Its author meant a path on another machine, and a repository is not to choose which files are read on this one.
    if is_path and adapter.source.commit:
        raise InspectError(f"{adapter.name} is an adapter from the Hub, and names the local path {name:.200}", hint)
    if is_path or not isinstance(revision, str):  # as in transformers, a path has no revisions
        revision = None
    try:
        return _open_model(locate(name, revision, None, progress), tolerant, progress, notes_adapter=False)
    except InspectError as error:
        message = f"{adapter.name} is an adapter, and the base that it names cannot be opened: {error.message:.400}"
        raise InspectError(message, hint) from error


def bases_for(
    base: str | os.PathLike[str] | None, models: Sequence[tuple[str | os.PathLike[str], str | None, str | None]]
) -> list[str | os.PathLike[str] | None]:
    """The `base` to open each model with, given with its revision and subfolder. It is for the adapters among them."""
    if base is None or len(models) == 1:
        return [base for _ in models]
    bases = [base if _may_be_adapter(*model) else None for model in models]
    if base not in bases:
        raise InspectError("--base is for a PEFT adapter, and no MODEL is one")
    return bases


def _may_be_adapter(model: str | os.PathLike[str], revision: str | None, subfolder: str | None) -> bool:
    try:
        return adapter_file(locate(os.fspath(model), revision, subfolder, no_progress)) is not None
    except InspectError:  # opening it will say why
        return True


def _lacks_weights(source: Source, stored: StoredModel) -> bool:
    if any(problem.kind in ("missing_shard", "missing_index") for problem in stored.problems):
        return True
    return not (stored.files or stored.index_file or other_weights(source))


def _has_unknown_packing(weights: tuple[Weight, ...], quantization: Quantization | None) -> bool:
    layouts = {weight.layout for weight in weights}
    if quantization and layouts == {None}:
        return any(is_packed(weight.values) and len(weight.shape) > 1 for weight in weights)
    return any(weight.has_unknown_packing for weight in weights)


def _config_alone_note(source: Source) -> str:
    verb = "is" if source.exists(ADAPTER_CONFIG) else "are"
    found = other_weights(source) or "no weights"
    return f"from the config alone, as there {verb} {found}: shapes and dtypes were not seen"


def _note_adapter(source: Source, weights_file: str, notes: list[str], problems: list[Problem]) -> None:
    adapter = adapter_text(source)
    if weights_file.startswith("adapter_model"):
        notes.append(f"these tensors are {adapter}, not a whole model")
        return
    notes.append(f"{adapter} lies beside the weights and is not included")
    problems.append(_leftover_adapter(source))


def _leftover_adapter(source: Source) -> Problem:
    message = f"{ADAPTER_CONFIG} lies beside full weights, so some loaders apply it as {adapter_text(source)}"
    return Problem("leftover_adapter", ADAPTER_CONFIG, message, "if the adapter has been merged, remove its files")


def _refuse_fatal(location: Location, problems: list[Problem]) -> None:
    fatal = [problem for problem in problems if problem.fatal]
    if not fatal:
        return
    first, *others = fatal
    message = first.message
    if location.file != first.file:
        message = f"{location.name}: {message}"
    if others:
        message += f" (and {counted(len(others), 'more problem')})"
    raise InspectError(message, first.hint)
