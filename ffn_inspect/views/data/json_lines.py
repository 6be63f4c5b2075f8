"""Strict JSON: one object a line, each with the version of its schema."""

import json
from typing import Any

import msgspec

from ffn_inspect.wording import escape_invisible

SCHEMA_VERSION = 1


def json_line(fields: dict[str, Any]) -> str:
    """NaN and infinities, which strict JSON cannot hold, become null. Invisible characters become escapes."""
    document = _encodable(msgspec.to_builtins({"schema_version": SCHEMA_VERSION} | fields))
    line = msgspec.json.encode(document).decode()
    return escape_invisible(line, lambda character: json.dumps(character).strip('"'))


def _encodable(value: Any) -> Any:
    """A config or a file name can hold half of a surrogate pair, which strict parsers refuse. It becomes `?`."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return value
