"""8-bit floats `[N, K]`, with a power of two for each 32 inputs."""

from ffn_inspect.layouts import fp8
from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.grids import grid
from ffn_inspect.layouts.layout import Layout, Match
from ffn_inspect.layouts.scheme import Quantization

_BLOCK = (1, 32)


def recognise(family: Family, scheme: Quantization) -> Match | None:
    values, scale = family.values, family.get("scale")
    if not family.is_packed_matrix or not values.dtype.startswith("F8_"):
        return None
    has_its_scales = scale and family.has_byte_scales and scale.shape[-2:] == grid(values.shape, _BLOCK)
    if has_its_scales or scheme.mentions("mxfp8"):
        return Match(MXFP8, values.shape, bits=8)
    return None


MXFP8 = Layout(
    name="mxfp8",
    methods=("fp8", "mxfp8", "modelopt", "compressed-tensors", "mlx"),
    decode=fp8.decode,
    rounding=fp8.rounding,
    block=_BLOCK,
    code_dtypes={"U32": "F8_E4M3"},  # MLX packs four into a word
)
