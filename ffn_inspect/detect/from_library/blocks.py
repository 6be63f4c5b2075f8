"""Find the blocks of a checkpoint that lie at a library model's sites, and read their matrices."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct

from ffn_inspect.checkpoint import Weight
from ffn_inspect.checkpoint.projection import Projection
from ffn_inspect.detect.catalog.libraries import LibrarySite, Step
from ffn_inspect.detect.names import pattern_of
from ffn_inspect.detect.neighbours import Neighbours
from ffn_inspect.groups import by_key


class Block(Struct, frozen=True):
    path: str
    site: LibrarySite
    projections: dict[str, Projection]
    steps: tuple[dict[str, Weight], ...]  # the weights of each of the site's, by their last names


class Survey(Struct, frozen=True):
    """Every weight that is named as a matrix of a site is in one of these."""

    readings: list[list[Block]]  # of each FFN; there are several if tensors cannot tell its sites apart
    look_alikes: list[Weight]  # in blocks that are known to be no FFN
    resizing: list[Weight]  # in sound blocks that have more or fewer outputs than inputs
    misfits: list[Weight]


def survey(weights: Sequence[Weight], sites: Sequence[LibrarySite], neighbours: Neighbours) -> Survey:
    by_pattern = by_key(weights, lambda weight: pattern_of(weight.name))
    by_name = by_key(weights, lambda weight: weight.name)
    readings: dict[tuple[str, str], list[Block]] = defaultdict(list)
    look_alikes, resizing, misfits = [], [], []
    for site in sites:
        for path, matrices in _named_as(site, by_pattern).items():
            are_kernels = all(math.prod(matrix.shape[2:]) > 1 for matrix in matrices)
            if are_kernels or any(neighbours.under(f"{path}.{module}") for module in site.unless):
                look_alikes += matrices
            elif block := _read(path, site, by_name, neighbours):
                readings[path, site.down].append(block)
            elif _is_resizing(matrices, site):
                resizing += matrices
            else:
                misfits += matrices
    found = [_with_most_steps(blocks) for blocks in readings.values()]
    placed = {projection.weight.name for blocks in found for projection in blocks[0].projections.values()}
    others = []
    for candidates in (look_alikes, resizing, misfits):
        others.append([weight for weight in dict.fromkeys(candidates) if weight.name not in placed])
        placed.update(weight.name for weight in candidates)
    return Survey(found, *others)


def _named_as(site: LibrarySite, by_pattern: dict[str, list[Weight]]) -> dict[str, list[Weight]]:
    """By the path of their block: its gate, up and down, as far as they are stored."""
    found = defaultdict(list)
    for module in _modules(site).values():
        ending = f".{module}.weight"
        for weight in by_pattern.get(pattern_of(site.at + ending), ()):
            if weight.name.endswith(ending):  # and not another member of the same `Sequential`
                found[weight.name.removesuffix(ending)].append(weight)
    return found


def _is_resizing(matrices: list[Weight], site: LibrarySite) -> bool:
    """As where a stage begins, or takes a skip connection in. A larger kernel makes no FFN either."""
    if len(matrices) != len(_modules(site)) or any(len(matrix.shape) < 2 for matrix in matrices):
        return False
    up, down = matrices[-2].shape, matrices[-1].shape
    return up[0] == (2 if site.fused else 1) * down[1] and (up[1] != down[0] or up[2:] != down[2:])


def _modules(site: LibrarySite) -> dict[str, str]:
    return {role: module for role, module in (("gate", site.gate), ("up", site.up), ("down", site.down)) if module}


def _with_most_steps(blocks: list[Block]) -> list[Block]:
    """A site that leaves a stored norm or gate out is not the one."""

    def explained(block: Block) -> int:
        return len(block.projections) + sum(map(len, block.steps))

    most = max(map(explained, blocks))
    return [block for block in blocks if explained(block) == most]


def _read(path: str, site: LibrarySite, by_name: dict[str, list[Weight]], neighbours: Neighbours) -> Block | None:
    projections = {}
    for role, module in _modules(site).items():
        matrices, biases = (by_name.get(f"{path}.{module}.{last}", []) for last in ("weight", "bias"))
        if len({matrix.shape for matrix in matrices}) != 1 or not _is_pointwise(matrices[0]):
            return None
        projections[role] = _projection(matrices, biases, site, role)
    steps = tuple(dict(_step_weights(path, step, by_name, neighbours)) for step in site.steps)
    has_all_steps = all(own or not step.module for step, own in zip(site.steps, steps, strict=True))
    return Block(path, site, projections, steps) if has_all_steps and _chain_up(projections, site) else None


def _is_pointwise(weight: Weight) -> bool:
    is_matrix = len(weight.shape) > 1 and 0 not in weight.shape
    return is_matrix and set(weight.shape[2:]) <= {1} and not weight.has_unknown_packing


def _projection(matrices: list[Weight], biases: list[Weight], site: LibrarySite, role: str) -> Projection:
    outputs, inputs = matrices[0].shape[:2]
    rows = _own_share(outputs, site.up_shared, inputs) if role == "up" else None
    columns = _own_share(inputs, site.down_shared, outputs) if role == "down" else None
    return Projection(
        weight=matrices[0],
        bias=biases[0] if biases else None,
        inputs=inputs if columns is None else len(columns),
        outputs=outputs if rows is None else len(rows),
        variants=(*matrices[1:], *biases[1:]),
        rows=rows,
        columns=columns,
    )


def _own_share(length: int, shared: tuple[int, int] | None, hidden_size: int) -> range | None:
    if shared is None:
        return None
    before, after = shared
    return range(before * hidden_size, length - after * hidden_size)


def _chain_up(projections: dict[str, Projection], site: LibrarySite) -> bool:
    down = projections["down"]
    outputs = 2 * down.inputs if site.fused else down.inputs
    widening = [projection for role, projection in projections.items() if role != "down"]
    return down.inputs > 0 and all((p.outputs, p.inputs) == (outputs, down.outputs) for p in widening)


def _step_weights(
    path: str, step: Step, by_name: dict[str, list[Weight]], neighbours: Neighbours
) -> Iterator[tuple[str, Weight]]:
    if step.module:
        module = f"{path}.{step.module}"
        for weight in by_name.get(module, ()):  # a bias that has no module of its own
            yield "bias", weight
        for weight in neighbours.under(module):
            yield weight.name.removeprefix(f"{module}."), weight
