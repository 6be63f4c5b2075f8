"""mlx-lm's `convert`."""

from functools import reduce
from pathlib import Path
from typing import Any

import mlx.core as mx
import torch
from mlx_lm import convert
from mlx_lm.utils import load_model

from tools.quantizers import expected

PACKAGES = ("mlx-lm", "mlx")


def write(source: Path, folder: Path, ffn: str, **settings: Any) -> expected.Outputs:
    convert(str(source), str(folder), quantize=True, **settings)
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    module = reduce(lambda parent, name: parent[int(name) if name.isdigit() else name], ffn.split("."), model)
    output = module(mx.array(expected.inputs().numpy())[None])
    logits = model(mx.array(expected.tokens().numpy())[None])
    return expected.record(torch.tensor(output[0].tolist()), torch.tensor(logits[0].tolist()))
