"""What the norm that feeds an FFN computes, and what else reads it. `python -m tools.census` measures `norms.json`."""

# ruff: noqa: RUF012 - msgspec copies empty defaults

from functools import cache
from typing import Literal

from ffn_inspect.detect.catalog import Row, measured_rows

Readers = Literal["ffn", "attention", "residual"]


class InputNorm(Row, frozen=True, kw_only=True):
    """Keys are those of the scope of the FFN's site."""

    at: str  # the site
    name: str  # of its module as it is stored, after the last number of `at`
    centres: bool = False  # it subtracts the mean, as a LayerNorm does
    adds_one: bool = False  # its gain is 1 + weight
    eps_key: str | None = None
    eps: float | None = None  # where the config does not give it
    readers: Readers  # the FFN alone; another branch of the layer too; or the residual stream itself
    unless: dict[str, bool] = {}  # with one of these config values, it has other readers


@cache
def measured_norms(model_type: str | None) -> tuple[InputNorm, ...]:
    return measured_rows("norms.json", model_type, tuple[InputNorm, ...])
