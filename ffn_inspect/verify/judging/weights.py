"""Test the arrangement of a case's weights, which a reference that reads the same tensors cannot."""

from collections.abc import Iterator, Sequence

from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key
from ffn_inspect.trained.study import study_weights
from ffn_inspect.verify.loaded_case import LoadedCase
from ffn_inspect.verify.results import Verdict
from ffn_inspect.wording import ranges


def judge_weights(loaded: LoadedCase, all_ffns: Sequence[LayerFfn]) -> Iterator[Verdict]:
    """A mismatch for each proven cause, in the FFNs and experts that were read. Sound weights add no verdict."""
    case = loaded.case
    if case.unexplained:
        return
    has_all = len(loaded.experts_read) == case.ffn.experts
    experts = None if has_all else sorted(loaded.experts_read)
    study = study_weights(loaded.checkpoint, case.ffns, all_ffns=all_ffns, experts=experts)
    proven = (fault for fault in study.faults if fault.is_proven)
    for cause, alike in by_key(proven, lambda fault: fault.cause).items():
        numbers = sorted({expert for fault in alike for expert in fault.experts})
        notes = [alike[0].figures, *([f"this concerns experts {ranges(numbers)}"] if numbers else [])]
        yield case.located(Verdict(status="mismatch", reason=cause, notes=tuple(notes)), "weights")
