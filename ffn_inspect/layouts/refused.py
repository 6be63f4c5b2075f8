"""Packings that are not read. Each gives one weight with all of its tensors, so that none is taken for a matrix."""

from collections.abc import Sequence

from msgspec import Struct

from ffn_inspect.formats.tensors import Stored
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.families import Family, is_known_name, module_of
from ffn_inspect.layouts.layout import UNKNOWN_PACKING, Match, not_read
from ffn_inspect.layouts.scheme import Quantization
from ffn_inspect.layouts.weight import Weight


class _Packing(Struct, frozen=True):
    """One that is known by the names of a module's tensors."""

    name: str
    values: str
    sign: str  # a tensor that no layout which we read has


_PACKINGS = (
    _Packing("llm-awq", values="qweight", sign="scaled_zeros"),
    _Packing("ParoQuant", values="qweight", sign="theta"),
    _Packing("compressed-tensors sparse-bitmask", values="compressed", sign="row_offsets"),
    _Packing("compressed-tensors sparse-24-bitmask", values="compressed", sign="bitmask"),
    _Packing("compressed-tensors marlin-24", values="weight_packed", sign="scale_packed"),
    _Packing("compressed-tensors lut-b", values="weight_packed", sign="weight_codebook"),
)
_SIGNS = tuple(f".{packing.sign}" for packing in _PACKINGS)
_INTEGERS = ("U8", "I8", "U16", "I16", "U32", "I32")


def split_refused(stored: Sequence[Stored], scheme: Quantization) -> tuple[list[Weight], Sequence[Stored]]:
    """The weights whose tensors have names of their own, and the tensors that remain."""
    if not scheme.names_unknown_packing and not any(tensor.name.endswith(_SIGNS) for tensor in stored):
        return [], stored
    weights = []
    for module, tensors in by_key(stored, module_of).items():
        weights += _module_weights(module, tensors, scheme)
    claimed = {tensor for weight in weights for tensor in (weight.values, *weight.companions)}
    return weights, [tensor for tensor in stored if tensor not in claimed]


def _module_weights(module: str, tensors: list[Stored], scheme: Quantization) -> list[Weight]:
    own = [tensor for tensor in tensors if tensor.name != f"{module}bias"]
    by_suffix = {tensor.name.removeprefix(module): tensor for tensor in own}
    for packing in _PACKINGS:
        if packing.sign in by_suffix and packing.values in by_suffix:
            return [_weight(f"{module}weight", by_suffix[packing.values], own, packing.name)]
    codes = [tensor for tensor in own if tensor.dtype in _INTEGERS and len(tensor.shape) > 1]
    if codes and scheme.names_unknown_packing and not any(map(is_known_name, own)):
        return [_weight(f"{module}weight", max(codes, key=lambda tensor: tensor.nbytes), own, scheme.title)]
    return []


def _weight(name: str, values: Stored, tensors: list[Stored], packing: str) -> Weight:
    companions = tuple(tensor for tensor in tensors if tensor is not values)
    return Weight(
        name=name,
        shape=values.shape,
        values=values,
        layout=UNKNOWN_PACKING.name,
        companions=companions,
        roles=tuple(tensor.name.rpartition(".")[2] for tensor in companions),
        fault=not_read(values.shape, packing).fault,
        packing=packing,
    )


def recognise(family: Family, scheme: Quantization) -> Match | None:
    """The packings whose tensors are named like those of a layout that is read."""
    if not family.is_packed_weight:
        return None
    shape, scale = family.values.shape, family.get("scale")
    scales = scale.shape if scale else ()
    if family.holds_bytes and (scheme.mentions("mxfp6") or 6 in scheme.widths):
        has_six_bits = family.has_byte_scales and scales[-1:] == (shape[-1] / 24,)  # 32 values fill 24 bytes
        if has_six_bits or (scheme.mentions("mxfp6") and not scale):
            return not_read(shape, "compressed-tensors MXFP6")
    # ModelOpt stores Llama 4's and gpt-oss's experts as [E, K, N].
    if len(shape) == 3 and scheme.method == "modelopt" and scales == (shape[0], shape[2]) != shape[:2]:
        return not_read(shape, "ModelOpt FP8 stacked experts")
    return None
