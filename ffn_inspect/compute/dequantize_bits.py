"""Stored bytes as torch tensors, and the packed number formats within them."""

import torch
from torch import Tensor

from ffn_inspect.checkpoint import RawTensor
from ffn_inspect.errors import InspectError

TORCH_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def to_torch(raw: RawTensor, device: torch.device | str = "cpu") -> Tensor:
    """The tensor in its stored dtype. On the CPU it shares the memory of `raw`."""
    if raw.dtype not in TORCH_DTYPES:
        raise InspectError(f"tensors of dtype {raw.dtype} cannot be read as real numbers")
    dtype = TORCH_DTYPES[raw.dtype]
    flat = torch.frombuffer(raw.data, dtype=dtype) if raw.data else torch.empty(0, dtype=dtype)
    return flat.reshape(raw.shape).to(device)
