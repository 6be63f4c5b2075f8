"""Which config keys size each site of the catalog, and in which layers it lies.

`sizes.json` is measured by `python -m tools.census`. `sizes.toml` has the rows that were read, which take precedence.
"""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from functools import cache
from typing import Any, Literal

import msgspec

from ffn_inspect.detect.catalog import Row, data_file, measured_rows

# By dotted path from the top of the model's config, the values that meet the condition. `None` is missing or null.
Conditions = dict[str, tuple[Any, ...]]
Field = Literal["hidden_size", "intermediate_size", "experts", "layers", "biases"]


class Sizes(Row, frozen=True, kw_only=True):
    """A size is a product such as `4 * n_embd`, with keys from the site's scope; `""` if no product gives it."""

    at: str
    when: dict[str, Any] = {}  # as the site has it
    module: str | None = None  # where `at` has a second number, which never varies
    hidden_size: str = "hidden_size"
    intermediate_size: str = "intermediate_size"
    experts: str | None = None
    depth: str = "num_hidden_layers"
    on: Literal["all", "dense", "sparse"] = "all"
    layer_keys: tuple[str, ...] = ()  # those that decide which layers are dense and which sparse
    switches: tuple[str, ...] = ()  # keys that it heeds of those that change sizes by a rule of their own
    biases: tuple[str, ...] = ()
    biased_if: Conditions = {}
    present_if: Conditions = {}
    assumes: dict[Field, Conditions] = {}  # otherwise, the field does not follow from this row
    flat: bool = False  # its keys also count at the top of a config that lacks the scope
    aliases: dict[str, tuple[str, ...]] = {}
    defaults: dict[str, str] = {}


@cache
def _written() -> dict[str, tuple[Sizes, ...]]:
    text = msgspec.json.encode(msgspec.toml.decode(data_file("sizes.toml"))).replace(b'"null"', b"null")
    return msgspec.json.decode(text, type=dict[str, tuple[Sizes, ...]])


@cache
def sizes_for(model_type: str) -> tuple[Sizes, ...]:
    written = _written()[model_type] if f"\n[[{model_type}]]".encode() in data_file("sizes.toml") else ()
    places = {row.at for row in written}
    return (*(r for r in measured_rows("sizes.json", model_type, tuple[Sizes, ...]) if r.at not in places), *written)
