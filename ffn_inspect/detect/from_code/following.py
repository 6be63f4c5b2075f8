"""Follow one forward, and bring up to date what is known of the FFNs within its module."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ffn_inspect.detect.from_code.beside_experts import Uses, joining_of
from ffn_inspect.detect.from_code.contents import Contents, Held
from ffn_inspect.detect.from_code.describe import ffn_ending_in
from ffn_inspect.detect.from_code.feeders import feeders_in
from ffn_inspect.detect.from_code.interpreter.machine import Machine
from ffn_inspect.detect.from_code.interpreter.values import MISSING, Instance, Term, Value
from ffn_inspect.detect.from_code.mixtures import Forward, is_no_down, is_routed, with_router
from ffn_inspect.detect.from_code.projection_uses import projection_uses
from ffn_inspect.detect.from_code.surroundings import (
    NORMS,
    doubts_about_a_factor,
    doubts_about_bias,
    doubts_beside_experts,
    doubts_in_any_forward,
    doubts_in_own_forward,
)
from ffn_inspect.detect.from_code.unlisted_experts import alike_dense_ffns, unlisted_experts
from ffn_inspect.detect.names import sounds_like_ffn
from ffn_inspect.wording import printable


class Following:
    """`name` is the module's own. An owner may pass arguments to its FFN, or bypass its forward."""

    def __init__(
        self, machine: Machine, module: Instance, contents: Contents, run: Callable[[], Value], name: str
    ) -> None:
        self._machine, self._module, self._contents, self._name = machine, module, contents, name
        self._is_layer = name.isdecimal()
        self._trace: list[Term] = []
        machine.trace = self._trace
        self._result = machine.tried(run)
        machine.trace = None
        self._uses = projection_uses(machine, contents, self._trace, self._result)
        self._projections = [term for term in self._trace if term.op == "project"]
        self.expert_lists: list[str] = []  # the paths of those whose members were taken for dense FFNs

    def update_contents(self) -> bool:
        """Whether the forward tells anything new."""
        contents = self._contents
        unsettled = contents.unsettled
        open_downs = {held.parameters[0] for held in unsettled}
        kept = [held for held in contents.ffns if held.parameters[0] not in open_downs]
        again, new = self._read(kept, unsettled)

        routed = {parameter for held in (*contents.ffns, *new) if is_routed(held) for parameter in held.parameters}
        is_mixture = not self._is_layer and self._result is not MISSING and not routed.isdisjoint(self._uses)
        is_only_ffn = self._is_only_ffn(new, has_experts=bool(routed))
        again = [self._surrounded(held, is_in_mixture=is_mixture) for held in again]
        followed = [*again, *(self._surrounded(held, is_new=True, is_only_ffn=is_only_ffn) for held in new)]
        contents.ffns = [*kept, *followed]

        others = {contents.matrices[each]: self._uses[each] for each in contents.unclaimed if each in self._uses}
        forward = Forward(self._trace, self._result, others, self._machine, self._module)
        with_routers = [*kept, *with_router(followed, forward, self._is_layer)]
        contents.ffns = self._with_joinings(self._with_unlisted_experts_doubted(with_routers, forward))

        claimed = {contents.matrices[each] for held in followed if held.ffn.shape for each in held.parameters}
        contents.loose = [path for path in contents.loose if path not in claimed]
        if is_mixture:
            contents.not_downs += [name for name, own in others.items() if is_no_down(own, routed)]
        is_read_otherwise = any(old.ffn != now.ffn for old, now in zip(unsettled, again, strict=True))
        return bool(new) or is_read_otherwise or contents.ffns != with_routers

    def _read(self, kept: list[Held], unsettled: list[Held]) -> tuple[list[Held], list[Held]]:
        """The unsettled FFNs as this forward uses them, and those that no inner forward has shown."""
        settled = {held.parameters[0] for held in kept}
        read = {
            down: ffn_ending_in(self._machine, uses, self._contents, self._result)
            for down, uses in self._uses.items()
            if down not in settled
        }
        again = [_in_place_of(held, read.get(held.parameters[0])) for held in unsettled]
        known = {held.parameters[0] for held in unsettled}
        return again, [held for down, held in read.items() if held and down not in known]

    def _is_only_ffn(self, new: list[Held], has_experts: bool) -> bool:
        if self._is_layer and any(term.op in (*NORMS, "rsqrt") for term in self._trace):
            return False
        has_other_matrices = len(self._contents.matrices) > sum(len(held.parameters) for held in new)
        return not has_other_matrices or (sounds_like_ffn(f"#.{self._name}") and not has_experts)

    def _surrounded(
        self, held: Held, *, is_new: bool = False, is_only_ffn: bool = False, is_in_mixture: bool = False
    ) -> Held:
        """With a doubt if this forward does more to its input or output than an FFN's form can say."""
        if held.around or not held.ffn.shape:
            return held
        self._machine.spend_on(self._trace)
        own = self._uses_of([held])
        doubts = list(doubts_in_any_forward(own.ups, own.downs, self._trace))
        if is_only_ffn:
            doubts += doubts_in_own_forward(own.ups, own.downs, self._result, held.ffn.output_scale)
        elif is_new and held.ffn.factors != (1, 1) and held.ffn.output_scale == 1:
            doubts += doubts_about_a_factor(own.downs, self._trace)
        if is_in_mixture and not is_routed(held):
            doubts += doubts_beside_experts(own.ups, own.downs, self._result, held.ffn.output_scale)
        if is_new:
            doubts += self._doubts_about_biases(held)
        around = tuple(map(printable, doubts[:1]))
        feeders = self._feeders(held, own.ups) if is_only_ffn else held.ffn.feeders
        return replace(held, ffn=replace(held.ffn.doubted(around), feeders=feeders), around=around)

    def _feeders(self, held: Held, ups: list[Term]) -> tuple[str, ...]:
        prefix = f"{held.ffn.path}.".lstrip(".")
        names = feeders_in(self._module, ups, self._trace)
        return tuple(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def _doubts_about_biases(self, held: Held) -> Iterator[str]:
        for matrix in held.parameters:
            if matrix not in self._uses or is_routed(held):
                continue
            uses = self._uses[matrix]
            bias = self._contents.biases.get(matrix) or next(iter(uses[0].args[1].biases), None)
            if bias:
                yield from doubts_about_bias(bias, uses, self._trace, self._result)

    def _with_unlisted_experts_doubted(self, ffns: list[Held], forward: Forward) -> list[Held]:
        doubts: dict[str, tuple[str, ...]] = {}
        has_experts = any(held.ffn.is_routed for held in ffns)
        for alike in alike_dense_ffns(ffns):
            paths = [held.ffn.path for held in alike]
            experts = unlisted_experts(paths, self._uses_of(alike), forward, has_experts)
            if experts:
                doubts |= dict.fromkeys(paths, (experts.doubt,))
            if experts and experts.list_at:
                self.expert_lists.append(experts.list_at)
        return [replace(h, ffn=h.ffn.doubted(doubts[h.ffn.path])) if h.ffn.path in doubts else h for h in ffns]

    def _with_joinings(self, ffns: list[Held]) -> list[Held]:
        """The innermost forward that shows how an FFN is joined to routed experts decides."""
        experts = self._uses_of(list(filter(is_routed, ffns)))
        if not experts.downs:
            return ffns

        def with_joining(held: Held) -> Held:
            if is_routed(held) or held.ffn.joining or not held.ffn.shape:
                return held
            self._machine.spend_on(self._trace)
            joining = joining_of(self._uses_of([held]), experts, self._projections, self._result)
            return replace(held, ffn=replace(held.ffn, joining=joining))

        return list(map(with_joining, ffns))

    def _uses_of(self, ffns: list[Held]) -> Uses:
        """One module may stand for several of these FFNs."""
        ups = dict.fromkeys(parameter for held in ffns for parameter in held.parameters[1:])
        downs = dict.fromkeys(held.parameters[0] for held in ffns)
        return Uses(
            ups=[use for parameter in ups for use in self._uses.get(parameter, [])],
            downs=[use for parameter in downs for use in self._uses.get(parameter, [])],
        )


def _in_place_of(earlier: Held, held: Held | None) -> Held:
    """The owner's reading, with what only the FFN's own module and its list could tell."""
    if held is None or (not earlier.ffn.shape and "*" in earlier.ffn.path):
        return replace(earlier, is_settled=True)
    if earlier.ffn.shape and not held.ffn.shape:
        return replace(earlier, ffn=earlier.ffn.doubted(held.ffn.decision.doubts), is_settled=True)
    # A module that stands for several has the name of only one of them in the owner.
    path = earlier.ffn.path if earlier.ffn.names.down == held.ffn.names.down else held.ffn.path
    ffn = replace(held.ffn, path=path, output_scale=earlier.ffn.output_scale, joining=earlier.ffn.joining)
    ffn = replace(ffn, feeders=earlier.ffn.feeders)
    if ffn.shape and earlier.ffn.shape:
        ffn = replace(ffn, shape=replace(ffn.shape, experts=earlier.ffn.shape.experts))
    return replace(held, ffn=ffn.doubted(earlier.around), is_settled=True, around=earlier.around)
