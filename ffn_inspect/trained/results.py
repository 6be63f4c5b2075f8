"""What a study of the weights finds, and the scores that it takes to find it."""

import math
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

_FFNS, _TESTS_OF_EACH, _RISK = 100_000, 100, 1e-4
# By the union bound, chance takes any score of such a model this high in fewer than one model of 10,000.
PROOF = math.sqrt(2 * math.log(_FFNS * _TESTS_OF_EACH / _RISK))
# Enough to stop looking, never to report a fault. Chance reaches it less than once in 3,000 tests.
SIGN = 4.0

NO_SIGNAL = "the weights show no sign of training"
TOO_WEAK = "the signal is too weak to tell"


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
    experts: tuple[int, ...] = ()


class LayerScores(Struct, frozen=True, kw_only=True):
    """One FFN's scores, on the sample that settled it. Of experts, each is the worst one's."""

    path: str
    stack: str
    module: str
    layer: int
    experts: int | None
    tie: float  # of the matrix that is least tied to the others
    gate_lean: float | None = None
    up_lean: float | None = None
    router: float | None = None
    has_fault: bool = False


class Study(Struct, frozen=True, kw_only=True):
    faults: tuple[Fault, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    scores: tuple[LayerScores, ...] = ()
    notes: tuple[str, ...] = ()


class UnreadScale(Struct, frozen=True):
    tensor: str
    reason: str
