"""The page of `activations`."""

from collections.abc import Iterator

from markupsafe import Markup

from ffn_inspect.activations.results import FP8_MAX, FP16_MAX, Activations
from ffn_inspect.views.activations import write_figures, write_findings, write_title
from ffn_inspect.views.activations_facts import Group, groups
from ffn_inspect.views.html.page import HtmlPage, part
from ffn_inspect.views.html.plots import Series, by_layer, expert_map

_PEAKS = {"output": "output", "hidden": "h", "gate": "g", "up": "u", "input": "input"}


def activations_page(result: Activations) -> str:
    page = HtmlPage()
    write_title(page, result)
    write_findings(page, result)
    for group in groups(result):
        page.heading(group.title, group.aside)
        page.add(part("gallery", list(_plots(group))))
        write_figures(page, group)
        blocks = page.sections[-1].blocks
        blocks[-1] = part("folded", "The figures of each layer", blocks[-1])
    return page.html("activations", result.model)


def _plots(group: Group) -> Iterator[Markup]:
    peaks = [
        Series(label, list(values), list(values.values()), colour)
        for colour, (name, label) in enumerate(_PEAKS.items())
        if (values := {n.layer: peak for n in group.layers if (peak := getattr(n.peaks, name)) is not None})
    ]
    yield by_layer("peaks", "the largest magnitudes", peaks, "log", {"FP8": FP8_MAX, "FP16": FP16_MAX})
    for figure in group.figures:
        if not figure.is_peak:
            values = {layer.layer: value for layer in group.layers if (value := figure.of(layer)) is not None}
            line = Series(figure.title, list(values), list(values.values()))
            yield by_layer(figure.title, figure.meaning, [line], "percent" if figure.is_share else "linear")
    if loads := {layer.layer: layer.expert_tokens for layer in group.layers if layer.expert_tokens}:
        experts, busiest = max(map(len, loads.values())), max(map(max, loads.values()))
        rows = [[*load, *[0] * (experts - len(load))] for load in loads.values()]
        yield expert_map("expert load", f"from none (clear) to {busiest:,} tokens (orange)", list(loads), rows)
