"""Start a job: its weights arrive while torch is imported, and the first become float32 while transformers is."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ffn_inspect.compute.model_code.process import TURN
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.progress import Progress
from ffn_inspect.threads import read_ahead
from ffn_inspect.verify.plan import Job
from ffn_inspect.verify.reading import RawCase, interruptible, read_case
from ffn_inspect.verify.results import Verification

if TYPE_CHECKING:
    import torch

_CASES_AHEAD = 2


def start(inspection: Inspection, job: Job, device: str | None, progress: Progress) -> Verification:
    checkpoint = inspection.checkpoint
    with interruptible(progress) as watch, ExitStack() as readers:

        def begin_reading() -> Iterator[RawCase]:
            read = partial(read_case, checkpoint, progress=watch)
            return readers.enter_context(read_ahead(read, job.cases, _CASES_AHEAD))

        begun = [begin_reading()]

        def attempt(place: "torch.device") -> Verification:
            from ffn_inspect.verify.loaded_case import LoadedCase

            raws = begun.pop() if begun else begin_reading()
            loaded_cases = map(partial(LoadedCase, checkpoint, place, progress), raws)
            with read_ahead(next, [loaded_cases], 1) as first:
                from ffn_inspect.verify.run import run

                return run(inspection, job, place, chain(first, loaded_cases), progress)

        with TURN:
            from ffn_inspect.compute.device import PLAIN_DEFAULTS, on_device

            with PLAIN_DEFAULTS.in_force():
                verification, notes = on_device(device, attempt)
    return replace(verification, notes=(*notes, *verification.notes))
