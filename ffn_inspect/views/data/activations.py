"""Measured activations as JSON."""

from typing import Any

from msgspec.structs import asdict

from ffn_inspect.activations.results import Activations
from ffn_inspect.activations.rivals.results import MARGIN, Rivals
from ffn_inspect.forms import Form
from ffn_inspect.views.data.json_lines import json_line


def activations_json(result: Activations) -> str:
    coverage = asdict(result.coverage) | {"text": result.coverage.text}
    ffns = [asdict(ffn) | _form(ffn.form) for ffn in result.ffns]
    rivals = _rivals(result.rivals) if result.rivals else None
    return json_line(asdict(result) | {"ffns": ffns, "rivals": rivals, "coverage": coverage})


def _rivals(rivals: Rivals) -> dict[str, Any]:
    contests = []
    for contest in rivals.contests:
        entries = [asdict(rival) | _form(rival.form) for rival in contest.rivals]
        contests.append(asdict(contest) | _form(contest.form) | {"rivals": entries})
    return {"status": rivals.status, "margin": MARGIN} | asdict(rivals) | {"contests": contests}


def _form(form: Form) -> dict[str, Any]:
    return {"form": form.name, "activation": form.activation, "constants": form.constants}
