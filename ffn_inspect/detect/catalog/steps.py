"""The norms that a model type has between or after its projections. `steps.toml` was read from source code."""

from functools import cache
from typing import Literal

import msgspec

from ffn_inspect.detect.catalog import Row, Setting, data_file


class NormStep(Row, frozen=True, kw_only=True):
    """It applies to each FFN of these types that stores the module's tensors."""

    types: tuple[str, ...]
    source: str
    module: str  # within the FFN's path
    up: str | None = None  # the name of the up projection, where several FFNs lie at one path
    on: Literal["up", "hidden", "down"]
    type: Literal["batch_norm", "grn", "rms_norm", "prescaled_rms_norm"]
    eps: Setting  # its keys are relative to the FFN's part of the config
    by_expert: bool = False  # its weight has a row for each expert


@cache
def norm_steps_for(model_type: str | None) -> tuple[NormStep, ...]:
    text = data_file("steps.toml")
    if f'"{model_type}"'.encode() not in text:  # most runs are spared the parsing
        return ()
    rows = msgspec.toml.decode(text, type=dict[str, list[NormStep]])["norms"]
    return tuple(row for row in rows if model_type in row.types)
