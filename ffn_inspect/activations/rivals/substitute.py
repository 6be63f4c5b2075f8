"""Make a running model's FFNs compute another form, without touching its code or its weights."""

from collections.abc import Mapping

from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.functional import linear

from ffn_inspect.activations.watch import Follower, Passage
from ffn_inspect.compute.extras import Extras, load_extras
from ffn_inspect.compute.probing.rivals import Variant, hidden_of
from ffn_inspect.detect.layer_ffn import Extra, LayerFfn
from ffn_inspect.errors import InspectError
from ffn_inspect.forms.formulas import split_fused

_AGREEMENT = 0.03  # as a share of the size of `h`, and well above bfloat16's rounding


class Substitution(Follower):
    """Within `products`, each down projection is computed again, from the `h` that its FFN's variant gives."""

    def __init__(self, model: nn.Module, ffns: list[LayerFfn]) -> None:
        super().__init__(model, ffns)
        tensors = dict(model.named_buffers()) | self.parameters
        self.extras = [_extras(ffn, tensors) for ffn in ffns]
        self.variants: Mapping[int, Variant] = {}  # by the FFN's number; the others are left alone

    def passed(self, passage: Passage) -> Tensor | None:
        if passage.number not in self.variants:
            return None
        h = self.hidden(passage)
        return linear(h.to(passage.down.dtype), passage.down, passage.down_bias)

    def hidden(self, passage: Passage) -> Tensor:
        ffn, extras = self.ffns[passage.number], self.extras[passage.number]
        gate, up = passage.values.get("gate"), passage.values["up"]
        if ffn.fused:
            gate, up = split_fused(up, ffn.fused)
        if gate is not None:
            gate = extras.after("gate", gate)
        h = hidden_of(self.variants[passage.number], gate, extras.after("up", up), extras.learned)
        prepared: Tensor = extras.before("down", h)
        return prepared


class Control(Substitution):
    """Substitutes each FFN's own form, and raises if that is not what the model's code computes."""

    def __init__(self, model: nn.Module, ffns: list[LayerFfn]) -> None:
        super().__init__(model, ffns)
        self.variants = {number: Variant(ffn.form) for number, ffn in enumerate(ffns)}

    def hidden(self, passage: Passage) -> Tensor:
        h, own = super().hidden(passage), passage.values["h"]
        if h.shape != own.shape or (h - own).norm() > _AGREEMENT * own.norm():
            ffn = self.ffns[passage.number]
            raise InspectError(f"the model's code does not compute {ffn.form.spec} in {ffn.path}")
        return h


def _extras(ffn: LayerFfn, tensors: dict[str, Tensor]) -> Extras:
    extras = [_with_buffers(extra, tensors) for extra in ffn.extras]
    return load_extras(extras, lambda weight: tensors[weight.name].float())


def _with_buffers(extra: Extra, tensors: dict[str, Tensor]) -> Extra:
    """Detection in memory sees parameters alone, and xIELU keeps two of its constants beside them as buffers."""
    if extra.kind != "learned_activation" or not extra.weights:
        return extra
    known = next(iter(extra.weights.values()))
    module = known.name.rpartition(".")[0] + "."
    weights = {name.removeprefix(module): replace(known, name=name) for name in tensors if name.startswith(module)}
    return replace(extra, weights=weights)
