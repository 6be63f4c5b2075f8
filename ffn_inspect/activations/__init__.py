"""Run real text through a model, and measure how sparse, dead, clamped and large its FFNs get."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from ffn_inspect.activations.results import Activations
from ffn_inspect.activations.text import SAMPLE, read_pieces, windows
from ffn_inspect.compute.model_code.process import TURN
from ffn_inspect.detect import inspect_model
from ffn_inspect.detect.config import has_own_code, size_of
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError, require_verify_extra
from ffn_inspect.progress import Progress, no_progress

USUAL_CONTEXT = 512
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def measure_activations(
    model: str | PathLike[str],
    *,
    text: str | PathLike[str] | None = None,
    tokens: int | None = None,
    context: int | None = None,
    limit: float | None = None,
    rivals: bool = False,
    device: str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> Activations:
    """Measure each FFN on the UTF-8 file `text`, or on the built-in sample.

    At most `tokens` tokens run, in windows of `context`. `limit` is a clamp whose effect is counted, not applied.
    With `rivals`, the text also runs under each rival form, to tell which one the weights were trained with.
    """
    require_verify_extra("activations")
    for name, value in (("tokens", tokens), ("context", context), ("limit", limit)):
        if value is not None and not 0 < value < math.inf:
            raise InspectError(f"--{name} must be a positive number")
    file = SAMPLE if text is None else Path(text)
    pieces = read_pieces(file)
    first = next(filter(str.strip, pieces), None)
    if first is None:
        raise InspectError(f"{text} has no text")
    stored = inspect_model(model, revision=revision, subfolder=subfolder, base=base, progress=progress)
    checkpoint = stored.checkpoint
    checkpoint.require_resolved()
    _refuse_unrunnable(stored)
    if checkpoint.format == "gguf":
        with TURN:
            from ffn_inspect.activations.gguf_copy import runnable_copy

        stored = runnable_copy(stored, progress)
        checkpoint = stored.checkpoint

    with TURN:
        # The imports take seconds, so each waits until all that can be refused without it has been.
        from ffn_inspect.activations.memory import DTYPES, choose_dtype
        from ffn_inspect.compute.device import choose_device, device_title

        place = choose_device(device)
        dtype = choose_dtype(checkpoint, place, dtype)

        from ffn_inspect.activations.loading import download, load_model, load_tokenizer, refuse_oversized
        from ffn_inspect.activations.rivals.run import try_rivals
        from ffn_inspect.activations.run import run_windows, text_method
        from ffn_inspect.compute.model_code.classes import model_code, sealed

        model_class, config = model_code(checkpoint, trust_remote_code)
        if not hasattr(config, "thinker_config"):
            text_method(model_class)
        tokenizer = load_tokenizer(checkpoint, trust_remote_code)
        context = _context(config, tokenizer, context)
        refuse_oversized(checkpoint, model_class, config, trust_remote_code)
        download(checkpoint, progress)
        loaded = load_model(stored, model_class, config, DTYPES[dtype], trust_remote_code, progress)
        with sealed(f"cannot run {checkpoint.name} on {place}"):
            loaded.to(place)
            expected = file.stat().st_size * len(tokenizer.encode(first)) // len(first.encode())
        runs: Iterable[list[int]] = windows(chain([first], pieces), tokenizer, context, tokens)
        if rivals:
            runs = list(runs)  # the text may be a pipe, and it runs many times
        watched = _watched(runs, min(expected, tokens or expected), progress)
        measured = run_windows(loaded, stored, watched, limit, trust_remote_code)
        tried = None
        if rivals:
            tried = try_rivals(loaded, tokenizer, measured.reached, list(runs), trust_remote_code, progress)
    notes = [*stored.notes, *measured.notes]
    if has_own_code(checkpoint.config) and not trust_remote_code:
        notes.insert(0, "transformers' code ran, not the repository's own; --trust-remote-code runs that")
    return Activations(
        model=checkpoint.name,
        revision=checkpoint.revision,
        model_type=stored.model_type,
        device=device_title(place),
        dtype=dtype,
        text=None if text is None else str(text),
        tokens=measured.tokens,
        context=context,
        limit=limit,
        ffns=measured.ffns,
        unexamined=measured.unexamined,
        notes=tuple(notes),
        rivals=tried,
    )


def _watched(runs: Iterable[list[int]], expected: int, progress: Progress) -> Iterator[list[int]]:
    """The total is an estimate, as the text is read only once."""
    done = 0
    for run in runs:
        progress("running the text", done, max(expected, done + len(run)))
        done += len(run)
        yield run
    progress("running the text", done, done)


def _refuse_unrunnable(stored: Inspection) -> None:
    checkpoint = stored.checkpoint
    if not checkpoint.weights:
        raise InspectError(f"{checkpoint.name} has no weights to run")
    if checkpoint.partial:
        raise InspectError(f"{checkpoint.name} is one shard of several", "give the model's folder")
    if not stored.ffns:
        raise InspectError(stored.why_no_ffn)
    for ffn in stored.layer_ffns:
        for item in ffn.unexplained:
            if item.kind != "tensor":  # the model's own code may know what to do with one
                raise InspectError(f"{checkpoint.name} cannot be run as it is meant to be: {item.text}")


def _context(config: Any, tokenizer: Any, asked: int | None) -> int:
    """The tokenizer's length counts only where it is the tighter by a little: RoBERTa reserves two positions."""
    positions = size_of(config.get_text_config(decoder=True).to_dict(), _POSITION_KEYS)
    if positions is None:
        return asked or USUAL_CONTEXT
    longest = tokenizer.model_max_length if positions - 2 <= tokenizer.model_max_length < positions else positions
    if asked and asked > longest:
        raise InspectError(f"--context {asked} is more than the {longest:,} positions that this model has")
    return asked or min(USUAL_CONTEXT, int(longest))
