"""`ffn-inspect check`."""

from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import typer

from ffn_inspect.checks import CheckResult, check_model
from ffn_inspect.checks.expectations import read_expectations
from ffn_inspect.checks.settings import Settings, project_settings
from ffn_inspect.cli.common import (
    COULD_NOT_TELL,
    FINDING,
    FINE,
    Base,
    Json,
    Models,
    Revision,
    Subfolder,
    progress_display,
    report_error,
    with_bases,
)
from ffn_inspect.errors import InspectError
from ffn_inspect.views.render import print_document
from ffn_inspect.wording import printable

Format = Literal["text", "json", "html", "markdown", "junit", "sarif", "github"]


def _list_rules(asked: bool) -> None:
    if asked:
        from ffn_inspect.views.check_rules import rules_document

        print_document(rules_document())
        raise typer.Exit


def command(
    models: Models,
    revision: Revision = None,
    subfolder: Subfolder = None,
    base: Base = None,
    weights: Annotated[
        bool | None,
        typer.Option(
            "--weights/--no-weights",
            help="Also read the values, to find NaN, zeros, and swapped, scrambled or unloaded FFNs.",
        ),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(
            metavar="RANGES",
            help="With --weights: only these layers, as in 0-15,40,60-. For four jobs, write 1/4 to 4/4.",
        ),
    ] = None,
    tp: Annotated[
        list[int] | None,
        typer.Option(metavar="N", help="Require that the FFNs split at tensor-parallel size N. Repeatable."),
    ] = None,
    expect_form: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="Require a form, such as swiglu or plain:relu. Repeatable.")
    ] = None,
    expect: Annotated[
        str | None, typer.Option(metavar="FILE", help="Fail on any change from a file that --write-expect wrote.")
    ] = None,
    write_expect: Annotated[
        str | None, typer.Option(metavar="FILE", help="Record forms, sizes and counts in a .toml file.")
    ] = None,
    select: Annotated[
        list[str] | None,
        typer.Option(metavar="RULES", help="Run only these rules: codes, prefixes or names, as in FFN1,all-zero."),
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="RULES", help="Leave these rules out.")] = None,
    strict: Annotated[bool | None, typer.Option("--strict/--no-strict", help="Fail on warnings too.")] = None,
    isolated: Annotated[bool, typer.Option("--isolated", help="Take no settings from pyproject.toml.")] = False,
    list_rules: Annotated[
        bool, typer.Option("--list-rules", callback=_list_rules, is_eager=True, help="List the rules and exit.")
    ] = False,
    format: Annotated[
        Format, typer.Option(metavar="FORMAT", help="text, json, html, markdown, junit, sarif or github.")
    ] = "text",
    json: Json = False,
) -> None:
    """Tell whether a checkpoint is sound: its files, its config against its tensors, and its quantization.

    It reads only the config and the headers, unless you add --weights.

    Exit 0: passed. Exit 1: an error, or with --strict a warning. Exit 2: could not be checked.
    """
    settings = Settings() if isolated else project_settings(Path.cwd())
    if write_expect and len(models) > 1:
        raise InspectError("--write-expect pins one model, but several are given")
    if not select:  # as in ruff, a selection on the command line starts afresh
        select, ignore = list(settings.select), [*settings.ignore, *(ignore or ())]
    format = "json" if json else format
    if expect is None and not write_expect:
        expect = settings.expect
    read_once = cache(read_expectations)  # a pipe has nothing left for a second model
    results: list[CheckResult] = []
    errors: set[str] = set()
    for model, own_base in with_bases(models, revision, subfolder, base):
        try:
            with progress_display() as progress:
                result = check_model(
                    model,
                    revision=revision,
                    subfolder=subfolder,
                    base=own_base,
                    weights=settings.weights if weights is None else weights,
                    layers=layers,
                    tp=tp or settings.tp,
                    expect_form=expect_form or settings.expect_form,
                    expect=None if expect is None else read_once(expect),
                    write_expect=write_expect,
                    select=select,
                    ignore=ignore or (),
                    strict=settings.strict if strict is None else strict,
                    progress=progress,
                )
            results.append(result)
        except InspectError as error:
            if error.message not in errors:
                report_error(error)
            errors.add(error.message)
            # A report that left the model out would show as green in a CI system.
            if format not in ("text", "json"):
                results.append(CheckResult(model=model, unchecked=error.message))
    _print(results, format)
    statuses = {result.status for result in results}
    if write_expect and not errors:
        said = "wrote" if statuses == {"passed"} else "as the check did not pass, did not write"
        typer.echo(f"{said} {printable(write_expect)}", err=True)
    if errors or "unchecked" in statuses:
        raise typer.Exit(COULD_NOT_TELL)
    raise typer.Exit(FINDING if "failed" in statuses else FINE)


def _print(results: list[CheckResult], format: Format) -> None:
    if format in ("text", "html", "markdown"):
        from ffn_inspect.views.check import check_document

        print_document(check_document(results), format)
    elif format == "json":
        from ffn_inspect.views.data.check import check_json

        print(check_json(results), end="")
    else:
        from ffn_inspect.views.ci.check import check_github, check_junit
        from ffn_inspect.views.ci.sarif import check_sarif

        reports = {"junit": check_junit, "sarif": check_sarif, "github": check_github}
        print(reports[format](results), end="")
