"""The document of `params` for a model card: what a reader wants to know first, in one table."""

from collections.abc import Sequence

from ffn_inspect.detect.inspection import Ffn, Inspection
from ffn_inspect.groups import by_key
from ffn_inspect.params import Params
from ffn_inspect.views.document import Document, Section, SideBySide
from ffn_inspect.views.facts import (
    PART_WORDS,
    column_names,
    experts_text,
    layer_kinds,
    layers_text,
    named_notes,
    notes_sections,
    size_range,
)
from ffn_inspect.views.params.comparison import BUDGET_LABELS, LABELS, counts_column
from ffn_inspect.views.params.tables import layer_sections

_WIDTHS = {
    "dense": "intermediate size",
    "routed_experts": "intermediate size of an expert",
    "shared_experts": "intermediate size of the shared experts",
}
_SIZES = ("layers", "hidden size", "FFN", *_WIDTHS.values(), "experts per token")
_RENAMED = {
    "total": "parameters",
    "active": "active per token",
    "MTP": "more for multi-token prediction",
    "FFN FLOPs": "FFN FLOPs per token",
    "bytes": "size",
    "all FFNs": "in all FFNs",
    **{words: f"in {words}" for words in PART_WORDS.values()},
    "dense FFN": "in dense FFNs",
    "other": "in other parts",
}
_LEFT_OUT = (*BUDGET_LABELS, "stored")


def card_document(reports: Sequence[Params], by_layer: bool) -> Document:
    names = column_names(reports)
    first, *counts = (_RENAMED.get(label, label) for label in LABELS if label not in _LEFT_OUT)
    table = SideBySide(names, [_column(report) for report in reports], [first, *_SIZES, *counts], is_numeric=True)
    body = [Section("", [table])]
    if by_layer:
        for name, report in zip(names, reports, strict=True):
            body += layer_sections(report, aside=name if len(reports) > 1 else "")
    body += notes_sections(named_notes(reports))
    return Document(command="params", subject=", ".join(names), body=body)


def _column(report: Params) -> dict[str, str]:
    column = {_RENAMED.get(label, label): cell for label, cell in counts_column(report).items()}
    if report.active == report.total:
        del column[_RENAMED["active"]]
    if report.ffn and report.parts.get("dense") == report.ffn:
        del column[_RENAMED["dense FFN"]]
    ffns = [ffn for ffn in report.inspection.ffns if not ffn.mtp]
    towers = by_key(ffns, lambda ffn: ffn.tower)
    sizes = {tower: _sizes(report, own) for tower, own in towers.items()}
    for label in _SIZES:
        cells = {tower: own[label] for tower, own in sizes.items() if label in own}
        column[label] = "; ".join(f"{tower}: {cell}" if len(towers) > 1 else cell for tower, cell in cells.items())
    return column


def _sizes(report: Params, ffns: Sequence[Ffn]) -> dict[str, str]:
    """Of the FFNs of one tower."""
    inspection = report.inspection
    stacks = [stack for stack in inspection.stacks if any(ffn.stack == stack.name for ffn in ffns)]
    sizes = {
        "layers": " + ".join(layers_text(layer_kinds(inspection, stack)) for stack in stacks),
        "hidden size": size_range(_hidden_sizes(inspection, ffns)),
        "FFN": ", ".join(dict.fromkeys(map(_form_name, ffns))),
    }
    for role, alike in by_key(ffns, lambda ffn: ffn.role).items():
        sizes[_WIDTHS[role]] = size_range(ffn.intermediate_size for ffn in alike)
        if role == "routed_experts":
            sizes["experts per token"] = experts_text(alike)
    return sizes


def _hidden_sizes(inspection: Inspection, ffns: Sequence[Ffn]) -> list[int | None]:
    """Those of the residual stream. Behind a latent projection, routed experts read a narrower space."""
    if outer := [ffn for ffn in ffns if ffn.role != "routed_experts"]:
        return [ffn.hidden_size for ffn in outer]
    stacks = {ffn.stack for ffn in ffns}
    latent = [mixture.weights.get("latent_down") for mixture in inspection.mixtures if mixture.stack in stacks]
    return [weight.shape[-1] for weight in latent if weight] or [ffn.hidden_size for ffn in ffns]


def _form_name(ffn: Ffn) -> str:
    return f"{ffn.form.title} (inferred)" if ffn.basis == "inferred" else ffn.form.title
