"""Find the matrices that make up FFN blocks, from their names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import permutations, product

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, part_of, size_of
from ffn_inspect.detect.geometry import Reading, readings
from ffn_inspect.detect.names import (
    CONVENTIONS,
    Names,
    is_numbered,
    matrix_name,
    pattern_of,
    serves_something_else,
    sounds_like_ffn,
)

# Matrices that live beside an FFN's without being among them.
_BYSTANDER = re.compile(
    r"^(gate|router|wg|receptance|shared_expert_gate)$|conv$|norm|attn|attention|lora|latent|expert_|_mix_"
)


class Found(Struct, frozen=True):
    path: str
    pattern: str
    names: Names
    readings: tuple[Reading, ...]  # never empty
    gate_is_named: bool = True  # else two matrices of one shape were taken for gate and up in name order


class _Matrices:
    """The weights of numbered layers that no block has claimed yet."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.by_name: dict[str, list[Weight]] = defaultdict(list)
        self.free: dict[str, list[Weight]] = defaultdict(list)
        for weight in weights:
            self.by_name[weight.name].append(weight)
            if len(weight.shape) > 1 and not weight.name.endswith("bias") and is_numbered(weight.name):
                self.free[matrix_name(weight.name)].append(weight)
        self.in_module: dict[str, set[str]] = defaultdict(set)
        for name in self.free:
            path, _, last = name.rpartition(".")
            self.in_module[path].add(last)

    def blocks_at(self, path: str, names: Names, end_to_end: int | None = None) -> Iterator[tuple[Reading, ...]]:
        """One set of readings for each size of expert that is stored under these names."""
        gates = {gate.shape: gate for gate in self.free.get(f"{path}.{names.gate}", [])}
        for up, down in product(self.free.get(f"{path}.{names.up}", []), self.free.get(f"{path}.{names.down}", [])):
            gate = gates.get(up.shape) if names.gate else None
            if (gate or not names.gate) and (found := tuple(readings(gate, up, down, self.by_name, end_to_end))):
                yield found

    def claim(self, found: Found) -> Found:
        for name in (found.names.gate, found.names.up, found.names.down):
            self.free.pop(f"{found.path}.{name}", None)
        return found


def find_blocks(weights: Iterable[Weight], architecture: Architecture) -> list[Found]:
    matrices = _Matrices(weights)
    return [*_by_name(matrices, architecture), *_by_shape(matrices)]


def _by_name(matrices: _Matrices, architecture: Architecture) -> Iterator[Found]:
    """Three matrices before two, so that a gate is never overlooked."""
    by_last_word: dict[str, list[Names]] = defaultdict(list)
    for names in sorted(dict.fromkeys([*(k.site.names for k in architecture.known), *CONVENTIONS]), key=_has_no_gate):
        by_last_word[names.down.rpartition(".")[2]].append(names)
    sites_at: dict[str, list[Known]] = {}
    for name in list(matrices.free):
        for names in by_last_word.get(name.rpartition(".")[2], ()):
            path = name.removesuffix(f".{names.down}")
            if f"{path}.{names.up}" not in matrices.free or not is_numbered(path):
                continue
            if (pattern := pattern_of(path)) not in sites_at:
                sites_at[pattern] = architecture.nearest(pattern)[1]
            site = next((known.site for known in sites_at[pattern] if known.site.names == names), None)
            if site is None and (names not in CONVENTIONS or _leaves_out_a_gate(matrices, path, pattern, names)):
                continue
            end_to_end = None
            if site and site.end_to_end:
                end_to_end = size_of(part_of(architecture.config, site.scope), EXPERT_COUNT_KEYS)
                if end_to_end is None:
                    continue
            blocks = [Found(path, pattern, names, found) for found in matrices.blocks_at(path, names, end_to_end)]
            yield from [matrices.claim(found) for found in blocks if site or _is_plausible(found)]


def _has_no_gate(names: Names) -> bool:
    return names.gate is None


def _leaves_out_a_gate(matrices: _Matrices, path: str, pattern: str, names: Names) -> bool:
    """Whether the FFN's module has a third matrix, so that calling it plain would be a guess."""
    third = {name for name in matrices.in_module[path] if not _BYSTANDER.search(name)} - {names.up, names.down}
    return names.gate is None and bool(third) and sounds_like_ffn(pattern)


def _is_plausible(found: Found) -> bool:
    """Adapters, squeeze-and-excite blocks and prediction heads use the same names, but do not widen."""
    if not any(reading.biases_fit for reading in found.readings):
        return False
    if sounds_like_ffn(found.pattern):
        return True
    return found.readings[0].width > found.readings[0].hidden_size and not serves_something_else(found.pattern)


def _by_shape(matrices: _Matrices) -> Iterator[Found]:
    """Modules that are called an FFN and hold two or three matrices with names of their own."""
    for path, inside in matrices.in_module.items():
        members = [name for name in inside if f"{path}.{name}" in matrices.free and not _BYSTANDER.search(name)]
        if len(members) not in (2, 3) or not sounds_like_ffn(pattern := pattern_of(path)):
            continue
        orders = [
            Names(None, *o) if len(o) == 2 else Names(*o) for o in permutations(sorted(members, key=_reading_order))
        ]
        for names in orders[:1] if len(members) == 2 else orders:
            is_named = names.gate is None or ("gate" in names.gate and "gate" not in names.up)
            blocks = (Found(path, pattern, names, found, is_named) for found in matrices.blocks_at(path, names))
            if plausible := list(filter(_is_plausible, blocks)):
                yield from map(matrices.claim, plausible)
                break


def _reading_order(name: str) -> tuple[bool, bool, str]:
    """Gate, up, down, as far as the words tell; else `w1` before `w2`."""
    is_down = re.search(r"down|out|4h_to_h|c_proj|^w_?o$|^value$|^w2", name.lower()) is not None
    return is_down, "gate" not in name, name
