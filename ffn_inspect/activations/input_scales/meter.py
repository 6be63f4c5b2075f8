"""Running totals of what reaches each input scale of one FFN. Their size does not depend on the text."""

from collections.abc import Iterator

import torch
from msgspec import Struct
from torch import Tensor

from ffn_inspect.activations.input_scales.results import FAR_BEYOND, InputScale
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.groups import by_key
from ffn_inspect.layouts.dtypes import Floats
from ffn_inspect.trained.stored_scales import StoredScale


class Reading(Struct, frozen=True):
    stored: StoredScale
    figures: InputScale  # without a verdict


class Meter:
    def __init__(self, ffn: LayerFfn, scales: list[StoredScale], device: torch.device) -> None:
        self._ffn, self._scales = ffn, scales
        self._by_expert = by_key(range(len(scales)), lambda at: scales[at].expert)
        self._tokens = [0] * len(scales)
        self._peaks = torch.zeros(len(scales), device=device)
        self._clipped_values = torch.zeros(len(scales), dtype=torch.long, device=device)
        self._far_tokens = torch.zeros_like(self._clipped_values)

    def add(self, expert: int, x: Tensor, h: Tensor) -> None:
        for at in (*self._by_expert.get(expert, ()), *self._by_expert.get(None, ())):
            scale = self._scales[at]
            values = _transformed(h if scale.projection == "down" else x, scale.transforms)
            low, high = scale.bounds(scale.value)
            peaks = values.abs().nan_to_num_(0, 0).amax(-1)
            self._tokens[at] += len(values)
            self._peaks[at] = self._peaks[at].maximum(peaks.amax())
            self._clipped_values[at] += ((values < low) | (values > high)).count_nonzero()
            self._far_tokens[at] += (peaks > FAR_BEYOND * max(-low, high)).count_nonzero()

    def readings(self) -> Iterator[Reading]:
        ffn = self._ffn
        totals = self._tokens, self._peaks.tolist(), self._clipped_values.tolist(), self._far_tokens.tolist()
        for scale, tokens, peak, clipped, far in zip(self._scales, *totals, strict=True):
            low, high = scale.bounds(scale.value)
            width = ffn.down.inputs if scale.projection == "down" else ffn.up.inputs
            figures = InputScale(
                stack=ffn.stack,
                module=ffn.module,
                role=ffn.role,
                layer=ffn.layer,
                expert=scale.expert,
                projection=scale.projection,
                tensor=scale.tensor,
                format=scale.codes.name,
                value=scale.value,
                low=low,
                high=high,
                tokens=tokens,
                peak=peak if tokens else None,
                clipped=clipped / (tokens * width) if tokens else None,
                far_tokens=far / tokens if tokens else None,
            )
            yield Reading(scale, figures)


def _transformed(values: Tensor, transforms: tuple[Floats, ...]) -> Tensor:
    """The model runs with these folded into its weights, but a quantized kernel gets its inputs after them."""
    for transform in transforms:
        numbers = torch.tensor(transform, device=values.device)
        if numbers.ndim == 1:
            values = values * numbers
        else:
            values = (values.reshape(-1, len(numbers)) @ numbers).reshape(values.shape)
    return values
