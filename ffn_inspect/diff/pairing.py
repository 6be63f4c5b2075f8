"""Which FFN of B stands for which of A, whatever each calls it."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT, Weight
from ffn_inspect.detect.blocks import Block, Ffn, Inspection, Projection, expert_numbers
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.detect.names import pattern_of, sounds_like_ffn
from ffn_inspect.detect.stored import Neighbours
from ffn_inspect.diff.results import Place

Item = TypeVar("Item")
Expert = int | None  # `None` is the one member of an FFN that has no experts


class Side:
    """One checkpoint's FFN of one layer and role. From a config alone it has no `block`."""

    def __init__(
        self, inspection: Inspection, ffn: Ffn, layer: int | None, block: Block | None, mixture: Mixture | None
    ) -> None:
        self.checkpoint = inspection.checkpoint
        self.ffn = ffn
        self.block = block
        self.others: dict[str, Weight] = {}  # what else its module holds, by the name within it
        self.mixture = mixture
        # Such as Mistral's `params.json`. The form of a model with no config, or of an unknown type, stays unknown.
        has_typeless_config = bool(inspection.checkpoint.config) and not inspection.model_type
        self.is_formless = has_typeless_config and ffn.form.name == "unknown" and not ffn.activation_key
        self.place = Place(ffn.tower, ffn.stack, layer, ffn.module, ffn.role)

    @cached_property
    def experts(self) -> dict[Expert, bool]:
        """Each expert that has any tensor, and whether it has them all."""
        projections = self.block.projections.values() if self.block else ()
        found = [numbers for projection in projections for numbers in self._numbers(projection)]
        if not found or (self.ffn.role != "routed_experts" and all(len(numbers) == 1 for numbers in found)):
            return {None: True}
        whole = set.intersection(*found)
        return {number: number in whole for number in sorted(set.union(*found))}

    def _numbers(self, projection: Projection) -> Iterator[set[int]]:
        if projection.weight.per_expert:
            numbers = expert_numbers(self.checkpoint, projection.matrices)
            yield set(numbers)
            if bias := projection.bias:  # experts of other widths may have biases of this length too
                yield {number for number in numbers if self.checkpoint.tensor(bias.name.replace(EXPERT, str(number)))}
        elif self.ffn.experts:
            yield set(range(self.ffn.experts))


class Pair(Struct, frozen=True):
    a: Side
    b: Side


class Pairing(Struct, frozen=True):
    pairs: list[Pair]
    only_a: list[Side]
    only_b: list[Side]
    stacks: set[str]  # the names, on either side, of the stacks that have a counterpart


def pair_up(a: Inspection, b: Inspection) -> Pairing:
    stacks, lone_a, lone_b = match(_stacks(a), _stacks(b), _STACK_KEYS)
    only_a, only_b = ([side for stack in lone for side in stack] for lone in (lone_a, lone_b))
    pairs = []
    for stack_a, stack_b in stacks:
        matched, left_a, left_b = match(_by_position(stack_a), _by_position(stack_b), _BLOCK_KEYS)
        pairs += [_with_shared_form(one, other) for (_, one), (_, other) in matched]
        only_a += [side for _, side in left_a]
        only_b += [side for _, side in left_b]
    return Pairing(pairs, only_a, only_b, {stack[0].ffn.stack for both in stacks for stack in both})


def _with_shared_form(a: Side, b: Side) -> Pair:
    """A format that has no way to name a form cannot differ in it."""
    for side, other in ((a, b), (b, a)):
        if side.is_formless and side.ffn.form.gated == other.ffn.form.gated:
            side.ffn = replace(side.ffn, form=other.ffn.form)
    return Pair(a, b)


