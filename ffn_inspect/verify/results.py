"""What a verification finds."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.compute.probing.mistakes import Mistake
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form
from ffn_inspect.groups import by_key
from ffn_inspect.wording import counted, printable

Status = Literal["verified", "mismatch", "unconfirmed"]
Part = Literal["dense", "routed_experts", "shared_experts", "router", "routed_sum", "sum", "weights"]
Precision = Literal["float32", "float16", "bfloat16"]

# Relative L2 error. Rounding alone gives about 4e-7, 6e-4 and 5e-3; a clamp at 10 on the wrong side of SiLU, 4e-5.
TOLERANCES: dict[Precision, float] = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}


class UnconfirmedError(InspectError):
    """One comparison cannot be made. Its message becomes the `reason` of a verdict; it never reaches a caller."""


@contextmanager
def or_unconfirmed() -> Iterator[None]:
    """One FFN that we cannot recompute must not hide the verdicts on the others."""
    try:
        yield
    except InspectError as error:
        raise UnconfirmedError(error.message) from error


class Rival(Struct, frozen=True):
    name: str  # the text of `mistake`
    error: float  # at the scale where it is largest
    refuted: bool
    mistake: Mistake


class Verdict(Struct, frozen=True, kw_only=True):
    """One part of one layer, set against a reference or an engine."""

    name: str = ""  # the path of the FFN, or of the mixture that it is part of
    stack: str = ""
    layer: int = 0
    part: Part = "dense"
    status: Status
    reason: str | None = None  # always there unless it is verified
    form: str | None = None  # what was tested: a SPEC, or a router's rule
    formula: str | None = None
    origin: Literal["detected", "claimed", "identified"] = "detected"
    against: str | None = None  # the class that was run, `float64`, or an engine's precision
    tolerance: float = TOLERANCES["float32"]
    errors: dict[float, float] = {}  # by scale
    rivals: tuple[Rival, ...] = ()
    cause: Mistake | None = None  # how the other side departs from `form`
    fits: str | None = None  # the SPEC that the other side computes
    experts: tuple[int, ...] = ()  # those that took part
    expert_count: int | None = None
    notes: tuple[str, ...] = ()
    correction: str | None = None  # the one of `notes` which says that a guess of detection was wrong
    is_wrong_guess: bool = False  # the model's code refutes `form`, and nothing known takes its place
    uses_their_routing: bool = False  # the weights of the experts are the code's own, and no rule was tested
    module: str = ""  # `name` from after the layer number
    tested: Form | None = None  # `form` as a value, if it is a SPEC

    @property
    def mistake(self) -> str | None:
        return self.cause.text if self.cause else None

    @property
    def is_unexplained_mismatch(self) -> bool:
        return self.status == "mismatch" and self.cause is None

    def unconfirmed(self, reason: str | None) -> "Verdict":
        return replace(self, status="unconfirmed", reason=reason)


def unconfirmed(reason: str | UnconfirmedError) -> Verdict:
    return Verdict(status="unconfirmed", reason=str(reason))


class Coverage(Struct, frozen=True, kw_only=True):
    """What the status is about."""

    layers: int
    total_layers: int  # that have an FFN, in all stacks
    experts: int
    total_experts: int  # routed ones, in the layers that were read
    unread_tensors: int

    @property
    def text(self) -> str:
        words = f"the FFNs of {self.layers:,} of {counted(self.total_layers, 'layer')}"
        if self.total_experts:
            words += f", with {self.experts:,} of their {counted(self.total_experts, 'routed expert')}"
        if self.unread_tensors:
            words += f"; {counted(self.unread_tensors, 'other tensor was', 'other tensors were')} not read"
        return words


class Verification(Struct, frozen=True, kw_only=True):
    inspection: Inspection
    device: str
    reference: str | None  # whose code was run
    blocks: tuple[Verdict, ...]
    coverage: Coverage
    engine: tuple[Verdict, ...] = ()
    exported: tuple[str, ...] = ()  # the names of the blocks in the exported file
    is_complete: bool = True  # false if a block could not be exported, or an engine left one unanswered
    not_covered: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def status(self) -> Status:
        statuses = [verdict.status for verdict in (*self.blocks, *self.engine)]
        return worst(statuses if self.is_complete else [*statuses, "unconfirmed"])

    @property
    def corrections(self) -> tuple[str, ...]:
        """The guesses that gave way to the model's code. Every other command still takes them for true."""
        corrected = by_key((verdict for verdict in self.blocks if verdict.correction), lambda v: v.correction)
        return tuple(f"{same[0].name}: {correction}" for correction, same in corrected.items())

    @property
    def summary(self) -> str:
        """The status and its cause, such as `mismatch: model.layers.0.mlp: gate and up swapped`."""
        status = self.status
        telling = [verdict for verdict in (*self.engine, *self.blocks) if verdict.status == status]
        if status == "verified":
            return printable("; ".join([f"verified: {self.coverage.text}", *self.corrections]))
        causes = []
        for cause, same in by_key(telling, self._cause_of).items():
            first, *others = dict.fromkeys(verdict.name for verdict in same)
            causes.append(f"{first} and {len(others):,} more: {cause}" if others else f"{first}: {cause}")
        return printable(f"{status}: {'; '.join(causes or (*self.not_covered, *self.notes))}")

    def _cause_of(self, verdict: Verdict) -> str:
        cause = verdict.mistake or verdict.reason or "no known form fits"
        if not self.engine or verdict in self.engine:
            return cause
        if verdict.status == "mismatch":
            return f"{cause} (found in the model, not in the engine)"
        if worst(other.status for other in self.engine if other.name == verdict.name) == "verified":
            return f"the engine agrees with the formula, but no reference confirms that formula: {cause}"
        return f"no reference confirms the formula: {cause}"

    def __bool__(self) -> bool:
        """So that `assert verify_model(...)` is a test. pytest shows the `repr` of what failed it."""
        return self.status == "verified"

    def __repr__(self) -> str:
        return f"<{self.summary}>"


def worst(statuses: Iterable[Status]) -> Status:
    found = set(statuses)
    if "mismatch" in found:
        return "mismatch"
    return "verified" if found == {"verified"} else "unconfirmed"
