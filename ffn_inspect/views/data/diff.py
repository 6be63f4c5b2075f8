"""A comparison as JSON."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from ffn_inspect.diff import Diff
from ffn_inspect.diff.on_text.results import TextErrors
from ffn_inspect.diff.results import Change
from ffn_inspect.views.data.json_lines import json_line
from ffn_inspect.views.data.show import identity
from ffn_inspect.views.diff.summary import summary


def diff_json(diff: Diff) -> str:
    return json_line(
        {
            "a": identity(diff.a),
            "b": identity(diff.b),
            "status": diff.status,
            "summary": "; ".join(summary(diff)),
            "tolerance": diff.tolerance,
            "headers_only": diff.headers_only,
            "counts": diff.tallies,
            "other_tensors": dict(zip("ab", diff.other_tensors, strict=True)),
            "structure": [_flat(difference) for difference in diff.structure],
            "changes": [_change(change, diff) for change in diff.changes],
            "output_errors": [_flat(found) for found in diff.output_errors],
            "not_compared": [_flat(gap) for gap in diff.gaps],
            "notes": diff.notes,
            "text": _on_text(diff.text) if diff.text else None,
        }
    )


def _change(change: Change, diff: Diff) -> dict[str, Any]:
    fields = _flat(change)
    del fields["harmless"]
    return fields | {"keeps_function": diff.keeps_function(change)}


def _on_text(text: TextErrors) -> dict[str, Any]:
    errors = [_flat(found) for found in text.errors]
    not_measured = [_flat(gap) for gap in text.not_measured]
    return asdict(text) | {"mean_error": text.mean_error, "errors": errors, "not_measured": not_measured}


def _flat(record: Struct) -> dict[str, Any]:
    fields = asdict(record)
    place = fields.pop("place")
    return (asdict(place) if place else {}) | fields
