"""Quantized layouts: how each is recognised, what its numbers are, and what error it causes.

Importing this costs no numpy. The numbers themselves are in `ffn_inspect.layouts.values`.
"""

from ffn_inspect.layouts.families import is_bookkeeping, is_packed
from ffn_inspect.layouts.layout import Layout, Rounding
from ffn_inspect.layouts.registry import (
    held_dtype,
    is_plain_cast,
    layout_of,
    layouts_written_by,
    rounding_of,
    storage_of,
)
from ffn_inspect.layouts.scheme import Quantization
from ffn_inspect.layouts.weight import RawWeight, Transform, Weight

__all__ = [
    "Layout",
    "Quantization",
    "RawWeight",
    "Rounding",
    "Transform",
    "Weight",
    "held_dtype",
    "is_bookkeeping",
    "is_packed",
    "is_plain_cast",
    "layout_of",
    "layouts_written_by",
    "rounding_of",
    "storage_of",
]
