"""The table of forms as JSON."""

from typing import Any

from ffn_inspect.forms import ACTIVATIONS, GATED_FORMS, TITLES
from ffn_inspect.params.ffn_sizes import equal_budget_width
from ffn_inspect.views.data.json_lines import json_line
from ffn_inspect.views.forms import FORMS, Listed


def forms_json(hidden_size: int | None, multiple_of: int) -> str:
    def fields(listed: Listed) -> dict[str, Any]:
        width = parameters = None
        if hidden_size:
            width = equal_budget_width(hidden_size, gated=listed.matrices == 3, multiple_of=multiple_of)
            parameters = listed.matrices * hidden_size * width
        return listed._asdict() | {
            "title": TITLES[listed.form],
            "formula": f"h = {listed.formula}",
            "activations": _activations(listed.form),
            "matrices": listed.matrices,
            "intermediate_size": width,
            "parameters": parameters,
        }

    forms = [fields(listed) for listed in FORMS]
    return json_line({"hidden_size": hidden_size, "multiple_of": multiple_of, "forms": forms})


def _activations(form: str) -> list[str]:
    if form == "plain":
        return [name for name in ACTIVATIONS if name != "situ"]
    return [name for name in ACTIVATIONS if GATED_FORMS.get(name, "gated") == form.removeprefix("clamped_")]
