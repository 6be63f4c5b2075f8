"""Linear maps that a scheme applies around a matrix at run time, found from the tensors that hold them."""

from msgspec.structs import replace

from ffn_inspect.formats.tensors import Stored
from ffn_inspect.layouts.scheme import Quantization
from ffn_inspect.layouts.weight import Transform, Weight

# From `get_act_for_scaling` in AutoAWQ's models: the activations that it scales, and the projections that follow them.
_ACTIVATION_SCALES = (".act.scales", ".gelu_impl.scales")
_DOWN_PROJECTIONS = ("dense_4h_to_h", "down_proj", "c_proj", "fc_out")


def with_scalings(weights: list[Weight], scheme: Quantization) -> list[Weight]:
    weights = [_with_smoothing(weight) if "smoothing" in weight.roles else weight for weight in weights]
    if scheme.method == "awq":
        weights = _with_activation_scales(weights)
    if scheme.raw.get("rotation") and scheme.method in ("gptq", "awq", "fp8"):
        # GPTQModel's loader builds the matrix from tables of its own; the checkpoint does not hold it.
        why = "needs GPTQModel's online Hadamard rotation of its inputs, which is not applied"
        weights = [replace(w, unexplained=why) if w.name.endswith("mlp.down_proj.weight") else w for w in weights]
    return weights


def _with_smoothing(weight: Weight) -> Weight:
    """ModelOpt's `pre_quant_scale`, or torchao's `act_pre_scale`."""
    scales = weight.companions[weight.roles.index("smoothing")]
    name = "torchao's act_pre_scale" if scales.name.endswith("act_pre_scale") else "ModelOpt's pre_quant_scale"
    if not _covers_inputs(scales, weight):
        return replace(weight, unexplained=f"has {name}, but not with one number for each of its inputs")
    text = f"its inputs are multiplied by {name}"
    return replace(weight, transforms=(Transform(side="input", operation="multiply", text=text, tensor=scales),))


def _with_activation_scales(weights: list[Weight]) -> list[Weight]:
    place_of = {weight.name: place for place, weight in enumerate(weights)}
    result = dict(enumerate(weights))
    for place, scales in enumerate(weights):
        if not scales.name.endswith(_ACTIVATION_SCALES):
            continue
        ffn = scales.name.rsplit(".", 2)[0]
        names = (f"{ffn}.{projection}.weight" for projection in _DOWN_PROJECTIONS)
        followers = [place_of[name] for name in names if name in place_of]
        # Otherwise the scales stay a weight of their own, which nothing explains.
        if len(followers) == 1 and _covers_inputs(scales.values, result[followers[0]]):
            down = result[followers[0]]
            text = "its inputs are divided by AWQ's activation scales"
            transform = Transform(side="input", operation="divide", text=text, tensor=scales.values)
            result[followers[0]] = replace(
                down.with_companion(scales.values, "smoothing"), transforms=(transform, *down.transforms)
            )
            del result[place]
    return list(result.values())


def _covers_inputs(scales: Stored, weight: Weight) -> bool:
    return len(weight.shape) == 2 and scales.shape == weight.shape[1:] and scales.count == weight.count
