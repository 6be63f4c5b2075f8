"""Find the matrices that make up FFN blocks, from their names and shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import permutations

from msgspec import Struct

from ffn_inspect.checkpoint import Quantization, Weight
from ffn_inspect.detect.architecture import Architecture, Known
from ffn_inspect.detect.catalog.special_cases import RESIZING_UP
from ffn_inspect.detect.config import EXPERT_COUNT_KEYS, part_of, size_of
from ffn_inspect.detect.from_tensors.geometry import (
    Biases,
    Reading,
    Shape,
    Variants,
    holds_a_matrix,
    readings,
    resizing,
)
from ffn_inspect.detect.names import (
    CONVENTIONS,
    NUMBER,
    Names,
    is_bias,
    is_numbered,
    matrix_name,
    matrix_names,
    pattern_of,
    serves_something_else,
    sounds_like_ffn,
)
from ffn_inspect.detect.networks import holders_of_layers, is_beside_layers
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import layouts_written_by

# Matrices that live beside an FFN's without being among them.
_BYSTANDER = re.compile(
    r"^((image_|audio_|shared_expert_)?gate|router\w*|wg|receptance)$"
    r"|conv$|norm|attn|attention|lora|latent|expert_|_mix_"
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
        self.biases: Biases = defaultdict(dict)
        self.free: dict[str, dict[Shape, Variants]] = defaultdict(dict)
        self.packed: set[str] = set()  # in a way that is not known, so that their shapes say nothing
        matrices = []
        for weight in weights:
            if weight.has_unknown_packing:
                self.packed.add(matrix_name(weight.name))
            elif is_bias(weight.name):
                _add_variant(self.biases[weight.name].setdefault(weight.shape[-1:], []), weight)
            elif holds_a_matrix(weight.shape) and is_numbered(weight.name):
                matrices.append(weight)
        names = _names_of(matrices)
        for weight in matrices:
            _add_variant(self.free[names[weight.name]].setdefault(weight.shape, []), weight)
        self.in_module: dict[str, set[str]] = defaultdict(set)
        for name in (*self.free, *self.packed):
            path, _, last = name.rpartition(".")
            self.in_module[path].add(last)

    def blocks_at(self, path: str, names: Names, end_to_end: int | None = None) -> Iterator[tuple[Reading, ...]]:
        """One set of readings for each size of expert that is stored under these names."""
        gates, ups, downs = (self.free.get(f"{path}.{name}", {}) for name in (names.gate, names.up, names.down))
        downs_by_size = by_key(downs, math.prod)
        is_mostly_fused = _elements(ups) > 1.5 * _elements(downs)
        for up_shape, up in ups.items():
            gate = gates.get(up_shape) if names.gate else None
            if names.gate and not gate:
                continue
            if names.up == RESIZING_UP:
                yield from filter(None, (tuple(resizing(up, down, self.biases)) for down in downs.values()))
                continue
            size = math.prod(up_shape)
            # A fused matrix is twice as large as down. So is the up of an expert that is twice as wide as another.
            sizes = [size // 2, size] if is_mostly_fused else [size, size // 2]
            for down_shape in (shape for size in sizes for shape in downs_by_size.get(size, ())):
                if found := tuple(readings(gate, up, downs[down_shape], self.biases, end_to_end)):
                    yield found
                    break

    def claim(self, found: Found) -> Found:
        for name in (found.names.gate, found.names.up, found.names.down):
            self.free.pop(f"{found.path}.{name}", None)
        return found


def _names_of(matrices: list[Weight]) -> dict[str, str]:
    """By weight. Only matrices that are about as large may be an FFN's together; a wrapper's adapters are smaller."""
    names = {weight.name: matrix_name(weight.name) for weight in matrices}
    by_module = by_key(matrices, lambda weight: names[weight.name].rpartition(".")[0])
    for weight in matrices:
        if others := by_module.get(names[weight.name]):
            peers = [other.name for other in others if 2 * other.elements >= weight.elements]
            names[weight.name] = matrix_names([weight.name, *peers])[0]
    return names


def _add_variant(variants: Variants, weight: Weight) -> None:
    is_commonest = bool(variants) and weight.count > variants[0].count
    variants.insert(0 if is_commonest else len(variants), weight)


def _elements(by_shape: dict[Shape, Variants]) -> int:
    return sum(weight.elements for variants in by_shape.values() for weight in variants)


def find_blocks(weights: Iterable[Weight], scheme: Quantization | None, architecture: Architecture) -> list[Found]:
    matrices = _Matrices(weights)
    found = list(_by_name(matrices, architecture))
    found += _as_outlined(matrices, architecture.outlined, taken={block.path for block in found})
    # The codes and codebooks of an unknown quantizer can chain up like two matrices.
    if not scheme or layouts_written_by(scheme.method):
        found += _by_shape(matrices, taken={block.path for block in found})
    patterns = {block.pattern for block in found}
    holders = holders_of_layers(patterns)
    strays = {pattern for pattern in patterns if is_beside_layers(pattern, holders)}
    strays -= {pattern for pattern in strays if _is_known(architecture, pattern)}
    return [block for block in found if block.pattern not in strays]


def _is_known(architecture: Architecture, pattern: str) -> bool:
    """Whether the catalog or the code has an FFN in a module of this name."""
    ending = pattern.rpartition(NUMBER)[2]
    return any(known.site.at.endswith(ending) for known in (*architecture.from_code, *architecture.known))


def _by_name(matrices: _Matrices, architecture: Architecture) -> Iterator[Found]:
    """Three matrices before two, so that a gate is never overlooked."""
    by_last_word: dict[str, list[Names]] = defaultdict(list)
    for names in sorted(
        dict.fromkeys([*(k.site.names for k in (*architecture.from_code, *architecture.known)), *CONVENTIONS]),
        key=_has_no_gate,
    ):
        by_last_word[names.down.rpartition(".")[2]].append(names)
    sites_at: dict[str, list[Known]] = {}
    for name in list(matrices.free):
        for names in by_last_word.get(name.rpartition(".")[2], ()):
            path = name.removesuffix(f".{names.down}")
            if f"{path}.{names.up}" not in matrices.free or not is_numbered(path):
                continue
            pattern = pattern_of(path)
            if pattern not in sites_at:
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


def _as_outlined(matrices: _Matrices, outlined: Iterable[tuple[str, Names]], taken: set[str]) -> Iterator[Found]:
    for path, names in outlined:
        if path in taken:
            continue
        pattern, is_named = pattern_of(path), names.gate is None or "gate" in names.gate
        blocks = [Found(path, pattern, names, found, is_named) for found in matrices.blocks_at(path, names)]
        yield from [matrices.claim(found) for found in blocks if _is_plausible(found)]


def _has_no_gate(names: Names) -> bool:
    return names.gate is None


def _leaves_out_a_gate(matrices: _Matrices, path: str, pattern: str, names: Names) -> bool:
    """Whether the FFN's module has a third matrix, so that calling it plain would be a guess."""
    third = {name for name in matrices.in_module[path] if not _BYSTANDER.search(name)} - {names.up, names.down}
    if names.gate or not third:
        return False
    # Outside such a module, the sign is that the two are of one shape, as gate and up are.
    up, down = (matrices.free.get(f"{path}.{name}", {}).keys() for name in (names.up, names.down))
    return sounds_like_ffn(pattern) or (up == down and all(len(set(shape)) > 1 for shape in up))


