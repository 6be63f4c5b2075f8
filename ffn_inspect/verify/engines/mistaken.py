"""One output of a block, dense or mixture, as an engine with a given mistake would compute it."""

from collections.abc import Callable
from copy import copy
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import pad

from ffn_inspect.compute.forward import Matrices
from ffn_inspect.compute.mixture import Parts, choose, routed_output, shared_output
from ffn_inspect.compute.probing.mistakes import Mistake
from ffn_inspect.compute.probing.mixture_probes import Tokens
from ffn_inspect.compute.probing.rivals import Trial, Variant
from ffn_inspect.compute.routing import Choice
from ffn_inspect.verify.engines.choices import other_choices
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.recompute import Branches, fields_of

_MIXING_CHANNELS = {"latent_norm", "latent_up", "output_norm"}


class Flaw(Struct, frozen=True):
    """What goes wrong within an FFN or an expert. `None` is the right way."""

    variant: Variant | None = None
    matrices: Callable[[Operands], Matrices] | None = None
    products: Callable[[Tensor | None, Tensor], tuple[Tensor | None, Tensor]] | None = None  # changes `g` and `u`
    hidden: Callable[[Tensor], Tensor] | None = None  # changes `h`
    gate_bias: float = 1.0  # its factor, as for the next two
    up_bias: float = 1.0
    down_bias: float = 1.0


class Weighing(Struct, frozen=True):
    """The powers of the routing weight that multiply an expert's input, its output and its down bias."""

    input: int
    output: int
    down_bias: int


class Way(Struct, frozen=True):
    """A way to compute a block. A dense FFN counts as the routed branch."""

    routed: Flaw = Flaw()
    shared: Flaw = Flaw()
    routing: Mistake | None = None  # one of `other_choices`
    weighing: Weighing | None = None
    has_shared_gate: bool = True
    routed_factor: float = 1.0
    shared_factor: float = 1.0
    output_bias: float = 1.0  # its factor
    factor: float = 1.0
    residual: float = 0.0  # the factor with which the input is added to the output


class Mistaken:
    """With `channels` it is a sample: of tokens that share their experts, which it keeps, and of the first channels."""

    def __init__(self, loaded: LoadedCase, tokens: Tokens, field: str, channels: int | None = None) -> None:
        self.loaded, self.tokens, self.field = loaded, tokens, field
        self._parts: Parts = loaded.parts
        self._channels = None if self._parts.keys() & _MIXING_CHANNELS else channels
        self._is_sample = channels is not None
        self._kept: dict[int, tuple[Operands, Trial]] = {}
        self._routed: dict[tuple[Flaw, Mistake | None, Weighing | None], Tensor] = {}

    def output(self, way: Way) -> Tensor:
        if self.loaded.case.is_routed:
            y = self._of_mixture(way)
        else:
            y = self._of_ffn(self.loaded.ffn(self.loaded.case.ffn), self._dense_trial, way.routed)
        return way.factor * y + way.residual * self.tokens.x[:, : self._channels]

    def _of_mixture(self, way: Way) -> Tensor:
        mixture, parts = self.loaded.whole(), dict(self._parts)
        if "output_bias" in parts:
            parts["output_bias"] = way.output_bias * parts["output_bias"]
        key = way.routed, way.routing, way.weighing
        if key not in self._routed:
            self._routed[key] = self._routed_branch(way)
        shared = None
        for operands, trial in self._shared_trials:
            y = self._padded(self._of_ffn(operands, trial, way.shared), trial.x)
            shared = way.shared_factor * shared_output(mixture, parts if way.has_shared_gate else {}, trial.x, y)
        fields = fields_of(mixture, parts, Branches(way.routed_factor * self._routed[key], shared))
        return fields.get(self.field, fields["output"])[:, : self._channels]

    @cached_property
    def choice(self) -> Choice:
        return choose(self.loaded.whole(), self._parts, *self.tokens)

    @cached_property
    def other_choices(self) -> dict[Mistake, Choice]:
        return other_choices(self.loaded.whole(), self._parts, self.tokens)

    @cached_property
    def _dense_trial(self) -> Trial:
        return self.loaded.ffn(self.loaded.case.ffn).on(self.tokens.x)

    @cached_property
    def _shared_trials(self) -> list[tuple[Operands, Trial]]:
        shared = (self.loaded.shared(ffn, self.tokens.x) for ffn in self.loaded.case.ffn.shared)
        return [(operands, operands.on(self.tokens.x)) for operands in shared]

    def _routed_branch(self, way: Way) -> Tensor:
        mixture = self.loaded.whole()
        choice = self.other_choices[way.routing] if way.routing else self.choice
        weighing = way.weighing or usual_weighing(mixture.routing.weighs_input)

        def weighted(number: int, x: Tensor) -> Tensor:
            weights = choice.weights[choice.experts == number][:, None]
            operands, trial = self._expert(number, x * weights**weighing.input, keep=not (way.routing or way.weighing))
            y = self._of_ffn(operands, trial, way.routed) * weights**weighing.output
            if weighing.down_bias != weighing.output and operands.matrices.down_bias is not None:
                missing = weights**weighing.down_bias - weights**weighing.output
                y = y + missing * operands.matrices.down_bias[: self._channels]
            return self._padded(y, x)

        # Zero experts never reach `weighted`, so they keep their weights.
        is_stored = choice.experts < len(self.loaded.expert_numbers)
        unweighted = Choice(choice.experts, choice.weights.masked_fill(is_stored, 1))
        return routed_output(mixture, self._parts, self.tokens.x, unweighted, weighted)

    def _expert(self, number: int, x: Tensor, keep: bool) -> tuple[Operands, Trial]:
        if number in self._kept:
            operands, trial = self._kept[number]
            return operands, trial if trial.x.equal(x) else operands.on(x)
        operands = self.loaded.expert(number)
        found = operands, operands.on(x)
        if keep and self._is_sample:
            self._kept[number] = found
        return found

    def _of_ffn(self, operands: Operands, trial: Trial, flaw: Flaw) -> Tensor:
        if flaw.matrices:
            trial = replace(operands, matrices=flaw.matrices(operands)).on(trial.x)
        trial = copy(trial)
        gate_bias, up_bias = trial.matrices.gate_bias, trial.matrices.up_bias
        if flaw.gate_bias != 1 and trial.gate is not None and gate_bias is not None:
            trial.gate = trial.gate + (flaw.gate_bias - 1) * gate_bias
        if flaw.up_bias != 1 and up_bias is not None:
            trial.up = trial.up + (flaw.up_bias - 1) * up_bias
        if flaw.products:
            trial.gate, trial.up = flaw.products(trial.gate, trial.up)
        if trial.matrices.down_bias is not None:
            trial.matrices = replace(trial.matrices, down_bias=flaw.down_bias * trial.matrices.down_bias)
        variant = flaw.variant or Variant(self.loaded.form(operands.ffn))
        h = trial.hidden(variant)
        return trial.narrowed(flaw.hidden(h) if flaw.hidden else h, variant, self._channels)

    def _padded(self, y: Tensor, x: Tensor) -> Tensor:
        return pad(y, (0, x.shape[1] - y.shape[1]))


def usual_weighing(weighs_input: bool) -> Weighing:
    return Weighing(input=1, output=0, down_bias=0) if weighs_input else Weighing(input=0, output=1, down_bias=1)
