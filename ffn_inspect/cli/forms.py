"""`ffn-inspect forms`."""

from typing import Annotated, Literal

import typer

from ffn_inspect.cli.common import Json
from ffn_inspect.errors import InspectError
from ffn_inspect.views.data.forms import forms_json
from ffn_inspect.views.forms import forms_document
from ffn_inspect.views.render import print_document

_LARGEST = 2**31


def command(
    hidden: Annotated[
        int | None,
        typer.Option(
            metavar="D",
            min=1,
            max=_LARGEST,
            help="For this hidden size, give the intermediate sizes with a plain FFN's weight count.",
        ),
    ] = None,
    multiple_of: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=_LARGEST, help="Round those sizes up to a multiple of N.")
    ] = None,
    format: Annotated[Literal["text", "json"], typer.Option(help="How to write the result.")] = "text",
    json: Json = False,
) -> None:
    """List the forms of FFN, and the intermediate size that gives each the same number of weights."""
    if multiple_of and not hidden:
        raise InspectError("--multiple-of rounds a width, which needs a hidden size", "add one, such as --hidden 4096")
    if json or format == "json":
        print(forms_json(hidden, multiple_of or 1))
    else:
        print_document(forms_document(hidden, multiple_of or 1), format)
