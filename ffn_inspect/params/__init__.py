"""How many parameters a model has, where they are, and how many a token meets."""

from os import PathLike

from ffn_inspect.detect import inspect_model
from ffn_inspect.params.counting import count
from ffn_inspect.params.report import Params
from ffn_inspect.progress import Progress, no_progress

__all__ = ["Params", "count", "count_params"]


def count_params(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> Params:
    """Count a model's logical parameters from its config and headers."""
    return count(inspect_model(model, revision=revision, subfolder=subfolder, base=base, progress=progress))
