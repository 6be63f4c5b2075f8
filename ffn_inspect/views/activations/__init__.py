"""The document of `activations`."""

import math
from collections.abc import Iterator

from ffn_inspect.activations.results import FP8_MAX, FP16_MAX, Activations, FfnActivity, Layer
from ffn_inspect.groups import by_key
from ffn_inspect.views.activations.figures import Figure, figures_of, peak_tone
from ffn_inspect.views.activations.input_scales import scale_sections
from ffn_inspect.views.activations.rivals import rivals_sections
from ffn_inspect.views.activations.summary import findings
from ffn_inspect.views.document import (
    Bar,
    Block,
    Cell,
    Document,
    ExpertMap,
    Labelled,
    LayerPlot,
    Paragraph,
    Picture,
    Pictures,
    Section,
    Series,
    Sparkline,
    Table,
    quiet,
    strong,
)
from ffn_inspect.views.facts import ROLE_WORDS, notes_sections, short_revision, size_range
from ffn_inspect.wording import counted, ranges

_PEAKS = {"output": "output", "hidden": "h", "gate": "g", "up": "u", "input": "input"}
_LONGEST_BAR = 12


def activations_document(result: Activations) -> Document:
    body = []
    meanings: list[str] = []
    for ffns in by_key(result.ffns, lambda ffn: (ffn.stack, ffn.module, ffn.role)).values():
        layers = sorted((layer for ffn in ffns for layer in ffn.layers), key=lambda layer: layer.layer)
        figures = figures_of(layers, result.limit)
        meanings += [f"{figure.title}: {figure.meaning}" for figure in figures]
        body.append(_ffn_section(ffns, layers, figures))
        if any(layer.expert_tokens for layer in layers):
            body.append(_expert_load(layers))
    body.append(Section("Key", [Paragraph(quiet("; ".join(dict.fromkeys(meanings))))]))
    if result.input_scales:
        body += scale_sections(result.input_scales)
    conclusion = [*_summary(result), *notes_sections(result.notes)]
    if result.rivals:
        conclusion += rivals_sections(result.rivals)
    return Document(
        command="activations", subject=result.model, header=_header(result), body=body, conclusion=conclusion
    )


def _header(result: Activations) -> Section:
    facts = " · ".join(filter(None, (result.model_type, short_revision(result.revision))))
    text = f"{counted(result.tokens, 'token')} of {result.text or 'the built-in sample'}"
    return Section(result.model, [Paragraph(f"{text} · {result.dtype} on {result.device}", depth=0)], asides=[facts])


def _summary(result: Activations) -> Iterator[Section]:
    yield Section("Summary", [Labelled(list(findings(result)))], asides=[result.coverage.text])
    lines = []
    for part in result.unexamined:
        place = f"{part.stack} {ranges(part.layers)} {part.module}".strip()
        lines.append(Paragraph(f"{place}: {part.reason}"))
    if lines:
        yield Section(strong("Unexamined", "doubt"), lines)


def _ffn_section(ffns: list[FfnActivity], layers: list[Layer], figures: list[Figure]) -> Section:
    first = ffns[0]
    facts = [
        f"{first.stack}.N.{first.module}".rstrip("."),
        ", ".join(dict.fromkeys(ffn.form.title for ffn in ffns)),
        f"width {size_range(ffn.intermediate_size for ffn in ffns)}",
    ]
    if first.experts:
        facts.append(f"{size_range(ffn.experts for ffn in ffns)} experts")
    blocks: list[Block] = [Pictures(lambda: _plots(layers, figures)), _figure_table(layers, figures)]
    return Section(strong(ROLE_WORDS[first.role].capitalize(), "accent"), blocks, asides=[" · ".join(facts)])


def _figure_table(layers: list[Layer], figures: list[Figure]) -> Table:
    """Firing, which is the first figure, and the peak output, which is the last, get bars."""
    rows: list[list[Cell]] = []
    for layer in layers:
        firing, *others = (figure.cell(layer) for figure in figures)
        peak = layer.peaks.output
        firing_bar = Bar(layer.firing, longest=_LONGEST_BAR)
        peak_share = min(math.log1p(peak) / math.log1p(FP16_MAX), 1)
        peak_bar = Bar(peak_share, peak_tone(peak, in_range="accent"), longest=_LONGEST_BAR)
        rows.append([str(layer.layer), firing, firing_bar, *others, peak_bar])
    titles = ["layer", figures[0].title, "", *(figure.title for figure in figures[1:]), "log scale"]
    return Table(rows, titles, right={0, 1, *range(3, len(titles) - 1)}, folded_as="The figures of each layer")


def _expert_load(layers: list[Layer]) -> Section:
    rows: list[list[Cell]] = [
        [str(layer.layer), str(layer.idle_experts), f"{layer.imbalance:.1f}×", Sparkline(layer.expert_tokens or ())]
        for layer in layers
    ]
    table = Table(rows, ("layer", "idle", "busiest", "by expert"), right=(0, 1, 2), folded_as="The load of each layer")
    return Section("Expert load", [table], asides=["the busiest against the mean"])


def _plots(layers: list[Layer], figures: list[Figure]) -> Iterator[Picture]:
    lines = []
    for colour, (name, label) in enumerate(_PEAKS.items()):
        peaks = _known({layer.layer: getattr(layer.peaks, name) for layer in layers})
        if peaks:
            lines.append(Series(label, peaks, colour))
    yield LayerPlot("peaks", "the largest magnitudes", lines, scale="log", levels={"FP8": FP8_MAX, "FP16": FP16_MAX})
    for figure in figures:
        if figure.kind != "peak":
            line = Series(figure.title, _known({layer.layer: figure.of(layer) for layer in layers}))
            yield LayerPlot(
                figure.title, figure.meaning, [line], scale="percent" if figure.kind == "share" else "linear"
            )
    loads = {layer.layer: layer.expert_tokens for layer in layers if layer.expert_tokens}
    if loads:
        yield ExpertMap(loads)


def _known(values: dict[int, float | None]) -> dict[int, float]:
    return {layer: value for layer, value in values.items() if value is not None}
