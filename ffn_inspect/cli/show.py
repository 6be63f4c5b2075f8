"""`ffn-inspect show`."""

from functools import partial
from typing import Annotated, Literal

import typer

from ffn_inspect.cli.common import Base, Json, Models, Revision, Subfolder, for_each, progress_display
from ffn_inspect.params import count_params
from ffn_inspect.views.render import print_document


def command(
    models: Models,
    revision: Revision = None,
    subfolder: Subfolder = None,
    base: Base = None,
    format: Annotated[Literal["text", "json", "html"], typer.Option(help="How to write the result.")] = "text",
    json: Json = False,
) -> None:
    """Tell what exactly each FFN computes, and how we know. Several models are set side by side."""
    with progress_display() as progress:
        answer = partial(count_params, progress=progress)
        reports, code = for_each(answer, models, revision=revision, subfolder=subfolder, base=base)
    if json or format == "json":
        from ffn_inspect.views.data.show import show_json

        for report in reports:
            print(show_json(report))
    elif reports:
        from ffn_inspect.views.show import show_document

        print_document(show_document(reports), format)
    raise typer.Exit(code)
