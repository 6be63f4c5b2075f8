"""Constant factors on a branch or a bias. They are fitted, so that any value is found."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.compute.probing.routing_mistakes import SCALED_TWICE, UNSCALED
from ffn_inspect.verify.engines.mistaken import Flaw, Mistaken, Way
from ffn_inspect.verify.judging.outputs import Observed

_STEPS = 5
_SCAN = [2.0**power for power in range(-12, 13)]
_MOST_DIGITS = 7
_MOST_RANKS = 16


class Site(Struct, frozen=True):
    """Where one factor or several can lie."""

    names: tuple[str, ...]
    way: Callable[..., Way]  # takes a factor for each name
    is_scanned: bool = False  # the first factor scales what the activation reads, so a fit has to start close to it
    neutral: float = 1.0  # the factor that a right engine has


def _in_every_ffn(flaw: Flaw) -> Way:
    return Way(routed=flaw, shared=flaw)


_OUTPUT = Site(("output",), lambda factor: Way(factor=factor))
_ROUTED = Site(("routed experts",), lambda factor: Way(routed_factor=factor))
_SHARED = Site(("shared experts",), lambda factor: Way(shared_factor=factor))
_BOTH = Site(_ROUTED.names + _SHARED.names, lambda routed, shared: Way(routed_factor=routed, shared_factor=shared))
_DOWN_BIAS = Site(("down bias",), lambda factor: _in_every_ffn(Flaw(down_bias=factor)))
_OUTPUT_BIAS = Site(("output bias",), lambda factor: Way(output_bias=factor))
_DOWN = Site(("down",), lambda factor: _in_every_ffn(Flaw(hidden=lambda h: factor * h)))
_RESIDUAL = Site(("input added to the output",), lambda factor: Way(residual=factor), neutral=0.0)
_INNER_BIASES = {
    ("gate",): lambda factor: _in_every_ffn(Flaw(gate_bias=factor)),
    ("up",): lambda factor: _in_every_ffn(Flaw(up_bias=factor)),
    ("gate", "up"): lambda factor: _in_every_ffn(Flaw(gate_bias=factor, up_bias=factor)),
}


def sites(block: Mistaken) -> list[Site]:
    """Each on which the output depends in a way of its own."""
    case, parts = block.loaded.case, block.loaded.parts
    is_whole = case.is_routed and block.field == "output"
    found = [_OUTPUT]
    if case.is_routed and block.field == "shared":
        found = [_SHARED]
    elif is_whole and case.ffn.shared:
        found = [_OUTPUT, _ROUTED, _SHARED]
    elif is_whole and "output_norm" in parts:
        found = [_OUTPUT]
    elif is_whole and "output_bias" in parts:
        found = [_OUTPUT, _ROUTED]
    elif case.is_routed:
        found = [_ROUTED]
    if any(ffn.down.bias for ffn in case.ffns):
        found.append(_DOWN_BIAS)
    if is_whole and "output_bias" in parts:
        found.append(_OUTPUT_BIAS)
    return found


def further_sites(block: Mistaken) -> list[Site]:
    """Each can stand in for one of `sites`, as a factor on up does for one on the output, so they come after those."""
    case = block.loaded.case
    found = [_BOTH] if case.is_routed and case.ffn.shared and block.field == "output" else []
    if block.field == "output":
        found.append(_RESIDUAL)
    if any(ffn.down.bias for ffn in case.ffns):  # without one, this is a factor on the output
        found.append(_DOWN)
    for roles in [("gate",), ("up",), ("gate", "up")] if block.loaded.form(case.ffn).gated else [("up",)]:
        name = " and ".join(roles)
        found.append(Site((name,), partial(_on_products, roles), is_scanned=True))
        if case.ffn.up.bias:
            found.append(Site((f"{name} bias",), _INNER_BIASES[roles]))
    return found


def last_sites(block: Mistaken) -> list[Site]:
    """A wrong scale on each matrix, of which all but the first act as one on the output."""
    first = "gate" if block.loaded.form(block.loaded.case.ffn).gated else "up"

    def way(on_first: float, on_output: float) -> Way:
        return replace(_on_products((first,), on_first), factor=on_output)

    return [Site((first, "output"), way, is_scanned=True)]


def _on_products(roles: tuple[str, ...], factor: float) -> Way:
    def scaled(gate: Tensor | None, up: Tensor) -> tuple[Tensor | None, Tensor]:
        if gate is not None and "gate" in roles:
            gate = factor * gate
        return gate, factor * up if "up" in roles else up

    return _in_every_ffn(Flaw(products=scaled))


def left_out(block: Mistaken) -> dict[Mistake, Way]:
    """A small branch or bias can be missing unnoticed, which a passing run has to say."""
    small = [site for site in sites(block) if site in (_DOWN_BIAS, _OUTPUT_BIAS)]
    if block.field == "output" and _SHARED in sites(block):
        small.append(_SHARED)
    return {_mistake(site, [0.0], 1.0): site.way(0.0) for site in small}


def fitted(block: Mistaken, observed: Observed, candidates: list[Site]) -> dict[Mistake, Way]:
    """For each site the best factors, in as few digits as fit. Whether they fit at all is for the caller to see."""
    scale = block.loaded.whole().routing.scale if block.loaded.case.is_routed else 1.0
    found = {}
    for site in candidates:

        def distance(factors: Sequence[float], site: Site = site) -> float:
            return observed.distance(block.output(site.way(*factors)))

        start = min(_starts(block, observed, site), key=distance) if site.is_scanned else [1.0] * len(site.names)
        factors = _least_squares(block, observed, site, start)
        best = distance(factors)
        if not best <= observed.tolerance:
            continue
        good_enough = min(observed.tolerance, max(1.5 * best, observed.tolerance / 10))
        for at, exact in enumerate(factors):
            trials = ([*factors[:at], value, *factors[at + 1 :]] for value in _plain_values(exact, scale))
            factors = next((trial for trial in trials if distance(trial) <= good_enough), factors)
        if site.neutral not in factors:
            found[_mistake(site, factors, scale)] = site.way(*factors)
    return found


def _starts(block: Mistaken, observed: Observed, site: Site) -> Iterator[list[float]]:
    """For a factor within the activation. A second one, on the output, gives that the size of the engine's."""
    for factor in _SCAN:
        if len(site.names) == 1:
            yield [factor]
        else:
            ours = block.output(site.way(factor, 1.0)).double()
            sizes = observed.output[:, : ours.shape[1]].double().norm(dim=-1) / ours.norm(dim=-1)
            yield [factor, float(sizes.median())]


