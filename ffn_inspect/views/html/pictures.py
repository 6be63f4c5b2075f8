"""An FFN as a diagram, and its activation as a curve."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from markupsafe import Markup
from msgspec.structs import replace

from ffn_inspect.compute.formulas import FIXED_ACTIVATIONS, hidden
from ffn_inspect.detect.blocks import Ffn
from ffn_inspect.forms import Form
from ffn_inspect.views.html.page import part
from ffn_inspect.views.html.plots import Series, curves
from ffn_inspect.views.show_facts import experts_text, grouped, layer_names, role_word

_RIVALS = ("silu", "gelu", "relu")
_MOST_DIAGRAMS = 4
_WIDEST, _NARROWEST = 136, 10  # a vector in the diagram's units


def diagrams(ffns: Sequence[Ffn]) -> Iterator[Markup]:
    """One for each tower and role. Where sizes vary by layer, it is that of the most layers, and says which."""
    known = [ffn for ffn in ffns if ffn.form.gated is not None]
    for alike in grouped(known, lambda ffn: (ffn.tower, ffn.role))[:_MOST_DIAGRAMS]:
        ffn = max(alike, key=lambda ffn: len(ffn.layers))
        title = role_word(ffn) + (f", {experts_text([ffn])} experts" if ffn.experts else "")
        caption = f"{layer_names(ffn.layers)} of {ffn.stack}" if ffn.layers else ffn.stack
        formula, _, clamp = ffn.form.formula.removeprefix("h = ").partition(", g′")
        sizes = ffn.hidden_size or 1, ffn.intermediate_size or 1
        lengths = [max(_NARROWEST, round(_WIDEST * size / max(sizes))) for size in sizes]
        yield part("diagram", ffn, title, caption, formula.split(" · "), clamp and f"g′{clamp}", *lengths)


def gate_factor(form: Form, g: Any) -> Any:
    """The activation with its clamp or cap, which is `h` where the up factor is one."""
    up: Any = numpy.full_like(g, min(1, form.limit or 1))
    return hidden(replace(form, up_offset=None, linear_beta=None), g, up) / up


def activation_curves(forms: Sequence[Form]) -> Iterator[Markup]:
    """Near zero, where activations differ; and far out, if a clamp or cap acts there."""
    known = (form for form in forms if form.activation in FIXED_ACTIVATIONS or form.beta)
    drawn = [alike[0] for alike in grouped(known, lambda form: replace(form, gated=True))]
    if not drawn:
        return
    plain = {form.activation for form in drawn if not form.constants}
    rivals = [Form(False, activation) for activation in _RIVALS if activation not in plain]
    spans = {"activation": (-4.0, 2.5, "beside its rivals, near zero")}
    if cap := max(form.limit or 2 * (form.beta or 0) for form in drawn):
        spans["large values"] = (-cap / 2, 2 * cap, "where the bound takes hold")
    variable = " or ".join(dict.fromkeys("g" if form.gated else "u" for form in drawn))
    for title, (low, high, caption) in spans.items():
        g = numpy.linspace(low, high, 131)
        lines = [
            Series(
                form.spec.replace(",", ", ") if form.constants else str(form.activation),
                g.tolist(),
                gate_factor(form, g).tolist(),
                at,
            )
            for at, form in enumerate([*drawn, *rivals])
        ]
        yield curves(title, caption, variable, lines[: len(drawn)], lines[len(drawn) :])
