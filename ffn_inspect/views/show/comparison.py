"""Several models side by side."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ffn_inspect.detect.inspection import Ffn, Inspection
from ffn_inspect.groups import by_key
from ffn_inspect.params import Params
from ffn_inspect.views.document import (
    Cell,
    Curves,
    Document,
    Lines,
    Picture,
    Pictures,
    Section,
    SideBySide,
    Span,
    strong,
)
from ffn_inspect.views.facts import (
    ROLE_WORDS,
    breakdown,
    column_names,
    experts_text,
    layer_kinds,
    layers_text,
    named_notes,
    notes_sections,
    quantization_text,
    router_rules,
    size_range,
    totals_text,
)
from ffn_inspect.views.show.families import basis_span
from ffn_inspect.views.show.pictures import diagrams, layer_map
from ffn_inspect.wording import short_count

_MOST_LINES = 3
_LABELS = (
    *("type", "form", "formula", "basis", "layers", "hidden"),
    *(f"{role} width" for role in ROLE_WORDS.values()),
    *("experts", "router", "fused", "biases", "extras", "vision", "audio", "other", "text"),
    *("quantized", "parameters", "in FFNs", "active", "MTP"),
)


def comparison_document(reports: Sequence[Params]) -> Document:
    names = column_names(reports)
    table = SideBySide(names, [_column(report) for report in reports], _LABELS)
    forms = [report.inspection.ffns[0].form for report in reports if report.inspection.ffns]
    body = [Section("", [table, Pictures(lambda: [Curves(forms)])]), *notes_sections(named_notes(reports))]
    for name, report in zip(names, reports, strict=True):
        body.append(Section(name, [Pictures(partial(_pictures, report))], asides=[totals_text(report)]))
    return Document(command="show", subject=", ".join(names), body=body)


def _pictures(report: Params) -> Iterator[Picture]:
    yield breakdown(report)
    yield from diagrams(report.inspection.ffns)
    for stack in report.inspection.stacks:
        yield layer_map(report.inspection, stack)


def _column(report: Params) -> dict[str, Cell]:
    inspection = report.inspection
    column: dict[str, Cell] = {
        "type": inspection.type_title or "?",
        "quantized": quantization_text(inspection),
        "parameters": "?" if report.total is None else short_count(report.total),
    }
    counts = {"in FFNs": report.ffn, "MTP": report.mtp}
    if report.active != report.total:
        counts["active"] = report.active
    column |= {label: short_count(count) for label, count in counts.items() if count}
    towers = by_key((ffn for ffn in inspection.ffns if not ffn.mtp), lambda ffn: ffn.tower)
    if not towers:
        return column | {"form": "no FFN found"}
    main, *others = towers.values()
    for ffns in others:
        sizes = f"{size_range(ffn.hidden_size for ffn in ffns)} → {size_range(ffn.intermediate_size for ffn in ffns)}"
        column[ffns[0].tower] = Lines(_distinct([*(ffn.form.title for ffn in ffns), sizes]))
    return column | _main_tower(inspection, main)


def _main_tower(inspection: Inspection, ffns: list[Ffn]) -> dict[str, Cell]:
    stacks = [stack for stack in inspection.stacks if stack.tower == ffns[0].tower]
    bases: list[str | Span] = []
    for basis in sorted({ffn.basis for ffn in ffns}):
        bases += [", " if bases else "", basis_span(basis)]
    column: dict[str, Cell] = {
        "form": Lines([strong(title, "accent") for title in _distinct(ffn.form.title for ffn in ffns)]),
        "formula": Lines(_distinct(ffn.form.formula for ffn in ffns)),
        "basis": tuple(bases),
        "layers": " + ".join(layers_text(layer_kinds(inspection, stack)) for stack in stacks),
        "hidden": size_range(ffn.hidden_size for ffn in ffns),
        "router": Lines(_distinct(mixture.routing.text for mixture, _ in router_rules(inspection))),
        "fused": Lines(_distinct(ffn.fused for ffn in ffns if ffn.fused)),
        "biases": Lines(_distinct(", ".join(ffn.biases) for ffn in ffns if ffn.biases)),
        "extras": Lines(_distinct(extra for ffn in ffns for extra in ffn.extras)),
    }
    for role, alike in by_key(ffns, lambda ffn: ffn.role).items():
        column[f"{ROLE_WORDS[role]} width"] = size_range(ffn.intermediate_size for ffn in alike)
        if role == "routed_experts":
            column["experts"] = experts_text(alike)
    return column


def _distinct(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    if len(distinct) > _MOST_LINES:
        distinct[_MOST_LINES - 1 :] = [f"and {len(distinct) - _MOST_LINES + 1} more"]
    return distinct
