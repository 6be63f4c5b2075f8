"""What a study of the weights finds."""

from typing import Literal

from msgspec import Struct

Kind = Literal[
    "swapped_gate",
    "mixed_gate",
    "unmatched_channels",
    "misrouted_experts",
    "zero_points",
    "code_order",
    "scales",
]
Subject = Literal["channels", "gate", "router"]


class Fault(Struct, frozen=True, kw_only=True):
    kind: Kind
    cause: str  # a clause that is the same wherever the same mistake was made
    figures: str  # the measurements that show it here
    path: str  # of the FFN
    tensors: tuple[str, ...]
    experts: tuple[int, ...] = ()
    is_proven: bool = True  # false if an unusual architecture could look the same


class Doubt(Struct, frozen=True, kw_only=True):
    """A question that the weights leave open."""

    subject: Subject
    reason: str
    path: str
    expert: int | None = None
    is_untrained: bool = False  # nothing in its stack has any signal


class LayerScores(Struct, frozen=True, kw_only=True):
    """One FFN's scores on samples of equal size, so that layers compare. Of experts, each is the worst one's."""

    path: str
    stack: str
    module: str
    layer: int
    tie: float | None = None  # of the matrix that is least tied to the others
    gate_lean: float | None = None
    up_lean: float | None = None
    router: float | None = None
    has_fault: bool = False


class GateEvidence(Struct, frozen=True):
    """Which matrix the weights show to be the gate, where neither the catalog nor a name says."""

    path: str
    is_as_assumed: bool
    text: str


class Study(Struct, frozen=True, kw_only=True):
    faults: tuple[Fault, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    gates: tuple[GateEvidence, ...] = ()
    scores: tuple[LayerScores, ...] = ()
    ffns: int = 0  # how many FFNs and experts were sampled
