"""One dense FFN or one expert, with what has been measured of it so far."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.errors import InspectError, RefusedError, UnreachableError
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.marks import (
    CLOSER,
    FULL,
    GLANCE,
    SECOND,
    Leans,
    Ties,
    direction_of,
    leans_of,
    sample,
    sample_rows,
    ties_of,
)
from ffn_inspect.trained.quantized import Flaw, flaws_of
from ffn_inspect.trained.results import SIGN, Doubt, Fault, Kind, Subject
from ffn_inspect.trained.sampling import Look, Sampler

_FEWEST = 16  # channels or hidden dimensions
TOO_SMALL = "the matrices are too small to show anything"
_AT_ONCE = 16

Item = TypeVar("Item")
Result = TypeVar("Result")


class Member(Struct, eq=False, kw_only=True):
    ffn: LayerFfn
    expert: int | None
    ties: Ties  # these two on the largest sample so far
    leans: Leans | None
    size: float  # of the values of its smallest matrix
    direction: Floats | None  # the way that it leans, until its router has been read
    flaws: tuple[Flaw, ...]

    @property
    def has_signal(self) -> bool:
        leans = (self.leans.gate, self.leans.up) if self.leans else ()
        return max([self.ties.strongest.score, *leans]) >= SIGN

    @property
    def has_odd_leans(self) -> bool:
        """Neither gate nor up leans alone, in a form where one should."""
        leans = self.leans
        return bool(leans and not (leans.look_sound or leans.prove_swap or broken_symmetry(self.ffn)))

    @property
    def is_settled(self) -> bool:
        return self.ties.are_firm and not self.has_odd_leans

    @property
    def experts(self) -> tuple[int, ...]:
        return () if self.expert is None else (self.expert,)

    def fault(self, kind: Kind, cause: str, figures: str, roles: Sequence[str], *, is_proven: bool = True) -> Fault:
        names = (self.ffn.projections.get(role, self.ffn.up).weight.name for role in roles)
        return Fault(
            kind=kind,
            cause=cause,
            figures=figures,
            path=self.ffn.path,
            tensors=tuple(dict.fromkeys(names)),
            experts=self.experts,
            is_proven=is_proven,
        )

    def doubt(self, subject: Subject, reason: str) -> Doubt:
        return Doubt(subject=subject, reason=reason, path=self.ffn.path, experts=self.experts)


def broken_symmetry(ffn: LayerFfn) -> str | None:
    """Why negating a channel's up row and down column would change what this FFN computes."""
    norm = ffn.extra("norm")
    if ffn.form.up_offset:
        return "the form adds a constant to up, so that up can lean too"
    if norm and norm.values.get("type") not in ("rms", "l2"):
        return "a norm subtracts the mean of the channels, so that up can lean too"
    if ffn.extra("clipping"):
        return "up is clipped to bounds of its own, so that it can lean too"
    return None


def peer_key(ffn: LayerFfn) -> tuple[str, str, bool]:
    """Equal for the FFNs at one place in the layers of one stack."""
    return ffn.stack, ffn.module, ffn.mtp


def experts_of(checkpoint: Checkpoint, ffn: LayerFfn) -> Sequence[int | None]:
    if not ffn.experts:
        return [None]
    return ffn.down.expert_numbers(checkpoint) or range(ffn.experts)


def in_batches(checkpoint: Checkpoint, read: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Several at once where that is faster, but few enough that their samples take little memory."""
    for start in range(0, len(items), _AT_ONCE):
        yield from checkpoint.source.map(read, items[start : start + _AT_ONCE])


def unless_unreadable(read: Callable[..., Result], *arguments: Any) -> Result | str:
    """Or why not. Damage is for other rules to report, but a failure of the network ends the command."""
    try:
        return read(*arguments)
    except (UnreachableError, RefusedError):
        raise
    except InspectError as error:
        return error.message


def is_too_small(ffn: LayerFfn) -> bool:
    return min(ffn.up.inputs, ffn.down.inputs) < _FEWEST


def sampler_of(checkpoint: Checkpoint, ffn: LayerFfn, expert: int | None) -> Sampler:
    if is_too_small(ffn):
        raise InspectError(TOO_SMALL)
    if unusual := ffn.extra("factors") or ffn.extra("rounding"):
        raise InspectError(f"what training leaves in such weights has not been measured ({unusual.text})")
    matrices = ffn.matrices(checkpoint, expert)
    width, hidden = matrices["up"].shape
    if ("gate" in matrices and matrices["gate"].shape != (width, hidden)) or matrices["down"].shape[1] != width:
        raise InspectError("the shapes of the matrices do not fit together")
    # A tie to down needs it to write into the space that up reads from.
    if matrices["down"].shape[0] != hidden or ffn.extra("latent"):
        if "gate" not in matrices:
            raise InspectError("down writes into another space than up reads from")
        del matrices["down"]
    return Sampler(matrices)


def glance_at(checkpoint: Checkpoint, ffn: LayerFfn, expert: int | None) -> Member:
    """Whatever shows some signal, but not enough, is sampled further at once, while its bytes are at hand."""
    sampler = sampler_of(checkpoint, ffn, expert)
    sampled = sample(sampler, GLANCE)
    ties, leans = ties_of(sampled), leans_of(sampled)
    member = Member(
        ffn=ffn,
        expert=expert,
        ties=ties,
        leans=leans,
        size=min(each.size for each in sampled.values()),
        direction=direction_of(sampled, leans) if ffn.mixture else None,
        flaws=tuple(flaws_of(sampler)),
    )
    if member.has_signal and not member.flaws:
        look_closer(member, sampler)
    return member


def look_closer(member: Member, sampler: Sampler, looks: tuple[Look, ...] = (SECOND, CLOSER, FULL)) -> None:
    """Take each larger sample until the ties and the leans are settled."""
    for look in looks:
        if member.leans and member.has_odd_leans and not member.leans.are_both_proven:
            member.leans = leans_of(sample_rows(sampler, look))
        if not member.ties.are_firm:
            member.ties = ties_of(sample(sampler, look))
        sampler.forget()
