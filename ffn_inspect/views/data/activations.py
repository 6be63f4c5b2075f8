"""Measured activations as JSON."""

from typing import Any

from msgspec.structs import asdict

from ffn_inspect.activations.results import Activations, FfnActivity
from ffn_inspect.views.data.json_lines import json_line


def activations_json(result: Activations) -> str:
    coverage = asdict(result.coverage) | {"text": result.coverage.text}
    return json_line(asdict(result) | {"ffns": [_entry(ffn) for ffn in result.ffns], "coverage": coverage})


def _entry(ffn: FfnActivity) -> dict[str, Any]:
    return asdict(ffn) | {"form": ffn.form.name, "activation": ffn.form.activation, "constants": ffn.form.constants}
