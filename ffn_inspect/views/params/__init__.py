"""The document of `params`."""

from collections.abc import Iterator, Sequence
from functools import partial

from ffn_inspect.groups import by_key
from ffn_inspect.params import Params
from ffn_inspect.params.parts import PARTS
from ffn_inspect.views.document import Document, LayerPlot, Picture, Pictures, Section, Series
from ffn_inspect.views.facts import (
    PART_WORDS,
    breakdown,
    column_names,
    model_header,
    named_notes,
    notes_sections,
    totals_text,
)
from ffn_inspect.views.params.comparison import side_by_side
from ffn_inspect.views.params.tables import count_sections, layer_sections

_MOST_PLOTS = 12


def params_document(reports: Sequence[Params], by_layer: bool) -> Document:
    names = column_names(reports)
    if len(reports) == 1:
        header = model_header(reports[0])
        body = count_sections(reports[0])
        body.append(Section("Along the layers", [Pictures(partial(_layer_plots, reports[0]))]))
        if by_layer:
            body += layer_sections(reports[0])
    else:
        header = None
        body = [Section("", [side_by_side(reports)])]
        for name, report in zip(names, reports, strict=True):
            body.append(Section(name, [Pictures(partial(_pictures, report))], asides=[totals_text(report)]))
            if by_layer:
                body += layer_sections(report, aside=name)
    body += notes_sections(named_notes(reports))
    return Document(command="params", subject=", ".join(names), header=header, body=body)


def _pictures(report: Params) -> list[Picture]:
    return [breakdown(report), *_layer_plots(report)]


def _layer_plots(report: Params) -> Iterator[LayerPlot]:
    with_ffns = {stack.name for stack in report.inspection.stacks if len(stack.layers) > 1}
    stacks = by_key((layer for layer in report.layers if layer.stack in with_ffns), lambda layer: layer.stack)
    for stack, layers in list(stacks.items())[:_MOST_PLOTS]:
        lines = []
        for colour, part in enumerate(PARTS):
            counts = {layer.layer: layer.parts[part] for layer in layers if layer.parts.get(part)}
            if counts:
                lines.append(Series(PART_WORDS[part], counts, colour))
        yield LayerPlot("parameters in each layer", stack, lines, scale="log")
