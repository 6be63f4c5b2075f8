"""Sample every FFN that is asked for, and gather what the weights say."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.progress import Progress, no_progress
from ffn_inspect.trained.gates import judge_gate
from ffn_inspect.trained.input_scales import input_scale_fault
from ffn_inspect.trained.marks import direction_of, sample_rows
from ffn_inspect.trained.members import (
    TOO_SMALL,
    Member,
    experts_of,
    glance_at,
    in_batches,
    is_too_small,
    peer_key,
    sampler_of,
    unless_unreadable,
)
from ffn_inspect.trained.results import NO_SIGNAL, TOO_WEAK, Doubt, Fault, LayerScores, Study
from ffn_inspect.trained.routers import RouterReading, read_router
from ffn_inspect.trained.sampling import Look
from ffn_inspect.trained.stacks import Stack
from ffn_inspect.trained.statistics import on_one_thread

_FOR_ROUTERS = Look(channels=0, dimensions=4096, leaning_rows=512)
_Outcome = Fault | Doubt | LayerScores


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
    total = sum(ffn.experts or 1 for ffn in ffns)
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("sampling channels", done, total)

    peers = by_key((ffn for ffn in all_ffns or ffns if ffn.is_stored), peer_key)
    outcomes: list[_Outcome] = []
    with on_one_thread():
        for place, asked in by_key(ffns, peer_key).items():
            outcomes += _study_stack(checkpoint, asked, peers[place], experts, advance)
    faults = tuple(each for each in outcomes if isinstance(each, Fault))
    faulty = {fault.path for fault in faults}
    doubts = tuple(dict.fromkeys(each for each in outcomes if isinstance(each, Doubt)))
    silent = {doubt.path for doubt in doubts if doubt.reason == NO_SIGNAL}
    stacks = dict.fromkeys(ffn.stack for ffn in ffns if ffn.path in silent)
    return Study(
        faults=faults,
        doubts=doubts,
        notes=tuple(f"{stack}: no FFN shows the marks of training, as in a test model" for stack in stacks),
        scores=tuple(
            replace(each, has_fault=each.path in faulty) for each in outcomes if isinstance(each, LayerScores)
        ),
    )


def _study_stack(
    checkpoint: Checkpoint,
    ffns: list[LayerFfn],
    peers: list[LayerFfn],
    experts: Sequence[int] | None,
    advance: Callable[[int], None],
) -> Iterator[_Outcome]:
    members: list[Member] = []
    routers: dict[str, RouterReading] = {}
    for ffn in ffns:
        own: list[Member] = []
        if is_too_small(ffn):
            yield Doubt(subject="channels", reason=TOO_SMALL, path=ffn.path)
        else:
            numbers = experts if ffn.experts and experts is not None else experts_of(checkpoint, ffn)
            glances = in_batches(checkpoint, partial(unless_unreadable, glance_at, checkpoint, ffn), numbers)
            for expert, glance in zip(numbers, glances, strict=True):
                if isinstance(glance, Member):
                    own.append(glance)
                else:
                    reason = glance.replace(f"{ffn.path}.", "")
                    yield Doubt(
                        subject="channels", reason=reason, path=ffn.path, experts=() if expert is None else (expert,)
                    )
        if isinstance(fault := unless_unreadable(input_scale_fault, checkpoint, ffn), Fault):
            yield fault
        if isinstance(reading := unless_unreadable(_router_of, checkpoint, ffn, own), RouterReading):
            routers[ffn.path] = reading
        for member in own:
            member.direction = None
            yield from _flaws(member)
        members += own
        advance(ffn.experts or 1)

    stack = Stack(checkpoint, members, peers)
    judged = list(stack.judge())
    yield from judged
    for path, own in by_key(members, lambda member: member.ffn.path).items():
        yield _scores(own[0].ffn, own, routers.get(path))
    if stack.is_untrained:
        yield from (Doubt(subject="router", reason=NO_SIGNAL, path=ffn.path) for ffn in ffns if ffn.mixture)
        return
    spoiled = {(each.path, each.experts) for each in judged if isinstance(each, Fault)}
    for member in members:
        is_spoiled = member.flaws or (member.ffn.path, member.experts) in spoiled
        if not is_spoiled and (outcome := judge_gate(member)):
            yield outcome
    for ffn in ffns:
        if ffn.mixture and experts is None:
            yield from _judge_router(ffn, routers.get(ffn.path))


def _flaws(member: Member) -> Iterator[Fault]:
    for flaw in member.flaws:
        yield Fault(
            kind=flaw.kind,
            cause=flaw.cause,
            figures=flaw.figures,
            path=member.ffn.path,
            tensors=(flaw.tensor,),
            experts=member.experts,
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
    is_turned = weight.shape != shape or bool(ffn.mixture and ffn.mixture.is_router_turned)  # a square one may be
    router = open_weight(checkpoint, weight, transposed=is_turned).values()
    reading = read_router(router[:, : len(leans[0])], np.array(leans))
    is_settled = reading.is_confirmed and not (reading.has_strays or reading.misrouting)
    if is_settled or 2 * sum(member.has_signal for member in members) < len(members):
        return reading
    leans = list(in_batches(checkpoint, partial(_direction, checkpoint), members))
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
    elif reading.has_crossed_pair:
        reason = "two experts seem to have taken each other's places, but the signal is too weak to prove it"
        yield Doubt(subject="router", reason=reason, path=ffn.path)


def _scores(ffn: LayerFfn, members: list[Member], router: RouterReading | None) -> LayerScores:
    leans = [member.leans for member in members if member.leans]
    return LayerScores(
        path=ffn.path,
        stack=ffn.stack,
        module=ffn.module,
        layer=ffn.layer,
        experts=ffn.experts,
        tie=min(member.ties.weakest.score for member in members),
        gate_lean=min((each.gate for each in leans), default=None),
        up_lean=max((each.up for each in leans), default=None),
        router=router.score if router else None,
    )
