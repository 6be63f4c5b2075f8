"""From a weight's stored bytes to float32, for every layout. `N` counts outputs, `K` inputs and `G` groups."""

import math
from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from ffn_inspect.checkpoint import RawWeight
from ffn_inspect.checkpoint.grids import ceil_div, grid
from ffn_inspect.checkpoint.layouts import BnbState
from ffn_inspect.compute.dequantize_bits import bytes_of, fields, fp4, fp8, look_up, nibbles, to_torch
from ffn_inspect.errors import InspectError

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight columns lies
_GPTQ_ZERO_OFFSETS = {None: 1, "gptq": 1, "auto_round:auto_gptq": 1, "gptq_v2": 0}


def dequantize(raw: RawWeight, device: torch.device | str = "cpu") -> Tensor:
    """The weight in float32, of its logical shape. One stored as F32 shares its memory with `raw` on the CPU."""
    weight = raw.weight
    if weight.fault:
        raise InspectError(f"{weight.name} {weight.fault}", "run ffn-inspect check on this model")
    if "smoothing" in raw.companions:
        raise InspectError(f"{weight.name} has a pre_quant_scale on its inputs, which is not supported")
    if weight.layout is None or not math.prod(raw.shape):
        return to_torch(raw.values, device).float().reshape(raw.shape)
    try:
        values = _LAYOUTS[weight.layout](_Parts(raw, device)).reshape(raw.shape)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, ValueError, IndexError, RuntimeError) as error:
        raise InspectError(f"the tensors of {weight.name} do not fit together as {weight.layout}: {error}") from error
    return values[raw.rows[0] : raw.rows[1]] if raw.rows else values


