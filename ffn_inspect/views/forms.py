"""The table of forms."""

from typing import Any, NamedTuple

from ffn_inspect.forms import ACTIVATIONS, GATED_FORMS, TITLES
from ffn_inspect.params.sizes import equal_budget_width
from ffn_inspect.views.json_lines import json_line


class Listed(NamedTuple):
    form: str
    formula: str
    gate_range: str | None  # bounds on the factor that multiplies u
    constants: tuple[str, ...] = ()


FORMS = (
    Listed("plain", "act(u)", None),
    Listed("glu", "σ(g) · u", "0 to 1"),
    Listed("reglu", "relu(g) · u", "0 to ∞"),
    Listed("geglu", "gelu(g) · u", "−0.17 to ∞"),
    Listed("swiglu", "silu(g) · u", "−0.28 to ∞"),
    Listed("gated", "act(g) · u", "that of act"),
    Listed("clamped_swiglu", "silu(min(g, L)) · clip(u, −L, L)", "−0.28 to silu(L)", ("limit", "clamp=before")),
    Listed("clamped_swiglu", "min(silu(g), L) · clip(u, −L, L)", "−0.28 to L", ("limit", "clamp=after")),
    Listed(
        "clamped_swiglu",
        "g′·σ(α·g′) · (clip(u, −L, L) + 1), g′ = min(g, L)",
        "−0.28/α to L",
        ("limit", "clamp=before", "alpha", "up_offset"),
    ),
    Listed("situ", "β·tanh(g/β)·σ(g) · γ·tanh(u/γ)", "−0.28 to β", ("beta", "linear_beta")),
)


def forms_json(hidden_size: int | None, multiple_of: int) -> str:
    def fields(listed: Listed) -> dict[str, Any]:
        gated = listed.form != "plain"
        width = hidden_size and equal_budget_width(hidden_size, gated=gated, multiple_of=multiple_of)
        return listed._asdict() | {
            "title": TITLES[listed.form],
            "formula": f"h = {listed.formula}",
            "activations": _activations(listed.form),
            "matrices": 2 + gated,
            "intermediate_size": width,
            "parameters": hidden_size and width and (2 + gated) * hidden_size * width,
        }

    forms = [fields(listed) for listed in FORMS]
    return json_line({"hidden_size": hidden_size, "multiple_of": multiple_of, "forms": forms})


def _activations(form: str) -> list[str]:
    if form == "plain":
        return [name for name in ACTIVATIONS if name != "situ"]
    return [name for name in ACTIVATIONS if GATED_FORMS.get(name, "gated") == form.removeprefix("clamped_")]


def print_forms(hidden_size: int | None, multiple_of: int) -> None:
    from ffn_inspect.views.page import Page
    from ffn_inspect.views.terminal import ACCENT, QUIET, text

    page = Page()
    page.heading("Forms", "g and u are the gate and up projections; down receives h")
    rows = [
        (text(row.form, ACCENT), row.formula, row.gate_range or "no gate", "3" if row.gate_range else "2")
        for row in FORMS
    ]
    page.columns(rows, ("form", "h", "gate range", "matrices"), right=(3,))
    page.paragraph(text("In a SPEC, L is limit, α is alpha, β is beta and γ is linear_beta.", QUIET))
    if d := hidden_size:
        rounding = f"rounded up to a multiple of {multiple_of}" if multiple_of > 1 else ""
        page.heading(f"Equal-budget widths at d = {d}", rounding)
        widths = []
        for label, rule, matrices in (("plain", f"4d = {4 * d}", 2), ("gated forms", f"8d/3 = {8 * d / 3:.1f}", 3)):
            width = equal_budget_width(d, gated=matrices == 3, multiple_of=multiple_of)
            size = matrices * d * width
            widths.append((label, rule, text(str(width), "bold"), f"{size:,}", f"{size / (8 * d**2):.1%}"))
        page.columns(widths, ("", "exact", "width", "weights", "of 8d²"), right=(2, 3, 4))
    page.print()
