"""Reading a case's bytes ahead of their use. It needs no torch, so it goes on while torch is imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import Matrix, StoredMatrix, open_weight, stored_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.neighbours import transformed_by_bias
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.verify.plan import Case

Parts = dict[str, Matrix]


class RawCase(Struct, frozen=True):
    """All of a case but its routed experts, as it is not yet known which of those are needed."""

    case: Case
    parts: dict[str, Parts]  # of each FFN, by the name of its down projection
    others: dict[str, StoredMatrix]  # by name: the weights of extras and of the mixture


def read_case(checkpoint: Checkpoint, case: Case, progress: Progress) -> RawCase:
    if case.unexplained:
        return RawCase(case, {}, {})
    single = [ffn for ffn in case.ffns if ffn.role != "routed_experts" and _is_one_matrix(ffn)]
    parts = {ffn.down.weight.name: read_parts(checkpoint, ffn, progress=progress) for ffn in single}
    weights: list[Weight] = [weight for ffn in case.ffns for extra in ffn.extras for weight in extra.weights.values()]
    if case.ffn.mixture:
        weights += case.ffn.mixture.weights.values()
    transformed = transformed_by_bias(weights)
    others = {
        weight.name: open_weight(checkpoint, weight, bias_of=transformed.get(weight.name)).stored
        for weight in weights
        if not weight.per_expert
    }
    list(checkpoint.source.map(StoredMatrix.raw, others.values()))
    return RawCase(case, parts, others)


def read_parts(
    checkpoint: Checkpoint, ffn: LayerFfn, expert: int | None = None, progress: Progress = no_progress
) -> Parts:
    parts = ffn.matrices(checkpoint, expert)
    list(checkpoint.source.map(lambda stored: stored.raw(progress), stored_of(parts.values())))
    return parts


def _is_one_matrix(ffn: LayerFfn) -> bool:
    return ffn.down.weight.elements == ffn.down.inputs * ffn.down.outputs


@contextmanager
def interruptible(progress: Progress) -> Iterator[Progress]:
    """Downloads that report to it stop once the context is left, so that an error or Ctrl-C does not wait for them."""
    is_over = Event()

    def report(label: str, done: int, total: int) -> None:
        if is_over.is_set():
            raise InspectError(f"{label} was interrupted")
        progress(label, done, total)

    try:
        yield report
    finally:
        is_over.set()
