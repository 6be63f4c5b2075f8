"""The wrong ways to compute an FFN that a right answer must be told from, and their outputs."""

from collections.abc import Iterator

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.extras import Extras
from ffn_inspect.compute.forward import Matrices, narrow, widen
from ffn_inspect.compute.probing.mistakes import Kind, Mistake
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.forms import CONSTANTS, Form
from ffn_inspect.forms.formulas import Activation, hidden, split_fused

_USUAL_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid")
_USUAL_LIMIT = 10.0

_SWAPPED = Mistake(Kind.SWAPPED)
_ROWS_AS_HALVES = Mistake(Kind.INTERLEAVING, "alternating rows taken as halves")
_HALVES_AS_ROWS = Mistake(Kind.INTERLEAVING, "halves taken as alternating rows")
_GATE_CLAMPED = Mistake(Kind.CLAMP_MISPLACED, "on the gate alone")
_UP_CLAMPED = Mistake(Kind.CLAMP_MISPLACED, "on up alone")
_GATE_CLAMPED_TWICE = Mistake(Kind.CLAMP_MISPLACED, "on both sides of the gate")
_NO_BIASES = Mistake(Kind.BIASES)


class Variant(Struct, frozen=True):
    """A form, and perhaps a slip: a mistake that no form can express."""

    form: Form
    slip: Mistake | None = None


def rivals_of(ffn: LayerFfn, form: Form) -> dict[Mistake, Variant]:
    slips = []
    if ffn.biases:
        slips.append(_NO_BIASES)
    if form.gated:
        slips += [_SWAPPED, _ROWS_AS_HALVES if ffn.fused == "interleaved" else _HALVES_AS_ROWS]
    if form.limit:
        slips += [_GATE_CLAMPED, _UP_CLAMPED, _GATE_CLAMPED_TWICE]
    forms = {difference(form, other): Variant(other) for other in _neighbours(form) if other != form}
    return forms | {slip: Variant(form, slip) for slip in slips}


def _neighbours(form: Form) -> Iterator[Form]:
    for activation in _USUAL_ACTIVATIONS:
        if not (form.alpha and activation == "quick_gelu"):  # which is the same function as the usual alpha's
            yield Form(form.gated, activation, form.limit, form.clamp)
    for constant in ("alpha", "up_offset", "linear_beta"):
        yield replace(form, **{constant: None})
    if form.limit:
        yield replace(form, limit=None, clamp=None)
        yield replace(form, clamp="after" if form.clamp == "before" else "before")
    elif form.gated:
        yield replace(form, limit=_USUAL_LIMIT, clamp="before")


def difference(right: Form, wrong: Form) -> Mistake:
    """The mistake of computing one form for another."""
    if right.gated != wrong.gated:
        return Mistake(Kind.GATE, "added" if wrong.gated else "ignored")
    first, *others = _differences(right, wrong)
    return replace(first, also=tuple(others))


def _differences(right: Form, wrong: Form) -> Iterator[Mistake]:
    if right.activation != wrong.activation:
        yield Mistake(Kind.ACTIVATION, str(wrong.activation))
    else:
        changed = [c for c in CONSTANTS if c not in ("limit", "clamp") and getattr(right, c) != getattr(wrong, c)]
        lost = [constant for constant in changed if getattr(wrong, constant) is None]
        if lost:
            yield Mistake(Kind.CONSTANT_MISSING, " and ".join(lost))
        yield from (Mistake(Kind.CONSTANT, f"{c}: {getattr(wrong, c):g}") for c in changed if c not in lost)
    if right.limit and wrong.limit:
        if right.limit != wrong.limit:
            yield Mistake(Kind.CONSTANT, f"limit: {wrong.limit:g}")
        if right.clamp != wrong.clamp:
            yield Mistake(Kind.CLAMP_MISPLACED, f"{wrong.clamp} the activation")
    elif right.limit:
        yield Mistake(Kind.CONSTANT_MISSING, "clamp")
    elif wrong.limit:
        yield Mistake(Kind.CLAMP_ADDED, f"{wrong.limit:g}")


class Trial:
    """One FFN on one set of tokens. All variants share the widening products."""

    def __init__(self, matrices: Matrices, extras: Extras, x: Tensor) -> None:
        self.matrices, self.extras, self.x = matrices, extras, x
        self.gate, self.up = widen(matrices, x, extras)

    def hidden(self, variant: Variant) -> Tensor:
        gate, up = self.gate, self.up
        if variant.slip == _NO_BIASES:
            gate, up = widen(self._matrices(variant), self.x, self.extras)
            variant = Variant(variant.form)
        return hidden_of(variant, gate, up, self.extras.learned)

    def output(self, variant: Variant, channels: int | None = None) -> Tensor:
        """A few `channels` of the output tell a rival as well as all do, at a fraction of the cost."""
        return self.narrowed(self.hidden(variant), variant, channels)

    def narrowed(self, h: Tensor, variant: Variant, channels: int | None) -> Tensor:
        matrices = self._matrices(variant)
        if "down" in self.extras.steps:  # a norm needs them all
            return narrow(matrices, h, self.extras)[:, :channels]
        bias = None if matrices.down_bias is None else matrices.down_bias[:channels]
        few = replace(matrices, down=matrices.down[:channels], down_bias=bias)
        return narrow(few, h, self.extras)

    def _matrices(self, variant: Variant) -> Matrices:
        if variant.slip == _NO_BIASES:
            return replace(self.matrices, gate_bias=None, up_bias=None, down_bias=None)
        return self.matrices


def hidden_of(variant: Variant, gate: Tensor | None, up: Tensor, learned: Activation | None) -> Tensor:
    """For a variant that leaves the widening products as they are."""
    form = variant.form
    if variant.slip and gate is not None:
        form, gate, up = _slipped(variant.slip, form, gate, up)
    return hidden(form, gate if form.gated else None, up, learned)


def _slipped(slip: Mistake, form: Form, gate: Tensor, up: Tensor) -> tuple[Form, Tensor, Tensor]:
    limit, unclamped = form.limit or torch.inf, replace(form, limit=None, clamp=None)
    if slip == _SWAPPED:
        return form, up, gate
    if slip == _ROWS_AS_HALVES:
        return form, *split_fused(torch.stack([gate, up], -1).flatten(-2), "gate_first")
    if slip == _HALVES_AS_ROWS:
        return form, *split_fused(torch.cat([gate, up], -1), "interleaved")
    if slip == _GATE_CLAMPED:
        return unclamped, gate.clamp(max=limit), up
    if slip == _UP_CLAMPED:
        return unclamped, gate, up.clamp(-limit, limit)
    return form, gate.clamp(min=-limit), up
