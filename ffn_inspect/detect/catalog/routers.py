"""How each model type routes. `routers.json` is measured; the rows of `routers.toml` were read, and take its place."""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from ffn_inspect.detect.catalog import Row, Setting, data_file, measured, measured_rows
from ffn_inspect.detect.routing.rule import Routing


class Router(Row, frozen=True, kw_only=True, omit_defaults=False):
    """The rule of the MoE layers that one part of a config governs. Keys are relative to that part."""

    scope: tuple[str, ...] | None = ()  # `None` for every part
    scope_type: str | None = None  # set if the scope may hold any model type, to the one that this row describes
    when: dict[str, Any] = {}  # the row holds only with these values
    when_absent: tuple[str, ...] = ()  # those of `when` whose value there is the default
    routing: Routing  # what is hard-coded, and the defaults of what is not
    keys: dict[str, tuple[str, ...]] = {}  # by field of `Routing`; the first that is present rules
    nulls: dict[str, Any] = {}  # by field, what a null makes of it; any other null is refused
    renormalizes_one: bool = True  # else a lone winner keeps its score
    hash_layers: int | None = None  # the default number of them, if the type has any such
    output_scale: float = 1.0
    output_norm: bool = False
    norm_eps: float | None = None  # unless `rms_norm_eps` says otherwise
    reason: str | None = None  # why `Routing` cannot express the rule
    own_code: bool = False  # the row describes the code that such repositories bring along
    dropout: Setting | None = None  # a share of the experts' outputs, by which inference scales them down
    roles: dict[str, str] = {}  # of the tensors whose names do not tell it, by their names within the mixture
    source: str = ""


@cache
def routers_for(model_type: str | None) -> tuple[Router, ...]:
    written = [row | {"scope": None} for row in _written("routers", model_type)]
    if written:
        rows = msgspec.convert(written, tuple[Router, ...])
    else:
        source = measured("routers.json").source
        rows = tuple(
            replace(row, source=source) for row in measured_rows("routers.json", model_type, tuple[Router, ...])
        )
    roles = {name: role for row in _written("roles", model_type) for name, role in row["names"].items()}
    return tuple(replace(row, roles=roles) for row in rows)


def _written(table: str, model_type: str | None) -> list[dict[str, Any]]:
    if f'"{model_type}"'.encode() not in data_file("routers.toml"):  # most runs are spared the parsing
        return []
    rows = [row for row in _tables()[table] if model_type in row["types"]]
    return [{key: value for key, value in row.items() if key != "types"} for row in rows]


@cache
def _tables() -> dict[str, list[dict[str, Any]]]:
    return msgspec.toml.decode(data_file("routers.toml"), type=dict[str, list[dict[str, Any]]])
