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


def bytes_of(raw: RawTensor, device: torch.device | str) -> Tensor:
    """The bytes of a tensor of any dtype, with the last axis counting bytes."""
    flat = to_torch(RawTensor("U8", (len(raw.data),), raw.data), device)
    return flat.reshape(*raw.shape[:-1], -1)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    """`table[codes]`, with each entry's own values laid along the last axis."""
    return table.to(codes.device).index_select(0, codes.flatten().int()).reshape(*codes.shape[:-1], -1)


def fp8(codes: Tensor, dtype: str) -> Tensor:
    return codes.view(TORCH_DTYPES[dtype]).float()


def nibbles(codes: Tensor, values: Tensor, high_first: bool = False) -> Tensor:
    """Each byte as two of 16 values."""
    byte = torch.arange(256, device=values.device)
    pair = (byte >> 4, byte & 15) if high_first else (byte & 15, byte >> 4)
    return look_up(values[torch.stack(pair, dim=1)], codes)


def fp4(codes: Tensor) -> Tensor:
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # E2M1
    return nibbles(codes, torch.cat([magnitudes, -magnitudes]))


def fields(codes: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` unsigned fields along the last axis, least significant first, running on across bytes."""
    if 8 % bits == 0:
        shifts = torch.arange(0, 8, bits)
        return look_up((torch.arange(256)[:, None] >> shifts & 2**bits - 1).float(), codes)[..., :count]
    first_bit = torch.arange(count, device=codes.device) * bits
    padded = torch.nn.functional.pad(codes, (0, 1)).int()
    both = padded[..., :-1] | padded[..., 1:] << 8  # a field lies within two bytes
    return (both[..., first_bit // 8] >> (first_bit % 8).int() & (1 << bits) - 1).float()