def _least_squares(block: Mistaken, observed: Observed, site: Site, start: list[float]) -> list[float]:
    """Gauss-Newton steps. Each token counts alike, or the largest probes would drown a bias."""
    theirs = observed.output.double()

    def misses(factors: Tensor) -> Tensor:
        ours = block.output(site.way(*factors.tolist())).double()
        relative = (ours - theirs[:, : ours.shape[1]]) / theirs.norm(dim=-1, keepdim=True)
        return torch.nan_to_num(relative, 0, 0, 0).flatten().cpu()

    factors = torch.tensor(start, dtype=torch.float64)
    for _ in range(_STEPS):
        here = misses(factors)
        steps = 0.01 * (factors if site.is_scanned else factors.abs().clamp(min=1))
        slopes = torch.stack([misses(factors + step) - here for step in steps.diag()], -1)
        factors = factors - steps * torch.linalg.lstsq(slopes, here[:, None]).solution[:, 0]
    return factors.tolist()


def _plain_values(exact: float, scale: float) -> Iterator[float]:
    yield from (1.0, 0.0, scale, 1 / (scale or 1))
    yield float(f"{exact:.1g}")
    if 1 / _MOST_RANKS <= exact < 1:
        yield 1 / round(1 / exact)
    for digits in range(2, _MOST_DIGITS + 1):
        yield float(f"{exact:.{digits}g}")


def _mistake(site: Site, factors: Sequence[float], scale: float) -> Mistake:
    first, *others = (_of_one(name, factor, scale) for name, factor in zip(site.names, factors, strict=True))
    return Mistake(first.kind, first.detail, also=tuple(others))


def _of_one(name: str, factor: float, scale: float) -> Mistake:
    is_scale, is_inverse = scale != 1 and factor == scale, scale != 1 and math.isclose(factor * scale, 1)
    if factor == 1:  # only the residual, which a right engine lacks
        return Mistake(Kind.FACTOR, name)
    if factor == 0:
        return Mistake(Kind.FACTOR, f"{name} left out")
    if name == "routed experts" and (is_scale or is_inverse):
        return Mistake(Kind.MIXTURE, SCALED_TWICE if is_scale else UNSCALED)
    remark = ""
    if is_scale or is_inverse:
        remark = " (the routed scale)" if is_scale else " (the inverse of the routed scale)"
    elif name in ("down bias", "output bias", "shared experts") and factor > 1 and factor == int(factor):
        remark = f" (as if each of {factor:g} ranks added it)"
    if name == "output":
        return Mistake(Kind.SCALE, f"{factor:.4g}{remark}")
    return Mistake(Kind.FACTOR, f"{name} × {factor:.4g}{remark}")
