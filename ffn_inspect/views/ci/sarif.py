"""A check's results as SARIF, for code-scanning tools."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ffn_inspect import __version__
from ffn_inspect.checks import RULES, CheckResult, Finding
from ffn_inspect.views.ci.check import local_file, verdict_of
from ffn_inspect.wording import printable

_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def check_sarif(results: Sequence[CheckResult]) -> str:
    rules = [
        {
            "id": rule.code,
            "name": rule.name,
            "shortDescription": {"text": rule.name.replace("-", " ")},
            "fullDescription": {"text": rule.text},
            "help": {"text": rule.text},
            "defaultConfiguration": {"level": rule.severity},
        }
        for _, rule in sorted(RULES.items())
    ]
    notices = [
        {"level": "note", "message": _message(r, skip.reason), "associatedRule": {"id": skip.code}}
        for r in results
        for skip in r.skipped
    ]
    unchecked = [result for result in results if result.status == "unchecked"]
    notices += [{"level": "error", "message": _message(r, f"not checked: {r.unchecked}")} for r in unchecked]
    notices += [{"level": "note", "message": _message(r, note)} for r in results for note in r.notes]
    notices += [{"level": "note", "message": _message(r, verdict_of(r))} for r in results if r.status != "unchecked"]
    run = {
        "tool": {"driver": {"name": "ffn-inspect", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": not unchecked, "toolExecutionNotifications": notices}],
        "results": [_sarif_result(result, finding) for result in results for finding in result.findings],
    }
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(result: CheckResult, *sentences: str | None) -> dict[str, str]:
    """In SARIF, brackets make links and braces make placeholders."""
    text = printable(f"{result.model}: {'; help: '.join(filter(None, sentences))}")
    return {"text": text.translate(str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"}))}


def _sarif_result(result: CheckResult, finding: Finding) -> dict[str, Any]:
    # GitHub refuses a result without a file, so a model on the Hub gets the path that its clone would have.
    file = local_file(result, finding) or Path(result.model, finding.file or "config.json")
    uri = file.as_uri() if file.is_absolute() else quote(file.as_posix(), errors="replace")
    location = {"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}}
    return {
        "ruleId": finding.code,
        "level": "error" if result.fails(finding) else finding.severity,
        "message": _message(result, finding.message, finding.hint),
        "locations": [location],
    }
