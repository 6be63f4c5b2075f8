"""The wrong ways to compute a block that a right answer must be told from, and their outputs."""

from collections.abc import Iterator
from typing import Literal

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.extras import Extras
from ffn_inspect.compute.forward import Matrices, narrow, widen
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import hidden, split_fused

_USUAL_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid")
_USUAL_LIMIT = 10.0

Slip = Literal[
    "gate and up swapped",
    "interleaving misread: alternating rows taken as halves",
    "interleaving misread: halves taken as alternating rows",
    "clamp misplaced: on the gate alone",
    "clamp misplaced: on up alone",
    "clamp misplaced: on both sides of the gate",
    "biases left out",
]


class Variant(Struct, frozen=True):
    """A form, and perhaps a slip that no form can express."""

    form: Form
    slip: Slip | None = None


def rivals_of(form: Form, fused: str | None, has_biases: bool) -> dict[str, Variant]:
    """By the name of the mistake."""
    slips: list[Slip] = ["biases left out"] * has_biases
    if form.gated:
        slips.append("gate and up swapped")
        if fused == "interleaved":
            slips.append("interleaving misread: alternating rows taken as halves")
        else:
            slips.append("interleaving misread: halves taken as alternating rows")
    if form.limit:
        slips += [
            "clamp misplaced: on the gate alone",
            "clamp misplaced: on up alone",
            "clamp misplaced: on both sides of the gate",
        ]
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


def difference(right: Form, wrong: Form) -> str:
    """The mistake of computing one form for another."""
    if right.gated != wrong.gated:
        return "gate added" if wrong.gated else "gate ignored"
    found = []
    if right.activation != wrong.activation:
        found.append(f"wrong activation: {wrong.activation}")
    else:
        changed = [c for c in ("alpha", "up_offset", "beta", "linear_beta") if getattr(right, c) != getattr(wrong, c)]
        if lost := [constant for constant in changed if getattr(wrong, constant) is None]:
            found.append(f"{' and '.join(lost)} missing")
        found += [f"wrong {constant}: {getattr(wrong, constant):g}" for constant in changed if constant not in lost]
    if right.limit != wrong.limit:
        what = "wrong limit:" if right.limit else "clamp added at"
        found.append(f"{what} {wrong.limit:g}" if wrong.limit else "clamp missing")
    if right.limit and wrong.limit and right.clamp != wrong.clamp:
        found.append(f"clamp misplaced: {wrong.clamp} the activation")
    return ", ".join(found)


class Trial:
    """One block on one set of tokens. All variants share the widening products."""

    def __init__(self, matrices: Matrices, extras: Extras, x: Tensor) -> None:
        self.matrices, self.extras, self.x = matrices, extras, x
        self.gate, self.up = widen(matrices, x, extras)

    def hidden(self, variant: Variant) -> Tensor:
        form, gate, up = variant.form, self.gate, self.up
        if variant.slip == "biases left out":
            gate, up = widen(replace(self.matrices, gate_bias=None, up_bias=None), self.x, self.extras)
        elif variant.slip and gate is not None:
            form, gate, up = _slipped(variant.slip, form, gate, up)
        return hidden(form, gate if form.gated else None, up, self.extras.learned)

    def output(self, variant: Variant, channels: int | None = None) -> Tensor:
        """A few `channels` of the output tell a rival as well as all do, at a fraction of the cost."""
        bias = None if variant.slip == "biases left out" else self.matrices.down_bias
        few = replace(
            self.matrices, down=self.matrices.down[:channels], down_bias=None if bias is None else bias[:channels]
        )
        return narrow(few, self.hidden(variant), self.extras)


def _slipped(slip: Slip, form: Form, gate: Tensor, up: Tensor) -> tuple[Form, Tensor, Tensor]:
    limit, unclamped = form.limit or torch.inf, replace(form, limit=None, clamp=None)
    match slip:
        case "gate and up swapped":
            return form, up, gate
        case "interleaving misread: alternating rows taken as halves":
            return form, *split_fused(torch.stack([gate, up], -1).flatten(-2), "gate_first")
        case "interleaving misread: halves taken as alternating rows":
            return form, *split_fused(torch.cat([gate, up], -1), "interleaved")
        case "clamp misplaced: on the gate alone":
            return unclamped, gate.clamp(max=limit), up
        case "clamp misplaced: on up alone":
            return unclamped, gate, up.clamp(-limit, limit)
        case _:
            return form, gate.clamp(min=-limit), up
