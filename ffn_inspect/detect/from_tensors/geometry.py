"""How the shapes of two or three weights can be read as the projections of one FFN."""

import math
from collections.abc import Iterator

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.detect.names import bias_name

Shape = tuple[int, ...]
Variants = list[Weight]
"""The weights of one name and shape, the commonest first. There are several if experts differ in dtype or layout."""

Biases = dict[str, dict[Shape, Variants]]
"""By name, and by the length of their last axis."""


_ORIENTATIONS = ((False, False), (True, True), (False, True), (True, False))  # whether up and down are transposed


class Reading(Struct, frozen=True):
    gate: Projection | None
    up: Projection
    down: Projection
    stacked: int | None = None  # how many experts each tensor holds
    kernel: int = 1  # how many neighbouring tokens a projection sees
    groups: int = 1  # how many blocks along its diagonal each matrix is stored as

    @property
    def projections(self) -> dict[str, Projection]:
        without_gate = {"up": self.up, "down": self.down}
        return {"gate": self.gate} | without_gate if self.gate else without_gate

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
        return tuple(role for role in ("up", "down") if self.projections[role].transposed)


def holds_a_matrix(shape: Shape) -> bool:
    """RWKV stores its vectors as [1, 1, hidden], so that they spread over a batch of sequences."""
    return len(shape) > 1 and not (len(shape) == 3 and shape[:2] == (1, 1))


def readings(
    gate: Variants | None, up: Variants, down: Variants, biases: Biases, end_to_end: int | None = None
) -> Iterator[Reading]:
    """Every orientation in which the shapes chain up, the usual `[outputs, inputs]` first.

    A gate has the shape of `up`. `end_to_end` is the number of experts whose matrices follow one another along the
    first of two axes.
    """
    if not gate and (grouped := _grouped(up, down, biases)):
        yield grouped
        return
    # A square convolution has the shape of a stack of experts, whose bias would have two axes.
    up_biases = biases.get(bias_name(up[0].name), {}).get(up[0].shape[:1], [])
    may_be_stacked = not any(len(bias.shape) == 1 for bias in up_biases)
    orientations = _ORIENTATIONS[:1] if _are_upright_convolutions([up[0], down[0]], biases) else _ORIENTATIONS
    for up_sides, down_sides, stacked, kernel in _matrices(up[0].shape, down[0].shape, end_to_end, may_be_stacked):
        for up_transposed, down_transposed in orientations:
            outputs, hidden_size = up_sides[::-1] if up_transposed else up_sides
            down_outputs, width = down_sides[::-1] if down_transposed else down_sides
            if down_outputs == hidden_size and (outputs == width or (outputs == 2 * width and not gate)):
                yield Reading(
                    _projection(gate, biases, hidden_size, outputs, up_transposed) if gate else None,
                    _projection(up, biases, hidden_size, outputs, up_transposed),
                    _projection(down, biases, width, hidden_size, down_transposed),
                    stacked,
                    kernel,
                )


def _are_upright_convolutions(weights: list[Weight], biases: Biases) -> bool:
    """Whether each has a bias for its first axis. Turned round, two that change the size can look like a fused FFN."""
    return all(len(w.shape) > 3 and w.shape[:1] in biases.get(bias_name(w.name), {}) for w in weights)


def resizing(up: Variants, down: Variants, biases: Biases) -> Iterator[Reading]:
    """Two 1×1 convolutions whose output need not be as wide as their input."""
    match up[0].shape, down[0].shape:
        case (width, inputs, 1, 1), (outputs, down_inputs, 1, 1) if width == down_inputs and width * inputs * outputs:
            widening = _projection(up, biases, inputs, width, transposed=False)
            yield Reading(None, widening, _projection(down, biases, width, outputs, transposed=False))


def _grouped(up: Variants, down: Variants, biases: Biases) -> Reading | None:
    """Block-diagonal matrices look like stacked experts or like a misfit; their biases have the whole sizes."""
    if len(up[0].shape) != 3 or len(down[0].shape) != 3:
        return None
    by_length = [biases.get(bias_name(matrix[0].name), {}) for matrix in (up, down)]
    if [len(lengths) for lengths in by_length] != [1, 1]:
        return None
    match [variants[0].shape for lengths in by_length for variants in lengths.values()]:
        case [(width,), (hidden_size,)] if up[0].elements == down[0].elements > 0:
            groups, rest = divmod(width * hidden_size, up[0].elements)
            if groups > 1 and not rest:
                widening = _projection(up, biases, hidden_size, width, transposed=False)
                narrowing = _projection(down, biases, width, hidden_size, transposed=False)
                return Reading(None, widening, narrowing, groups=groups)
    return None


def _matrices(
    up: Shape, down: Shape, end_to_end: int | None, may_be_stacked: bool
) -> Iterator[tuple[Shape, Shape, int | None, int]]:
    if len(up) != len(down) or 0 in up + down:
        return
    if len(up) == 2 and end_to_end:
        if up[0] % end_to_end == down[0] % end_to_end == 0:
            yield (up[0] // end_to_end, up[1]), (down[0] // end_to_end, down[1]), end_to_end, 1
    elif len(up) == 3 and up[0] == down[0] and up[2] > 1 and may_be_stacked:
        yield up[1:], down[1:], up[0], 1
    elif up[2:] == down[2:]:
        yield up[:2], down[:2], None, math.prod(up[2:])


def _projection(matrix: Variants, biases: Biases, inputs: int, outputs: int, transposed: bool) -> Projection:
    by_length = biases.get(bias_name(matrix[0].name), {})
    # A bias of another length is kept, so that it can be reported as a misfit.
    bias = by_length.get((outputs,)) or next(iter(by_length.values()), [])
    if factors := matrix[0].factors:
        bias = [factors[-1].bias] if factors[-1].bias else []
    return Projection(
        weight=matrix[0],
        bias=bias[0] if bias else None,
        inputs=inputs,
        outputs=outputs,
        transposed=transposed,
        variants=(*matrix[1:], *bias[1:]),
    )
