"""One model's FFNs on one screen."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from ffn_inspect.detect.blocks import Inspection
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.params import Params
from ffn_inspect.views.page import Cell, Page
from ffn_inspect.views.show_claims import claims
from ffn_inspect.views.show_facts import (
    grouped,
    layer_kinds,
    layer_names,
    layers_text,
    quantization_text,
    router_rules,
    totals_text,
    why_no_ffn,
)
from ffn_inspect.views.show_families import BASIS_STYLES, print_families
from ffn_inspect.views.terminal import ACCENT, DOUBT, QUIET, text
from ffn_inspect.wording import counted, ranges

_GLYPHS = {"dense": ("▄", ""), "MoE": ("█", ACCENT), "MTP": ("░", QUIET), "without an FFN": ("·", QUIET)}
_MOST_LISTED = 4
_LONGEST_MAP = 512


def print_model(report: Params) -> None:
    page = Page()
    write_model(page, report)
    page.print()


def write_model(page: Page, report: Params) -> None:
    inspection = report.inspection
    print_title(page, report)
    print_families(page, inspection.ffns)
    for reason in why_no_ffn(inspection):
        page.heading(text(reason, DOUBT))
    _layer_maps(page, inspection)
    _router_section(page, inspection)
    _claims_section(page, text("Evidence", "bold"), claims(inspection.ffns, lambda ffn: ffn.evidence))
    _claims_section(page, text("Doubts", f"bold {DOUBT}"), claims(inspection.ffns, lambda ffn: ffn.doubts))
    _unrecognised_section(page, inspection)
    print_notes(page, [*inspection.notes, *report.notes])


def print_title(page: Page, report: Params) -> None:
    inspection, checkpoint = report.inspection, report.inspection.checkpoint
    facts = (inspection.model_type, quantization_text(inspection), checkpoint.revision and checkpoint.revision[:7])
    page.heading(checkpoint.name, " · ".join(filter(None, facts)))
    if summary := totals_text(report):
        page.paragraph(summary, indent=0)


def print_notes(page: Page, notes: Sequence[str]) -> None:
    if notes:
        page.heading("Notes")
        page.columns([(text("-", QUIET), note) for note in notes])


def _claims_section(page: Page, title: Text, rows: list[tuple[str, str]]) -> None:
    if rows:
        page.heading(title)
        has_subjects = any(who for who, _ in rows)
        page.labelled([(who or "all" * has_subjects, what) for who, what in rows])


def _layer_maps(page: Page, inspection: Inspection) -> None:
    """Where every layer of every stack is dense, the tables have said it all."""
    maps = [(stack, layer_kinds(inspection, stack)) for stack in inspection.stacks]
    maps = [(stack, kinds) for stack, kinds in maps if set(kinds.values()) - {"dense"}]
    if not maps:
        return
    used = {kind for _, kinds in maps for kind in kinds.values()}
    legend = [Text.assemble(_GLYPHS[kind], (f" {kind}", QUIET)) for kind in _GLYPHS if kind in used]
    page.heading("Layers", *legend, key="layers")
    for stack, kinds in maps:
        page.paragraph(text(f"{stack.name}: ", QUIET) + text(layers_text(kinds)))
        if len(kinds) <= _LONGEST_MAP and len(set(kinds.values())) > 1:
            page.columns(list(_map_rows(kinds, tens=(page.width - 7) // 11)), right=(0,))


def _map_rows(kinds: dict[int, str], tens: int) -> Iterator[tuple[Text, Text]]:
    """One mark a layer, in tens, each row headed by the number of its first layer."""
    layers = list(kinds)
    row_count = ceil_div(len(layers), 10 * tens)
    length = 10 * ceil_div(len(layers), 10 * row_count)
    for start in range(0, len(layers), length):
        row = layers[start : start + length]
        groups = [Text.assemble(*(_GLYPHS[kinds[n]] for n in row[at : at + 10])) for at in range(0, len(row), 10)]
        yield text(str(row[0]), QUIET), Text(" ").join(groups)


def _router_section(page: Page, inspection: Inspection) -> None:
    if not (rules := router_rules(inspection)):
        return
    bases = dict.fromkeys(mixture.basis for mixture, _ in rules)
    page.heading("Router", *(text(basis, BASIS_STYLES[basis]) for basis in bases))
    alike = grouped(rules, lambda rule: rule[0].routing)
    names_stacks = len({mixture.stack for mixture, _ in rules}) > 1
    rows: list[tuple[str, Cell]] = []
    for group in alike:
        where = "; ".join(m.stack + " " + ranges(ns, most=2) if names_stacks else layer_names(ns) for m, ns in group)
        rows.append(("rule", group[0][0].routing.text + f" ({where})" * (len(alike) > 1)))
    if evidence := dict.fromkeys(line for mixture, _ in rules for line in mixture.evidence):
        rows.append(("from", text("; ".join(evidence), QUIET)))
    rows += [("doubts", doubt) for doubt in dict.fromkeys(doubt for mixture, _ in rules for doubt in mixture.doubts)]
    page.labelled(rows)


def _unrecognised_section(page: Page, inspection: Inspection) -> None:
    if not inspection.unrecognised:
        return
    page.heading(text("Unrecognised", f"bold {DOUBT}"), "named like part of an FFN, but fitting none")
    groups = grouped(inspection.unrecognised, lambda weight: pattern_of(weight.name))
    for first, *others in groups[:_MOST_LISTED]:
        page.paragraph(f"{first.name} {list(first.shape)}" + (f" and {len(others)} like it" if others else ""))
    if rest := sum(map(len, groups[_MOST_LISTED:])):
        page.paragraph(f"and {counted(rest, 'other')}")
