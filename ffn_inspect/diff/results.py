"""What a comparison of two checkpoints finds."""

from functools import cached_property
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.inspection import Inspection

if TYPE_CHECKING:
    from ffn_inspect.diff.on_text.results import TextErrors

Relation = Literal[
    "identical",
    "close",
    "rescaled",
    "rotated",
    "padded",
    "pruned",
    "moved",
    "upcycled",
    "changed",
    "swapped",
    "transposed",
    "missharded",
    "misread",
    "permuted",
    "unrelated",
    "reshaped",
    "missing",
]
Status = Literal["same", "same_structure", "different", "unconfirmed"]

SAME = ("identical", "close")
TOO_MUCH = "more than quantization explains"
REPEATED = "repeated"  # the detail of a moved layer that B holds in another place too


class Place(Struct, frozen=True):
    """Where something is, by A's names unless only B has it. `role` is an FFN's, `mixture` or `unrecognised`."""

    tower: str
    stack: str
    layer: int | None
    module: str
    role: str


class Verdict(Struct, frozen=True):
    """How one matrix or vector of B relates to A's. `error` is ‖B − A‖ / ‖A‖, after any rearrangement is undone."""

    relation: Relation
    error: float | None = None
    detail: str | None = None
    allowed: float | None = None  # the error up to which it would be close
    harmless: bool = False  # the values differ by more than rounding, but the FFN computes the same

    @property
    def is_same(self) -> bool:
        """Whether the function is kept."""
        return self.harmless or self.relation in SAME


IDENTICAL = Verdict("identical", 0.0)


class Change(Struct, frozen=True):
    """One part of one layer, for the experts in which it has this relation. `error` is that of the worst."""

    place: Place
    part: str
    relation: Relation
    error: float | None = None
    detail: str | None = None
    experts: tuple[int, ...] = ()  # by B's numbers, unless B lacks them
    permutation: tuple[int, ...] = ()  # for each of `experts`, the expert of A that it holds
    router_followed: bool | None = None
    allowed: float | None = None  # as in `Verdict`
    harmless: bool = False
    source_layer: int | None = None  # the layer of A that B holds in this place, if it is another

    @property
    def is_same(self) -> bool:
        """False for a finding."""
        return self.harmless or self.relation in SAME


class Difference(Struct, frozen=True):
    """A difference that config and headers show. One that is not a `finding` is a matter of storage."""

    place: Place
    what: str
    a: str
    b: str
    finding: bool = True


class Gap(Struct, frozen=True):
    """Something that could not be compared."""

    reason: str
    place: Place | None = None


class OutputError(Struct, frozen=True):
    """The relative error of an FFN's output on shared probes; for experts, the root mean square over them."""

    place: Place
    error: float


class Tally(Struct, frozen=True):
    total: int = 0
    compared: int = 0
    changed: int = 0  # those whose function is not kept


class Diff(Struct, frozen=True, kw_only=True, dict=True):
    a: Inspection
    b: Inspection
    headers_only: bool
    tolerance: float | None
    structure: tuple[Difference, ...]
    changes: tuple[Change, ...]
    gaps: tuple[Gap, ...]
    output_errors: tuple[OutputError, ...]  # the largest first
    tallies: dict[str, Tally]  # by role
    other_tensors: tuple[int, int]  # how many of A's and of B's lie outside the comparison
    notes: tuple[str, ...]
    text: "TextErrors | None" = None  # if a text was given

    @property
    def status(self) -> Status:
        if not all(change.is_same for change in self.changes):
            return "different"
        if self.gaps:
            return "unconfirmed"
        return "same_structure" if self.headers_only else "same"

    def keeps_function(self, change: Change) -> bool | None:
        """`None` for a change that is harmless on conditions, in a layer where something could not be compared."""
        if change.harmless and (change.place.stack, change.place.layer) in self._layers_with_gaps:
            return None
        return change.is_same

    @cached_property
    def _layers_with_gaps(self) -> set[tuple[str, int | None]]:
        return {(gap.place.stack, gap.place.layer) for gap in self.gaps if gap.place}


class Ledger:
    """Collects results as they are found."""

    def __init__(self) -> None:
        self.structure: list[Difference] = []
        self.changes: list[Change] = []
        self.gaps: dict[Gap, None] = {}
        self.output_errors: list[OutputError] = []
        self.tallies: dict[str, Tally] = {}

    def differ(self, place: Place, what: str, a: str, b: str, relation: Relation = "changed") -> None:
        """A finding of the headers is a change too, so that `changes` alone tells a script whether all is well."""
        self.structure.append(Difference(place, what, a, b))
        self.changes.append(Change(place, what, relation, detail=f"{a} → {b}"))

    def excuse(self, place: Place, what: str) -> None:
        """A finding of the headers that the values have shown to be a matter of storage."""
        self.changes = [change for change in self.changes if (change.place, change.part) != (place, what)]
        for at, difference in enumerate(self.structure):
            if (difference.place, difference.what) == (place, what):
                self.structure[at] = replace(difference, finding=False)

    def skip(self, reason: str, place: Place | None = None) -> None:
        self.gaps[Gap(reason, place)] = None

    def count(self, role: str, total: int, compared: int, changed: int) -> None:
        old = self.tallies.get(role, Tally())
        self.tallies[role] = Tally(old.total + total, old.compared + compared, old.changed + changed)
