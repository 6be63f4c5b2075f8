"""Several models side by side."""

from collections.abc import Sequence

from rich.text import Text

from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.params import Params
from ffn_inspect.views.page import Cell, Page
from ffn_inspect.views.show import print_notes
from ffn_inspect.views.show_facts import (
    ROLE_WORDS,
    column_names,
    experts_text,
    grouped,
    layer_kinds,
    layers_text,
    named_notes,
    quantization_text,
    router_rules,
    span,
)
from ffn_inspect.views.show_families import BASIS_STYLES
from ffn_inspect.views.terminal import ACCENT, text
from ffn_inspect.wording import short_count

_MOST_FORMS = 3


def print_comparison(reports: Sequence[Params]) -> None:
    page = Page()
    write_comparison(page, reports)
    page.print()


def write_comparison(page: Page, reports: Sequence[Params]) -> None:
    page.side_by_side(column_names(reports), [_column(r) for r in reports], _ROWS)
    print_notes(page, named_notes(reports))


_ROWS = (
    *("type", "form", "formula", "basis", "layers", "hidden"),
    *(f"{role} width" for role in ROLE_WORDS.values()),
    *("experts", "router", "fused", "biases", "extras", "vision", "audio", "other", "text"),
    *("quantized", "parameters", "in FFNs", "active", "MTP"),
)


def _column(report: Params) -> dict[str, Cell]:
    inspection = report.inspection
    column: dict[str, Cell] = {"type": inspection.model_type or "?", "quantized": quantization_text(inspection)}
    counts = {"in FFNs": report.ffn, "MTP": report.mtp, "active": report.active != report.total and report.active}
    column |= {label: short_count(count) for label, count in counts.items() if count}
    column["parameters"] = "?" if report.total is None else short_count(report.total)
    towers = grouped((ffn for ffn in inspection.ffns if not ffn.mtp), lambda ffn: ffn.tower)
    if not towers:
        return column | {"form": "no FFN found"}
    main, *others = towers
    for ffns in others:
        sizes = f"{span(ffn.hidden_size for ffn in ffns)} → {span(ffn.intermediate_size for ffn in ffns)}"
        column[ffns[0].tower] = _lines([*(ffn.form.title for ffn in ffns), sizes])
    for ffns in grouped(main, lambda ffn: ffn.role):
        column[f"{ROLE_WORDS[ffns[0].role]} width"] = span(ffn.intermediate_size for ffn in ffns)
        if ffns[0].role == "routed_experts":
            column["experts"] = experts_text(ffns)
    stacks = [stack for stack in inspection.stacks if stack.tower == main[0].tower]
    return (
        column
        | _main_tower(main)
        | {
            "layers": " + ".join(layers_text(layer_kinds(inspection, stack)) for stack in stacks),
            "router": _lines([mixture.routing.text for mixture, _ in router_rules(inspection)]),
        }
    )


def _main_tower(ffns: list[Ffn]) -> dict[str, Cell]:
    return {
        "form": _lines([ffn.form.title for ffn in ffns], f"bold {ACCENT}"),
        "formula": _lines([ffn.form.formula for ffn in ffns]),
        "basis": Text(", ").join(text(basis, BASIS_STYLES[basis]) for basis in sorted({ffn.basis for ffn in ffns})),
        "hidden": span(ffn.hidden_size for ffn in ffns),
        "fused": _lines([ffn.fused for ffn in ffns if ffn.fused]),
        "biases": _lines([", ".join(ffn.biases) for ffn in ffns if ffn.biases]),
        "extras": _lines([extra for ffn in ffns for extra in ffn.extras]),
    }


def _lines(lines: Sequence[str], style: str = "") -> Text:
    distinct = list(dict.fromkeys(lines))
    if len(distinct) > _MOST_FORMS:
        distinct[_MOST_FORMS - 1 :] = [f"and {len(distinct) - _MOST_FORMS + 1} more"]
    return Text("\n").join(text(line, style) for line in distinct)
