"""The arguments, exit codes and progress display that commands share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from threading import Lock
from typing import Annotated, TypeVar

import typer

from ffn_inspect.checkpoint import bases_for
from ffn_inspect.errors import InspectError, PipelineError
from ffn_inspect.progress import Progress, Wait
from ffn_inspect.wording import printable

FINE, FINDING, COULD_NOT_TELL = 0, 1, 2

_MODEL_HELP = "A Hub id or URL, a folder, a config.json, a safetensors, PyTorch or GGUF file, or a PEFT adapter."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP, show_default=False)]
Revision = Annotated[str | None, typer.Option(metavar="REV", help="A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, typer.Option(metavar="DIR", help="The folder within MODEL that holds the model.")]
Base = Annotated[
    str | None, typer.Option(metavar="MODEL", help="The base of a PEFT adapter. Default: the one that it names.")
]
Json = Annotated[bool, typer.Option("--json", help="Short for --format json.")]
Device = Annotated[
    str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. Default: CUDA if it can do the job.")
]

Result = TypeVar("Result")


def report_error(error: InspectError) -> None:
    typer.echo(f"{typer.style('error:', fg='red', bold=True)} {printable(error.message)}", err=True, color=_colour())
    if error.hint:
        typer.echo(f"{typer.style('help:', fg='cyan')} {printable(error.hint)}", err=True, color=_colour())


@contextmanager
def errors_in_report(subject: str, format: str) -> Iterator[None]:
    """An error goes into a CI system's report too."""
    try:
        yield
    except InspectError as error:
        if format in ("junit", "github"):
            from ffn_inspect.views.ci.unanswered import unanswered_report

            print(unanswered_report(subject, error, format), end="")
        raise


def _colour() -> bool:
    from ffn_inspect.views.terminal import console

    terminal = console(stderr=True)
    return terminal.is_terminal and not terminal.no_color


def with_bases(
    models: list[str], revision: str | None, subfolder: str | None, base: str | None
) -> list[tuple[str, str | PathLike[str] | None]]:
    bases = bases_for(base, [(model, revision, subfolder) for model in models])
    return list(zip(models, bases, strict=True))


def for_each(
    answer: Callable[..., Result], models: list[str], *, revision: str | None, subfolder: str | None, base: str | None
) -> tuple[list[Result], int]:
    """The answers that could be had and the exit code so far. One unreadable model does not hide the others.

    A pipeline stands for its components.
    """
    results, code = [], FINE
    waiting = [(model, subfolder, own_base) for model, own_base in with_bases(models, revision, subfolder, base)]
    while waiting:
        model, folder, own_base = waiting.pop(0)
        try:
            results.append(answer(model, revision=revision, subfolder=folder, base=own_base))
        except InspectError as error:
            if isinstance(error, PipelineError) and error.components:
                waiting[:0] = [(model, f"{folder or ''}/{component}", own_base) for component in error.components]
            else:
                report_error(error)
                code = COULD_NOT_TELL
    return results, code


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Bars on stderr that vanish when done, if a person is watching. Otherwise a line for each long wait."""
    if not sys.stderr.isatty():
        yield _wait_log()
        return
    from rich import progress

    from ffn_inspect.views.terminal import console

    columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
    label_column = progress.TextColumn("{task.description}", markup=False)
    tasks: dict[str, progress.TaskID] = {}
    lock = Lock()
    with progress.Progress(label_column, *columns, console=console(stderr=True), transient=True) as bars:

        def show(label: str, done: int, total: int) -> None:
            with lock:
                if label not in tasks:
                    tasks[label] = bars.add_task(printable(label))
                bars.update(tasks[label], completed=done, total=total, visible=done < total)

        yield show


def _wait_log() -> Progress:
    under_way: set[str] = set()

    def log(label: str, done: int, total: int) -> None:
        if not isinstance(label, Wait):
            return
        if done >= total:
            under_way.discard(label)
        elif label not in under_way:
            under_way.add(label)
            typer.echo(printable(label), err=True)

    return log
