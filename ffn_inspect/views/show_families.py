"""Each form of a model once: its formula, then a table of the FFNs that have it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.parallel import USUAL_SIZES, scale_spans, splits_evenly
from ffn_inspect.params.sizes import entry_size
from ffn_inspect.views.page import Page
from ffn_inspect.views.show_claims import claims, subject
from ffn_inspect.views.show_facts import experts_text, grouped, role_word, short_stack_names, span
from ffn_inspect.views.terminal import ACCENT, BAD, DOUBT, GOOD, QUIET, text
from ffn_inspect.wording import ranges, short_count

BASIS_STYLES = {"catalog": GOOD, "inferred": DOUBT, "unknown": BAD}
_FUSED = {
    "gate_first": "gate and up in one matrix, gate first",
    "up_first": "gate and up in one matrix, up first",
    "interleaved": "gate and up in one matrix, interleaved: gate on the even outputs",
}
_MOST_ROWS = 3  # of one role in one stack; more are folded into a range and a list by layer
_MOST_STAGES = 4  # stacks whose names differ only in a number; more share a row

Place = tuple[str, str]


def print_families(page: Page, ffns: Sequence[Ffn]) -> None:
    places = _place_names(ffns)
    for number, family in enumerate(grouped(ffns, family_of)):
        first = family[0]
        basis = text(first.basis, BASIS_STYLES[first.basis]) if first.form.name != "unknown" else ""
        page.heading(text(first.form.title, f"bold {ACCENT}"), basis, key=family_of(first))
        varying = [name for name in first.form.constants if len({ffn.form.constants[name] for ffn in family}) > 1]
        example = text(f"  with {_constants(first, varying)}", QUIET) if varying else ""
        page.paragraph(text(first.form.formula, "bold") + example)
        if number == 0 and first.form.gated is not None:
            page.paragraph(text("g = gate(x), " * first.form.gated + "u = up(x), output = down(h)", QUIET))
        details = _table(page, family, places, varying)
        page.labelled([*details, *_details(family), *(_splits(ffns) if number == 0 else ())])


def family_of(ffn: Ffn) -> Hashable:
    """Entries that differ at most in sizes and in the values of their constants share a formula and a table."""
    return ffn.form.title, ffn.form.gated, ffn.form.clamp, tuple(ffn.form.constants), ffn.basis


def _table(page: Page, family: list[Ffn], places: dict[Place, str], varying: list[str]) -> list[tuple[str, str]]:
    """Draw the rows, and return the lists by layer that folded rows need."""
    rows: list[list[str]] = []
    lists: list[tuple[str, str]] = []
    for stages in grouped(family, lambda ffn: (pattern_of(ffn.stack), ffn.module, ffn.role, ffn.mtp)):
        by_stack = grouped(stages, _place)
        if len(by_stack) > _MOST_STAGES:
            rows.append(_row(stages, pattern_of(places[_place(stages[0])]), varying))
            continue
        for members in by_stack:
            alike = grouped(members, lambda f: (f.form, f.hidden_size, f.intermediate_size, experts_text([f])))
            if len(alike) > _MOST_ROWS:
                lists += _by_layer(members, varying, subject(members, family) if len(members) < len(family) else "")
                alike = [members]
            rows += [_row(group, places[_place(members[0])], varying) for group in alike]
    titles = ("role", "in", "layers", "hidden", "width", "experts", "constants", "parameters")
    page.columns(rows, titles, right=(3, 4, 5, 7))
    return lists


def _place(ffn: Ffn) -> Place:
    return ffn.stack, ffn.module


def _place_names(ffns: Sequence[Ffn]) -> dict[Place, str]:
    """Tower, stack and module, each only where it tells FFNs apart."""
    names: dict[Place, str] = {}
    has_towers = len({ffn.tower for ffn in ffns}) > 1
    for tower in grouped(ffns, lambda ffn: (ffn.tower, ffn.mtp)):
        stacks = short_stack_names(tower)
        for alike in grouped(tower, lambda ffn: (ffn.stack, ffn.role)):
            has_modules = len({ffn.module for ffn in alike}) > 1
            for ffn in alike:
                words = [ffn.tower] * has_towers + [stacks[ffn.stack]] * (len(stacks) > 1) + [ffn.module] * has_modules
                names.setdefault(_place(ffn), " ".join(words))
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
        yield from ((label, f"{what} ({who})" if who else what) for who, what in claims(family, lines))


def _splits(ffns: Sequence[Ffn]) -> Iterator[tuple[str, str]]:
    """An engine splits every layer of a tower or none, and seldom any tower but the main one."""
    tower = [ffn for ffn in ffns if ffn.tower == ffns[0].tower]
    if all(ffn.intermediate_size for ffn in tower):
        sizes = ", ".join(str(size) for size in USUAL_SIZES if all(splits_evenly(ffn, size) for ffn in tower))
        spans = " and ".join(map(str, sorted({span for ffn in tower for span in scale_spans(ffn)})))
        remarks = [tower[0].tower] * (len(tower) < len(ffns)) + [f"scale blocks of {spans}"] * bool(spans)
        yield "splits", f"at tensor-parallel size {sizes}" + f" ({', '.join(remarks)})" * bool(remarks)
