"""Rules about how trained weights are arranged. They run with `--weights`, on a sample of each FFN's channels."""

from ffn_inspect.checks.context import Context
from ffn_inspect.checks.findings import Finding, Skip
from ffn_inspect.checks.places import numbered, some, where
from ffn_inspect.checks.registry import Outcomes, rule
from ffn_inspect.groups import by_key
from ffn_inspect.trained.results import Doubt, Fault, Kind, Subject

_CONVERT_AGAIN = "mend the conversion, and convert the model again from its source"


def _findings(context: Context, kind: Kind, hint: str) -> Outcomes:
    faults = (fault for fault in context.study.faults if fault.kind == kind)
    for (cause, is_proven), alike in by_key(faults, lambda fault: (fault.cause, fault.is_proven)).items():
        first = alike[0]
        figures = (
            first.figures
            if len({(fault.path, fault.experts) for fault in alike}) == 1
            else f"in the first, {first.figures}"
        )
        yield Finding(
            f"{_places(alike)}: {cause} ({figures})",
            hint if is_proven else f"unless the model was made that way, {hint}",
            tensors=tuple(dict.fromkeys(name for fault in alike for name in fault.tensors)),
            experts=tuple(sorted({expert for fault in alike for expert in fault.experts})),
            found=cause,
            severity=None if is_proven else "warning",
        )


def _places(outcomes: list[Fault] | list[Doubt]) -> str:
    experts: dict[str, set[int]] = {}
    for each in outcomes:
        experts.setdefault(each.path, set()).update(each.experts)
    places = []
    for numbers, paths in by_key(experts, lambda path: frozenset(experts[path])).items():
        places.append(where(paths) + (f" ({numbered('expert', numbers)})" if numbers else ""))
    return some(places, 3, "; ")


def _doubts(context: Context, *subjects: Subject) -> Outcomes:
    study = context.study
    doubts = (doubt for doubt in study.doubts if doubt.subject in subjects)
    for reason, alike in by_key(doubts, lambda doubt: doubt.reason).items():
        yield Skip(f"{_places(alike)}: {reason}", partly=True)


def _is_gated(context: Context) -> bool:
    return any(ffn.gate or ffn.fused for ffn in context.ffns)


@rule("FFN521", "error", "values", "ffns")
def swapped_gate(context: Context) -> Outcomes:
    """Gate and up are exchanged. The rows of a trained gate point in a common direction, which those of up cannot. See
    [trained weights](trained-weights.md)."""
    yield from _findings(context, "swapped_gate", "exchange the two matrices, or the halves of the fused one")
    if _is_gated(context):
        yield from _doubts(context, "channels", "gate")


@rule("FFN522", "error", "values", "ffns")
def mixed_gate(context: Context) -> Outcomes:
    """Rows of gate and up are interleaved, or joined shard by shard from a tensor-parallel save, where the model
    expects another arrangement."""
    yield from _findings(context, "mixed_gate", "split each shard into gate and up before joining, and convert again")
    if _is_gated(context):
        yield from _doubts(context, "channels")


@rule("FFN523", "error", "values", "ffns")
def unmatched_channels(context: Context) -> Outcomes:
    """Gate, up and down of one FFN were not trained together, or their channels are out of line: a matrix is
    transposed, comes from another layer or expert, or was never loaded. It is a warning where no cause is found and
    a sound FFN could look the same."""
    yield from _findings(context, "unmatched_channels", _CONVERT_AGAIN)
    yield from _doubts(context, "channels")


@rule("FFN524", "error", "values", "ffns")
def misrouted_experts(context: Context) -> Outcomes:
    """The router's rows belong to other experts, as when experts are stacked in string order: 1, 10, 2."""
    yield from _findings(context, "misrouted_experts", "keep each expert at the number of its row in the router")
    yield from _doubts(context, "router")


@rule("FFN525", "error", "values", "ffns")
def shifted_zero_points(context: Context) -> Outcomes:
    """Integer zero points are off by one, which moves every value by a step. GPTQ's two formats differ by just that."""
    yield from _findings(context, "zero_points", "correct the format that the config names, or quantize again")


@rule("FFN526", "error", "values", "ffns")
def misordered_codes(context: Context) -> Outcomes:
    """Quantized codes are packed in another order within their bytes or words than the layout has."""
    yield from _findings(
        context, "code_order", "pack the codes again, in the order of the layout that the config names"
    )
    if any(ffn.up.weight.layout for ffn in context.ffns):
        yield from _doubts(context, "channels")


@rule("FFN527", "error", "values", "ffns")
def wrong_scales(context: Context) -> Outcomes:
    """Weight scales are inverted, zero for a channel that is in use, or negative in a format that has no negative
    scales. Or a static input scale is far beyond what the norm before the FFN can give."""
    yield from _findings(context, "scales", "quantize or export the model again")
