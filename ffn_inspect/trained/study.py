"""Sample every FFN that is asked for, and gather what the weights say."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.errors import InspectError
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.trained.gates import judge_gate
from ffn_inspect.trained.marks import direction_of, sample_rows
from ffn_inspect.trained.members import Member, glance_at, sampler_of
from ffn_inspect.trained.results import Doubt, Fault, GateEvidence, LayerScores, Study
from ffn_inspect.trained.routers import RouterReading, read_router
from ffn_inspect.trained.sampling import Look
from ffn_inspect.trained.stacks import TOO_WEAK, Stack

_FOR_ROUTERS = Look(channels=0, dimensions=4096, leaning_rows=256)
_Outcome = Fault | Doubt | GateEvidence | LayerScores


def study_weights(
    checkpoint: Checkpoint,
    ffns: Sequence[LayerFfn],
    *,
    all_ffns: Sequence[LayerFfn] = (),
    experts: Sequence[int] | None = None,
    progress: Progress = no_progress,
) -> Study:
    """`all_ffns` may be sampled to see what a suspect lacks. With only some `experts`, no router is tested."""
    ffns = [ffn for ffn in ffns if ffn.is_stored]
    total = sum(len(_experts_of(ffn, experts)) for ffn in ffns)
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("sampling channels", done, total)

    peers = by_key((ffn for ffn in all_ffns or ffns if ffn.is_stored), _place)
    outcomes: list[_Outcome] = []
    for place, asked in by_key(ffns, _place).items():
        outcomes += _study_stack(checkpoint, asked, peers[place], experts, advance)
    faults = tuple(each for each in outcomes if isinstance(each, Fault))
    faulty = {fault.path for fault in faults}
    return Study(
        faults=faults,
        doubts=tuple(dict.fromkeys(each for each in outcomes if isinstance(each, Doubt))),
        gates=tuple(each for each in outcomes if isinstance(each, GateEvidence)),
        scores=tuple(
            replace(each, has_fault=each.path in faulty) for each in outcomes if isinstance(each, LayerScores)
        ),
        ffns=total,
    )


def _place(ffn: LayerFfn) -> tuple[str, str, bool]:
    return ffn.stack, ffn.module, ffn.mtp


def _experts_of(ffn: LayerFfn, experts: Sequence[int] | None) -> Sequence[int | None]:
    if not ffn.experts:
        return [None]
    return range(ffn.experts) if experts is None else experts


def _study_stack(
    checkpoint: Checkpoint,
    ffns: list[LayerFfn],
    peers: list[LayerFfn],
    experts: Sequence[int] | None,
    advance: Callable[[int], None],
) -> Iterator[_Outcome]:
    def glance(place: tuple[LayerFfn, int | None]) -> Member | Doubt:
        ffn, expert = place
        try:
            return glance_at(checkpoint, ffn, expert)
        except InspectError as error:
            reason = error.message.replace(f"{ffn.path}.", "")
            return Doubt(subject="channels", reason=reason, path=ffn.path, expert=expert)

    members: list[Member] = []
    routers: dict[str, RouterReading] = {}
    for ffn in ffns:
        glances = list(checkpoint.source.map(glance, [(ffn, expert) for expert in _experts_of(ffn, experts)]))
        own = [each for each in glances if isinstance(each, Member)]
        yield from (each for each in glances if isinstance(each, Doubt))
        if reading := _router_of(checkpoint, ffn, own):
            routers[ffn.path] = reading
        if own:
            yield _scores(ffn, own, reading)
        for member in own:
            member.direction = None
            yield from _flaws(member)
        members += own
        advance(len(glances))

    stack = Stack(checkpoint, members, peers)
    judged = list(stack.judge())
    yield from judged
    if stack.is_untrained:
        return
    spoiled = {(each.path, each.experts) for each in judged if isinstance(each, Fault)}
    for member in members:
        is_spoiled = member.flaws or (member.ffn.path, () if member.expert is None else (member.expert,)) in spoiled
        if not is_spoiled and (outcome := judge_gate(member)):
            yield outcome
    for ffn in ffns:
        if ffn.mixture and experts is None:
            yield from _judge_router(ffn, routers.get(ffn.path))


def _flaws(member: Member) -> Iterator[Fault]:
    experts = () if member.expert is None else (member.expert,)
    for flaw in member.flaws:
        yield Fault(
            kind=flaw.kind,
            cause=flaw.cause,
            figures=flaw.figures,
            path=member.ffn.path,
            tensors=(flaw.tensor,),
            experts=experts,
        )


def _router_of(checkpoint: Checkpoint, ffn: LayerFfn, members: list[Member]) -> RouterReading | None:
    """If there is one matrix that reads what the experts read, and has a row for each of them."""
    weight = ffn.mixture.weights.get("router") if ffn.mixture else None
    leans = [member.direction for member in members if member.direction is not None]
    if weight is None or len(leans) != ffn.experts or ffn.extra("latent"):
        return None
    shape = ffn.experts, ffn.up.inputs
    if weight.shape not in (shape, shape[::-1]) or len({len(lean) for lean in leans}) > 1:
        return None
    try:
        router = open_weight(checkpoint, weight, transposed=weight.shape != shape).values()
        reading = read_router(router[:, : len(leans[0])], np.array(leans))
        is_settled = reading.misrouting or (reading.is_confirmed and not reading.has_strays)
        if is_settled or 2 * sum(member.has_signal for member in members) < len(members):
            return reading
        leans = list(checkpoint.source.map(partial(_direction, checkpoint), members))
    except InspectError:
        return None
    return read_router(router[:, : len(leans[0])], np.array(leans))


def _direction(checkpoint: Checkpoint, member: Member) -> Floats:
    return direction_of(sample_rows(sampler_of(checkpoint, member.ffn, member.expert), _FOR_ROUTERS), member.leans)


def _judge_router(ffn: LayerFfn, reading: RouterReading | None) -> Iterator[Fault | Doubt]:
    if reading is None:
        yield Doubt(subject="router", reason="the router cannot be set against the experts", path=ffn.path)
    elif reading.misrouting and ffn.mixture:
        yield Fault(
            kind="misrouted_experts",
            cause=reading.misrouting.cause,
            figures=reading.misrouting.figures,
            path=ffn.path,
            tensors=(ffn.mixture.weights["router"].name,),
            experts=reading.misrouting.experts,
        )
    elif not reading.is_confirmed:
        yield Doubt(subject="router", reason=TOO_WEAK, path=ffn.path)


def _scores(ffn: LayerFfn, members: list[Member], router: RouterReading | None) -> LayerScores:
    leans = [member.glanced[1] for member in members if member.glanced[1]]
    return LayerScores(
        path=ffn.path,
        stack=ffn.stack,
        module=ffn.module,
        layer=ffn.layer,
        tie=min(member.glanced[0] for member in members),
        gate_lean=min((each.gate for each in leans), default=None),
        up_lean=max((each.up for each in leans), default=None),
        router=router.score if router else None,
    )
