"""ModelOpt's NVFP4 for the stacked experts of Llama 4 and gpt-oss: `[E, K/2, N]`, packed and scaled down the inputs."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from ffn_inspect.layouts.families import Family
from ffn_inspect.layouts.layout import Match
from ffn_inspect.layouts.nvfp4 import NVFP4
from ffn_inspect.layouts.scheme import Quantization

if TYPE_CHECKING:
    from ffn_inspect.layouts.dtypes import Floats
    from ffn_inspect.layouts.rows import Rows


def recognise(family: Family, scheme: Quantization) -> Match | None:
    scale = family.get("scale")
    if len(family.values.shape) != 3 or not family.holds_bytes or not scale:
        return None
    experts, pairs, outputs = family.values.shape
    if scale.shape != (experts, pairs / 8, outputs):
        return None
    shape = (experts, 2 * pairs, outputs)
    return Match(NVFP4_STACKED, shape, bits=4, needs=("scale", "global_scale"), block=NVFP4.block, scales=scale.shape)


def decode(rows: "Rows") -> "Floats":
    return rows.multiply(rows.fp4_down(), rows.per_block("scale") * rows.per_matrix("global_scale"))


NVFP4_STACKED = replace(NVFP4, name="nvfp4_stacked", methods=("fp8", "modelopt"), decode=decode, has_inputs_first=True)
