"""Tell a checkpoint that mlx-lm wrote."""

import re

from ffn_inspect.checkpoint import Checkpoint

_MLX_FORMAT = re.compile(rb'"format"\s*:\s*"mlx"')


def is_for_mlx(checkpoint: Checkpoint) -> bool:
    """MLX has names of its own, and its conversions are not meant for transformers."""
    if checkpoint.quantization and checkpoint.quantization.method == "mlx":
        return True
    return any(_MLX_FORMAT.search(checkpoint.source.peek(file, 0, 4096)[0]) for file in checkpoint.files[:1])
