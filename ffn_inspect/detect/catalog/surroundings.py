"""What lies around each site of the catalog: the norm that feeds it, and its tensors that act outside the FFN.

`surroundings.json` is measured by `python -m tools.census`. `surroundings.toml` has the rows that were read, whose
norms take precedence.
"""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from functools import cache

import msgspec

from ffn_inspect.detect.catalog import Row, data_file, measured_rows


class Around(Row, frozen=True, kw_only=True):
    """Names begin after the last number of `at`. Keys are those of the site's scope."""

    at: str
    up: str | None = None  # tells apart the FFNs of one place, where their rows differ
    when: dict[str, bool | int] = {}  # with these config values, it takes the place of the row here that has none
    when_absent: tuple[str, ...] = ()  # those of `when` whose value there is the default
    # The names under which that module may be stored. Empty if the FFN reads no norm that stores anything, and `None`
    # if that could not be measured.
    norm: tuple[str, ...] | None = None
    outside: tuple[str, ...] = ()  # tensors; `*` stands for a word that the config chooses
    source: str = ""  # of a row that was read


@cache
def written_around(model_type: str) -> tuple[Around, ...]:
    text = data_file("surroundings.toml")
    if f"\n[[{model_type}]]".encode() not in text:  # most runs are spared the parsing
        return ()
    return msgspec.toml.decode(text, type=dict[str, tuple[Around, ...]])[model_type]


@cache
def measured_around(model_type: str) -> tuple[Around, ...]:
    return measured_rows("surroundings.json", model_type, tuple[Around, ...])
