"""The keys and values at the head of a GGUF file. Vocabularies and long texts are passed over."""

import math
import struct
from typing import Any

from ffn_inspect.formats.gguf.cursor import Cursor

MOST_KEYS = 10_000
_LONGEST_KEY = 1024
_LONGEST_TEXT = 1024
_LONGEST_LIST = 2048  # those that are kept have one number for each layer
_MOST_LISTS = 256

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9

Metadata = dict[str, Any]
"""By the whole dotted key. `None` stands for a value that was passed over."""


def read_metadata(cursor: Cursor, count: int) -> Metadata:
    if count > MOST_KEYS:
        raise cursor.past_limit(f"{count:,} metadata keys", f"{MOST_KEYS:,}")
    metadata: Metadata = {}
    lists = 0
    for _ in range(count):
        key = read_name(cursor, "metadata key", _LONGEST_KEY)
        if key in metadata:
            raise cursor.broken(f"has the metadata key {key:.80} twice")
        metadata[key] = _read_value(cursor, key)
        lists += isinstance(metadata[key], list)
        if lists > _MOST_LISTS:
            raise cursor.past_limit(f"{lists} lists of numbers", str(_MOST_LISTS))
    return metadata


def read_name(cursor: Cursor, noun: str, longest: int) -> str:
    length = cursor.integer("Q")
    if not 0 < length <= longest:
        raise cursor.broken(f"has a {noun} of {length:,} bytes, at byte {cursor.position:,}")
    try:
        return cursor.take(length).decode()
    except UnicodeDecodeError:
        raise cursor.broken(f"has a {noun} that is not UTF-8, before byte {cursor.position:,}") from None


def _read_value(cursor: Cursor, key: str) -> Any:
    kind = cursor.integer("I")
    if kind == _ARRAY:
        return _read_list(cursor, key)
    if kind != _STRING:
        return _read_numbers(cursor, _code_of(cursor, key, kind), 1)[0]
    length = cursor.integer("Q")
    if length > _LONGEST_TEXT:
        cursor.skip(length)
        return None
    return cursor.take(length).decode(errors="replace")


def _read_list(cursor: Cursor, key: str) -> list[Any] | None:
    kind, length = cursor.integer("I"), cursor.integer("Q")
    if kind == _STRING:
        cursor.skip_strings(length)
        return None
    code = _code_of(cursor, key, kind)
    if length > _LONGEST_LIST or key.startswith("tokenizer."):
        cursor.skip(length * struct.calcsize(f"<{code}"))
        return None
    return _read_numbers(cursor, code, length)


def _code_of(cursor: Cursor, key: str, kind: int) -> str:
    """Like llama.cpp, this refuses lists of lists."""
    if kind not in _NUMBERS:
        raise cursor.broken(f"gives {key:.80} the type {kind}, which it cannot have")
    return _NUMBERS[kind]


def _read_numbers(cursor: Cursor, code: str, count: int) -> list[Any]:
    numbers = cursor.numbers(code, count)
    return [_as_written(number) for number in numbers] if code == "f" else list(numbers)


def _as_written(number: float) -> float:
    """The short decimal that a float32 was rounded from, so that 2.446 here equals 2.446 in a config.json."""
    if not math.isfinite(number) or abs(number) > 1e38:
        return number
    short = float(f"{number:.6g}")
    return short if struct.pack("f", short) == struct.pack("f", number) else number
