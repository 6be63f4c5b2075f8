"""One model's FFNs on one screen."""

from collections.abc import Iterator

from ffn_inspect.detect.inspection import Ffn, Inspection, Stack
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.groups import by_key
from ffn_inspect.params import Params
from ffn_inspect.views.document import (
    Block,
    Document,
    Labelled,
    Paragraph,
    Pictures,
    Section,
    Span,
    Words,
    quiet,
    strong,
)
from ffn_inspect.views.facts import layer_kinds, layer_names, model_header, notes_sections, router_rules, why_no_ffn
from ffn_inspect.views.show.adapter import adapter_sections
from ffn_inspect.views.show.claims import claims
from ffn_inspect.views.show.families import basis_span, family_sections
from ffn_inspect.views.show.pictures import layer_map
from ffn_inspect.views.show.storage import storage_sections
from ffn_inspect.wording import counted, ranges

_MOST_LISTED = 4
_MOST_UNEXPLAINED = 8  # of one entry


def model_document(report: Params) -> Document:
    inspection = report.inspection
    body = [
        *family_sections(inspection.ffns),
        *(Section(Span(reason, "doubt")) for reason in why_no_ffn(inspection)),
    ]
    if inspection.stacks:
        body.append(Section("Layers", [_layers(inspection, stack) for stack in inspection.stacks]))
    body += [
        *_router(inspection),
        *storage_sections(inspection),
        *adapter_sections(report),
        *_claims(strong("Evidence"), claims(inspection.ffns, lambda ffn: ffn.evidence)),
        *_claims(strong("Doubts", "doubt"), claims(inspection.ffns, _other_doubts)),
        *_claims(
            strong("Unexplained", "doubt"), claims(inspection.ffns, _unexplained), "may change what the FFN computes"
        ),
        *_unrecognised(inspection),
        *notes_sections([*inspection.notes, *report.notes]),
    ]
    return Document(command="show", subject=inspection.checkpoint.name, header=model_header(report), body=body)


def _layers(inspection: Inspection, stack: Stack) -> Block:
    """Where every layer is dense, the tables have said it all, and the map is only a picture."""
    if set(layer_kinds(inspection, stack).values()) <= {"dense"}:
        return Pictures(lambda: [layer_map(inspection, stack)])
    return layer_map(inspection, stack)


def _router(inspection: Inspection) -> Iterator[Section]:
    rules = router_rules(inspection)
    if not rules:
        return
    mixtures = [mixture for mixture, _ in rules]
    has_stacks = len({mixture.stack for mixture in mixtures}) > 1

    def place(mixture: Mixture, layers: list[int]) -> str:
        return f"{mixture.stack} {ranges(layers, most=2)}" if has_stacks else layer_names(layers)

    rows: list[tuple[str, Words]] = []
    by_routing = by_key(rules, lambda rule: rule[0].routing)
    for routing, alike in by_routing.items():
        where = "; ".join(place(mixture, layers) for mixture, layers in alike)
        rows.append(("rule", f"{routing.text} ({where})" if len(by_routing) > 1 else routing.text))
    evidence = dict.fromkeys(item.text for mixture in mixtures for item in mixture.evidence)
    if evidence:
        rows.append(("from", quiet("; ".join(evidence))))
    doubts = dict.fromkeys(doubt for mixture in mixtures for doubt in mixture.doubts)
    rows += [("doubts", doubt) for doubt in doubts]
    bases = dict.fromkeys(mixture.basis for mixture in mixtures)
    yield Section("Router", [Labelled(rows)], asides=[basis_span(basis) for basis in bases])


def _claims(title: Span, rows: list[tuple[str, str]], *asides: str) -> Iterator[Section]:
    if any(who for who, _ in rows):
        rows = [(who or "all", what) for who, what in rows]
    if rows:
        yield Section(title, [Labelled(rows)], asides)


def _other_doubts(ffn: Ffn) -> list[str]:
    unexplained = {item.text for item in ffn.unexplained}
    return [doubt for doubt in ffn.doubts if doubt not in unexplained]


def _unexplained(ffn: Ffn) -> Iterator[str]:
    for item in ffn.unexplained[:_MOST_UNEXPLAINED]:
        if item.kind == "packing":
            yield item.text
        elif item.weight and len(item.weight.shape) > 1:
            yield f"{item.name} {list(item.weight.shape)}"
        else:
            yield item.name
    unlisted = len(ffn.unexplained) - _MOST_UNEXPLAINED
    if unlisted > 0:
        yield f"and {counted(unlisted, 'other')}"


def _unrecognised(inspection: Inspection) -> Iterator[Section]:
    groups = list(by_key(inspection.ownerless, lambda weight: pattern_of(weight.name)).values())
    if not groups:
        return
    blocks = []
    for first, *others in groups[:_MOST_LISTED]:
        more = f" and {len(others)} like it" if others else ""
        blocks.append(Paragraph(f"{first.name} {list(first.shape)}{more}"))
    unlisted = sum(map(len, groups[_MOST_LISTED:]))
    if unlisted:
        blocks.append(Paragraph(f"and {counted(unlisted, 'other')}"))
    yield Section(strong("Unrecognised", "doubt"), blocks, asides=["named like part of an FFN, but fitting none"])
