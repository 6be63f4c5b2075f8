"""Which FFNs of a model to verify."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn, Unexplained
from ffn_inspect.errors import InspectError
from ffn_inspect.forms.spec import Spec
from ffn_inspect.groups import by_key
from ffn_inspect.verify.engines import Engine
from ffn_inspect.verify.results import Part, Precision, Verdict
from ffn_inspect.wording import counted, ranges


class Case(Struct, frozen=True):
    """What is verified in one go: an FFN, or the routed experts of a layer with its router and shared experts."""

    name: str
    ffn: LayerFfn
    claim: Spec | None = None

    @property
    def is_routed(self) -> bool:
        return self.ffn.role == "routed_experts"

    @property
    def ffns(self) -> tuple[LayerFfn, ...]:
        return self.ffn, *self.ffn.shared

    @property
    def unexplained(self) -> list[Unexplained]:
        return [item for ffn in self.ffns for item in ffn.unexplained]

    def is_claim_refuted_by(self, verdict: Verdict) -> bool:
        return self.claim is not None and any(ffn.form.spec == verdict.fits for ffn in self.ffns)

    def located(self, verdict: Verdict, part: Part) -> Verdict:
        stack, layer = self.ffn.stack, self.ffn.layer
        module = self.name.removeprefix(f"{stack}.{layer}")
        return replace(verdict, name=self.name, stack=stack, layer=layer, module=module, part=part)

    @property
    def kind(self) -> Hashable:
        ffns = [(ffn.likeness, ffn.is_stored and ffn.down.weight.layout) for ffn in self.ffns]
        mixture = self.ffn.mixture
        return *ffns, mixture and (mixture.routing, *mixture.weights)


class Job(Struct, frozen=True, kw_only=True):
    cases: list[Case]
    possible: list[Case]  # all that the model has
    is_of_whole_model: bool  # if so, tensors that lie where an FFN should be keep it from being verified
    all_experts: bool
    trust_remote_code: bool
    export: Path | None
    engine: Engine | None
    precision: Precision | None


def all_cases(inspection: Inspection, claim: Spec | None = None) -> list[Case]:
    """A claim is about the first tower, which is the text tower if there is one."""
    _refuse_without_ffns(inspection)
    ffns = inspection.layer_ffns
    with_their_mixture = {shared.down.weight.name for ffn in ffns for shared in ffn.shared if shared.is_stored}
    cases = []
    for ffn in ffns:
        own_claim = claim if ffn.tower == ffns[0].tower else None
        if own_claim:
            own_claim.resolve(ffn.form)  # so that an incomplete one is refused before any download
        if not (ffn.is_stored and ffn.down.weight.name in with_their_mixture):
            cases.append(Case(ffn.mixture.name if ffn.mixture else ffn.path, ffn, own_claim))
    names = Counter(case.name for case in cases)
    return [case if names[case.name] == 1 else replace(case, name=_longer_name(case.ffn)) for case in cases]


def _refuse_without_ffns(inspection: Inspection) -> None:
    name = inspection.checkpoint.name
    if not inspection.checkpoint.weights:
        raise InspectError(f"nothing to verify: there are no weights in {name}")
    if not inspection.layer_ffns:
        raise InspectError(f"nothing to verify: {inspection.why_no_ffn}")


def _longer_name(ffn: LayerFfn) -> str:
    """For FFNs that share a module."""
    return ffn.up.weight.name.removesuffix(".weight") if ffn.is_stored else ffn.path


def chosen(cases: list[Case], layers: Collection[int], all_layers: bool) -> list[Case]:
    """By default the first case of each kind. Layers that predict further tokens have to be asked for by number."""
    if layers:
        present = {case.ffn.layer for case in cases}
        if absent := set(layers) - present:
            raise InspectError(f"there is no FFN in layer {min(absent)}", f"the layers with one are {ranges(present)}")
        return [case for case in cases if case.ffn.layer in layers]
    cases = [case for case in cases if not case.ffn.mtp] or cases
    return cases if all_layers else [alike[0] for alike in by_key(cases, lambda case: case.kind).values()]


def named(cases: list[Case], names: Collection[str]) -> list[Case]:
    if unknown := set(names) - {case.name for case in cases}:
        hint = f"its blocks have names like {cases[0].name}; was the file exported from another model?"
        raise InspectError(f"this model has no FFN {min(unknown)}", hint)
    return [case for case in cases if case.name in names]


def not_covered(inspection: Inspection, cases: list[Case], done: list[Case]) -> Iterator[str]:
    kinds, names = {case.kind for case in done}, {case.name for case in done}
    left: dict[tuple[str, str], list[int]] = defaultdict(list)
    for case in (case for case in cases if case.name not in names):
        why = "MTP" if case.ffn.mtp else "of another kind"
        if case.kind in kinds:
            why = "alike, but not read"
        left[case.ffn.stack, why].append(case.ffn.layer)
    for (stack, why), layers in left.items():
        yield f"{stack} {ranges(layers, most=3)} ({why})"
    unrecognised = inspection.ownerless
    if unrecognised:
        yield f"{counted(len(unrecognised), 'tensor')} named like part of an FFN, such as {unrecognised[0].name}"
