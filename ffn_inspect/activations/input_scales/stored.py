"""A checkpoint's static input scales, and the range of inputs that each covers as its library defines it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from ffn_inspect.activations.input_scales.results import UnreadScale
from ffn_inspect.checkpoint import EXPERT, Checkpoint, Stored, Weight
from ffn_inspect.detect.config import part_of
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.errors import InspectError
from ffn_inspect.formats.tensors import RawTensor
from ffn_inspect.layouts import fp8, int8, nvfp4, nvfp4_stacked
from ffn_inspect.layouts.dtypes import floats
from ffn_inspect.layouts.scheme import NO_SCHEME, Quantization
from ffn_inspect.layouts.values import transform_numbers

_NVFP4_LAYOUTS = (nvfp4.NVFP4.name, nvfp4_stacked.NVFP4_STACKED.name)
_ZERO_POINTS = ("input_zero_point", "act_quant_zero_point")


class Codes(Struct, frozen=True):
    """The values that a quantized input can have, in units of its scale."""

    name: str
    lowest: float
    highest: float


_FP8 = Codes("fp8", -448, 448)
_INT8 = Codes("int8", -128, 127)
_NVFP4 = Codes("nvfp4", -6 * 448, 6 * 448)  # the largest FP4 value, under the largest FP8 scale of a block
_DECLARED = {("float", 8): _FP8, ("float", 4): _NVFP4, ("int", 8): _INT8, ("int", 4): Codes("int4", -8, 7)}
_FP8_DTYPES = {"F8_E4M3": _FP8, "F8_E4M3FNUZ": Codes("fp8 fnuz", -240, 240)}


class StoredScale(Struct, frozen=True, kw_only=True):
    projection: str
    expert: int | None  # `None` is for all
    tensor: str
    codes: Codes
    value: float
    zero_point: float
    is_divisor: bool  # compressed-tensors stores the reciprocal of NVFP4's scale
    follows_norm: bool
    transforms: tuple[Tensor, ...]  # the vectors and matrices that multiply the inputs before they are quantized

    @property
    def is_valid(self) -> bool:
        return 0 < self.value < math.inf

    def bounds(self, value: float) -> tuple[float, float]:
        """The range that is covered if the checkpoint stores this value."""
        step = 1 / value if self.is_divisor and value else value
        return (self.codes.lowest - self.zero_point) * step, (self.codes.highest - self.zero_point) * step


class ScaleReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._scheme = checkpoint.quantization or NO_SCHEME
        self._transforms: dict[tuple[object, ...], Tensor] = {}  # many projections share one large rotation
        self.unread: list[UnreadScale] = []

    def of(self, ffn: LayerFfn | None) -> list[StoredScale]:
        if ffn is None:
            return []
        scales: list[StoredScale] = []
        for role, projection in ffn.projections.items():
            for weight in projection.matrices:
                stored = weight.companion("input_scale")
                try:
                    if stored and (codes := _codes(weight, self._scheme)):
                        scales += self._scales(ffn, role, weight, stored, codes)
                except InspectError as error:
                    self.unread.append(UnreadScale(stored.name if stored else weight.name, error.message))
        return scales

    def _scales(self, ffn: LayerFfn, role: str, weight: Weight, stored: Stored, codes: Codes) -> Iterator[StoredScale]:
        zeros = [companion for companion in weight.companions if companion.name.endswith(_ZERO_POINTS)]
        zero_points = self._by_expert(zeros[0], ffn, weight) if zeros else {}
        for expert, value in self._by_expert(stored, ffn, weight).items():
            yield StoredScale(
                projection=role,
                expert=expert,
                tensor=stored.name.replace(EXPERT, str(expert)),
                codes=codes,
                value=value,
                zero_point=zero_points.get(expert, 0),
                is_divisor=stored.name.endswith("input_global_scale"),
                follows_norm=role != "down" and bool(ffn.input_norm),
                transforms=tuple(self._input_transforms(weight, expert)),
            )

    def _by_expert(self, stored: Stored, ffn: LayerFfn, weight: Weight) -> dict[int | None, float]:
        checkpoint = self._checkpoint
        values: list[float] = []
        for tensor in checkpoint.tensors(stored):
            values += floats(RawTensor(tensor.dtype, tensor.shape, checkpoint.read(tensor))).ravel().tolist()
        experts: list[int | None] = [None]
        if weight.per_expert:
            experts = list(checkpoint.expert_ids(stored))
        elif len(values) == ffn.experts:
            experts = list(range(len(values)))
        if len(values) != len(experts):
            raise InspectError("it is not one number for a matrix or an expert")
        return dict(zip(experts, values, strict=True))

    def _input_transforms(self, weight: Weight, expert: int | None) -> Iterator[Tensor]:
        for at, transform in enumerate(weight.transforms):
            if transform.side != "input":
                continue
            key = transform, expert if any(EXPERT in stored.name for stored in transform.stored) else None
            if key not in self._transforms:
                raw = self._checkpoint.read_weight(weight, expert).transforms[at]
                self._transforms[key] = torch.tensor(transform_numbers(raw))
            yield self._transforms[key]


def _codes(weight: Weight, scheme: Quantization) -> Codes | None:
    """`None` if the scheme leaves this scale unused."""
    if scheme.raw.get("activation_scheme") == "dynamic":
        return None
    groups = [group for group in part_of(scheme.raw, ("config_groups",)).values() if isinstance(group, dict)]
    own_groups = [group for group in groups if _may_cover(group, weight)]
    if not own_groups:
        return _usual_codes(weight, scheme)
    inputs = [part_of(group, ("input_activations",)) for group in own_groups]
    static = [each for each in inputs if each and each.get("dynamic") is not True]
    if not static:
        return None
    formats = {codes for kind, codes in _DECLARED.items() for each in static if _kind(each) == kind}
    if len(formats) != 1:
        raise InspectError("the scheme does not give its inputs one known format")
    return formats.pop()


def _kind(settings: dict[str, Any]) -> tuple[object, object]:
    return settings.get("type", "int"), settings.get("num_bits")


def _may_cover(group: dict[str, Any], weight: Weight) -> bool:
    """By how the weight is stored, which needs no matching of the group's patterns."""
    is_float = weight.layout in (fp8.FP8.name, *_NVFP4_LAYOUTS)
    return _kind(part_of(group, ("weights",))) == ("float" if is_float else "int", weight.bits)


def _usual_codes(weight: Weight, scheme: Quantization) -> Codes:
    """Inputs have the format of the weights, except in ModelOpt's W4A8."""
    if weight.layout in _NVFP4_LAYOUTS:
        return _FP8 if scheme.mentions("w4a8") else _NVFP4
    if weight.layout == int8.INT8.name:
        return _INT8
    if weight.layout == fp8.FP8.name and weight.values.dtype in _FP8_DTYPES:
        return _FP8_DTYPES[weight.values.dtype]
    raise InspectError("the format of the quantized inputs is not known")
