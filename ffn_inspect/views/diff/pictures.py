"""A comparison along the layers."""

import math
from collections.abc import Iterator, Sequence

from ffn_inspect.detect.inspection import Stack
from ffn_inspect.diff import Diff
from ffn_inspect.diff.results import Change, OutputError
from ffn_inspect.groups import by_key
from ffn_inspect.views.diff.places import Namer
from ffn_inspect.views.document import LayerKind, LayerMap, LayerPlot, Picture, Series

_MOST_LINES = 9
_MILDEST_FIRST: tuple[LayerKind, ...] = ("identical", "close", "not compared", "different")


def diff_pictures(diff: Diff, namer: Namer) -> Iterator[Picture]:
    for stack in diff.a.stacks:
        yield _layer_map(diff, stack)
    kinds = sorted({namer.kind(change.place) for change in diff.changes if change.error is not None})
    colours = {kind: colour for colour, kind in enumerate(kinds[:_MOST_LINES])}
    for title, caption, results in (
        ("error of the weights", "the worst matrix", diff.changes),
        ("error of the output", "on shared probes", diff.output_errors),
    ):
        lines = list(_error_lines(results, namer, colours))
        if any(error for line in lines for error in line.points.values()):
            yield LayerPlot(title, caption, lines, scale="percent")


def _layer_map(diff: Diff, stack: Stack) -> LayerMap:
    """A layer is as bad as its worst part."""
    findings = [(change.place, _kind(change)) for change in diff.changes]
    findings += [(gap.place, "not compared") for gap in diff.gaps if gap.place]
    kinds: dict[int, LayerKind] = dict.fromkeys(stack.layers, "not compared")
    for place, kind in sorted(findings, key=lambda finding: _MILDEST_FIRST.index(finding[1])):
        if place.stack == stack.name and place.layer is not None:
            kinds[place.layer] = kind
    is_partial = any(tally.compared < tally.total for tally in diff.tallies.values())
    return LayerMap(stack.name, "by the parts that were compared" if is_partial else "", kinds)


def _kind(change: Change) -> LayerKind:
    if change.relation == "identical":
        return "identical"
    return "close" if change.is_same else "different"


def _error_lines(results: Sequence[Change | OutputError], namer: Namer, colours: dict[str, int]) -> Iterator[Series]:
    for kind, alike in by_key(results, lambda result: namer.kind(result.place)).items():
        worst: dict[int, float] = {}
        for result in alike:
            layer, error = result.place.layer, result.error
            if layer is not None and error is not None and math.isfinite(error):
                worst[layer] = max(error, worst.get(layer, 0))
        if worst and kind in colours:
            yield Series(kind or alike[0].place.role, dict(sorted(worst.items())), colours[kind])
