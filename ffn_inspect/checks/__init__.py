"""Is this checkpoint sound? Rules over its files, config, shapes and values. Nothing here needs torch."""

from collections.abc import Sequence
from os import PathLike

from ffn_inspect.checkpoint import open_checkpoint
from ffn_inspect.checks import rules as _rules  # noqa: F401 (they register)
from ffn_inspect.checks.context import Context, Options
from ffn_inspect.checks.expectations import (
    Expectations,
    expectations_of,
    read_expectations,
    writable_target,
    write_expectations,
)
from ffn_inspect.checks.findings import CheckResult, Finding, Skip
from ffn_inspect.checks.registry import RULES, Rule, selected
from ffn_inspect.checks.running import run_rules
from ffn_inspect.checks.settings import parse_layers
from ffn_inspect.detect import detect
from ffn_inspect.errors import InspectError
from ffn_inspect.forms.spec import parse_spec
from ffn_inspect.progress import Progress, no_progress

__all__ = ["RULES", "CheckResult", "Finding", "Rule", "Skip", "check_model"]


def check_model(
    model: str | PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | PathLike[str] | None = None,
    weights: bool = False,
    layers: str | None = None,
    tp: int | Sequence[int] = (),
    expect_form: str | Sequence[str] = (),
    expect: str | PathLike[str] | Expectations | None = None,
    write_expect: str | PathLike[str] | None = None,
    select: str | Sequence[str] = (),
    ignore: str | Sequence[str] = (),
    strict: bool = False,
    progress: Progress = no_progress,
) -> CheckResult:
    """Check one model, as `ffn-inspect check` does with the options of these names.

    Damage is a finding. `InspectError` is for a model that cannot be reached, and for arguments that cannot be used.
    `write_expect` is written only if the check passes.
    """
    rules = selected(_several(select), _several(ignore))
    devices = (tp,) if isinstance(tp, int) else tp
    if any(count < 1 for count in devices):
        raise InspectError("--tp takes a number of devices, from 1 up")
    if layers is not None and not weights:
        raise InspectError("--layers chooses whose values are read, so it needs --weights")
    spans = None if layers is None else parse_layers(layers)
    specs = [parse_spec(text) for text in _several(expect_form)]
    expectations = read_expectations(expect) if isinstance(expect, str | PathLike) else expect
    if write_expect is not None:
        writable_target(write_expect)  # to refuse before any work
    # An option that asks a question is never silenced by a narrow `select`.
    asked = {"FFN601": specs, "FFN602": expectations, "FFN603": devices}
    unless_ignored = selected((), _several(ignore))
    rules += [rule for rule in unless_ignored if asked.get(rule.code) and rule not in rules]
    checkpoint = open_checkpoint(
        model, revision=revision, subfolder=subfolder, base=base, tolerant=True, progress=progress
    )
    checkpoint.require_resolved()
    options = Options(
        reads_values=weights, layers=spans, tp=devices, specs=specs, expectations=expectations, progress=progress
    )
    context = Context(detect(checkpoint), options)
    result = run_rules(context, rules, strict)
    if write_expect is not None and result.status == "passed":
        if context.gaps.has_unknown_losses or context.gaps.lost_layers:
            raise InspectError(f"only a part of {checkpoint.name} was read, so it cannot be pinned", "give its folder")
        write_expectations(expectations_of(context.inspection), write_expect)
    return result


def _several(words: str | Sequence[str]) -> Sequence[str]:
    return (words,) if isinstance(words, str) else words
