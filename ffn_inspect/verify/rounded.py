"""FFNs that round on each call. One value that falls the other way is a mismatch, so both sides are kept from ties."""

from collections.abc import Mapping
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.checkpoint.matrices import Matrix
from ffn_inspect.compute.extras import Extras
from ffn_inspect.compute.forward import Matrices, matrices_in
from ffn_inspect.compute.probing.probes import TOKENS, Ruler, castable, noise
from ffn_inspect.compute.probing.rivals import Trial, Variant
from ffn_inspect.compute.rounding import margins, rounded, without_ties
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.forms import Form
from ffn_inspect.forms.rounding import Rounding
from ffn_inspect.verify.results import UnconfirmedError

_DRAWS = 16  # of each probe. At a width of 10,000, the best is about 1e-4 of a step from a tie.


def roundings_of(ffn: LayerFfn, operand: str) -> dict[str, Rounding]:
    """By role, those of the `inputs` or of the `weights`."""
    roundings: dict[str, Rounding] = {}
    for extra in ffn.extras:
        if extra.kind == "rounding" and extra.values["of"] == operand:
            rounding = Rounding(**{name: extra.values[name] for name in Rounding.__struct_fields__})  # type: ignore[arg-type]
            roundings |= dict.fromkeys(extra.projections, rounding)
    return roundings


def refuse_rounding_in_mixture(ffn: LayerFfn) -> None:
    """A mixture's probes are chosen for its router, so they cannot be kept from the ties of each expert."""
    if rounding := ffn.extra("rounding"):
        raise UnconfirmedError(f"experts that round are not recomputed ({rounding.text})")


def with_rounded_weights(
    ffn: LayerFfn, parts: Mapping[str, Matrix], tensors: dict[str, Tensor]
) -> tuple[Matrices, dict[str, Tensor]]:
    """Our matrices, and the tensors for the reference to round by itself."""
    roundings = {parts[role].stored.name: rounding for role, rounding in roundings_of(ffn, "weights").items()}
    tensors = tensors | {name: without_ties(tensors[name], rounding) for name, rounding in roundings.items()}
    ours = tensors | {name: rounded(tensors[name], rounding) for name, rounding in roundings.items()}
    return matrices_in(parts, ours), tensors


def with_rounded_inputs(ffn: LayerFfn, extras: Extras) -> Extras:
    steps = {role: partial(rounded, rounding=rounding) for role, rounding in roundings_of(ffn, "inputs").items()}
    return replace(extras, roundings=steps)


def probes_far_from_ties(ffn: LayerFfn, matrices: Matrices, extras: Extras, ruler: Ruler, form: Form | None) -> Tensor:
    """Without a form, `h` is not known, and only the FFN's own input is heeded."""
    directions = (noise(TOKENS, ffn.up.inputs, seed) for seed in range(_DRAWS))
    x = castable(torch.cat([ruler.spread(each) for each in directions])).to(matrices.up.device)
    inputs = {"gate": x, "up": x}
    if form:
        inputs["down"] = Trial(matrices, extras, x).hidden(Variant(form))
    unrounded, least = replace(extras, roundings={}), torch.ones(len(x), device=x.device)
    for role, rounding in roundings_of(ffn, "inputs").items():
        if role in inputs:
            least = least.minimum(margins(unrounded.before(role, inputs[role]), rounding))
    best = least.reshape(_DRAWS, TOKENS).argmax(0)
    return x.reshape(_DRAWS, TOKENS, -1)[best, range(TOKENS)]
