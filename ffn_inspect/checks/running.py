"""Run the rules, and account for each one: it found something, passed, or was skipped for a reason."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import SEVERITIES, CheckResult, Finding, Skip
from ffn_inspect.checks.places import where
from ffn_inspect.checks.registry import RULES, Rule
from ffn_inspect.checks.scope import checked, not_checked
from ffn_inspect.formats.other_files import other_weights
from ffn_inspect.sources.folder import Folder


def run_rules(context: Context, rules: Sequence[Rule], strict: bool) -> CheckResult:
    checkpoint = context.checkpoint
    findings: list[Finding] = []
    skipped: list[Skip] = []
    passed, ran = [], []
    for rule in (rule for rule in rules if _is_asked(context, rule)):
        if obstacle := _obstacle(context, rule):
            outcomes: list[Finding | Skip] = [obstacle]
        else:
            outcomes = list(dict.fromkeys([*rule.test(context), *_blind_spots(context, rule)]))
        own = [_completed(outcome, rule, context) for outcome in outcomes if isinstance(outcome, Finding)]
        skips = [replace(outcome, code=rule.code, name=rule.name) for outcome in outcomes if isinstance(outcome, Skip)]
        findings += own
        skipped += skips
        if all(skip.partly for skip in skips):
            ran.append(rule)
        if not skips and all(finding.severity == "note" for finding in own):
            passed.append(rule.code)
    left_out = sum(_is_asked(context, rule) and rule not in rules for rule in RULES.values())
    source, study = checkpoint.source, context.study_if_made
    return CheckResult(
        model=checkpoint.name,
        revision=checkpoint.revision,
        model_type=context.inspection.model_type,
        folder=str(source.path) if isinstance(source, Folder) else None,
        files=tuple(filter(None, (checkpoint.config_file, checkpoint.index_file, *checkpoint.files))),
        strict=strict,
        findings=tuple(sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity or "note"))),
        passed=tuple(passed),
        skipped=tuple(skipped),
        bytes_read=context.scan.nbytes if any("values" in rule.needs for rule in ran) else None,
        checked=tuple(checked(context, ran)),
        not_checked=tuple(not_checked(context, ran, left_out)),
        notes=(*checkpoint.notes, *(study.notes if study else ())),
        scores=study.scores if study else (),
        unchecked=_why_unchecked(context, skipped, ran),
    )


def _completed(finding: Finding, rule: Rule, context: Context) -> Finding:
    file = finding.file or (context.checkpoint.config_file if finding.keys else None)
    return replace(finding, code=rule.code, name=rule.name, severity=finding.severity or rule.severity, file=file)


def _is_asked(context: Context, rule: Rule) -> bool:
    options = context.options
    questions = {"tp": options.tp, "expect_form": options.specs, "expect": options.expectations}
    if ("config" if context.checkpoint.format == "gguf" else "gguf") in rule.needs:
        return False
    return all(questions.get(need, True) for need in rule.needs)


def _obstacle(context: Context, rule: Rule) -> Skip | None:
    checkpoint, needs = context.checkpoint, set(rule.needs)
    if "values" in needs and not context.options.reads_values:
        return Skip("the values were not read; add --weights")
    if "files" in needs and not checkpoint.files and not checkpoint.problems:
        return Skip("no tensors could be read")
    if needs & {"ffns", "layers", "values"} and not checkpoint.weights:
        return Skip("no tensors could be read")
    if needs & {"ffns", "layers"} and not context.ffn_weights:
        # A config may still declare the FFNs that are absent.
        is_declared = any(declared.origins.layers.certain for declared in context.inspection.declared)
        if not (rule.code == "FFN220" and is_declared):
            # Some model types have none. Tensors of no type may be anything, or hold FFNs that were overlooked.
            library = context.inspection.library
            has_none = library is not None and library.is_catalogued and not library.sites
            return Skip("no FFN was found", decisive=not (context.inspection.model_type or has_none))
    if "config" in needs and not checkpoint.config:
        return Skip("there is no readable config")
    if "layers" in needs and context.gaps.has_unknown_losses:
        return Skip("what seems absent may lie in a file that was not read")
    return None


def _blind_spots(context: Context, rule: Rule) -> Iterator[Skip]:
    needs = set(rule.needs)
    if "values" in needs:
        yield from _unread_values(context, only_ffns="ffns" in needs)
    if needs & {"ffns", "layers", "values", "tp", "expect_form"}:
        layers = context.gaps.lost_layers if "values" in needs else context.gaps.obscured
        if context.gaps.has_unknown_losses:
            yield Skip("not all of the model's files were read", partly=True)
        elif layers:
            yield Skip(f"{where(sorted(layers))} could not be judged", partly=True)


def _unread_values(context: Context, only_ffns: bool) -> Iterator[Skip]:
    scan = context.scan
    unread = scan.unread if only_ffns else scan.unread | scan.unread_others
    if unread:
        yield Skip(f"{where(sorted(unread))} could not be read", partly=True)
    asked, held = len(scan.weights), len(context.ffn_weights)
    if not only_ffns:
        asked, held = asked + len(scan.others), len(context.checkpoint.weights)
    if held and not (scan.weights or scan.others):
        yield Skip("no values were read, as the model has none of the layers given with --layers", partly=True)
    elif asked < held:
        yield Skip("only the values of the layers given with --layers were read", partly=True)
    # Embeddings and heads lie in no layer, so their loss shows nowhere else.
    has_losses = any(problem.fatal and context.gaps.tensors_of(problem) for problem in context.checkpoint.problems)
    if has_losses and not (only_ffns or unread or context.gaps.lost_layers):
        yield Skip("not all of the model's files were read", partly=True)


def _why_unchecked(context: Context, skipped: list[Skip], ran: list[Rule]) -> str | None:
    checkpoint = context.checkpoint
    if not checkpoint.weights and checkpoint.format == "gguf":
        return "no tensors could be read"
    if not checkpoint.weights:
        other = other_weights(checkpoint.source)
        return f"no tensors could be read: found {other or 'no readable weights'}"
    if decisive := next((skip for skip in skipped if skip.decisive), None):
        return decisive.reason
    return None if ran else "none of the selected rules could run"
