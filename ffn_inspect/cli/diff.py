"""`ffn-inspect diff`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ffn_inspect.cli.common import (
    COULD_NOT_TELL,
    FINDING,
    FINE,
    Base,
    Json,
    Revision,
    Subfolder,
    errors_in_report,
    progress_display,
)
from ffn_inspect.diff import DEFAULT_SAMPLE, Diff, diff_models
from ffn_inspect.views.data.diff import diff_json
from ffn_inspect.views.diff import diff_document
from ffn_inspect.views.render import print_document

Format = Literal["text", "json", "html", "markdown", "junit", "github"]

_CODES = {"same": FINE, "same_structure": FINE, "different": FINDING, "unconfirmed": COULD_NOT_TELL}
_TOLERANCE_HELP = "The relative error that each matrix may have. Default: what rounding between the formats explains."


def command(
    a: Annotated[str, typer.Argument(metavar="A", help="The source: any MODEL.", show_default=False)],
    b: Annotated[str, typer.Argument(metavar="B", help="What was made from it.", show_default=False)],
    revision: Revision = None,
    subfolder: Subfolder = None,
    revision_b: Annotated[str | None, typer.Option(metavar="REV", help="B's revision, if it is not A's.")] = None,
    subfolder_b: Annotated[str | None, typer.Option(metavar="DIR", help="B's subfolder, if it is not A's.")] = None,
    base: Base = None,
    tolerance: Annotated[float | None, typer.Option(metavar="ERROR", help=_TOLERANCE_HELP)] = None,
    headers_only: Annotated[bool, typer.Option("--headers-only", help="Compare structure; read no weights.")] = False,
    sample: Annotated[
        float, typer.Option(metavar="GB", help="If the FFN weights exceed this size, compare a sample of them.")
    ] = DEFAULT_SAMPLE / 1e9,
    everything: Annotated[bool, typer.Option("--all", help="Compare every FFN weight, and never sample.")] = False,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rank layers by their error on this UTF-8 text. Runs all of A.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="With --text: stop after N tokens.")] = None,
    device: Annotated[str | None, typer.Option(metavar="D", help="With --text: cpu, cuda or cuda:N.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="With --text: run the code in A's repository.")
    ] = False,
    format: Annotated[
        Format, typer.Option(metavar="FORMAT", help="text, json, html, markdown, junit or github.")
    ] = "text",
    json: Json = False,
) -> None:
    """Tell what a conversion, merge or quantization did to the FFNs.

    Exit 0: they compute the same, within the formats' rounding. Exit 1: they differ. Exit 2: could not tell.
    """
    format = "json" if json else format
    with errors_in_report(f"{a} → {b}", format), progress_display() as progress:
        diff = diff_models(
            a,
            b,
            revision=revision,
            subfolder=subfolder,
            revision_b=revision_b,
            subfolder_b=subfolder_b,
            base=base,
            tolerance=tolerance,
            headers_only=headers_only,
            sample_bytes=None if everything else sample * 1e9,
            text=text,
            tokens=tokens,
            device=device,
            trust_remote_code=trust_remote_code,
            progress=progress,
        )
    _print(diff, format)
    raise typer.Exit(_CODES[diff.status])


def _print(diff: Diff, format: Format) -> None:
    if format == "json":
        print(diff_json(diff))
    elif format in ("junit", "github"):
        from ffn_inspect.views.ci.diff import diff_github, diff_junit

        print(diff_junit(diff) if format == "junit" else diff_github(diff), end="")
    else:
        print_document(diff_document(diff), format)
