"""Measured activations in a terminal, and as JSON."""

import math
from typing import Any

from msgspec.structs import asdict

from ffn_inspect.activations.results import FP16_MAX, Activations, FfnActivity, Layer
from ffn_inspect.views.activations_facts import (
    Figure,
    Group,
    findings,
    groups,
    peak_tone,
    run_text,
    unexamined_texts,
)
from ffn_inspect.views.json_lines import json_line
from ffn_inspect.views.page import Cell, Page
from ffn_inspect.views.show import print_notes
from ffn_inspect.views.terminal import ACCENT, BAD, DOUBT, GOOD, QUIET, bar, sparkline, text

_STYLES = {"good": GOOD, "doubt": DOUBT, "bad": BAD, "": ""}
_WIDEST_BAR = 12


def activations_json(result: Activations) -> str:
    coverage = asdict(result.coverage) | {"text": result.coverage.text}
    return json_line(asdict(result) | {"ffns": [_entry(ffn) for ffn in result.ffns], "coverage": coverage})


def _entry(ffn: FfnActivity) -> dict[str, Any]:
    return asdict(ffn) | {"form": ffn.form.name, "activation": ffn.form.activation, "constants": ffn.form.constants}


def print_activations(result: Activations) -> None:
    page = Page()
    write_title(page, result)
    for group in groups(result):
        page.heading(text(group.title, f"bold {ACCENT}"), group.aside)
        write_figures(page, group)
        if any(layer.expert_tokens for layer in group.layers):
            _load_table(page, group.layers)
    page.heading("Key")
    meanings = dict.fromkeys((figure.title, figure.meaning) for group in groups(result) for figure in group.figures)
    page.paragraph(text("; ".join(f"{title}: {meaning}" for title, meaning in meanings), QUIET))
    write_findings(page, result)
    page.print()


def write_title(page: Page, result: Activations) -> None:
    page.heading(result.model, " · ".join(filter(None, (result.model_type, result.revision and result.revision[:7]))))
    page.paragraph(f"{run_text(result)} · {result.dtype} on {result.device}", indent=0)


def write_findings(page: Page, result: Activations) -> None:
    page.heading("Summary", result.coverage.text)
    page.labelled([(label, text(words, _STYLES[tone])) for label, words, tone in findings(result)])
    if result.unexamined:
        page.heading(text("Unexamined", f"bold {DOUBT}"))
        page.columns([(words,) for words in unexamined_texts(result)])
    print_notes(page, result.notes)


def write_figures(page: Page, group: Group) -> None:
    """Firing and the peak output get bars, in whatever room the numbers leave."""
    layers, figures = group.layers, group.figures
    used = sum(2 + max(len(figure.title), *(len(figure.text(layer)) for layer in layers)) for figure in figures)
    width = max(0, min(_WIDEST_BAR, (page.width - used - len("  layer")) // 2 - 2))
    rows = []
    for layer in layers:
        firing, *others = (_cell(figure, layer) for figure in figures)
        peak = layer.peaks.output
        peak_bar = text(bar(math.log1p(peak) / math.log1p(FP16_MAX), width), _STYLES[peak_tone(peak)] or ACCENT)
        rows.append([str(layer.layer), firing, text(bar(layer.firing, width), ACCENT), *others, peak_bar])
    titles = ["layer", figures[0].title, "", *(figure.title for figure in figures[1:]), "log scale" * (width > 8)]
    page.columns(rows, titles, right={0, 1, *range(3, len(titles) - 1)})


def _cell(figure: Figure, layer: Layer) -> Cell:
    tone = peak_tone(figure.of(layer) or 0) if figure.is_peak else ""
    return text(figure.text(layer), _STYLES[tone])


def _load_table(page: Page, layers: list[Layer]) -> None:
    """With more experts than columns, each mark is the busiest of several neighbours."""
    room = page.width - len("  layer  idle  busiest  ")
    step = math.ceil(max(len(layer.expert_tokens or ()) for layer in layers) / room)
    rows: list[list[Cell]] = []
    for layer in layers:
        load = layer.expert_tokens or ()
        marks = sparkline([max(load[at : at + step]) for at in range(0, len(load), step)])
        rows.append([str(layer.layer), str(layer.idle_experts), f"{layer.imbalance:.1f}×", text(marks, ACCENT)])
    page.heading("Expert load", "the busiest against the mean")
    page.columns(rows, ("layer", "idle", "busiest", "by expert" + f", {step} to a mark" * (step > 1)), right=(0, 1, 2))
