"""The biases of zeros that AutoGPTQ stores with every matrix that has none. They are no parameters of the model."""

from ffn_inspect.checkpoint import DTYPE_BITS, Checkpoint, Weight
from ffn_inspect.detect.inspection import Inspection
from ffn_inspect.detect.names import bias_name, pattern_of
from ffn_inspect.groups import by_key
from ffn_inspect.layouts import layout_of

_MOST_READ = 16  # patterns of names; a model has about four
_BYTES_READ = 4096  # of one bias


def zero_biases_in_ffns(inspection: Inspection) -> set[str]:
    return {bias.name for ffn in inspection.layer_ffns for bias in ffn.zero_biases}


def zero_biases_elsewhere(inspection: Inspection) -> set[str]:
    """For a checkpoint whose FFNs have them. The catalog does not know attention's biases, so their bytes decide."""
    checkpoint = inspection.checkpoint
    in_ffns = {weight.name for ffn in inspection.layer_ffns for weight in ffn.inner_weights}
    suspects = {bias_name(w.name) for w in checkpoint.weights if layout_of(w).may_add_zero_biases} - in_ffns
    biases = (weight for weight in checkpoint.weights if weight.name in suspects)
    groups = list(by_key(biases, lambda bias: pattern_of(bias.name)).values())
    return {bias.name for alike in groups[:_MOST_READ] if _is_zero(checkpoint, alike[0]) for bias in alike}


def _is_zero(checkpoint: Checkpoint, bias: Weight) -> bool:
    """−0.0 is zero too. numpy is not used to tell, as importing it would slow `show`."""
    content = checkpoint.read(checkpoint.tensors(bias.values)[0], stop=_BYTES_READ)
    size = max(DTYPE_BITS.get(bias.values.dtype, 8) // 8, 1)
    sign_bit = 1 << (8 * size - 1)
    values = (int.from_bytes(content[at : at + size], "little") for at in range(0, len(content), size))
    return all(value in (0, sign_bit) for value in values)
