"""Each form of a model once: its formula, then a table of the FFNs that have it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.parallel import USUAL_SIZES, scale_spans, splits_evenly
from ffn_inspect.groups import by_key
from ffn_inspect.params.ffn_sizes import entry_size
from ffn_inspect.views.document import (
    Block,
    Curves,
    Labelled,
    Paragraph,
    Picture,
    Pictures,
    Section,
    Span,
    Table,
    Tone,
    quiet,
    strong,
)
from ffn_inspect.views.facts import experts_text, role_word, short_stack_names, size_range
from ffn_inspect.views.show.claims import claims, subject
from ffn_inspect.views.show.pictures import diagrams
from ffn_inspect.wording import ranges, short_count

_BASIS_TONES: dict[str, Tone] = {"catalog": "good", "code": "good", "inferred": "doubt", "unknown": "bad"}
_FUSED = {
    "gate_first": "gate and up in one matrix, gate first",
    "up_first": "gate and up in one matrix, up first",
    "interleaved": "gate and up in one matrix, interleaved: gate on the even outputs",
}
_MOST_ROWS = 3  # of one role in one stack; more are folded into a range and a list by layer
_MOST_STAGES = 4  # stacks whose names differ only in a number; more share a row
_MOST_CURVES = 4


def basis_span(basis: str) -> Span:
    return Span(basis, _BASIS_TONES[basis])


def family_sections(ffns: Sequence[Ffn]) -> Iterator[Section]:
    places = _place_names(ffns)
    for number, family in enumerate(by_key(ffns, _family).values()):
        first, form = family[0], family[0].form
        varying = [name for name in form.constants if len({ffn.form.constants[name] for ffn in family}) > 1]
        example = quiet(f"  with {_constants(first, varying)}") if varying else ""
        blocks: list[Block] = [Paragraph((strong(form.formula), example))]
        table, details = _table(family, places, varying)
        details += _details(family)
        if number == 0:
            details += _splits(ffns)
            if form.gated is not None:
                gate = "g = gate(x), " if form.gated else ""
                blocks.append(Paragraph(quiet(f"{gate}u = up(x), output = down(h)")))
        blocks += [table, Labelled(details), Pictures(partial(_pictures, family))]
        asides = [] if form.name == "unknown" else [basis_span(first.basis)]
        yield Section(strong(form.title, "accent"), blocks, asides)


def _pictures(family: list[Ffn]) -> list[Picture]:
    forms = list(dict.fromkeys(ffn.form for ffn in family))
    return [*diagrams(family), Curves(forms[:_MOST_CURVES])]


def _family(ffn: Ffn) -> Hashable:
    """Entries that differ at most in sizes and in the values of their constants share a formula and a table."""
    return ffn.form.title, ffn.form.gated, ffn.form.clamp, tuple(ffn.form.constants), ffn.basis


def _table(
    family: list[Ffn], places: dict[tuple[str, str], str], varying: list[str]
) -> tuple[Table, list[tuple[str, str]]]:
    """The table, and the lists by layer that its folded rows need."""
    rows: list[list[str]] = []
    lists: list[tuple[str, str]] = []
    for stages in by_key(family, lambda ffn: (pattern_of(ffn.stack), ffn.module, ffn.role, ffn.mtp)).values():
        by_stack = by_key(stages, _place).values()
        if len(by_stack) > _MOST_STAGES:
            rows.append(_row(stages, _any_stage(places[_place(stages[0])]), varying))
            continue
        for members in by_stack:
            alike = list(by_key(members, _form_and_sizes).values())
            if len(alike) > _MOST_ROWS:
                lists += _by_layer(members, varying, subject(members, family) if len(members) < len(family) else "")
                alike = [members]
            rows += [_row(group, places[_place(members[0])], varying) for group in alike]
    titles = ("role", "in", "layers", "hidden", "width", "experts", "constants", "parameters")
    return Table(rows, titles, right=(3, 4, 5, 7)), lists


def _any_stage(place: str) -> str:
    return " ".join(map(pattern_of, place.split(" ")))


def _form_and_sizes(ffn: Ffn) -> Hashable:
    return ffn.form, ffn.hidden_size, ffn.intermediate_size, experts_text([ffn])


def _place(ffn: Ffn) -> tuple[str, str]:
    return ffn.stack, ffn.module


def _place_names(ffns: Sequence[Ffn]) -> dict[tuple[str, str], str]:
    """Tower, stack and module, each only where it tells FFNs apart."""
    names: dict[tuple[str, str], str] = {}
    has_towers = len({ffn.tower for ffn in ffns}) > 1
    for tower in by_key(ffns, lambda ffn: (ffn.tower, ffn.mtp)).values():
        stacks = short_stack_names(tower)
        for alike in by_key(tower, lambda ffn: (ffn.stack, ffn.role)).values():
            has_modules = len({ffn.module for ffn in alike}) > 1
            for ffn in alike:
                words = (ffn.tower, has_towers), (stacks[ffn.stack], len(stacks) > 1), (ffn.module, has_modules)
                names.setdefault(_place(ffn), " ".join(word for word, is_needed in words if is_needed))
    return names


def _constants(ffn: Ffn, names: list[str]) -> str:
    return ", ".join(f"{name} {ffn.form.constants[name]:g}" for name in names)


def _row(members: list[Ffn], whereabouts: str, varying: list[str]) -> list[str]:
    first, sizes = members[0], [entry_size(ffn) for ffn in members]
    constants = {_constants(ffn, varying) for ffn in members}
    return [
        role_word(first),
        whereabouts,
        ranges((layer for ffn in members for layer in ffn.layers), most=3) or "?",
        size_range(ffn.hidden_size for ffn in members),
        size_range(ffn.intermediate_size for ffn in members),
        experts_text(members),
        constants.pop() if len(constants) == 1 else "by layer",
        "?" if None in sizes else short_count(sum(filter(None, sizes))),
    ]


def _by_layer(place: list[Ffn], varying: list[str], who: str) -> Iterator[tuple[str, str]]:
    readers: dict[str, Callable[[Ffn], str]] = {
        "hidden": lambda ffn: size_range([ffn.hidden_size]),
        "width": lambda ffn: size_range([ffn.intermediate_size]),
        "experts": lambda ffn: experts_text([ffn]),
        "constants": lambda ffn: _constants(ffn, varying),
    }
    for label, value_of in readers.items():
        groups = by_key(place, value_of)
        if len(groups) > 1:
            values = (f"{ranges(n for ffn in ffns for n in ffn.layers)}: {value}" for value, ffns in groups.items())
            yield f"{who} {label}".strip(), "; ".join(values)


def _details(family: list[Ffn]) -> Iterator[tuple[str, str]]:
    readers: dict[str, Callable[[Ffn], Iterable[str]]] = {
        "fused": lambda ffn: [_FUSED[ffn.fused]] if ffn.fused else [],
        "biases": lambda ffn: [", ".join(ffn.biases)] if ffn.biases else [],
        "extras": lambda ffn: ffn.extras,
    }
    for label, lines in readers.items():
        for who, what in claims(family, lines):
            yield label, f"{what} ({who})" if who else what


def _splits(ffns: Sequence[Ffn]) -> Iterator[tuple[str, str]]:
    """An engine splits every layer of a tower or none, and seldom any tower but the main one."""
    tower = [ffn for ffn in ffns if ffn.tower == ffns[0].tower]
    if not all(ffn.intermediate_size for ffn in tower):
        return
    sizes = ", ".join(str(size) for size in USUAL_SIZES if all(splits_evenly(ffn, size) for ffn in tower))
    remarks: list[str] = [tower[0].tower] if len(tower) < len(ffns) else []
    spans = sorted({span for ffn in tower for span in scale_spans(ffn)})
    if spans:
        remarks.append(f"scale blocks of {' and '.join(map(str, spans))}")
    aside = f" ({', '.join(remarks)})" if remarks else ""
    yield "splits", f"at tensor-parallel size {sizes}{aside}"
