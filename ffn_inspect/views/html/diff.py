"""The page of `diff`."""

import math
from collections.abc import Iterable, Iterator

from markupsafe import Markup

from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import SAME, Place
from ffn_inspect.groups import by_key
from ffn_inspect.views.diff import write_diff
from ffn_inspect.views.diff_facts import Namer
from ffn_inspect.views.html.page import HtmlPage, Section, part
from ffn_inspect.views.html.plots import Series, by_layer

_MOST_LINES = 9


def diff_page(diff: Diff) -> str:
    page, namer = HtmlPage(), Namer(diff)
    write_diff(page, diff)
    verdict = page.sections.pop()
    page.sections[0] = Section(verdict.title, verdict.asides, [*page.sections[0].blocks, *verdict.blocks])
    kinds = sorted({namer.kind(change.place) for change in diff.changes if change.error is not None})
    colours = {kind: colour for colour, kind in enumerate(kinds[:_MOST_LINES])}
    plots = [
        *_plot("error of the weights", "the worst matrix", ((c.place, c.error) for c in diff.changes), namer, colours),
        *_plot(
            "error of the output", "on shared probes", ((e.place, e.error) for e in diff.output_errors), namer, colours
        ),
    ]
    if ranking := page.section("ranking"):
        del ranking.blocks[1:]  # sparklines, which the plots replace
    if not diff.headers_only:
        page.sections.insert(1, Section("Layers", [], [*_layer_maps(diff), part("gallery", plots)]))
    return page.html("diff", f"{diff.a.checkpoint.name} → {diff.b.checkpoint.name}")


def _layer_maps(diff: Diff) -> Iterator[Markup]:
    """A layer is as bad as its worst part."""
    is_partial = any(tally.compared < tally.total for tally in diff.tallies.values())
    for stack in diff.a.stacks:
        fates = dict.fromkeys(stack.layers, "not compared")
        changes = [change for change in diff.changes if change.place.stack == stack.name]
        gaps = [gap.place.layer for gap in diff.gaps if gap.place and gap.place.stack == stack.name]
        found: list[tuple[int | None, str]] = []
        found += [(c.place.layer, relation) for relation in SAME for c in changes if c.relation == relation]
        found += [(layer, "not compared") for layer in gaps]
        found += [(change.place.layer, "different") for change in changes if change.relation not in SAME]
        fates |= {layer: fate for layer, fate in found if layer is not None}
        yield part("layer_map", stack.name, "by the parts that were compared" * is_partial, fates)


def _plot(
    title: str, caption: str, errors: Iterable[tuple[Place, float | None]], namer: Namer, colours: dict[str, int]
) -> Iterator[Markup]:
    finite = [(place, error) for place, error in errors if error is not None and math.isfinite(error)]
    lines = []
    for kind, alike in by_key(finite, lambda pair: namer.kind(pair[0])).items():
        if kind in colours:
            worst = dict(sorted((place.layer, error) for place, error in alike if place.layer is not None))
            lines.append(Series(kind or alike[0][0].role, list(worst), list(worst.values()), colours[kind]))
    if any(error for line in lines for error in line.y):
        yield by_layer(title, caption, lines, "percent")
