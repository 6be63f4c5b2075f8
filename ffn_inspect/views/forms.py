"""The document of `forms`."""

from typing import NamedTuple

from ffn_inspect.params.ffn_sizes import equal_budget_width
from ffn_inspect.views.document import Document, Paragraph, Section, Span, Table, quiet, strong


class Listed(NamedTuple):
    form: str
    formula: str
    gate_range: str | None  # bounds on the factor that multiplies u
    constants: tuple[str, ...] = ()

    @property
    def matrices(self) -> int:
        return 2 if self.form == "plain" else 3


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


def forms_document(hidden_size: int | None, multiple_of: int) -> Document:
    rows = [(Span(row.form, "accent"), row.formula, row.gate_range or "no gate", str(row.matrices)) for row in FORMS]
    table = Table(rows, ("form", "h", "gate range", "matrices"), right=(3,))
    symbols = Paragraph(quiet("In a SPEC, L is limit, α is alpha, β is beta and γ is linear_beta."))
    body = [Section("Forms", [table, symbols], asides=["g and u are the gate and up projections; down receives h"])]
    if hidden_size:
        body.append(_widths(hidden_size, multiple_of))
    return Document(command="forms", subject="Forms", body=body)


def _widths(d: int, multiple_of: int) -> Section:
    rows = []
    for label, rule, matrices in (("plain", f"4d = {4 * d}", 2), ("gated forms", f"8d/3 = {8 * d / 3:.1f}", 3)):
        width = equal_budget_width(d, gated=matrices == 3, multiple_of=multiple_of)
        size = matrices * d * width
        rows.append((label, rule, strong(str(width)), f"{size:,}", f"{size / (8 * d**2):.1%}"))
    table = Table(rows, ("", "exact", "width", "weights", "of 8d²"), right=(2, 3, 4))
    rounding = f"rounded up to a multiple of {multiple_of}" if multiple_of > 1 else ""
    return Section(f"Equal-budget widths at d = {d}", [table], asides=[rounding])
