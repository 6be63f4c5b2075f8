"""A model that is ready to read a text.

The imports take seconds, so each waits until all that can be refused without it has been.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, tee
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from ffn_inspect.activations.text import SAMPLE, read_pieces, windows
from ffn_inspect.compute.model_code.process import TURN
from ffn_inspect.detect.config import has_own_code, size_of
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

USUAL_CONTEXT = 512
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


class Text(Struct, frozen=True):
    """A file of which only the first piece has been read, as it may be a pipe."""

    file: Path
    first: str
    rest: Iterator[str]


class Settings(Struct, frozen=True, kw_only=True):
    tokens: int | None
    context: int | None = None
    device: str | None
    dtype: str | None = None
    trust_remote_code: bool


class Session(Struct, frozen=True, kw_only=True):
    stored: Inspection  # what was loaded: for a GGUF file, its copy
    model: Any
    tokenizer: Any
    device: "torch.device"
    dtype: str
    context: int
    windows: Iterator[list[int]]
    expected_tokens: int  # an estimate, as the text is read only once

    def with_progress(self, windows: Iterable[list[int]], progress: Progress) -> Iterator[list[int]]:
        done = 0
        for window in windows:
            progress("running the text", done, max(self.expected_tokens, done + len(window)))
            done += len(window)
            yield window
        progress("running the text", done, done)


def require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 < value < math.inf:
            raise InspectError(f"--{name} must be a positive number")


def open_text(text: str | PathLike[str] | None) -> Text:
    file = SAMPLE if text is None else Path(text)
    pieces = read_pieces(file)
    first = next(filter(str.strip, pieces), None)
    if first is None:
        raise InspectError(f"{text} has no text")
    return Text(file, first, pieces)


def run_session(
    stored: Inspection, text: Text, settings: Settings, work: Callable[[Session], Result], progress: Progress
) -> tuple[Result, tuple[str, ...]]:
    """What `work` makes of the loaded model, and notes for the user. If a GPU fails, it may start over on the CPU."""
    _refuse_unrunnable(stored)
    stored.checkpoint.require_chosen_code(settings.trust_remote_code)
    rest = text.rest

    def attempt(device: "torch.device") -> Result:
        nonlocal rest
        own = rest
        if device.type == "cuda":
            rest, own = tee(rest)
        return work(_start(stored, Text(text.file, text.first, own), settings, device, progress))

    with TURN:
        if stored.checkpoint.format == "gguf":
            from ffn_inspect.activations.gguf_copy import runnable_copy

            stored = runnable_copy(stored, progress)
        from ffn_inspect.compute.device import on_device

        result, notes = on_device(settings.device, attempt)
    if has_own_code(stored.checkpoint.config) and not settings.trust_remote_code:
        notes = (*notes, "transformers' code ran, not the repository's own; --trust-remote-code runs that")
    return result, notes


def _start(stored: Inspection, text: Text, settings: Settings, device: "torch.device", progress: Progress) -> Session:
    from ffn_inspect.activations.memory import DTYPES, choose_dtype

    checkpoint, trust_remote_code = stored.checkpoint, settings.trust_remote_code
    dtype = choose_dtype(checkpoint, device, settings.dtype)

    from ffn_inspect.activations.loading import download, load_model, load_tokenizer, refuse_oversized
    from ffn_inspect.activations.run import text_method
    from ffn_inspect.compute.model_code.classes import model_code, sealed

    model_class, config = model_code(checkpoint, trust_remote_code)
    if not hasattr(config, "thinker_config"):
        text_method(model_class)
    tokenizer = load_tokenizer(checkpoint, trust_remote_code)
    context = _context(config, tokenizer, settings.context)
    refuse_oversized(checkpoint, model_class, config, trust_remote_code)
    download(checkpoint, progress)
    model = load_model(stored, model_class, config, DTYPES[dtype], trust_remote_code, progress)
    with sealed(f"cannot run {checkpoint.name} on {device}"):
        model.to(device)
        expected = text.file.stat().st_size * len(tokenizer.encode(text.first)) // len(text.first.encode())
    return Session(
        stored=stored,
        model=model,
        tokenizer=tokenizer,
        device=device,
        dtype=dtype,
        context=context,
        windows=windows(chain([text.first], text.rest), tokenizer, context, settings.tokens),
        expected_tokens=min(expected, settings.tokens or expected),
    )


def _refuse_unrunnable(stored: Inspection) -> None:
    checkpoint = stored.checkpoint
    if not checkpoint.weights:
        raise InspectError(f"{checkpoint.name} has no weights to run")
    if checkpoint.partial:
        raise InspectError(f"{checkpoint.name} is one shard of several", "give the model's folder")
    if checkpoint.adapter:
        checkpoint.adapter.require_applied(with_heads=False)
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
