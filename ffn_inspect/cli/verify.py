"""`ffn-inspect verify`."""

from contextlib import nullcontext
from typing import Annotated, Literal

import typer

from ffn_inspect.cli.common import (
    COULD_NOT_TELL,
    FINDING,
    FINE,
    Base,
    Device,
    Json,
    Model,
    Revision,
    Subfolder,
    errors_in_report,
    progress_display,
)
from ffn_inspect.cli.diversion import stdout_to_stderr
from ffn_inspect.verify import verify_model
from ffn_inspect.verify.results import Precision, Verification
from ffn_inspect.views.data.verify import verify_json
from ffn_inspect.views.render import print_document
from ffn_inspect.views.verify import verify_document

Format = Literal["text", "json", "markdown", "junit", "github"]

_EXIT_CODES = {"verified": FINE, "mismatch": FINDING, "unconfirmed": COULD_NOT_TELL}
_ENGINE = "Your engine"


def command(
    model: Model,
    layer: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Verify this layer. Repeatable. Default: one layer of each kind."),
    ] = None,
    all_layers: Annotated[bool, typer.Option("--all-layers", help="Every layer, one at a time.")] = False,
    all_experts: Annotated[
        bool, typer.Option("--all-experts", help="Every expert of those layers, not a sample.")
    ] = False,
    claim: Annotated[
        str | None,
        typer.Option("--as", metavar="SPEC", help="Test this form, such as geglu:gelu, not the detected one."),
    ] = None,
    device: Device = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Fetch and run the repository's own code as the reference.")
    ] = False,
    export: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Write test vectors for an engine outside Python.", rich_help_panel=_ENGINE),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION|FILE",
            help="Test a Python function `engine(name, x)`, or a file of outputs, and name its mistake.",
            rich_help_panel=_ENGINE,
        ),
    ] = None,
    precision: Annotated[
        Precision | None,
        typer.Option(
            help="The dtype that the engine computes in. Default: judged from its outputs.", rich_help_panel=_ENGINE
        ),
    ] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    base: Base = None,
    format: Annotated[Format, typer.Option(metavar="FORMAT", help="text, json, markdown, junit or github.")] = "text",
    json: Json = False,
) -> None:
    """Prove the formula: recompute a layer from its raw tensors and compare it with the architecture's own code.

    Exit 0: verified. Exit 1: a mismatch. Exit 2: unconfirmed.
    """
    format = "json" if json else format
    with (
        errors_in_report(model, format),
        stdout_to_stderr() if against else nullcontext(),
        progress_display() as progress,
    ):
        verification = verify_model(
            model,
            revision=revision,
            subfolder=subfolder,
            base=base,
            layers=layer or (),
            all_layers=all_layers,
            all_experts=all_experts,
            claim=claim,
            device=device,
            trust_remote_code=trust_remote_code,
            export=export,
            against=against,
            precision=precision,
            progress=progress,
        )
    _print(verification, export, format)
    raise typer.Exit(_EXIT_CODES[verification.status])


def _print(verification: Verification, export: str | None, format: Format) -> None:
    if format == "json":
        print(verify_json(verification))
    elif format in ("junit", "github"):
        from ffn_inspect.views.ci.verify import verify_github, verify_junit

        print(verify_junit(verification) if format == "junit" else verify_github(verification), end="")
    else:
        print_document(verify_document(verification, export), format)
