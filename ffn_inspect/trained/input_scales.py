"""Static input scales that cannot suit what the norm before an FFN gives."""

import math

import numpy as np

from ffn_inspect.checkpoint import EXPERT, Checkpoint
from ffn_inspect.checkpoint.matrices import open_weight
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.formats.tensors import RawTensor
from ffn_inspect.layouts import fp8, nvfp4
from ffn_inspect.layouts.dtypes import floats, is_float
from ffn_inspect.trained.results import Fault

_LARGEST_CODES = {fp8.FP8.name: 448.0, nvfp4.NVFP4.name: 6 * 448.0}
_MARGIN = 16.0  # for calibrations that leave headroom, or clip


def input_scale_fault(checkpoint: Checkpoint, ffn: LayerFfn) -> Fault | None:
    """Normalised inputs have a root mean square of 1, so their peak lies between 1 and √n times the norm's weight."""
    weight = ffn.up.weight
    scale, largest = weight.companion("input_scale"), _LARGEST_CODES.get(weight.layout or "")
    norms = [each for each in ffn.input_norm if each.shape == (ffn.up.inputs,) and not each.name.endswith("bias")]
    if not (scale and largest and is_float(scale.dtype)) or len(norms) != 1 or weight.transforms:
        return None
    tensor = checkpoint.tensors(scale)[0]
    values = floats(RawTensor(tensor.dtype, tensor.shape, checkpoint.read(tensor)))
    factor = float(np.median(values)) if values.size else 1.0
    # An expert that no token reached keeps a scale of 1, or one near 0.
    if factor == 1 or not 0 < factor < math.inf or EXPERT in scale.name:
        return None
    if scale.name.endswith("global_scale"):  # compressed-tensors divides by it
        factor = 1 / factor
    gains = np.abs(open_weight(checkpoint, norms[0]).values())
    # Some norms multiply by 1 + weight.
    low = float(np.median(np.minimum(gains, np.abs(1 - gains)))) / _MARGIN
    high = _MARGIN * math.sqrt(gains.size) * (1 + float(gains.max()))
    peak = factor * largest
    if low <= peak <= high or not math.isfinite(high):
        return None
    if peak > high and low <= largest / factor <= high * largest:
        cause = "input scales are inverted"
    else:
        cause = f"input scales are far too {'small' if peak < low else 'large'}"
    figures = f"they suit inputs of up to {peak:.3g}, and the norm before gives at least {low * _MARGIN:.3g}"
    if peak > high:
        figures = f"they suit inputs of up to {peak:.3g}, and the norm before gives at most {high / _MARGIN:.3g}"
    return Fault(kind="scales", cause=cause, figures=figures, path=ffn.path, tensors=(scale.name,))
