"""A whole case as we compute it: a dense FFN, or a mixture with its branches."""

from contextlib import closing
from itertools import accumulate
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.compute.batches import padded_rows
from ffn_inspect.compute.forward import narrow
from ffn_inspect.compute.mixture import Groups, Parts, choose, combined, routed_in_groups, shared_output
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.rivals import Trial, Variant
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.forms import Form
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

    def output(operands: Operands, x: Tensor) -> Tensor:
        y, its_peaks = _output_and_peaks(operands.on(x), loaded.computable_form(operands))
        peaks.copy_(peaks.maximum(its_peaks))
        return y

    def experts(groups: Groups) -> Tensor:
        y, its_peaks = _of_experts(loaded, groups)
        peaks.scatter_reduce_(0, groups.tokens, its_peaks, "amax")
        return y

    if not loaded.case.is_routed:
        return Recomputation({"output": output(loaded.ffn(loaded.case.ffn), tokens.x)}, peaks)
    mixture = loaded.whole()
    parts = {role: w.to(tokens.x.dtype) if w.is_floating_point() else w for role, w in loaded.parts.items()}
    routed = routed_in_groups(mixture, parts, tokens.x, choose(mixture, parts, *tokens), experts)
    shared = None
    for ffn in loaded.case.ffn.shared:
        shared = shared_output(mixture, parts, tokens.x, output(loaded.shared(ffn, tokens.x), tokens.x))
    fields = fields_of(mixture, parts, Branches(routed, shared))
    return Recomputation(fields, peaks.maximum(fields["output"].abs().amax(-1)))


def _of_experts(loaded: LoadedCase, groups: Groups) -> tuple[Tensor, Tensor]:
    """The output and the peak of each row."""
    counts = groups.counts
    starts = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    outputs = torch.empty_like(groups.inputs)
    peaks = groups.inputs.new_empty(len(groups.inputs))
    with closing(loaded.batches(list(counts), max(counts.values()))) as batches:
        for batch in batches:
            rows = padded_rows([starts[n] for n in batch.numbers], [counts[n] for n in batch.numbers], loaded.device)
            first = batch.experts[0]
            trial = replace(first, matrices=batch.matrices).on(groups.inputs[rows])
            outputs[rows], peaks[rows] = _output_and_peaks(trial, loaded.computable_form(first))
    return outputs, peaks


def _output_and_peaks(trial: Trial, form: Form) -> tuple[Tensor, Tensor]:
    hidden = trial.hidden(Variant(form))
    y = narrow(trial.matrices, hidden, trial.extras)
    on_the_way = [values for values in (trial.gate, trial.up, hidden, y) if values is not None]
    return y, torch.cat(on_the_way, -1).abs_().amax(-1)


def fields_of(mixture: Mixture, parts: Parts, branches: Branches) -> dict[str, Tensor]:
    output = combined(mixture, parts, *branches)
    if branches.shared is None:
        return {"output": output}
    return {"routed": branches.routed, "shared": branches.shared, "output": output}
