"""How the shapes of two or three weights can be read as the projections of one FFN."""

import math
from collections.abc import Iterator

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.blocks import Projection
from ffn_inspect.detect.names import bias_of


class Reading(Struct, frozen=True):
    gate: Projection | None
    up: Projection
    down: Projection
    stacked: int | None = None  # how many experts each tensor holds
    kernel: int = 1  # how many neighbouring tokens a projection sees
    groups: int = 1  # how many blocks along its diagonal each matrix is stored as

    @property
    def hidden_size(self) -> int:
        return self.down.outputs

    @property
    def width(self) -> int:
        return self.down.inputs

    @property
    def is_fused(self) -> bool:
        return self.up.outputs != self.down.inputs

    @property
    def biases_fit(self) -> bool:
        return all(p.bias.shape[-1:] == (p.outputs,) for p in (self.up, self.down) if p.bias)

    @property
    def transposed(self) -> tuple[str, ...]:
        return ("up",) * self.up.transposed + ("down",) * self.down.transposed


def readings(
    gate: Weight | None, up: Weight, down: Weight, by_name: dict[str, list[Weight]], end_to_end: int | None = None
) -> Iterator[Reading]:
    """Every orientation in which the shapes chain up, the usual `[outputs, inputs]` first.

    A gate has the shape of `up`. `end_to_end` is the number of experts whose matrices follow one another along the
    first of two axes.
    """
    if not gate and (grouped := _grouped(up, down, by_name)):
        yield grouped
        return
    for up_sides, down_sides, stacked, kernel in _matrices(up.shape, down.shape, end_to_end):
        for up_transposed, down_transposed in ((False, False), (True, True), (False, True), (True, False)):
            outputs, hidden_size = up_sides[::-1] if up_transposed else up_sides
            down_outputs, width = down_sides[::-1] if down_transposed else down_sides
            if down_outputs == hidden_size and (outputs == width or (outputs == 2 * width and not gate)):
                yield Reading(
                    _projection(gate, by_name, hidden_size, outputs, up_transposed) if gate else None,
                    _projection(up, by_name, hidden_size, outputs, up_transposed),
                    _projection(down, by_name, width, hidden_size, down_transposed),
                    stacked,
                    kernel,
                )


def _grouped(up: Weight, down: Weight, by_name: dict[str, list[Weight]]) -> Reading | None:
    """Block-diagonal matrices look like stacked experts or like a misfit; their biases have the whole sizes."""
    if len(up.shape) != 3 or len(down.shape) != 3:
        return None
    match [bias.shape for weight in (up, down) for bias in bias_of(weight, by_name)]:
        case [(width,), (hidden_size,)] if up.elements == down.elements > 0:
            groups, rest = divmod(width * hidden_size, up.elements)
            if groups > 1 and not rest:
                widening = _projection(up, by_name, hidden_size, width, transposed=False)
                return Reading(None, widening, _projection(down, by_name, width, hidden_size, False), groups=groups)
    return None


Shape = tuple[int, ...]


def _matrices(up: Shape, down: Shape, end_to_end: int | None) -> Iterator[tuple[Shape, Shape, int | None, int]]:
    if len(up) != len(down) or 0 in up + down:
        return
    if len(up) == 2 and end_to_end:
        if up[0] % end_to_end == down[0] % end_to_end == 0:
            yield (up[0] // end_to_end, up[1]), (down[0] // end_to_end, down[1]), end_to_end, 1
    elif len(up) == 3 and up[0] == down[0] and up[2] > 1:
        yield up[1:], down[1:], up[0], 1
    elif up[2:] == down[2:]:
        yield up[:2], down[:2], None, math.prod(up[2:])


def _projection(
    weight: Weight, by_name: dict[str, list[Weight]], inputs: int, outputs: int, transposed: bool
) -> Projection:
    biases = sorted(bias_of(weight, by_name), key=lambda bias: bias.shape[-1:] != (outputs,))
    return Projection(weight, biases[0] if biases else None, inputs, outputs, transposed)
