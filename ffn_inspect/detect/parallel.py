"""Over how many devices an FFN can be split, as tensor parallelism cuts it: along its width."""

from ffn_inspect.detect.inspection import Ffn
from ffn_inspect.formats.gguf.types import QUANTIZED

USUAL_SIZES = (1, 2, 4, 8, 16, 32, 64)


def scale_spans(ffn: Ffn) -> set[int]:
    """How many neighbouring units of the width share a scale, in each quantized matrix. A cut must not part them."""
    spans = set()
    for block in ffn.blocks:
        for name, projection in block.projections.items():
            if shared := projection.weight.block:
                spans.add(shared[1] if name == "down" else shared[0])
            if name == "down" and (kind := QUANTIZED.get(projection.weight.values.dtype)):
                spans.add(kind.values)  # the groups within one of ggml's blocks share a second scale
    # A scale for the whole axis is simply copied to every device.
    return {span for span in spans if 1 < span < (ffn.intermediate_size or 0)}


def splits_evenly(ffn: Ffn, devices: int) -> bool:
    """Whether each device gets the same width, in whole scale blocks. The width must be known."""
    share, rest = divmod(ffn.intermediate_size or 0, devices)
    return devices == 1 or (share > 0 and rest == 0 and all(share % span == 0 for span in scale_spans(ffn)))
