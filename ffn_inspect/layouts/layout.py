"""What each layout's module provides: a `Layout`, and a `recognise` function that gives a `Match`.

Those modules are imported whenever a checkpoint is opened, so they reach numpy only through the `Rows` that they are
given. In their comments `N` counts outputs, `K` inputs and `G` groups of inputs.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Struct

from ffn_inspect.layouts.grids import Block
from ffn_inspect.layouts.weight import UNKNOWN, Weight

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


class Rounding(Struct, frozen=True):
    """The root mean square error of rounding to the nearest value. Its two parts add as squares."""

    of_value: float = 0.0  # as a share of the value itself
    of_peak: float = 0.0  # as a share of the largest magnitude under the same scale
    may_be_calibrated: bool = False  # by GPTQ, which makes up for one column's error by moving the others
    may_be_weighted: bool = False  # by an importance matrix, which gives up precision in the columns that matter least
    floor: float = 0.0  # the error that small values have at least, as their scale underflows


class Layout(Struct, frozen=True, kw_only=True):
    name: str
    methods: tuple[str, ...]  # the values of `quant_method` that write it
    decode: "Callable[[Rows], Floats]"
    rounding: Callable[[Weight], Rounding]
    roles: tuple[str, ...] = ("scale",)  # of the companions that its values depend on; any other is unexplained
    block: Block | None = None  # if the layout itself fixes it
    has_many_widths: bool = False  # so that its title gives the bits
    has_transposed_scales: bool = False  # `[G, N]`
    has_inputs_first: bool = False  # its values are `[K, N]`, as the unquantized model has them
    needs_scheme: bool = True  # its loader has to find one in the config
    is_flat: bool = False  # its blocks run on from row to row, so that no part of it can be read alone
    has_planes: bool = False  # one code holds values from rows that lie far apart
    makes_conv1d_linear: bool = False  # its loader stores GPT-2's `[K, N]` matrices as `[N, K]`
    may_add_zero_biases: bool = False  # a writer of it stores a bias for every matrix
    scale_bytes: str = "F8_E8M0"  # what a scale of dtype U8 holds
    code_dtypes: dict[str, str] = {}  # what the values hold, where their stored dtype is only a container


class Match(Struct, frozen=True):
    """A weight's layout, before its companions are set against it."""

    layout: Layout
    shape: tuple[int, ...]  # with outputs before inputs
    bits: int | None = None
    needs: tuple[str, ...] = ("scale",)  # the roles of the companions that it cannot do without
    fault: str | None = None
    block: Block | None = None  # if this module has a setting of its own
    scales: tuple[int, ...] | None = None  # their shape and that of the zero points, if it does not follow from `block`
    packing: str | None = None  # the name of a packing that is not read


def integer_rounding(weight: Weight, may_be_calibrated: bool = False) -> Rounding:
    """An error that is uniform within one step, where the steps span both signs of the peak."""
    step = 2 / max(2 ** (weight.bits or 8) - 2, 1)
    return Rounding(of_peak=step / 12**0.5, may_be_calibrated=may_be_calibrated)


def calibrated_rounding(weight: Weight) -> Rounding:
    return integer_rounding(weight, may_be_calibrated=True)


PLAIN = Layout(name="", methods=(), roles=(), decode=lambda rows: rows.floats(), rounding=lambda weight: Rounding())
UNKNOWN_PACKING = Layout(name=UNKNOWN, methods=(), decode=PLAIN.decode, rounding=PLAIN.rounding)


def unknown(shape: tuple[int, ...], why: str = "is packed in a layout that is not known") -> Match:
    return Match(UNKNOWN_PACKING, shape, fault=why)


def not_read(shape: tuple[int, ...], packing: str) -> Match:
    return Match(UNKNOWN_PACKING, shape, fault=f"is packed as {packing}, which is not read", packing=packing)
