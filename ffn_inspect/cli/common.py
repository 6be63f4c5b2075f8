"""The arguments, exit codes and progress display that commands share."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Annotated, TypeVar

import typer

from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, Wait
from ffn_inspect.wording import printable

FINE, FINDING, COULD_NOT_TELL = 0, 1, 2

_MODEL_HELP = "A Hub id or URL, a folder, a config.json, an index or one file of weights."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP, show_default=False)]
Models = Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODEL_HELP, show_default=False)]
Revision = Annotated[str | None, typer.Option(metavar="REV", help="A branch, tag or commit on the Hub.")]
Subfolder = Annotated[str | None, typer.Option(metavar="DIR", help="The folder within MODEL that holds the model.")]
Json = Annotated[bool, typer.Option("--json", help="Short for --format json.")]
Device = Annotated[str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. Default: CUDA if there is one.")]

Result = TypeVar("Result")


def report_error(error: InspectError) -> None:
    typer.echo(f"{typer.style('error:', fg='red', bold=True)} {printable(error.message)}", err=True, color=_colour())
    if error.hint:
        typer.echo(f"{typer.style('help:', fg='cyan')} {printable(error.hint)}", err=True, color=_colour())


def _colour() -> bool:
    from ffn_inspect.views.terminal import console

    terminal = console(stderr=True)
    return terminal.is_terminal and not terminal.no_color


def for_each(models: list[str], answer: Callable[[str], Result]) -> tuple[list[Result], int]:
    """The answers that could be had and the exit code so far. One unreadable model does not hide the others."""
    results, code = [], FINE
    for model in models:
        try:
            results.append(answer(model))
        except InspectError as error:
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