def _is_plausible(found: Found) -> bool:
    """Adapters, squeeze-and-excite blocks and prediction heads use the same names, but do not widen."""
    if not any(reading.biases_fit for reading in found.readings):
        return False
    if sounds_like_ffn(found.pattern):
        return True
    return found.readings[0].width > found.readings[0].hidden_size and not serves_something_else(found.pattern)


def _by_shape(matrices: _Matrices, taken: set[str]) -> Iterator[Found]:
    """Modules that are called an FFN and hold two or three matrices with names of their own."""
    for path, inside in matrices.in_module.items():
        members = [name for name in inside if f"{path}.{name}" in matrices.free and not _BYSTANDER.search(name)]
        if len(members) not in (2, 3):
            continue
        pattern = pattern_of(path)
        if not sounds_like_ffn(pattern) or path.endswith((".lora_A", ".lora_B")):  # those hold adapters by name
            continue
        if any(f"{path}.{name}" in matrices.packed and not _BYSTANDER.search(name) for name in inside):
            continue
        if len(members) == 2 and _are_gate_and_up(matrices, path, members):
            continue
        # Beside an FFN, matrices of one shape are tables, such as keys and values.
        if path in taken and len({shape for name in members for shape in matrices.free[f"{path}.{name}"]}) == 1:
            continue
        members.sort(key=_reading_order)
        orders = [Names(None, *members)] if len(members) == 2 else [Names(*order) for order in permutations(members)]
        for names in orders:
            is_named = names.gate is None or ("gate" in names.gate and "gate" not in names.up)
            blocks = (Found(path, pattern, names, found, is_named) for found in matrices.blocks_at(path, names))
            if plausible := list(filter(_is_plausible, blocks)):
                yield from map(matrices.claim, plausible)
                break


def _are_gate_and_up(matrices: _Matrices, path: str, members: list[str]) -> bool:
    """Whether the two are of one shape, and the module around theirs has a matrix that would take them back."""
    first, second = (set(matrices.free[f"{path}.{name}"]) for name in members)
    outer = path.rpartition(".")[0]
    beside = (matrices.free.get(f"{outer}.{name}", {}) for name in matrices.in_module.get(outer, ()))
    return first == second and any(shape[::-1] in first for shapes in beside for shape in shapes)


def _reading_order(name: str) -> tuple[bool, bool, str]:
    """Gate, up, down, as far as the words tell; else `w1` before `w2`."""
    is_down = re.search(r"down|out|4h_to_h|c_proj|^w_?o$|^value$|^w2", name.lower()) is not None
    return is_down, "gate" not in name, name
