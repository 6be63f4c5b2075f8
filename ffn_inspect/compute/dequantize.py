"""From a weight's stored bytes to float32."""

import torch
from torch import Tensor

from ffn_inspect.checkpoint import RawWeight
from ffn_inspect.compute.dequantize_bits import to_torch


def dequantize(raw: RawWeight, device: torch.device | str = "cpu") -> Tensor:
    """The weight in float32, of its logical shape."""
    return to_torch(raw.values, device).float()