def _stacks(inspection: Inspection) -> list[list[Side]]:
    """MTP layers are a stack of their own, as one scheme numbers them on from the last layer and another from 0."""
    mixtures = {(mixture.stack, mixture.layer): mixture for mixture in inspection.mixtures}
    stacks: dict[tuple[str, bool], list[Side]] = defaultdict(list)
    for ffn in inspection.ffns:
        blocks = {block.layer: block for block in ffn.blocks}
        for layer in ffn.layers or (None,):
            mixture = mixtures.pop((ffn.stack, layer or 0), None) if ffn.role == "routed_experts" else None
            stacks[ffn.stack, ffn.mtp].append(Side(inspection, ffn, layer, blocks.get(layer or 0), mixture))
    _add_others(inspection, [side for stack in stacks.values() for side in stack])
    return [sorted(stack, key=lambda side: side.place.layer or 0) for stack in stacks.values()]


def _add_others(inspection: Inspection, sides: list[Side]) -> None:
    """Such as the bounds of a clipped projection: detection gives them no role, but they shape the output."""
    claimed = {id(weight) for side in sides if side.block for weight in side.block.weights}
    claimed |= {id(weight) for mixture in inspection.mixtures for weight in mixture.weights.values()}
    claimed |= set(map(id, inspection.unrecognised))
    left = Neighbours([weight for weight in inspection.checkpoint.weights if id(weight) not in claimed])
    for side in sides:
        if side.block and sounds_like_ffn(pattern_of(path := side.block.path)):
            side.others = {weight.name[len(path) + 1 :]: weight for weight in left.under(path)}


def _by_position(stack: list[Side]) -> list[tuple[int, Side]]:
    first = (stack[0].place.layer or 0) if stack[0].ffn.mtp else 0
    return [((side.place.layer or 0) - first, side) for side in stack]


def _kind(stack: list[Side]) -> Hashable:
    ffn = stack[0].ffn
    return ffn.tower, ffn.mtp


def _landmarks(stack: list[Side]) -> Hashable:
    """The words of a stack's name that conversions keep: which half of the model it is, and which stage."""
    return tuple(re.findall(r"encoder|decoder|(?<![^.])\d+(?![^.])", stack[0].ffn.stack))


def _size(stack: list[Side]) -> Hashable:
    return stack[0].ffn.hidden_size, len({side.place.layer for side in stack})


# From the strictest to the loosest. The last is for a file without a config, whose tower can only be guessed.
_STACK_KEYS: Sequence[Callable[[list[Side]], Hashable]] = (
    lambda stack: (stack[0].ffn.stack, stack[0].ffn.mtp),
    lambda stack: (_kind(stack), _landmarks(stack), _size(stack)),
    lambda stack: (_kind(stack), _landmarks(stack)),
    lambda stack: (_kind(stack), _size(stack)),
    _kind,
    lambda stack: (stack[0].ffn.mtp, _size(stack), stack[0].ffn.intermediate_size),
)
_BLOCK_KEYS: Sequence[Callable[[tuple[int, Side]], Hashable]] = (
    lambda item: (item[0], item[1].ffn.role, item[1].ffn.module, item[1].ffn.intermediate_size),
    lambda item: (item[0], item[1].ffn.role, item[1].ffn.module),
    lambda item: (item[0], item[1].ffn.role, item[1].ffn.intermediate_size),
    lambda item: (item[0], item[1].ffn.role),
    lambda item: (item[0], item[1].ffn.role == "routed_experts"),
)


def match(
    a: list[Item], b: list[Item], keys: Sequence[Callable[[Item], Hashable]]
) -> tuple[list[tuple[Item, Item]], list[Item], list[Item]]:
    """Pairs in A's order, and what is left of each side. Items of one key pair in order, if both have as many."""
    partner: dict[int, int] = {}
    for key in keys:
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (items, taken) in enumerate(((a, set(partner)), (b, set(partner.values())))):
            for at, item in enumerate(items):
                if at not in taken:
                    groups[key(item)][side].append(at)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs):
                partner.update(zip(ours, theirs, strict=True))
    taken = set(partner.values())
    return (
        [(a[at], b[partner[at]]) for at in sorted(partner)],
        [item for at, item in enumerate(a) if at not in partner],
        [item for at, item in enumerate(b) if at not in taken],
    )
