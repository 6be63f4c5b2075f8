"""Which form an elementwise function is, by its values."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product

from msgspec.structs import replace

from ffn_inspect.detect.from_code.scalars import ACTIVATIONS, hidden
from ffn_inspect.forms import Clamp, Form

MOST_CONSTANTS = 12
_GATES = (0.3, -0.8, 1.7, -2.6, 2.7, 4.5, -5.5, 0.004, -0.02, 13.0, -17.0, 300.0, -450.0, 3e4, -2e4)
_UPS = (1.3, -0.6, 0.003, 21.0, -37.0, 3e4, -2e4)
# Source code rounds its constants, as in 1.41421. The two GELUs, the nearest pair, differ by 4e-4.
_TOLERANCE = 2e-5
_BEYOND = (3e4, 1.0)
_CLAMPS: tuple[Clamp, ...] = ("before", "after")


@lru_cache(maxsize=64)
def identify(function: Callable[[float, float], float], gated: bool, constants: tuple[float, ...]) -> Form | None:
    """`function` takes gate and up. `constants` are the numbers in it, near which a clamp or a threshold would act."""
    sizes = sorted({abs(constant) for constant in constants} - {0})
    near = [sign * size * factor for size in sizes for sign in (1, -1) for factor in (0.9, 1.1)]
    if gated:
        points = [*product((*_GATES, *near), _UPS[:2]), *product((_GATES[0], _GATES[-2]), (*_UPS, *near))]
    else:
        points = [(0.0, up) for up in (*_GATES, *near)]
    points = [point for point in points if set(point).isdisjoint(sizes)]  # at a threshold, > and ≥ differ
    values = [function(*point) for point in points]
    for form in _candidates(gated, sizes):
        if all(_is_close(value, hidden(form, *point), point) for point, value in zip(points, values, strict=True)):
            # At a high limit, the two places of a clamp differ by less than the tolerance.
            twins = [replace(form, clamp=clamp) for clamp in _CLAMPS] if form.limit else [form]
            return min(twins, key=lambda twin: abs(function(*_BEYOND) - hidden(twin, *_BEYOND)))
    return None


def _is_close(found: float, expected: float, point: tuple[float, float]) -> bool:
    return abs(found - expected) <= _TOLERANCE * max(abs(expected), min(1, abs(point[1])) * min(1, abs(point[0]) or 1))


def _candidates(gated: bool, sizes: list[float]) -> Iterator[Form]:
    """The simplest first."""
    yield from (Form(gated, activation) for activation in ACTIVATIONS)
    yield from (Form(gated, "relu", threshold=size) for size in sizes)
    if not gated:
        return
    clamps: list[tuple[float | None, Clamp | None]] = [(None, None), *product(sizes, _CLAMPS)]
    optional = [None, *sizes]
    for (limit, clamp), alpha, offset in product(clamps, optional, optional):
        yield Form(True, "silu", limit, clamp, alpha, offset)
    for (limit, clamp), activation in product(clamps, ACTIVATIONS):
        yield Form(True, activation, limit, clamp)
    for (limit, clamp), beta, linear_beta in product(clamps, sizes, optional):
        yield Form(True, "situ", limit, clamp, beta=beta, linear_beta=linear_beta)
