"""What a check looked at and what it did not, in words."""

from collections.abc import Iterator, Sequence

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.places import some
from ffn_inspect.checks.registry import Rule
from ffn_inspect.wording import counted


def checked(context: Context, ran: Sequence[Rule]) -> Iterator[str]:
    needs = {need for rule in ran if "values" not in rule.needs for need in rule.needs}
    if "files" in needs:
        yield "the files"
    of_ffns = []
    if "config" in needs:
        of_ffns.append("config keys")
    if "gguf" in needs:
        of_ffns.append("metadata")
    if needs - {"files", "config"} and context.ffn_weights:
        of_ffns.append("shapes")
    if of_ffns:
        yield f"the FFNs' {' and '.join(of_ffns)}"
    in_ffns, others = _tensors_read(context, ran)
    if in_ffns:
        yield f"the values of {counted(in_ffns, 'FFN tensor')}"
    if others:
        yield f"NaN and infinity in {counted(others, 'other tensor' if in_ffns else 'tensor')}"
    if context.checkpoint.adapter and _reads_the_adapter(ran):
        yield "NaN and infinity in the adapter"


def not_checked(context: Context, ran: Sequence[Rule], left_out: int) -> Iterator[str]:
    """`left_out` counts the rules that the user did not select."""
    yield "shapes outside the FFNs"
    unread = sum(stored.count for stored in context.checkpoint.stored) - sum(_tensors_read(context, ran))
    if unread:
        yield f"the values of {counted(unread, 'tensor')}"
    if context.checkpoint.adapter and not _reads_the_adapter(ran):
        yield "the adapter's values"
    unexplained = [item.name for ffn in context.inspection.layer_ffns for item in ffn.unexplained]
    if unexplained:
        yield f"the unexplained {some(unexplained, 2)}"
    if left_out:
        yield f"{counted(left_out, 'rule')} not selected"


def _reads_the_adapter(ran: Sequence[Rule]) -> bool:
    return any(rule.name == "diverged-adapter" for rule in ran)


def _tensors_read(context: Context, ran: Sequence[Rule]) -> tuple[int, int]:
    """Of how many tensors a rule saw the values: within the FFNs, and outside them."""
    rules = [rule for rule in ran if "values" in rule.needs]
    if not rules:
        return 0, 0
    looks_outside = any("ffns" not in rule.needs for rule in rules)
    return context.scan.ffn_tensors, context.scan.other_tensors if looks_outside else 0
