"""What a repository's own Python says of its FFNs. The source is parsed and followed, and none of it is run."""

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.config import has_own_code
from ffn_inspect.detect.from_code.found import Code


def read_code(checkpoint: Checkpoint) -> Code:
    """Empty for a model without code of its own, which is also spared importing the reader."""
    if not has_own_code(checkpoint.config):
        return Code()
    from ffn_inspect.detect.from_code.reading import read

    return read(checkpoint)
