"""One model's FFNs on one screen."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from rich.text import Text

from ffn_inspect.detect.blocks import Ffn, Inspection
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.parallel import USUAL_SIZES, scale_spans, splits_evenly
from ffn_inspect.params import Params
from ffn_inspect.params.sizes import entry_size
from ffn_inspect.views.page import Cell, Page
from ffn_inspect.views.show_claims import claims, subject
from ffn_inspect.views.show_facts import (
    experts_text,
    grouped,
    layer_kinds,
    layers_text,
    quantization_text,
    role_word,
    router_rules,
    span,
    totals_text,
    why_no_ffn,
)
from ffn_inspect.views.terminal import ACCENT, BAD, DOUBT, GOOD, QUIET, text
from ffn_inspect.wording import counted, ranges, short_count

BASIS_STYLES = {"catalog": GOOD, "inferred": DOUBT, "unknown": BAD}
_GLYPHS = {"dense": ("▄", ""), "MoE": ("█", ACCENT), "MTP": ("░", QUIET), "without an FFN": ("·", QUIET)}
_FUSED = {
    "gate_first": "gate and up in one matrix, gate first",
    "up_first": "gate and up in one matrix, up first",
    "interleaved": "gate and up in one matrix, interleaved: gate on the even outputs",
}
_MOST_ROWS = 3  # of one role in one stack; more are folded into a range and a list by layer
_MOST_LISTED = 4
_LONGEST_MAP = 512


def print_model(report: Params) -> None:
    inspection, page = report.inspection, Page()
    print_title(page, report)
    for family in grouped(inspection.ffns, _family):
        _family_section(page, family, inspection)
    for reason in why_no_ffn(inspection):
        page.heading(text(reason, DOUBT))
    _layer_maps(page, inspection)
    _router_section(page, inspection)
    for title, style, lines in (("Evidence", "bold", _evidence), ("Doubts", f"bold {DOUBT}", _doubts)):
        if rows := claims(inspection.ffns, lines):
            page.heading(text(title, style))
            is_common = all(who == "all" for who, _ in rows)
            before = ["all" if is_common else "", *(who for who, _ in rows)]
            page.columns([(text(who * (who != before[at]), QUIET), what) for at, (who, what) in enumerate(rows)])
    _unrecognised_section(page, inspection)
    print_notes(page, [*inspection.notes, *report.notes])
    page.print()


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


def _evidence(ffn: Ffn) -> tuple[str, ...]:
    return ffn.evidence


def _doubts(ffn: Ffn) -> tuple[str, ...]:
    return ffn.doubts


def _family(ffn: Ffn) -> Hashable:
    """Entries that differ at most in sizes and in the values of their constants share a formula and a table."""
    return ffn.tower, ffn.form.title, ffn.form.gated, ffn.form.clamp, tuple(ffn.form.constants), ffn.basis


def _family_section(page: Page, family: list[Ffn], inspection: Inspection) -> None:
    first = family[0]
    tower = f"{first.tower} tower" if len({ffn.tower for ffn in inspection.ffns}) > 1 else ""
    page.heading(text(first.form.title, f"bold {ACCENT}"), text(first.basis, BASIS_STYLES[first.basis]), tower)
    varying = [name for name in first.form.constants if len({ffn.form.constants[name] for ffn in family}) > 1]
    formula = text(first.form.formula, "bold")
    page.paragraph(formula + text(f"  with {_constants(first, varying)}", QUIET) if varying else formula)
    names_stacks = len({ffn.stack for ffn in inspection.ffns if ffn.tower == first.tower and not ffn.mtp}) > 1
    rows: list[list[Cell]] = []
    details: list[tuple[str, str]] = []
    for place in grouped(family, lambda ffn: (ffn.stack, ffn.module, ffn.role, ffn.mtp)):
        alike = grouped(place, lambda ffn: (ffn.form, ffn.hidden_size, ffn.intermediate_size, experts_text([ffn])))
        if len(alike) > _MOST_ROWS:
            details += _by_layer(place, varying, subject(place, family) if len(place) < len(family) else "")
            alike = [place]
        names_module = (
            len({ffn.module for ffn in family if (ffn.stack, ffn.role) == (place[0].stack, place[0].role)}) > 1
        )
        rows += [_row(members, varying, names_stacks, names_module) for members in alike]
    titles = ("role", "in", "layers", "hidden", "width", "experts", "constants", "parameters")
    page.columns(rows, titles, right=(3, 4, 5, 7))
    details += _details(family)
    page.columns([(text(label, QUIET), words) for label, words in details])


def _constants(ffn: Ffn, names: list[str]) -> str:
    return ", ".join(f"{name} {ffn.form.constants[name]:g}" for name in names)


def _row(members: list[Ffn], varying: list[str], names_stack: bool, names_module: bool) -> list[Cell]:
    first, sizes = members[0], [entry_size(ffn) for ffn in members]
    constants = {_constants(ffn, varying) for ffn in members}
    return [
        role_word(first),
        " ".join([first.stack] * names_stack + [first.module] * names_module),
        ranges((layer for ffn in members for layer in ffn.layers), most=3) or "?",
        span(ffn.hidden_size for ffn in members),
        span(ffn.intermediate_size for ffn in members),
        experts_text(members),
        constants.pop() if len(constants) == 1 else "by layer",
        "?" if None in sizes else short_count(sum(filter(None, sizes))),
    ]


def _by_layer(place: list[Ffn], varying: list[str], who: str) -> Iterator[tuple[str, str]]:
    readers: dict[str, Callable[[Ffn], str]] = {
        "hidden": lambda ffn: span([ffn.hidden_size]),
        "width": lambda ffn: span([ffn.intermediate_size]),
        "experts": lambda ffn: experts_text([ffn]),
        "constants": lambda ffn: _constants(ffn, varying),
    }
    for label, value_of in readers.items():
        if len(groups := grouped(place, value_of)) > 1:
            values = (f"{ranges(n for ffn in group for n in ffn.layers)}: {value_of(group[0])}" for group in groups)
            yield f"{who} {label}".strip(), "; ".join(values)


def _details(family: list[Ffn]) -> Iterator[tuple[str, str]]:
    readers: dict[str, Callable[[Ffn], Iterable[str]]] = {
        "fused": lambda ffn: [_FUSED[ffn.fused]] if ffn.fused else [],
        "biases": lambda ffn: [", ".join(ffn.biases)] if ffn.biases else [],
        "extras": lambda ffn: ffn.extras,
    }
    for label, lines in readers.items():
        for number, (who, what) in enumerate(claims(family, lines, everyone="")):
            yield "" if number else label, f"{what} ({who})" if who else what
    if all(ffn.intermediate_size for ffn in family):
        sizes = [size for size in USUAL_SIZES if all(splits_evenly(ffn, size) for ffn in family)]
        spans = sorted({span for ffn in family for span in scale_spans(ffn)})
        in_blocks = f", in scale blocks of {' and '.join(map(str, spans))}" if spans else ""
        yield "splits", f"evenly at tensor-parallel size {', '.join(map(str, sizes))}{in_blocks}"


def _layer_maps(page: Page, inspection: Inspection) -> None:
    """Where every layer of every stack is dense, the tables have said it all."""
    maps = [(stack, layer_kinds(inspection, stack)) for stack in inspection.stacks]
    maps = [(stack, kinds) for stack, kinds in maps if set(kinds.values()) - {"dense"}]
    if not maps:
        return
    used = {kind for _, kinds in maps for kind in kinds.values()}
    legend = [Text.assemble(_GLYPHS[kind], (f" {kind}", QUIET)) for kind in _GLYPHS if kind in used]
    page.heading("Layers", *legend)
    for stack, kinds in maps:
        page.paragraph(text(f"{stack.name}: ", QUIET) + text(layers_text(kinds)))
        if len(kinds) <= _LONGEST_MAP and len(set(kinds.values())) > 1:
            page.columns(list(_map_rows(kinds, tens=(page.width - 7) // 11)), right=(0,))


def _map_rows(kinds: dict[int, str], tens: int) -> Iterator[tuple[Text, Text]]:
    """One mark a layer, in tens, each row headed by the number of its first layer."""
    layers = list(kinds)
    row_count = -(-len(layers) // (10 * tens))
    length = 10 * -(-len(layers) // (10 * row_count))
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
    rows: list[tuple[Cell, Cell]] = []
    for group in alike:
        where = "; ".join(f"{m.stack if names_stacks else 'layers'} {ranges(layers, most=2)}" for m, layers in group)
        rows.append((text(where if len(alike) > 1 else "", QUIET), group[0][0].routing.text))
    page.columns(rows)
    if evidence := dict.fromkeys(line for mixture, _ in rules for line in mixture.evidence):
        page.paragraph(text("; ".join(evidence), QUIET))
    for doubt in dict.fromkeys(doubt for mixture, _ in rules for doubt in mixture.doubts):
        page.paragraph(text(doubt, DOUBT))


def _unrecognised_section(page: Page, inspection: Inspection) -> None:
    if not inspection.unrecognised:
        return
    page.heading(text("Unrecognised", f"bold {DOUBT}"), "named like part of an FFN, but fitting none")
    groups = grouped(inspection.unrecognised, lambda weight: pattern_of(weight.name))
    for first, *others in groups[:_MOST_LISTED]:
        page.paragraph(f"{first.name} {list(first.shape)}" + (f" and {len(others)} like it" if others else ""))
    if rest := sum(map(len, groups[_MOST_LISTED:])):
        page.paragraph(f"and {counted(rest, 'other')}")
