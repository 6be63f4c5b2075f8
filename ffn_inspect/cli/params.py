"""`ffn-inspect params`."""

from typing import Annotated, Literal

import typer

from ffn_inspect.cli.common import Json, Models, Revision, Subfolder, for_each, progress_display
from ffn_inspect.params import count_params
from ffn_inspect.wording import printable


def command(
    models: Models,
    by_layer: Annotated[bool, typer.Option("--by-layer", help="Also count each layer.")] = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
    format: Annotated[
        Literal["text", "table", "json", "csv", "markdown", "html"], typer.Option(help="The view.")
    ] = "text",
    json: Json = False,
) -> None:
    """Count the parameters: how many, where, and how many a token meets. Several models are set side by side."""
    with progress_display() as progress:
        reports, code = for_each(
            models, lambda model: count_params(model, revision=revision, subfolder=subfolder, progress=progress)
        )
    if not reports:
        raise typer.Exit(code)
    if json or format == "json":
        from ffn_inspect.views.params_data import params_json

        print("\n".join(params_json(report, by_layer) for report in reports))
    elif format == "csv":
        from ffn_inspect.views.params_data import params_csv
        from ffn_inspect.views.show_facts import named_notes

        print(params_csv(reports, by_layer), end="")
        for note in named_notes(reports):
            typer.echo(f"note: {printable(note)}", err=True)
    elif format == "markdown":
        from ffn_inspect.views.params_markdown import params_markdown

        print(params_markdown(reports, by_layer))
    elif format == "html":
        from ffn_inspect.views.html.models import params_page

        print(params_page(reports, by_layer))
    else:
        from ffn_inspect.views.params import print_params

        print_params(reports, by_layer)
    raise typer.Exit(code)
