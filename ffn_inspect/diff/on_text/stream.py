"""Whether A's residual stream can stand for B's, as it is or once it is rotated."""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.diff.job import Job
from ffn_inspect.diff.on_text.inputs import is_within
from ffn_inspect.diff.pairing import Counterparts
from ffn_inspect.diff.results import Ledger
from ffn_inspect.diff.rotation import find_rotations
from ffn_inspect.diff.sampling import choose_members
from ffn_inspect.errors import InspectError

_EMBEDDING = re.compile(r"(embed\w*|wte|shared|token_embd)\.weight\Z")
_EMBEDDING_ROWS, _MOST_EMBEDDINGS = 64, 4
_SAME_BASIS = 0.5  # above the error of a 2-bit embedding; a rotated one has 1.4


def stream_rotations(
    a: Checkpoint, b: Checkpoint, pairs: Sequence[Counterparts], device: torch.device
) -> dict[str, Tensor]:
    """By A's stack, for those that B has rotated. The embeddings write into the stream, so they show its basis."""
    ours, theirs = _embeddings(a), _embeddings(b)
    if not ours or not theirs:
        raise InspectError("without the embeddings of both sides, it is not known that they share a residual stream")
    if any(_have_one_basis(a, one, b, other) for one in ours for other in theirs):
        return {}
    job = Job(a, b, None, Ledger())
    with np.errstate(all="ignore"):
        find_rotations(job, pairs, choose_members(pairs, None))
    if not job.rotations or job.ledger.changes or job.ledger.gaps:
        raise InspectError("B's embeddings are not A's, and no rotation is known to turn one model into the other")
    return {stack: torch.from_numpy(rotation).to(device) for stack, rotation in job.rotations.items()}


def _embeddings(checkpoint: Checkpoint) -> list[Weight]:
    """Those with the most rows, which are of tokens and not of positions."""
    tables = [weight for weight in checkpoint.weights if len(weight.shape) == 2 and _EMBEDDING.search(weight.name)]
    most = max((table.shape[0] for table in tables), default=0)
    return [table for table in tables if most and table.shape[0] == most][:_MOST_EMBEDDINGS]


def _have_one_basis(a: Checkpoint, one: Weight, b: Checkpoint, other: Weight) -> bool:
    common = min(one.shape[0], other.shape[0])
    start = common // 4  # past the reserved tokens, which may be untrained
    rows = slice(start, min(start + _EMBEDDING_ROWS, common))
    ours, theirs = torch.tensor(open_weight(a, one).values(rows)), torch.tensor(open_weight(b, other).values(rows))
    return is_within(ours, theirs, _SAME_BASIS)
