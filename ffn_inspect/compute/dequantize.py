"""Weights as torch tensors."""

import torch
from torch import Tensor

from ffn_inspect.checkpoint import RawTensor, RawWeight
from ffn_inspect.layouts.dtypes import NUMPY_DTYPES, array
from ffn_inspect.layouts.values import dequantized

# torch calls each dtype what numpy and ml_dtypes do.
TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, dtype.name) for name, dtype in NUMPY_DTYPES.items()}


def dequantize(raw: RawWeight, device: torch.device | str = "cpu") -> Tensor:
    """The weight in float32, of its logical shape. One stored as F32 shares its memory with `raw` on the CPU."""
    return torch.from_numpy(dequantized(raw)).to(device)


def to_torch(raw: RawTensor, device: torch.device | str = "cpu") -> Tensor:
    """The tensor in its stored dtype. On the CPU it shares the memory of `raw`."""
    stored = array(raw)
    bits = torch.from_numpy(stored.view(f"i{stored.itemsize}"))
    return bits.view(TORCH_DTYPES[raw.dtype]).to(device)
