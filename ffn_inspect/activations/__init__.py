"""Run real text through a model, and measure how sparse, dead, clamped and large its FFNs get."""

from collections.abc import Iterable
from os import PathLike

from msgspec.structs import replace

from ffn_inspect.activations.results import Activations
from ffn_inspect.activations.session import Session, Settings, open_text, require_positive, run_session
from ffn_inspect.detect import inspect_model
from ffn_inspect.errors import require_verify_extra
from ffn_inspect.progress import Progress, no_progress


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
    require_positive(tokens=tokens, context=context, limit=limit)
    opened = open_text(text)
    stored = inspect_model(model, revision=revision, subfolder=subfolder, base=base, progress=progress)
    stored.checkpoint.require_resolved()
    if rivals and stored.checkpoint.adapter:
        stored.checkpoint.adapter.require_applied(with_heads=True)

    def measure(session: Session) -> Activations:
        from ffn_inspect.activations.rivals.run import try_rivals
        from ffn_inspect.activations.run import run_windows
        from ffn_inspect.compute.device import device_title

        runs: Iterable[list[int]] = session.windows
        if rivals:
            runs = list(runs)  # the text may be a pipe, and it runs many times
        watched = session.with_progress(runs, progress)
        measured = run_windows(session.model, session.stored, watched, limit, trust_remote_code)
        tried = None
        if rivals:
            tried = try_rivals(
                session.model, session.tokenizer, measured.reached, list(runs), trust_remote_code, progress
            )
        return Activations(
            model=stored.checkpoint.name,
            revision=stored.checkpoint.revision,
            model_type=stored.model_type,
            device=device_title(session.device),
            dtype=session.dtype,
            text=None if text is None else str(text),
            tokens=measured.tokens,
            context=session.context,
            limit=limit,
            ffns=measured.ffns,
            unexamined=measured.unexamined,
            notes=(*session.stored.notes, *measured.notes),
            rivals=tried,
            input_scales=measured.input_scales,
        )

    settings = Settings(tokens=tokens, context=context, device=device, dtype=dtype, trust_remote_code=trust_remote_code)
    result, notes = run_session(stored, opened, settings, measure, progress)
    return replace(result, notes=(*notes, *result.notes))
