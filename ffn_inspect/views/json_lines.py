"""Strict JSON: one object a line, each with the version of its schema."""

from typing import Any

import msgspec

SCHEMA_VERSION = 1


def json_line(fields: dict[str, Any]) -> str:
    """NaN and infinities, which strict JSON cannot hold, become null."""
    return msgspec.json.encode({"schema_version": SCHEMA_VERSION} | fields).decode()