class _Parts:
    """The tensors of one quantized weight, on the device."""

    def __init__(self, raw: RawWeight, device: torch.device | str) -> None:
        self.raw = raw
        self.device = device
        self.bits = raw.weight.bits or 8
        self.codes = bytes_of(raw.values, device)

    def has(self, role: str) -> bool:
        return role in self.raw.companions

    def bytes(self, role: str) -> Tensor:
        return bytes_of(self.raw.companions[role], self.device)

    def numbers(self, role: str) -> Tensor:
        return to_torch(self.raw.companions[role], self.device).float()

    def scale(self) -> Tensor:
        """A scale stored as plain bytes is a power of two."""
        is_exponent = self.raw.companions["scale"].dtype in ("U8", "F8_E8M0")
        return fp8(self.bytes("scale"), "F8_E8M0") if is_exponent else self.numbers("scale")

    def affine(self, values: Tensor, scale: Tensor, zero: Tensor | None = None, offset: Tensor | None = None) -> Tensor:
        """`(values − zero) × scale + offset`, in place, where the last three hold one number for each block."""
        *_, rows, columns = values.shape
        block = self.raw.weight.block or (rows, columns)
        down, across = grid(values.shape, block)
        group_of_column = self._group_of_column(across, block[1], columns)
        values = values.reshape(-1, rows, columns)
        for apply, numbers in ((Tensor.sub_, zero), (Tensor.mul_, scale), (Tensor.add_, offset)):
            if numbers is None:
                continue
            by_row = numbers.reshape(-1, down, across)[:, torch.arange(rows, device=self.device) // block[0]]
            if group_of_column is None:
                apply(values.unflatten(-1, (across, -1)), by_row[..., None])
            else:
                apply(values, by_row[..., group_of_column])
        return values

    def _group_of_column(self, groups: int, size: int, columns: int) -> Tensor | None:
        """`None` where the groups are equal runs of columns."""
        if self.has("group_index"):
            index = to_torch(self.raw.companions["group_index"]).long()
            if index.max() >= groups or (index.min() < 0 <= index.max()):  # on CUDA this would not raise, but abort
                raise ValueError(f"its group index is not within 0 to {groups - 1}")
            if index.min() >= 0:  # compressed-tensors marks an unused index with -1
                return index.to(self.device)
        return None if groups == 1 or columns % size == 0 else torch.arange(columns, device=self.device) // size


def _fp8(parts: _Parts) -> Tensor:
    dtype = parts.raw.values.dtype
    values = fp8(parts.codes, "F8_E4M3" if dtype == "U32" else dtype)  # MLX packs four into a word
    return parts.affine(values, parts.scale()) if parts.raw.weight.block else values


def _mxfp4(parts: _Parts) -> Tensor:
    name = parts.raw.weight.values.name
    codes = parts.codes if name == parts.raw.weight.name or not name.endswith("blocks") else parts.codes.flatten(-2)
    values = parts.affine(fp4(codes), parts.scale())
    return values.mT if name.endswith("_blocks") else values


def _nvfp4(parts: _Parts) -> Tensor:
    is_bytes = parts.raw.companions["scale"].dtype == "U8"
    values = parts.affine(fp4(parts.codes), fp8(parts.bytes("scale"), "F8_E4M3") if is_bytes else parts.scale())
    if not (stored := parts.raw.weight.companion("global_scale")):
        return values
    overall = parts.numbers("global_scale").reshape(-1, 1, 1)
    # compressed-tensors stores the reciprocal of what ModelOpt stores.
    return values.div_(overall) if stored.name.endswith("global_scale") else values.mul_(overall)


def _int8(parts: _Parts) -> Tensor:
    zero = parts.numbers("zero") if parts.has("zero") else None
    return parts.affine(parts.codes.view(torch.int8).float(), parts.scale(), zero)


def _packed_int(parts: _Parts) -> Tensor:
    scale, middle = parts.scale(), 2 ** (parts.bits - 1)
    if not parts.has("zero"):
        zero = torch.full_like(scale, middle)
    elif parts.raw.companions["zero"].dtype == "I32":
        zero = _fields_down(parts.bytes("zero"), parts.bits, scale.shape[-2]).mT  # [N, G]
    else:
        zero = parts.numbers("zero") + middle
    return parts.affine(fields(parts.codes, parts.bits, parts.raw.shape[-1]), scale, zero)


def _fields_down(codes: Tensor, bits: int, count: int) -> Tensor:
    """Unpack 32-bit words that are packed down the columns: each column becomes a row of `count` fields."""
    return fields(codes.unflatten(-1, (-1, 4)).transpose(-3, -2).flatten(-2), bits, count)


def _gptq(parts: _Parts) -> Tensor:
    scheme, (outputs, inputs) = parts.raw.quantization, parts.raw.shape
    name = parts.raw.weight.name
    if not scheme or scheme.format not in _GPTQ_ZERO_OFFSETS or (scheme.method != "gptq" and not scheme.format):
        raise InspectError(
            f"{name} is packed like GPTQ, but the config names no GPTQ format whose zero points are known"
        )
    if parts.bits not in (2, 3, 4, 8):
        raise InspectError(f"{name} is GPTQ in {parts.bits} bits, whose packing is not supported")
    zero = (fields(parts.bytes("zero"), parts.bits, outputs) + _GPTQ_ZERO_OFFSETS[scheme.format]) % 2**parts.bits
    return parts.affine(_fields_down(parts.codes, parts.bits, inputs), parts.scale().T, zero.T)


def _awq(parts: _Parts) -> Tensor:
    def unpack(codes: Tensor) -> Tensor:  # [rows, N / 8] words to [N, rows]
        return torch.unflatten(fields(codes, 4, parts.raw.shape[0]), -1, (-1, 8))[..., _AWQ_ORDER].flatten(-2).T

    return parts.affine(unpack(parts.codes).contiguous(), parts.scale().T, unpack(parts.bytes("zero")))


def _bnb_4bit(parts: _Parts) -> Tensor:
    def spread(numbers: Tensor, size: int, count: int) -> Tensor:
        if numbers.numel() != ceil_div(count, size):
            raise ValueError(f"{numbers.numel():,} scales cannot cover {count:,} values in blocks of {size}")
        return numbers.flatten().repeat_interleave(min(size, count))[:count]

    state, count = msgspec.json.decode(parts.raw.companions["state"].data, type=BnbState), math.prod(parts.raw.shape)
    if parts.has("nested_scale"):
        absmax = look_up(parts.numbers("nested_codebook"), parts.bytes("scale"))
        absmax = (
            absmax * spread(parts.numbers("nested_scale"), state.nested_blocksize, len(absmax)) + state.nested_offset
        )
    else:
        absmax = parts.numbers("scale")
    values = nibbles(parts.codes.flatten(), parts.numbers("codebook"), high_first=True)[:count]
    return values.mul_(spread(absmax, state.blocksize, count))


def _bnb_int8(parts: _Parts) -> Tensor:
    if parts.has("format") and any(parts.raw.companions["format"].data):
        raise InspectError(f"{parts.raw.weight.name} is stored in a GPU's tiled order, which is not supported")
    return parts.affine(parts.codes.view(torch.int8).float(), parts.scale() / 127)


def _mlx_affine(parts: _Parts) -> Tensor:
    values = fields(parts.codes, parts.bits, parts.raw.shape[-1])
    return parts.affine(values, parts.scale(), offset=parts.numbers("offset"))


_LAYOUTS: dict[str, Callable[[_Parts], Tensor]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "int8": _int8,
    "packed_int": _packed_int,
    "gptq": _gptq,
    "awq": _awq,
    "bnb_nf4": _bnb_4bit,
    "bnb_fp4": _bnb_4bit,
    "bnb_int8": _bnb_int8,
    "mlx_affine": _mlx_affine,
}
