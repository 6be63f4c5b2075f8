"""`ffn-inspect params`."""

from functools import partial
from typing import Annotated, Literal

import typer

from ffn_inspect.cli.common import Base, Json, Models, Revision, Subfolder, for_each, progress_display
from ffn_inspect.params import count_params
from ffn_inspect.views.data.params import params_csv, params_json
from ffn_inspect.views.facts import named_notes
from ffn_inspect.views.params import params_document
from ffn_inspect.views.params.card import card_document
from ffn_inspect.views.render import print_document
from ffn_inspect.wording import printable


def command(
    models: Models,
    by_layer: Annotated[bool, typer.Option("--by-layer", help="Also count each layer.")] = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
    base: Base = None,
    format: Annotated[
        Literal["text", "table", "json", "csv", "markdown", "html"], typer.Option(help="How to write the result.")
    ] = "text",
    json: Json = False,
) -> None:
    """Count the parameters: how many, where, and how many a token uses. Several models are set side by side."""
    with progress_display() as progress:
        answer = partial(count_params, progress=progress)
        reports, code = for_each(answer, models, revision=revision, subfolder=subfolder, base=base)
    if not reports:
        raise typer.Exit(code)
    if json or format == "json":
        print("\n".join(params_json(report, by_layer) for report in reports))
    elif format == "csv":
        print(params_csv(reports, by_layer), end="")
        for note in named_notes(reports):
            typer.echo(f"note: {printable(note)}", err=True)
    elif format == "markdown":
        print_document(card_document(reports, by_layer), format)
    else:
        print_document(params_document(reports, by_layer), format)
    raise typer.Exit(code)
