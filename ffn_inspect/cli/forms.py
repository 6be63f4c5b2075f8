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
        typer.Option(metavar="D", min=1, max=_LARGEST, help="Give the widths that keep a plain FFN's 8d² weights."),
    ] = None,
    multiple_of: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=_LARGEST, help="Round those widths up to a multiple of N.")
    ] = None,
    format: Annotated[Literal["text", "json"], typer.Option(help="The view.")] = "text",
    json: Json = False,
) -> None:
    """List the forms of FFN, and the width at which each keeps the parameter budget."""
    if multiple_of and not hidden:
        raise InspectError("--multiple-of rounds a width, which needs a hidden size", "add one, such as --hidden 4096")
    if json or format == "json":
        print(forms_json(hidden, multiple_of or 1))
    else:
        print_document(forms_document(hidden, multiple_of or 1), format)
