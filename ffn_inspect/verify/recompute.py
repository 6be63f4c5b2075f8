"""A whole case as we compute it: a dense FFN, or a mixture with its branches."""

from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from ffn_inspect.compute.mixture import Parts, choose, combined, routed_output, shared_output
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.rivals import Variant
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.verify.loaded_case import LoadedCase, Operands


class Branches(NamedTuple):
    routed: Tensor
    shared: Tensor | None


class Recomputation(NamedTuple):
    fields: dict[str, Tensor]  # `output` and, where there are shared experts, `routed` and `shared`
    peaks: Tensor  # [tokens]: the largest number on the way


def recompute(loaded: LoadedCase, tokens: Tokens) -> Recomputation:
    """Any tokens through a dense FFN or a mixture, whose experts are streamed, in the tokens' precision."""
    peaks = tokens.x.abs().amax(-1)

    def output(operands: Operands, x: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        trial, variant = operands.on(x), Variant(loaded.computable_form(operands))
        y = trial.output(variant)
        for values in (trial.gate, trial.up, trial.hidden(variant), y):
            if values is not None:
                peaks[rows] = peaks[rows].maximum(values.abs().amax(-1))
        return y

    if not loaded.case.is_routed:
        return Recomputation({"output": output(loaded.ffn(loaded.case.ffn), tokens.x)}, peaks)
    mixture = loaded.whole()
    parts = {role: w.to(tokens.x.dtype) if w.is_floating_point() else w for role, w in loaded.parts.items()}
    choice = choose(mixture, parts, *tokens)
    with closing(loaded.experts(choice.experts.unique().tolist())) as experts:
        routed = routed_output(
            mixture, parts, tokens.x, choice, lambda n, x: output(next(experts), x, torch.where(choice.experts == n)[0])
        )
    shared = None
    for ffn in loaded.case.ffn.shared:
        shared = shared_output(mixture, parts, tokens.x, output(loaded.ffn(ffn), tokens.x))
    fields = fields_of(mixture, parts, Branches(routed, shared))
    return Recomputation(fields, peaks.maximum(fields["output"].abs().amax(-1)))


def fields_of(mixture: Mixture, parts: Parts, branches: Branches) -> dict[str, Tensor]:
    output = combined(mixture, parts, *branches)
    if branches.shared is None:
        return {"output": output}
    return {"routed": branches.routed, "shared": branches.shared, "output": output}
