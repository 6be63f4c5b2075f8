"""Which FFN of B stands for which of A, whatever each calls it."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import EXPERT, Checkpoint
from ffn_inspect.detect.copies import tied_ffns
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.diff.results import Place
from ffn_inspect.groups import by_key

Item = TypeVar("Item")
Expert = int | None  # `None` is the one member of an FFN that has no experts
Members = dict[Expert, bool]
"""Each expert that has any matrix, and whether it has all its tensors."""


class Counterparts(Struct, frozen=True):
    a: LayerFfn
    b: LayerFfn
    members_a: Members
    members_b: Members
    is_moved: bool = False  # B holds it in another layer, by which it then goes, as one of A's may be in several

    @property
    def place(self) -> Place:
        return replace(place_of(self.a), layer=self.b.layer) if self.is_moved else place_of(self.a)


class Pairing(Struct, frozen=True):
    pairs: list[Counterparts]
    only_a: list[LayerFfn]
    only_b: list[LayerFfn]
    stacks: set[str]  # the names, on either side, of the stacks that have a counterpart


def place_of(ffn: LayerFfn) -> Place:
    return Place(ffn.tower, ffn.stack, ffn.layer if ffn.is_placed else None, ffn.module, ffn.role)


def pair_up(a: Inspection, b: Inspection) -> Pairing:
    stacks, lone_a, lone_b = match(_stacks(a), _stacks(b), _STACK_KEYS)
    only_a, only_b = ([ffn for stack in lone for ffn in stack] for lone in (lone_a, lone_b))
    pairs = []
    for stack_a, stack_b in stacks:
        matched, left_a, left_b = match(_by_position(stack_a), _by_position(stack_b), _FFN_KEYS)
        pairs += [counterparts(a, one, b, other) for (_, one), (_, other) in matched]
        only_a += [ffn for _, ffn in left_a]
        only_b += [ffn for _, ffn in left_b]
    only_a, only_b = _without_tied(only_a, a, b), _without_tied(only_b, b, a)
    return Pairing(pairs, only_a, only_b, {stack[0].stack for both in stacks for stack in both})


def counterparts(a: Inspection, one: LayerFfn, b: Inspection, other: LayerFfn) -> Counterparts:
    return Counterparts(
        a=_with_a_form(one, a, other),
        b=_with_a_form(other, b, one),
        members_a=members_of(a.checkpoint, one),
        members_b=members_of(b.checkpoint, other),
    )


def _without_tied(lone: list[LayerFfn], own: Inspection, other: Inspection) -> list[LayerFfn]:
    """A conversion to safetensors keeps a layer, and leaves out the block that it shares with an earlier one."""
    layers = {(stack.name, layer) for stack in other.stacks for layer in stack.layers}
    left_out = {ffn.path for ffn in tied_ffns(own) if (ffn.stack, ffn.layer) in layers}
    return [ffn for ffn in lone if ffn.path not in left_out]


def members_of(checkpoint: Checkpoint, ffn: LayerFfn) -> Members:
    holders: list[set[int]] = []  # for each matrix and bias, the experts that have it
    for projection in ffn.projections.values():
        if projection.weight.per_expert:
            numbers = projection.expert_numbers(checkpoint)
            holders.append(set(numbers))
            if projection.bias:  # experts of other widths may have biases of this length too
                bias = projection.bias.name
                holders.append({number for number in numbers if checkpoint.tensor(bias.replace(EXPERT, str(number)))})
        elif ffn.experts:
            holders.append(set(range(ffn.experts)))
    if not holders or (ffn.role != "routed_experts" and all(len(numbers) == 1 for numbers in holders)):
        return {None: True}
    whole = set.intersection(*holders)
    return {number: number in whole for number in sorted(set.union(*holders))}


def is_formless(ffn: LayerFfn, inspection: Inspection) -> bool:
    """Such as Mistral's `params.json`. The form of a model with no config, or of an unknown type, stays unknown."""
    has_typeless_config = bool(inspection.checkpoint.config) and not inspection.model_type
    return has_typeless_config and ffn.form.activation is None and not ffn.activation_key


def _with_a_form(ffn: LayerFfn, inspection: Inspection, counterpart: LayerFfn) -> LayerFfn:
    """A format that has no way to name a form cannot differ in it."""
    if is_formless(ffn, inspection) and ffn.form.gated == counterpart.form.gated:
        return replace(ffn, form=counterpart.form)
    return ffn


def _stacks(inspection: Inspection) -> list[list[LayerFfn]]:
    """MTP layers are a stack of their own, as one scheme numbers them on from the last layer and another from 0."""
    return list(by_key(inspection.layer_ffns, lambda ffn: (ffn.stack, ffn.mtp)).values())


def _by_position(stack: list[LayerFfn]) -> list[tuple[int, LayerFfn]]:
    first = stack[0].layer if stack[0].mtp else 0
    return [(ffn.layer - first, ffn) for ffn in stack]


def _kind(stack: list[LayerFfn]) -> Hashable:
    return stack[0].tower, stack[0].mtp


def _landmarks(stack: list[LayerFfn]) -> Hashable:
    """The words of a stack's name that conversions keep: which half of the model it is, and which stage."""
    return tuple(re.findall(r"encoder|decoder|(?<![^.])\d+(?![^.])", stack[0].stack))


def _size(stack: list[LayerFfn]) -> Hashable:
    return stack[0].hidden_size, len({ffn.layer for ffn in stack})


# From the strictest to the loosest. The last is for a file without a config, whose tower can only be guessed.
_STACK_KEYS: Sequence[Callable[[list[LayerFfn]], Hashable]] = (
    lambda stack: (stack[0].stack, stack[0].mtp),
    lambda stack: (_kind(stack), _landmarks(stack), _size(stack)),
    lambda stack: (_kind(stack), _landmarks(stack)),
    lambda stack: (_kind(stack), _size(stack)),
    _kind,
    lambda stack: (stack[0].mtp, _size(stack), stack[0].intermediate_size),
)
_FFN_KEYS: Sequence[Callable[[tuple[int, LayerFfn]], Hashable]] = (
    lambda item: (item[0], item[1].role, item[1].module, item[1].intermediate_size),
    lambda item: (item[0], item[1].role, item[1].module),
    lambda item: (item[0], item[1].role, item[1].intermediate_size),
    lambda item: (item[0], item[1].role),
    lambda item: (item[0], item[1].role == "routed_experts"),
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
