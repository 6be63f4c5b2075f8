"""Small plots as inline SVG, in the page's own colours.

Titles and legends are HTML beside the plot, so no name from a checkpoint ever reaches matplotlib.
"""

import math
import re
from collections.abc import Mapping, Sequence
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
from ffn_inspect.views.html.page import part
from ffn_inspect.wording import short_count

# matplotlib wants real colours. These stand in for the style sheet's variables, and are exchanged afterwards.
_VARIABLES = ("quiet", "line", "yellow", *(f"c{number}" for number in range(9)))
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


class Series(Struct, frozen=True):
    label: str
    x: Sequence[float]
    y: Sequence[float]
    colour: int = 0


def curves(title: str, caption: str, variable: str, own: Sequence[Series], rivals: Sequence[Series]) -> Markup:
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes(variable, height=3.3)
        axes.grid(axis="x")
        for series in own:
            axes.plot(series.x, series.y, color=_colour(series), linewidth=2.4)
        axes.autoscale_view()
        axes.set_autoscale_on(False)
        for series in rivals:
            axes.plot(series.x, series.y, color=_colour(series), linewidth=1.1, linestyle=(0, (4, 2)))
        return part("plot", title, caption, _svg(axes), [*own, *rivals])


def by_layer(
    title: str, caption: str, lines: Sequence[Series], scale: str = "linear", levels: Mapping[str, float] = {}
) -> Markup:
    """`scale` is `linear`, `log` or `percent`. `levels` are drawn across the plot, under their names."""
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes("layer", height=2.3)
        for series in lines:
            dots = "o" if len(series.x) <= _MOST_DOTS else ""
            axes.plot(series.x, series.y, color=_colour(series), marker=dots, markersize=3, clip_on=False, zorder=3)
        for name, level in levels.items():
            axes.axhline(level, color=_COLOURS["yellow"], linewidth=0.8, linestyle=(0, (4, 2)))
            axes.text(0.01, level, name, color=_COLOURS["yellow"], va="bottom", transform=axes.get_yaxis_transform())
        values = [*levels.values(), *(value for series in lines for value in series.y)]
        if scale == "log" and min(values) > 0:
            axes.set_yscale("log")
            axes.set_ylim(10 ** math.floor(math.log10(min(values))), 2.5 * max(values))
            axes.yaxis.set_minor_locator(NullLocator())
        else:
            axes.set_ylim(0, 1.08 * max(values) or 1)
        axes.yaxis.set_major_formatter(FuncFormatter(_percent if scale == "percent" else _count))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        return part("plot", title, caption, _svg(axes), lines if len(lines) > 1 else [])


def expert_map(title: str, caption: str, layers: Sequence[int], loads: Sequence[Sequence[float]]) -> Markup:
    with matplotlib.style.context(["default", _STYLE]):
        axes = _axes("expert", height=2.3)
        axes.grid(False)
        axes.imshow(loads, cmap=_HEAT, vmin=0, aspect="auto", interpolation="none")
        rows = range(0, len(layers), ceil_div(len(layers), 6))
        axes.set_yticks(rows, [str(layers[row]) for row in rows])
        axes.set_ylabel("layer")
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        return part("plot", title, caption, _svg(axes), [])


def _percent(share: float, _: int) -> str:
    return f"{100 * share:.3g}%"


def _count(value: float, _: int) -> str:
    return re.sub(r"\.?0+(?=[KMBT])", "", short_count(value)) if 1e3 <= value < 1e15 else f"{value:.3g}"


def _axes(label: str, height: float) -> Axes:
    axes = Figure(figsize=(3.8, height)).add_axes((0.15, 0.42 / height, 0.82, 1 - 0.55 / height))
    axes.set_xlabel(label)
    axes.grid(axis="y")
    return axes


def _colour(series: Series) -> str:
    return _COLOURS[f"c{series.colour % 9}"]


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
