"""Reading the bytes of an FFN block. It needs no torch, so it can run in a thread while torch is imported."""

from msgspec import Struct

from ffn_inspect.checkpoint import Checkpoint, RawWeight, Weight
from ffn_inspect.detect.blocks import Block, Ffn
from ffn_inspect.errors import InspectError
from ffn_inspect.progress import Progress, no_progress


class RawBlock(Struct, frozen=True):
    """The bytes of one FFN or one expert, by projection: `gate`, `up` and `down`."""

    ffn: Ffn
    block: Block
    weights: dict[str, RawWeight]
    biases: dict[str, RawWeight]


def read_block(
    checkpoint: Checkpoint, ffn: Ffn, block: Block, expert: int | None = None, progress: Progress = no_progress
) -> RawBlock:
    """Read the matrices and biases of a block, or only those of one of its experts."""
    wanted: dict[tuple[str, bool], tuple[Weight, int]] = {}
    for role, projection in block.projections.items():
        projection = projection.of_expert(checkpoint, expert)
        wanted[role, False] = projection.weight, projection.inputs * projection.outputs
        if projection.bias:
            wanted[role, True] = projection.bias, projection.outputs

    def read(item: tuple[Weight, int]) -> RawWeight:
        weight, elements = item
        if weight.per_expert:
            only = min(checkpoint.expert_ids(weight), default=None) if expert is None and weight.count == 1 else expert
            return checkpoint.read_weight(weight, only, progress=progress)
        if weight.elements == elements:  # not a stack, or a bias that all experts share
            return checkpoint.read_weight(weight, progress=progress)
        if expert is None or not elements or weight.elements % elements:
            raise InspectError(f"{weight.name} is {list(weight.shape)}, where {elements:,} values were expected")
        return checkpoint.read_weight(weight, expert, weight.elements // elements, progress)

    raws = dict(zip(wanted, checkpoint.source.map(read, wanted.values()), strict=True))
    weights = {role: raw for (role, is_bias), raw in raws.items() if not is_bias}
    return RawBlock(ffn, block, weights, {role: raw for (role, is_bias), raw in raws.items() if is_bias})
