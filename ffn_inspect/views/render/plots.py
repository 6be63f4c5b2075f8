"""Small plots as inline SVG, in the page's own colours.

Titles and legends are HTML beside the plot, so no name from a checkpoint ever reaches matplotlib.
"""

import math
import re
from collections.abc import Sequence
from io import StringIO
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from msgspec import Struct

from ffn_inspect.layouts.grids import ceil_div
from ffn_inspect.views.document import ExpertMap, LayerPlot, Series
from ffn_inspect.wording import short_count

# matplotlib wants real colours. These stand in for the style sheet's variables, and are exchanged afterwards.
_VARIABLES = ("quiet", "line", "yellow", "red", *(f"c{number}" for number in range(9)))
_COLOURS = {name: f"#0102{number:02x}" for number, name in enumerate(_VARIABLES)}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ffn-inspect",
    "font.size": 8.5,
    "axes.edgecolor": _COLOURS["line"],
    "axes.labelcolor": _COLOURS["quiet"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": _COLOURS["line"],
    "xtick.color": _COLOURS["quiet"],
    "ytick.color": _COLOURS["quiet"],
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_HEAT = LinearSegmentedColormap.from_list("heat", ["#1594a808", "#1594a8", "#e8833a"])
_MOST_DOTS = 48


class Plot(Struct, frozen=True):
    title: str
    caption: str
    svg: Markup
    legend: Sequence[Series] = ()


def curves_svg(variable: str, own: Sequence[Series], rivals: Sequence[Series]) -> Markup:
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes(variable, height=3.3)
        axes.grid(axis="x")
        for series in own:
            _draw(axes, series, linewidth=2.4)
        axes.autoscale_view()
        axes.set_autoscale_on(False)
        for series in rivals:
            _draw(axes, series, linewidth=1.1, linestyle=(0, (4, 2)))
        return _svg(axes)


def layer_plot(plot: LayerPlot) -> Plot:
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes("layer", height=2.3)
        for series in plot.lines:
            dots = "o" if len(series.points) <= _MOST_DOTS else ""
            _draw(axes, series, marker=dots, markersize=3, clip_on=False, zorder=3)
        for layer in plot.marked:
            axes.axvspan(layer - 0.5, layer + 0.5, color=_COLOURS["red"], alpha=0.2, linewidth=0)
        for name, level in plot.levels.items():
            axes.axhline(level, color=_COLOURS["yellow"], linewidth=0.8, linestyle=(0, (4, 2)))
            axes.text(0.01, level, name, color=_COLOURS["yellow"], va="bottom", transform=axes.get_yaxis_transform())
        values = [*plot.levels.values(), *(value for series in plot.lines for value in series.points.values())]
        if plot.scale == "log" and min(values) > 0:
            axes.set_yscale("log")
            axes.set_ylim(10 ** math.floor(math.log10(min(values))), 2.5 * max(values))
            axes.yaxis.set_minor_locator(NullLocator())
        else:
            axes.set_ylim(0, 1.08 * max(values) or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(_percent if plot.scale == "percent" else _count))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        return Plot(plot.title, plot.caption, _svg(axes), legend=plot.lines if len(plot.lines) > 1 else ())


def expert_map(picture: ExpertMap) -> Plot:
    layers, loads = list(picture.tokens), picture.tokens.values()
    experts, busiest = max(map(len, loads)), max(map(max, loads))
    padded = [list(load) + [0] * (experts - len(load)) for load in loads]
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes("expert", height=2.3)
        axes.grid(False)
        axes.imshow(padded, cmap=_HEAT, vmin=0, aspect="auto", interpolation="none")
        rows = range(0, len(layers), ceil_div(len(layers), 6))
        axes.set_yticks(rows, [str(layers[row]) for row in rows])
        axes.set_ylabel("layer")
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        return Plot("expert load", f"from none (clear) to {busiest:,} tokens (orange)", _svg(axes))


def _percent(share: float, _: int) -> str:
    return f"{100 * share:.3g}%"


def _count(value: float, _: int) -> str:
    return re.sub(r"\.?0+(?=[KMBT])", "", short_count(value)) if 1e3 <= value < 1e15 else f"{value:.3g}"


def _axes(label: str, height: float) -> Axes:
    axes = Figure(figsize=(3.8, height)).add_axes((0.15, 0.42 / height, 0.82, 1 - 0.55 / height))
    axes.set_xlabel(label)
    axes.grid(axis="y")
    return axes


def _draw(axes: Axes, series: Series, **style: Any) -> None:
    axes.plot(list(series.points), list(series.points.values()), color=_COLOURS[f"c{series.colour % 9}"], **style)


def _svg(axes: Axes) -> Markup:
    file = StringIO()
    figure: Any = axes.figure
    figure.savefig(file, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = file.getvalue()
    svg = svg[svg.index("<svg") :]
    for name, colour in _COLOURS.items():
        svg = svg.replace(colour, f"var(--{name})")
    # Its style sheet and group names would clash with those of the page and of other plots.
    svg = re.sub(r'<style.*?</style>|(?<=<g) id="[^"]*"|; font-family: [^;"]*|\n *(?=<)', "", svg)
    return Markup(re.sub(r"(?<=\.\d\d)\d+(?=[ \n])", "", svg))
