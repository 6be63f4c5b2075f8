"""`ffn-inspect activations`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ffn_inspect.activations import measure_activations
from ffn_inspect.activations.results import Activations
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
    progress_display,
)
from ffn_inspect.views.activations import activations_document
from ffn_inspect.views.data.activations import activations_json
from ffn_inspect.views.render import print_document


def command(
    model: Model,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to run. Default: a short built-in sample.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(metavar="N", help="Stop after N tokens. Default: all.")] = None,
    context: Annotated[int | None, typer.Option(metavar="N", help="Tokens in one window. Default: 512.")] = None,
    limit: Annotated[
        float | None, typer.Option(metavar="L", help="Count the gate and up values that a clamp at L would change.")
    ] = None,
    rivals: Annotated[
        bool, typer.Option("--rivals", help="Tell by the loss which form the weights were trained with.")
    ] = False,
    device: Device = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        typer.Option(help="The dtype to run in. Default: float32 if it fits in memory."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the repository's own code.")
    ] = False,
    revision: Revision = None,
    subfolder: Subfolder = None,
    base: Base = None,
    format: Annotated[Literal["text", "json", "html"], typer.Option(help="How to write the result.")] = "text",
    json: Json = False,
) -> None:
    """Run real text, and tell how sparse, dead, clamped or large each FFN gets.

    This downloads and runs the whole model.

    Exit 1: an FFN gave NaN or infinity, a static input scale is far off, or with --rivals another form clearly beats
    the config's. Exit 2: could not be run, or with --rivals the text cannot tell.
    """
    with progress_display() as progress:
        result = measure_activations(
            model,
            text=text,
            tokens=tokens,
            context=context,
            limit=limit,
            rivals=rivals,
            device=device,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            revision=revision,
            subfolder=subfolder,
            base=base,
            progress=progress,
        )
    if json or format == "json":
        print(activations_json(result))
    else:
        print_document(activations_document(result), format)
    raise typer.Exit(_exit_code(result))


def _exit_code(result: Activations) -> int:
    if any(layer.non_finite for ffn in result.ffns for layer in ffn.layers):
        return FINDING
    if result.input_scales and result.input_scales.faulty:
        return FINDING
    if result.rivals is None:
        return FINE
    return {"fits": FINE, "beaten": FINDING, "unknown": COULD_NOT_TELL}[result.rivals.status]
