"""Set a batch of experts against the reference at once."""

import math
from collections.abc import Callable

import torch

from ffn_inspect.compute.forward import forward
from ffn_inspect.compute.probing.probes import errors_of_each, one_probe_a_scale, rulers_for
from ffn_inspect.verify.loaded_case import Batch, LoadedCase, Operands
from ffn_inspect.verify.references import Runnable
from ffn_inspect.verify.references.containment import contained
from ffn_inspect.verify.results import UnconfirmedError, Verdict


def agreements(loaded: LoadedCase, batch: Batch, theirs_of: Callable[[Operands], Runnable]) -> dict[int, Verdict]:
    """By number, the experts that `judge_ffn` would verify without rivals. It is left to say why of any other.

    Another expert has shown the form, so one probe at each scale is enough to show that these weights are in place.
    """
    first = batch.experts[0]
    form, tolerance = loaded.form(first.ffn), loaded.tolerance()
    if form != first.ffn.form or not first.can_compute(form):
        return {}
    rulers = rulers_for(batch.matrices, first.extras, [form])
    scales = list(rulers[0].scales)
    x = one_probe_a_scale(batch.matrices, rulers)
    ours = forward(batch.matrices, form, x, first.extras)
    outputs = []
    try:
        with contained("running the experts"):  # once for all, which spares each of them the cost
            for expert, probes in zip(batch.experts, x, strict=True):
                theirs = theirs_of(expert)
                outputs.append(theirs(probes))
    except UnconfirmedError:
        return {}
    all_errors = errors_of_each(torch.stack(outputs), ours, scales)
    return {
        number: Verdict(status="verified", errors=errors, tolerance=tolerance, against=theirs.title)
        for number, errors in zip(batch.numbers, all_errors, strict=True)
        if max(errors.values(), default=math.inf) <= tolerance
    }
