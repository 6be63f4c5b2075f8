"""The document of `diff`."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import SAME, TOO_MUCH, Change
from ffn_inspect.groups import by_key
from ffn_inspect.views.diff.on_text import text_sections
from ffn_inspect.views.diff.pictures import diff_pictures
from ffn_inspect.views.diff.places import Namer, layers, moves_text
from ffn_inspect.views.diff.summary import percent, summary, worst_of
from ffn_inspect.views.document import (
    Bar,
    Block,
    Cell,
    Document,
    Paragraph,
    Pictures,
    Section,
    Span,
    Sparkline,
    Table,
    Tone,
    quiet,
    strong,
)
from ffn_inspect.views.facts import model_facts, notes_sections
from ffn_inspect.wording import counted, ranges

_VERDICTS = {
    "same": strong("Same FFNs", "good"),
    "same_structure": strong("Same FFN structure", "good"),
    "different": strong("Different FFNs", "bad"),
    "unconfirmed": strong("Unconfirmed", "doubt"),
}
_TOLD_BY_DETAIL = ("swapped", "transposed", "missharded", "misread", "upcycled", "missing", "permuted")
_ROUTER = {True: "the router followed. ", False: "the router did not follow. ", None: ""}
_MOST_ROWS, _MOST_GAPS, _MOST_RANKED, _MOST_MOVES = 24, 6, 5, 64


def diff_document(diff: Diff) -> Document:
    namer = Namer(diff)
    body = [Section("", [_model("A", diff.a), _model("B", diff.b)])]
    if not diff.headers_only:
        body.append(Section("Layers", [Pictures(lambda: diff_pictures(diff, namer))]))
    ranking = text_sections(diff.text, namer) if diff.text else _output_errors(diff, namer)
    body += [*_structure(diff, namer), *_weights(diff, namer), *ranking, *_gaps(diff, namer)]
    body += notes_sections(diff.notes)
    verdict = Section(_VERDICTS[diff.status], [Paragraph(fact) for fact in summary(diff)])
    subject = f"{diff.a.checkpoint.name} → {diff.b.checkpoint.name}"
    return Document(command="diff", subject=subject, body=body, conclusion=[verdict])


def _model(side: str, inspection: Inspection) -> Paragraph:
    facts = quiet(" · ".join(model_facts(inspection)))
    return Paragraph((f"{side}  ", strong(inspection.checkpoint.name), "  ", facts), depth=0)


def _short_table(rows: Sequence[Sequence[Cell]], titles: Sequence[str], right: Sequence[int] = ()) -> list[Block]:
    blocks: list[Block] = [Table(rows[:_MOST_ROWS], titles, right)]
    if len(rows) > _MOST_ROWS:
        blocks.append(Paragraph(quiet(f"and {counted(len(rows) - _MOST_ROWS, 'more row')}; --json has all")))
    return blocks


def _structure(diff: Diff, namer: Namer) -> Iterator[Section]:
    findings_first = sorted(diff.structure, key=lambda difference: not difference.finding)
    rows = []
    for (what, a, b), alike in by_key(findings_first, lambda found: (found.what, found.a, found.b)).items():
        where = namer.places(difference.place for difference in alike)
        rows.append((Span(what, "bad" if alike[0].finding else "quiet"), a, b, quiet(where)))
    if rows:
        yield Section("Structure", _short_table(rows, ("", "A", "B", "layers")))


def _weights(diff: Diff, namer: Namer) -> Iterator[Section]:
    groups = _change_groups(diff, namer)
    if not groups:
        return
    rows = [_change_row(changes, namer) for changes in groups]
    blocks = _short_table(rows, ("", "layers", "parts", "experts", "", "error", "allowed"), right=(5, 6))
    shown = groups[:_MOST_ROWS]
    remarks = []
    for changes in _one_for_each_cause(shown):
        label = Span(f"{changes[0].relation}:", _tone(changes[0]))
        where = _distinguishing_place(changes, groups, namer)
        remarks += [(label, line + where) for line in _remarks(changes)]
    remarks += _steps([change for changes in shown for change in changes if _is_undone(change)])
    yield Section("Weights", [*blocks, Table(list(dict.fromkeys(remarks)))])


def _one_for_each_cause(groups: list[list[Change]]) -> Iterator[list[Change]]:
    """Rows whose remarks would be examples of one cause, with other numbers, share one example."""

    def cause(numbered: tuple[int, list[Change]]) -> Hashable:
        at, changes = numbered
        if changes[0].relation != "changed" or len({change.detail for change in changes}) == 1:
            return at
        return re.sub(r"[-+\d.,]*\d", "", worst_of(changes).detail or "")

    for alike in by_key(enumerate(groups), cause).values():
        changes = [change for _, group in alike for change in group]
        if not _is_undone(changes[0]):
            yield changes


def _steps(undone: list[Change]) -> Iterator[tuple[Span, str]]:
    """Each harmless step once, with the parts that took it."""
    parts: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for change in undone:
        if change.detail and not _is_rescaled_norm(change):
            for step in change.detail.split(", and ") if change.relation == "rescaled" else [change.detail]:
                parts[change.relation, step][change.part] = None
    for (relation, step), names in parts.items():
        yield Span(f"{relation}:", "good"), step if "all" in names else f"{step} ({', '.join(names)})"


def _change_groups(diff: Diff, namer: Namer) -> list[list[Change]]:
    """Parts that fared alike share a row, and then layers that fared alike. Findings come first."""

    def within_layer(change: Change) -> Hashable:
        return change.place, _outcome(change), None if change.relation in SAME else change.experts

    def across_layers(changes: list[Change]) -> Hashable:
        return namer.kind(changes[0].place), tuple(change.part for change in changes), _outcome(changes[0])

    in_structure = {(difference.place, difference.what) for difference in diff.structure if difference.finding}
    changes = [change for change in diff.changes if (change.place, change.part) not in in_structure]
    rows = by_key(by_key(changes, within_layer).values(), across_layers)
    groups = [[change for alike in row for change in alike] for row in rows.values()]
    return sorted(groups, key=lambda group: (group[0].is_same, group[0].relation == "identical"))


def _outcome(change: Change) -> Hashable:
    detail = change.detail if change.relation in _TOLD_BY_DETAIL else None
    moves = (change.experts, change.permutation, change.router_followed) if change.permutation else None
    return change.relation, change.is_same, detail, moves


def _tone(change: Change) -> Tone:
    if change.relation == "identical":
        return "quiet"
    return "good" if change.is_same else "bad"


def _change_row(changes: Sequence[Change], namer: Namer) -> list[Cell]:
    first = changes[0]
    # A harmless change of a norm is as large as it likes.
    errors = [change.error for change in changes if change.error and not _is_rescaled_norm(change)]
    allowed = [change.allowed for change in changes if change.allowed is not None and not change.is_same]
    experts = {change.experts for change in changes if change.experts}  # a layer's norm has none
    return [
        namer.kind(first.place),
        layers(change.place for change in changes),
        ", ".join(dict.fromkeys(change.part for change in changes)),
        "by layer" if len(experts) > 1 else ranges(max(experts, default=()), most=3),
        Span(first.relation, _tone(first), strong=not first.is_same),
        _span(errors),
        _span(allowed),
    ]


def _is_undone(change: Change) -> bool:
    """A harmless change of which it is enough to say what it was."""
    return change.harmless and not change.permutation


def _is_rescaled_norm(change: Change) -> bool:
    return change.harmless and change.part.startswith("input_norm")


def _span(errors: Sequence[float]) -> str:
    return "…".join(dict.fromkeys([percent(min(errors)), percent(max(errors))])) if errors else ""


def _remarks(changes: Sequence[Change]) -> Iterator[str]:
    """The detail of the worst of some changes, and the permutation that they share."""
    if changes[0].relation == "moved":
        yield moves_text(changes)
        return
    worst = worst_of(changes)
    if worst.detail and worst.detail != TOO_MUCH:  # which the columns say
        is_general = all(change.detail == worst.detail for change in changes)
        yield worst.detail if is_general else f"{worst.part} of layer {worst.place.layer}: {worst.detail}"
    if worst.permutation:
        moves = [f"{number}←{source}" for number, source in zip(worst.experts, worst.permutation, strict=True)]
        rest = f" and {len(moves) - _MOST_MOVES:,} more (see --json)" if len(moves) > _MOST_MOVES else ""
        yield f"{_ROUTER[worst.router_followed]}B←A: {' '.join(moves[:_MOST_MOVES])}{rest}"


def _distinguishing_place(changes: list[Change], groups: list[list[Change]], namer: Namer) -> str:
    """What follows a remark, where the relation alone would not tell which row is meant."""
    peers = [group for group in groups if group[0].relation == changes[0].relation]
    peers_differ = len({change.detail for group in peers for change in group}) > 1 or changes[0].permutation
    names_its_layer = len({change.detail for change in changes}) > 1
    if len(peers) == 1 or not peers_differ or names_its_layer:
        return ""
    parts = ", ".join(dict.fromkeys(change.part for change in changes if change.part != "all"))
    where = namer.places(change.place for change in changes)
    return f" ({parts} in {where})" if parts else f" ({where})"


def _output_errors(diff: Diff, namer: Namer) -> Iterator[Section]:
    ranked = [found for found in diff.output_errors if found.error]
    if not ranked:
        return
    peak = max((found.error for found in ranked if math.isfinite(found.error)), default=1)
    worst = []
    for found in ranked[:_MOST_RANKED]:
        bar = Bar(min(found.error / peak, 1), "doubt")
        worst.append((namer.kind(found.place), f"layer {found.place.layer}", percent(found.error), bar))
    courses = []
    in_order = sorted(diff.output_errors, key=lambda found: found.place.layer or 0)
    for kind, alike in by_key(in_order, lambda found: namer.kind(found.place)).items():
        if len(alike) > 1 and len(ranked) > _MOST_RANKED:
            label = f"{kind} layers {layers(found.place for found in alike)}".strip()
            courses.append((quiet(label), Sparkline([min(found.error, peak) for found in alike], "doubt")))
    blocks = [Table(worst, right=(2,)), Table(courses)]
    yield Section("Output error", blocks, asides=["on shared probes, the worst layers first"])


def _gaps(diff: Diff, namer: Namer) -> Iterator[Section]:
    by_reason = by_key(diff.gaps, lambda gap: gap.reason)
    blocks = []
    for reason, gaps in list(by_reason.items())[:_MOST_GAPS]:
        where = namer.places(gap.place for gap in gaps if gap.place)
        blocks.append(Paragraph((reason, quiet(f" (layers: {where})")) if where else reason))
    if len(by_reason) > _MOST_GAPS:
        blocks.append(Paragraph(quiet(f"and {len(by_reason) - _MOST_GAPS:,} more; --json has all")))
    if blocks:
        yield Section(strong("Not compared", "doubt"), blocks)
