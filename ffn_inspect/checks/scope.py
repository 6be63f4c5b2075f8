"""What a check's verdict covers, in words."""

from collections.abc import Iterator, Sequence

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.places import some
from ffn_inspect.checks.registry import Rule
from ffn_inspect.wording import counted


def scope_of(context: Context, ran: Sequence[Rule], left_out: int) -> str:
    """`left_out` counts the rules that the user did not select."""
    clauses = [*_headers(context, ran), *_values(context, ran)]
    unexplained = [item.name for ffn in context.inspection.layer_ffns for item in ffn.unexplained]
    if unexplained:
        clauses.append(f"unexplained: {some(unexplained, 2)}")
    if left_out:
        clauses.append(f"{counted(left_out, 'rule')} not selected")
    return "; ".join(clauses)


def _headers(context: Context, ran: Sequence[Rule]) -> Iterator[str]:
    needs = {need for rule in ran if "values" not in rule.needs for need in rule.needs}
    covered, of_ffns = [], []
    if "files" in needs:
        covered.append("the files")
    if "config" in needs:
        of_ffns.append("config keys")
    if "gguf" in needs:
        of_ffns.append("metadata")
    if needs - {"files", "config"} and context.ffn_weights:
        of_ffns.append("shapes")
    if of_ffns:
        covered.append(f"only the FFNs' {' and '.join(of_ffns)}")
    if covered:
        yield f"covers {' and '.join(covered)}"


def _values(context: Context, ran: Sequence[Rule]) -> Iterator[str]:
    rules = [rule for rule in ran if "values" in rule.needs]
    if not rules:
        yield "no values were read"
        return
    scan = context.scan
    others = scan.other_tensors if any("ffns" not in rule.needs for rule in rules) else 0
    of_ffns = f"covers the values of {counted(scan.ffn_tensors, 'FFN tensor')}"
    if not others:
        yield of_ffns
    elif scan.ffn_tensors:
        yield f"{of_ffns}, and only NaN and infinity in {counted(others, 'other tensor')}"
    else:
        yield f"covers only NaN and infinity in {counted(others, 'tensor')}"
    if rest := sum(stored.count for stored in context.checkpoint.stored) - scan.ffn_tensors - others:
        yield f"the values of {counted(rest, 'tensor')} were not checked"
