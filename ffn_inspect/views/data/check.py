"""A check's results as JSON."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from ffn_inspect.checks import CheckResult
from ffn_inspect.views.data.json_lines import json_line

MOST_TENSORS = 100


def check_json(results: Sequence[CheckResult]) -> str:
    return "".join(f"{json_line(_fields(result))}\n" for result in results)


def _fields(result: CheckResult) -> dict[str, Any]:
    findings = [
        {"code": f.code, "name": f.name, "severity": f.severity}
        | asdict(f)
        | {"tensors": f.tensors[:MOST_TENSORS], "tensor_count": len(f.tensors)}
        for f in result.findings
    ]
    return {
        "model": result.model,
        "revision": result.revision,
        "model_type": result.model_type,
        "status": result.status,
        "scope": result.scope,
        "unchecked": result.unchecked,
        "strict": result.strict,
        "findings": findings,
        "passed": result.passed,
        "skipped": [{"code": s.code, "name": s.name, "reason": s.reason, "partly": s.partly} for s in result.skipped],
        "bytes_read": result.bytes_read,
        "notes": result.notes,
        "scores": [asdict(scores) for scores in result.scores],
    }
