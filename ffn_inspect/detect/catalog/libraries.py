"""Where diffusers' classes and timm's architectures keep their FFNs, and what those compute.

`diffusers.json` and `timm.json` are measured by `python -m tools.census.libraries`.
"""

from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import field

from ffn_inspect.detect.catalog import Row, measured
from ffn_inspect.forms import Form
from ffn_inspect.forms.fusion import Fused

Library = Literal["diffusers", "timm"]
StepType = Literal[
    "batch_norm", "layer_norm", "rms_norm", "grn", "depthwise", "depthwise_added", "affine", "activation", "other"
]


class Step(Row, frozen=True):
    """Something between the projections, besides the form."""

    on: Literal["gate", "up", "hidden"]  # `up` stands for both halves of a fused matrix
    type: StepType
    module: str | None = None  # that holds its weights, if it has any
    eps: float | None = None
    activation: str | None = None


class LibrarySite(Row, frozen=True, kw_only=True):
    at: str  # the pattern of the path of the module that runs it
    gate: str | None = None
    up: str
    down: str
    fused: Fused | None = None
    activation: str | None
    constants: dict[str, Any] = field(default_factory=dict)
    steps: tuple[Step, ...] = ()  # in the order in which they act
    # Attention's share of a matrix, in hidden sizes before and after the FFN's: up's outputs, and down's inputs.
    up_shared: tuple[int, int] | None = None
    down_shared: tuple[int, int] | None = None
    inline: bool = False  # the module has other matrices too, such as attention's
    outside: tuple[str, ...] = ()  # its modules and tensors that act before the widening or after the down projection
    unless: tuple[str, ...] = ()  # a block here that has one of these modules is no FFN

    @property
    def form(self) -> Form:
        return Form(self.gate is not None or self.fused is not None, self.activation, **self.constants)


class Option(Row, frozen=True):
    """An argument of the model's constructor that changes its FFNs, or is named as if it did."""

    default: Any = None
    usual: tuple[Any, ...] = ()  # the values with which the sites are the usual ones
    ignored: bool = False  # other values were tried, and none changed an FFN


class Variant(Row, frozen=True):
    when: dict[str, Any]
    sites: tuple[LibrarySite, ...] = ()  # they take the place of the usual ones with the same `at`


class LibraryRow(Row, frozen=True):
    sites: tuple[LibrarySite, ...] = ()
    options: dict[str, Option] = field(default_factory=dict)
    variants: tuple[Variant, ...] = ()
    inert: tuple[str, ...] = ()  # timm's other arguments that were tried, and changed no FFN
    unmodelled: tuple[str, ...] = ()  # the patterns of matrices that look like an FFN's, and belong to no site
    buffers: tuple[str, ...] = ()  # how the names of stored tensors end that are no parameters


def source_of(library: Library) -> str:
    return measured(f"{library}.json").source


@cache
def library_row(library: Library, name: str) -> LibraryRow | None:
    """In place of a row, the file may name another model that has the same."""
    raw = measured(f"{library}.json").types.get(name)
    if raw is None:
        return None
    row: LibraryRow | str = msgspec.json.decode(raw, type=LibraryRow | str)
    return library_row(library, row) if isinstance(row, str) else row
