"""The scales within ggml's blocks. Their codes hold no NaN or infinity, so nothing has to be dequantized."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ffn_inspect.formats.gguf.types import QUANTIZED

# The bytes of a block that hold its scale and its minimum, as in `ggml-common.h`. The other types begin with one.
_PLACES = {
    "Q4_1": slice(0, 4),
    "Q5_1": slice(0, 4),
    "Q4_K": slice(0, 4),
    "Q5_K": slice(0, 4),
    "Q2_K": slice(-4, None),
    "Q3_K": slice(-2, None),
    "Q6_K": slice(-2, None),
    "TQ1_0": slice(-2, None),
    "TQ2_0": slice(-2, None),
    "IQ1_M": slice(-8, None),
    "MXFP4": slice(0, 1),
    "NVFP4": slice(0, 4),
}
_DTYPES = {"MXFP4": "F8_E8M0", "NVFP4": "F8_E4M3"}


def scale_dtype(ggml_type: str) -> str:
    return _DTYPES.get(ggml_type, "F16")


def scales_of(data: memoryview, ggml_type: str) -> NDArray[Any]:
    """The bytes of the scales of whole blocks."""
    blocks = np.frombuffer(data, np.uint8).reshape(-1, QUANTIZED[ggml_type].nbytes)
    scales = np.ascontiguousarray(blocks[:, _PLACES.get(ggml_type, slice(0, 2))])
    if ggml_type == "IQ1_M":  # its scale is spread over the top four bits of four words
        nibbles = scales.view("<u2") >> 12
        scales = (nibbles << np.array([0, 4, 8, 12], "<u2")).sum(1, dtype="<u2")
    return scales.reshape(-1).view(np.uint8)
