"""The pages of `show` and `params`."""

from collections.abc import Iterator, Sequence

from markupsafe import Markup

from ffn_inspect.detect.blocks import Inspection
from ffn_inspect.params import Params
from ffn_inspect.params.parts import PARTS
from ffn_inspect.views.html.page import HtmlPage, Section, part
from ffn_inspect.views.html.pictures import activation_curves, diagrams
from ffn_inspect.views.html.plots import Series, by_layer
from ffn_inspect.views.params import write_params
from ffn_inspect.views.params_tables import PART_WORDS
from ffn_inspect.views.show import write_model
from ffn_inspect.views.show_comparison import write_comparison
from ffn_inspect.views.show_facts import column_names, grouped, layer_kinds, layers_text, totals_text
from ffn_inspect.views.show_families import family_of
from ffn_inspect.wording import counted, short_count

_MOST_CURVES, _MOST_STACKS, _LONGEST_MAP = 4, 12, 512


def show_page(reports: Sequence[Params]) -> str:
    page = HtmlPage()
    if len(reports) > 1:
        page.heading(counted(len(reports), "model"))
        page.heading("Side by side")
        write_comparison(page, reports)
        _illustrate_comparison(page, reports)
    else:
        write_model(page, reports[0])
        _illustrate_model(page, reports[0])
    return page.html("show", ", ".join(column_names(reports)))


def _illustrate_model(page: HtmlPage, report: Params) -> None:
    inspection = report.inspection
    page.sections[0].blocks.append(_breakdown(report))
    after_forms = 1
    for alike in grouped(inspection.ffns, family_of):
        if section := page.section(family_of(alike[0])):
            forms = list(dict.fromkeys(ffn.form for ffn in alike))[:_MOST_CURVES]
            section.blocks.append(part("gallery", [*diagrams(alike), *activation_curves(forms)]))
            after_forms = max(after_forms, page.sections.index(section) + 1)
    if in_glyphs := page.section("layers"):
        page.sections.remove(in_glyphs)
    if inspection.stacks:
        page.sections.insert(after_forms, Section("Layers", [], list(_layer_maps(inspection))))


def _illustrate_comparison(page: HtmlPage, reports: Sequence[Params]) -> None:
    forms = [report.inspection.ffns[0].form for report in reports if report.inspection.ffns]
    page.sections[1].blocks.append(part("gallery", list(activation_curves(forms))))
    for name, report in zip(column_names(reports), reports, strict=True):
        page.heading(name, totals_text(report))
        page.add(_breakdown(report))
        page.add(part("gallery", list(diagrams(report.inspection.ffns))))
        for layer_map in _layer_maps(report.inspection):
            page.add(layer_map)


def _layer_maps(inspection: Inspection) -> Iterator[Markup]:
    for stack in inspection.stacks:
        kinds = layer_kinds(inspection, stack)
        yield part("layer_map", stack.name, layers_text(kinds), kinds if len(kinds) <= _LONGEST_MAP else {})


def params_page(reports: Sequence[Params], by_layer: bool) -> str:
    page, names = HtmlPage(), column_names(reports)
    if len(reports) > 1:
        page.heading(counted(len(reports), "model"))
        page.heading("Side by side")
    write_params(page, reports, by_layer)
    if len(reports) > 1:
        for name, report in zip(names, reports, strict=True):
            page.heading(name, totals_text(report))
            page.add(_breakdown(report))
            page.add(part("gallery", list(_layer_plots(report))))
    else:
        page.sections[0].blocks.append(_breakdown(reports[0]))
        if plots := list(_layer_plots(reports[0])):
            page.sections.insert(2, Section("Along the layers", [], [part("gallery", plots)]))
    return page.html("params", ", ".join(names))


def _breakdown(report: Params) -> Markup:
    parts = [(PART_WORDS[name], n, short_count(n), PARTS.index(name)) for name, n in report.parts.items() if n]
    return part("breakdown", parts)


def _layer_plots(report: Params) -> Iterator[Markup]:
    with_ffns = {stack.name for stack in report.inspection.stacks if len(stack.layers) > 1}
    stacks = grouped((layer for layer in report.layers if layer.stack in with_ffns), lambda layer: layer.stack)
    for layers in stacks[:_MOST_STACKS]:
        lines = []
        for colour, name in enumerate(PARTS):
            if counts := {layer.layer: layer.parts[name] for layer in layers if layer.parts.get(name)}:
                lines.append(Series(PART_WORDS[name], list(counts), list(counts.values()), colour))
        yield by_layer("parameters in each layer", layers[0].stack, lines, "log")
