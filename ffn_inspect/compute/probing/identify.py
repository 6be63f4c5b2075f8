"""Name the form that explains a black box's outputs.

The caller knows what went into the box and what came out, and says how far a given form is from that. So one search
serves the catalog (which sees `h`), a failed verification and a user's engine (which see the block's output).
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.forms import Clamp, Form
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS

Distance = Callable[[Form], float]

_CLAMPS: tuple[Clamp, ...] = ("before", "after")
_CLAMPED_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2")
_PUBLISHED_LIMITS = (7.0, 10.0)
_SEARCHED = ("limit", "linear_beta", "beta", "alpha")
_COARSE_VALUES = [2 ** (step / 2) for step in range(-2, 15)]  # 0.5 to 128


class Fit(Struct, frozen=True):
    form: Form
    error: float


def identify(distance: Distance, *, gated: bool, tolerance: float, hints: Iterable[Form] = ()) -> Fit | None:
    """The simplest kind of form that comes within `tolerance`, and the closest of that kind.

    `hints` lend their constants and activations; constants that no hint has are searched for.
    """
    hints = list(hints)
    for candidates in _kinds(gated, hints):
        best = min((Fit(form, distance(form)) for form in candidates), key=lambda fit: fit.error)
        if best.error <= tolerance:
            return best
    if not gated:
        return None
    fits = chain(_one_constant_changed(distance, tolerance, hints), _searched(distance, tolerance))
    return next((fit for fit in fits if fit.error <= tolerance), None)


def _kinds(gated: bool, hints: list[Form]) -> Iterator[list[Form]]:
    yield [Form(gated, activation) for activation in FIXED_ACTIVATIONS]
    if gated:
        limits = dict.fromkeys([*(hint.limit for hint in hints if hint.limit), *_PUBLISHED_LIMITS])
        with_constants = [hint for hint in hints if hint.gated and hint.activation and hint.constants]
        yield with_constants + [form for limit in limits for form in _forms_with_constants(limit)]


def _forms_with_constants(limit: float) -> list[Form]:
    clamped = [Form(True, activation, limit, clamp) for activation in _CLAMPED_ACTIVATIONS for clamp in _CLAMPS]
    return [
        *clamped,
        Form(True, "silu", limit, "before", alpha=1.702, up_offset=1.0),
        Form(True, "silu", limit, "before", up_offset=1.0),
        Form(True, "silu", alpha=1.702, up_offset=1.0),
        Form(True, "situ", beta=4.0, linear_beta=25.0),
        Form(True, "situ", beta=4.0),
    ]


def _one_constant_changed(distance: Distance, tolerance: float, hints: list[Form]) -> Iterator[Fit]:
    for hint in (hint for hint in hints if hint.gated and hint.activation):
        for name in (name for name in _SEARCHED if name in hint.constants):
            yield _rounded(distance, _minimise(distance, hint, name), tolerance)


def _searched(distance: Distance, tolerance: float) -> Iterator[Fit]:
    """Fits with free constants. The families are too close to rank until their limit is about right."""
    starts = _forms_with_constants(_PUBLISHED_LIMITS[0])
    roughly = _minimise(distance, starts[0], "limit").limit or _PUBLISHED_LIMITS[0]
    situ = [form for form in starts if form.beta]
    for start in (min(_forms_with_constants(roughly), key=distance), *situ):
        form = start
        for _ in range(4):
            for name in _SEARCHED:
                if name in form.constants:
                    form = _minimise(distance, form, name)
        twins = [replace(form, clamp=clamp) for clamp in _CLAMPS] if form.limit else [form]
        fits = [_rounded(distance, twin, tolerance) for twin in twins]
        yield min(fits, key=lambda fit: fit.error)


def _minimise(distance: Distance, form: Form, constant: str) -> Form:
    """The form with the best value of one constant: a coarse scan, then a golden-section search around its winner."""

    def error_at(value: float) -> float:
        return distance(replace(form, **{constant: value}))

    centre = min(_COARSE_VALUES, key=error_at)
    low, high, golden = centre / 1.5, centre * 1.5, (math.sqrt(5) - 1) / 2
    for _ in range(22):
        left, right = high - golden * (high - low), low + golden * (high - low)
        low, high = (low, right) if error_at(left) < error_at(right) else (left, high)
    return replace(form, **{constant: (low + high) / 2})


def _rounded(distance: Distance, form: Form, tolerance: float) -> Fit:
    """People choose round constants, so report the fewest digits that still fit."""
    for digits in range(1, 6):
        rounded = {name: float(f"{getattr(form, name):.{digits}g}") for name in _SEARCHED if name in form.constants}
        candidate = replace(form, **rounded)
        fit = Fit(candidate, distance(candidate))
        if fit.error <= tolerance:
            break
    return fit
