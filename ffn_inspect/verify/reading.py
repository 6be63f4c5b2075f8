"""Reading a case's bytes ahead of their use. It needs no torch, so it goes on while torch is imported."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from threading import Event
from typing import TypeVar

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint, RawWeight
from ffn_inspect.detect.blocks import Projection
from ffn_inspect.detect.reading import RawBlock, read_block
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress
from ffn_inspect.verify.plan import Case

Item = TypeVar("Item")
Result = TypeVar("Result")


class RawCase(Struct, frozen=True):
    """All of a case but its routed experts, as it is not yet known which of those are needed."""

    case: Case
    blocks: dict[str, RawBlock]  # by the name of the down projection
    others: dict[str, RawWeight]  # by name: the weights of extras and of the mixture


def read_case(checkpoint: Checkpoint, case: Case, progress: Progress) -> RawCase:
    blocks = {
        subject.block.down.weight.name: read_block(checkpoint, subject.ffn, subject.block, progress=progress)
        for subject in case.subjects
        if subject.ffn.role != "routed_experts" and _is_one_matrix(subject.block.down)
    }
    weights = [w for subject in case.subjects for extra in subject.block.extras for w in extra.weights.values()]
    weights += case.mixture.weights.values() if case.mixture else ()
    others = checkpoint.source.map(checkpoint.read_weight, (weight for weight in weights if not weight.per_expert))
    return RawCase(case, blocks, {raw.weight.name: raw for raw in others})


def _is_one_matrix(projection: Projection) -> bool:
    return projection.weight.elements == projection.inputs * projection.outputs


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


@contextmanager
def read_ahead(read: Callable[[Item], Result], items: Iterable[Item], depth: int) -> Iterator[Iterator[Result]]:
    """The results in order. Reading starts at once, and stays at most `depth` items ahead of the caller."""
    pool, waiting = ThreadPoolExecutor(depth), iter(items)
    started = deque(pool.submit(read, item) for item in islice(waiting, depth))

    def results() -> Iterator[Result]:
        while started:
            started[0].result()
            started.extend(pool.submit(read, item) for item in islice(waiting, 1))
            yield started.popleft().result()

    try:
        yield results()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
