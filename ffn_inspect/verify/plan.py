"""Which blocks of a model to verify."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.blocks import Block, Ffn, Inspection
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.errors import InspectError
from ffn_inspect.spec import Spec
from ffn_inspect.verify.results import Precision
from ffn_inspect.verify.vectors import Fields
from ffn_inspect.wording import counted, ranges


class Subject(Struct, frozen=True):
    """One block, and what the user claims of it."""

    ffn: Ffn
    block: Block
    claim: Spec | None = None


class Case(Struct, frozen=True):
    """What is verified in one go: an FFN, or the routed experts of a layer with its router and shared experts."""

    name: str
    main: Subject
    mixture: Mixture | None = None
    shared: tuple[Subject, ...] = ()

    @property
    def is_routed(self) -> bool:
        return self.main.ffn.role == "routed_experts"

    @property
    def subjects(self) -> tuple[Subject, ...]:
        return self.main, *self.shared

    @property
    def kind(self) -> Hashable:
        blocks = [(id(subject.ffn), subject.block.down.weight.layout) for subject in self.subjects]
        return *blocks, self.mixture and (self.mixture.routing, *self.mixture.weights)


class Job(Struct, frozen=True):
    cases: list[Case]
    possible: list[Case]  # all that the model has
    all_experts: bool
    trust_remote_code: bool
    export: Path | None
    against: Path | None
    answered: dict[str, Fields]  # what `against` has for each case
    precision: Precision | None


def all_cases(inspection: Inspection, claim: Spec | None = None) -> list[Case]:
    """A claim is about the first tower, which is the text tower if there is one."""
    by_layer: dict[tuple[str, int], list[Subject]] = defaultdict(list)
    for ffn in inspection.ffns:
        if own_claim := claim if ffn.tower == inspection.ffns[0].tower else None:
            own_claim.resolve(ffn.form)  # so that an incomplete one is refused before any download
        for block in ffn.blocks:
            by_layer[ffn.stack, block.layer].append(Subject(ffn, block, own_claim))
    if not by_layer:
        what = "no FFN was found in" if inspection.checkpoint.weights else "there are no safetensors weights in"
        raise InspectError(f"nothing to verify: {what} {inspection.checkpoint.name}")
    mixtures = {(mixture.stack, mixture.layer): mixture for mixture in inspection.mixtures}
    stacks = list(dict.fromkeys(stack for stack, _ in by_layer))
    places = sorted(by_layer, key=lambda place: (stacks.index(place[0]), place[1]))
    cases = [case for place in places for case in _cases_in_layer(by_layer[place], mixtures.get(place))]
    names = Counter(case.name for case in cases)
    return [
        case if names[case.name] == 1 else replace(case, name=case.main.block.up.weight.name.removesuffix(".weight"))
        for case in cases
    ]


def _cases_in_layer(subjects: list[Subject], mixture: Mixture | None) -> Iterator[Case]:
    routed = next((subject for subject in subjects if subject.ffn.role == "routed_experts"), None)
    shared: tuple[Subject, ...] = ()
    if routed and mixture:
        shared = tuple(subject for subject in subjects if subject.ffn.role == "shared_experts")
        yield Case(mixture.path, routed, mixture, shared)
    for subject in subjects:
        if not (mixture and any(subject is taken for taken in (routed, *shared))):
            yield Case(subject.block.path, subject)


def chosen(cases: list[Case], layers: Collection[int], all_layers: bool) -> list[Case]:
    """By default the first case of each kind. Layers that predict further tokens have to be asked for by number."""
    if layers:
        present = {case.main.block.layer for case in cases}
        if absent := set(layers) - present:
            raise InspectError(f"there is no FFN in layer {min(absent)}", f"the layers with one are {ranges(present)}")
        return [case for case in cases if case.main.block.layer in layers]
    cases = [case for case in cases if not case.main.ffn.mtp] or cases
    return cases if all_layers else list(_first_of_each_kind(cases).values())


def named(cases: list[Case], names: Collection[str]) -> list[Case]:
    if unknown := set(names) - {case.name for case in cases}:
        hint = f"its blocks have names like {cases[0].name}; was the file exported from another model?"
        raise InspectError(f"this model has no FFN {min(unknown)}", hint)
    return [case for case in cases if case.name in names]


def not_covered(inspection: Inspection, cases: list[Case], done: list[Case]) -> Iterator[str]:
    kinds, names = {case.kind for case in done}, {case.name for case in done}
    left: dict[tuple[str, str], list[int]] = defaultdict(list)
    for case in (case for case in cases if case.name not in names):
        why = "alike, but not read" if case.kind in kinds else "MTP" if case.main.ffn.mtp else "of another kind"
        left[case.main.ffn.stack, why].append(case.main.block.layer)
    for (stack, why), layers in left.items():
        yield f"{stack} {ranges(layers, most=3)} ({why})"
    if unrecognised := inspection.unrecognised:
        yield f"{counted(len(unrecognised), 'tensor')} named like part of an FFN, such as {unrecognised[0].name}"


def _first_of_each_kind(cases: list[Case]) -> dict[Hashable, Case]:
    firsts: dict[Hashable, Case] = {}
    for case in cases:
        firsts.setdefault(case.kind, case)
    return firsts
