"""Activations as curves, computed by the formulas that `verify` uses."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from msgspec.structs import replace

from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS, hidden
from ffn_inspect.groups import by_key
from ffn_inspect.views.document import Series
from ffn_inspect.views.render.plots import Plot, curves_svg

_RIVALS = ("silu", "gelu", "relu")


def gate_factor(form: Form, g: Any) -> Any:
    """The activation with its clamp or cap, which is `h` where the up factor is one."""
    up: Any = numpy.full_like(g, min(1, form.limit or 1))
    return hidden(replace(form, up_offset=None, linear_beta=None), g, up) / up


def activation_curves(forms: Sequence[Form]) -> Iterator[Plot]:
    """Near zero, where activations differ; and far out, if a clamp or cap acts there."""
    known = (form for form in forms if form.activation in FIXED_ACTIVATIONS or form.beta)
    own = [alike[0] for alike in by_key(known, lambda form: replace(form, gated=True)).values()]
    if not own:
        return
    plain = {form.activation for form in own if not form.constants}
    rivals = [Form(False, activation) for activation in _RIVALS if activation not in plain]
    windows = [("activation", "beside its rivals, near zero", -4.0, 2.5)]
    cap = max(form.limit or 2 * (form.beta or 0) for form in own)
    if cap:
        windows.append(("large values", "where the bound takes hold", -cap / 2, 2 * cap))
    variable = " or ".join(dict.fromkeys("g" if form.gated else "u" for form in own))
    for title, caption, low, high in windows:
        lines = [_curve(form, low, high, colour) for colour, form in enumerate([*own, *rivals])]
        yield Plot(title, caption, curves_svg(variable, lines[: len(own)], lines[len(own) :]), legend=lines)


def _curve(form: Form, low: float, high: float, colour: int) -> Series:
    g = numpy.linspace(low, high, 131)
    label = form.spec.replace(",", ", ") if form.constants else str(form.activation)
    return Series(label, dict(zip(g.tolist(), gate_factor(form, g).tolist(), strict=True)), colour)
