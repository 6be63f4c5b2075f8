"""A case's numbers on the device: our side of every comparison."""

from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from functools import cached_property, partial
from itertools import repeat

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.checkpoint import Checkpoint, Weight
from ffn_inspect.checkpoint.matrices import stored_of
from ffn_inspect.compute.batches import Expert, Stacked, in_batches, stacked
from ffn_inspect.compute.extras import Extras, is_optional_adapter, load_extras
from ffn_inspect.compute.forward import Matrices, to_device, with_factors
from ffn_inspect.compute.mixture import (
    choose,
    combined,
    experts_to_run,
    prepared,
    routed_output,
    shared_output,
    with_shared_weights,
)
from ffn_inspect.compute.probing.mixture_probes import Tokens, probes_routed_like, router_probes, steadiest
from ffn_inspect.compute.probing.probes import TOKENS, Ruler, gain_of, probes_for, ruler_for
from ffn_inspect.compute.probing.rivals import Trial
from ffn_inspect.compute.probing.summing import ffn_error
from ffn_inspect.detect.layer_ffn import LayerFfn
from ffn_inspect.detect.routing.rule import Mixture
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form
from ffn_inspect.forms.formulas import FIXED_ACTIVATIONS
from ffn_inspect.progress import Progress
from ffn_inspect.threads import read_ahead
from ffn_inspect.verify.assembled import as_one_ffn, assembled, is_in_matrices
from ffn_inspect.verify.masked_adapters import masked_adapters
from ffn_inspect.verify.reading import Parts, RawCase, read_case, read_parts
from ffn_inspect.verify.results import TOLERANCES, Precision, UnconfirmedError, or_unconfirmed
from ffn_inspect.verify.rounded import refuse_rounding_in_mixture, with_rounded_inputs, with_rounded_weights

_EXPERTS_AHEAD = 4
_EXPERTS_KEPT = 16  # as bytes, so that a second use needs no second download


class Operands(Struct, frozen=True):
    """One FFN or one expert. `tensors` are the same numbers as they are stored, for a reference to read its own way."""

    ffn: LayerFfn
    matrices: Matrices
    extras: Extras
    tensors: dict[str, Tensor]
    expert: int | None = None

    def on(self, x: Tensor) -> Trial:
        return Trial(self.matrices, self.extras, x)

    def can_compute(self, form: Form) -> bool:
        has_activation = form.activation in FIXED_ACTIVATIONS or form.beta is not None
        is_learned = self.extras.learned is not None and form.activation == self.ffn.form.activation
        return (has_activation or is_learned) and not (form.gated and self.matrices.gate is None)


class Batch(Struct, frozen=True):
    """Routed experts on the device. Each one's operands are views of `matrices`."""

    numbers: list[int]
    matrices: Matrices
    experts: list[Operands]


class LoadedCase:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, progress: Progress, raw: RawCase) -> None:
        self.checkpoint, self.case, self.device, self.progress = checkpoint, raw.case, device, progress
        self.experts_read: set[int] = set()  # by their stored numbers
        self._raw = raw
        self._ffns: dict[str, Operands] = {}
        self._raw_experts: dict[int, Parts] = {}
        self._identified: dict[str, Form] = {}
        self._last_expert: Operands | None = None
        for ffn in raw.case.ffns if raw.parts else ():
            with suppress(UnconfirmedError):  # it is raised again where the FFN is needed
                self.ffn(ffn)

    def form(self, ffn: LayerFfn) -> Form:
        """The form under test."""
        if self.case.claim:
            return self.case.claim.resolve(ffn.form)
        return self._identified.get(ffn.down.weight.name, ffn.form)

    def computable_form(self, operands: Operands) -> Form:
        if not operands.can_compute(form := self.form(operands.ffn)):
            raise UnconfirmedError(f"{form.spec} cannot be computed from these weights")
        return form

    def refuse_test_vectors(self) -> None:
        """Unless all of the FFN is understood, and it takes each token alone."""
        for item in self.case.unexplained:
            raise UnconfirmedError(item.text)
        mixture = self.case.ffn.mixture
        if mixture and "carried_state" in self._cpu_parts:
            raise UnconfirmedError("test vectors would leave out the state that the router takes from the layer before")
        if mixture and (mixture.routing.capacity or TOKENS) < TOKENS:
            raise UnconfirmedError(f"test vectors are {TOKENS} tokens for one expert, which is past its capacity")
        for extra in self.case.ffn.extras:
            if is_optional_adapter(extra) or extra in masked_adapters(self.case.ffn):
                raise UnconfirmedError(f"test vectors would leave out {extra.text}")
            if extra.kind == "rounding":
                raise UnconfirmedError(f"an engine may round a value the other way, and be right ({extra.text})")
            if extra.kind == "resizing":
                raise UnconfirmedError(f"test vectors keep their width, and here {extra.text}")
            mixes_tokens = extra.kind == "convolution" and "groups" not in extra.values
            if mixes_tokens or extra.values.get("step") == "grn":
                raise UnconfirmedError(f"test vectors are single tokens, and this FFN mixes them ({extra.text})")

    def adopt(self, ffn: LayerFfn, identified: Form) -> None:
        self._identified[ffn.down.weight.name] = identified

    def reinterpret(self, ffn: LayerFfn) -> None:
        """Take the same tensors in another way: with another gate, or another rule for their router."""
        self.case = replace(self.case, ffn=ffn)
        self._raw = read_case(self.checkpoint, self.case, self.progress)
        self._ffns.clear()
        for name, value in vars(LoadedCase).items():
            if isinstance(value, cached_property):
                vars(self).pop(name, None)

    def tolerance(self, precision: Precision = "float32") -> float:
        """The precision's own, unless the FFNs are so wide that the order of summation may matter more."""
        summing = max(ffn_error(ffn.up.inputs, ffn.down.inputs) for ffn in self.case.ffns)
        return max(TOLERANCES[precision], summing)

    def ruler(self, operands: Operands) -> Ruler:
        return ruler_for(operands.matrices, operands.extras, (self.form(operands.ffn), operands.ffn.form))

    def ffn(self, ffn: LayerFfn) -> Operands:
        key = ffn.down.weight.name
        if key not in self._raw.parts:
            self._raw.parts[key] = read_parts(self.checkpoint, as_one_ffn(ffn))
        if key not in self._ffns:
            self._ffns[key] = self._load(ffn, self._raw.parts[key])
        return self._ffns[key]

    def shared(self, ffn: LayerFfn, x: Tensor) -> Operands:
        """Shared experts as their mixture runs them on these tokens."""
        operands, mixture = self.ffn(ffn), self.whole()
        if not mixture.routing.scored_shared:
            return operands
        parts = {role: values.to(x.dtype) for role, values in self.parts.items()}
        return replace(operands, extras=with_shared_weights(mixture, parts, x, operands.extras))

    def expert(self, number: int) -> Operands:
        if self._last_expert is None or self._last_expert.expert != number:
            (self._last_expert,) = self._on_device(self._stacked([self._read_expert(number)])).experts
        return self._last_expert

    def experts(self, numbers: Sequence[int]) -> Generator[Operands]:
        with closing(self.batches(numbers)) as batches:
            for batch in batches:
                yield from batch.experts

    def batches(self, numbers: Sequence[int], tokens: int = TOKENS) -> Generator[Batch]:
        """Few at a time, so that memory does not grow with their number. `tokens` is the most that one is given.

        While the caller computes with one batch, the next is read and dequantized.
        """
        done = 0
        with read_ahead(self._read_expert, numbers, _EXPERTS_AHEAD) as raws:
            has_own_extras = any("by_expert" in extra.values for extra in self.case.ffn.extras)
            groups = ([raw] for raw in raws) if has_own_extras else in_batches(raws, self.device, tokens)
            stacks = map(self._stacked, groups)
            with read_ahead(partial(next, stacks), repeat(None), 1) as ready:
                while stack := next(ready):
                    done += len(stack.experts)
                    self.progress(f"experts of {self.case.name}", done, len(numbers))
                    yield self._on_device(stack)

    @property
    def weights_read(self) -> list[Weight]:
        """In whole or, for routed experts, in part."""
        ffns = [ffn for ffn in self.case.ffns if ffn.down.weight.name in self._raw.parts]
        if self.experts_read:
            ffns.append(self.case.ffn)
        others = [raw.weight for raw in self._raw.others.values()]
        return [*others, *(weight for ffn in ffns for weight in (*ffn.weights, *ffn.zero_biases))]

    @cached_property
    def expert_numbers(self) -> Sequence[int]:
        """As the router counts them."""
        stored = self.case.ffn.down.expert_numbers(self.checkpoint)
        return [number - self.first_expert for number in stored] or range(self.case.ffn.experts or 0)

    @property
    def first_expert(self) -> int:
        return self.case.ffn.mixture.first_expert if self.case.ffn.mixture else 0

    @cached_property
    def parts(self) -> dict[str, Tensor]:
        """The mixture's weights by role."""
        return {role: values.to(self.device) for role, values in self._cpu_parts.items()}

    @cached_property
    def _cpu_parts(self) -> dict[str, Tensor]:
        mixture = self.case.ffn.mixture
        return prepared(mixture, self.stored_parts) if mixture else {}

    @cached_property
    def stored_parts(self) -> dict[str, Tensor]:
        """On the CPU, for a reference to read its own way."""
        weights = self.case.ffn.mixture.weights if self.case.ffn.mixture else {}
        with or_unconfirmed():
            parts = {role: self._other(weight) for role, weight in weights.items() if not weight.per_expert}
        return {role: values.long() if role == "hash_table" else values for role, values in parts.items()}

    @cached_property
    def width(self) -> int:
        """Of the mixture's input."""
        latent = self.parts.get("latent_down")
        return self.case.ffn.up.inputs if latent is None else latent.shape[-1]

    @cached_property
    def routable(self) -> Mixture:
        """The mixture, if its router can be recomputed."""
        mixture, count = self.case.ffn.mixture, len(self.expert_numbers)
        if mixture is None or "router" not in self.parts:
            raise UnconfirmedError((mixture and mixture.obstacle) or "no router was found beside the experts")
        routing, router = mixture.routing, self.parts["router"]
        if not routing.is_known:
            raise UnconfirmedError(mixture.obstacle or "the router's rule is not known")
        if (routing.network or routing.by_modality or routing.spare_logits) and mixture.obstacle:
            raise UnconfirmedError(mixture.obstacle)
        fits = routing.network or sorted(router.shape) == sorted((count + routing.spare_logits, self.width))
        if not fits or list(self.expert_numbers) != list(range(count)):
            raise UnconfirmedError(mixture.obstacle or f"the router is {list(router.shape)}, for {count} experts")
        table = self.parts.get("hash_table")
        if table is not None and not 0 <= table.min() <= table.max() < count:
            raise UnconfirmedError(f"the hash table names experts beyond the {count} that there are")
        try:  # on the CPU, as an index out of range would abort CUDA for good
            choose(mixture, self._cpu_parts, torch.ones(1, self.width), torch.zeros(1, dtype=torch.long))
        except (RuntimeError, IndexError, InspectError) as error:
            raise UnconfirmedError(f"the rule {routing.text} does not fit the router's weights: {error}") from error
        return mixture

    def whole(self) -> Mixture:
        """The mixture, if all of it can be recomputed."""
        mixture = self.routable
        if mixture.obstacle:
            raise UnconfirmedError(mixture.obstacle)
        for ffn in self.case.ffns:
            for extra in ffn.extras:
                if extra.is_left_out:
                    raise UnconfirmedError(f"it has {extra.text}")
            refuse_rounding_in_mixture(ffn)
        if mixture.routing.scored_shared not in (0, sum(ffn.experts or 1 for ffn in self.case.ffn.shared)):
            raise UnconfirmedError(
                f"the router scores {mixture.routing.scored_shared} shared experts, not those stored"
            )
        if len(self.case.ffn.shared) > 1:
            raise UnconfirmedError("it has several sets of shared experts")
        if self._misfit:
            raise UnconfirmedError(f"the weights around the experts do not fit together: {self._misfit}")
        return mixture

    @cached_property
    def _misfit(self) -> str | None:
        """What goes wrong when one token passes through the mixture's own weights, with no expert read."""
        mixture, parts, ffn = self.routable, self._cpu_parts, self.case.ffn
        x = torch.ones(1, self.width)

        def expert(_: int, inputs: Tensor) -> Tensor:
            return (inputs @ torch.ones(ffn.up.inputs, 1)).expand(-1, ffn.down.outputs)

        try:
            choice = choose(mixture, parts, x, torch.zeros(1, dtype=torch.long))
            shared = shared_output(mixture, parts, x, x) if ffn.shared else None
            combined(mixture, parts, routed_output(mixture, parts, x, choice, expert), shared)
        except RuntimeError as error:
            return str(error)
        return None

    @cached_property
    def router_probes(self) -> Tokens:
        return router_probes(self.routable, self._cpu_parts, self.width).to(self.device)

    @cached_property
    def probes(self) -> Tokens:
        """For the case as a whole. They are the same in every run, on every device."""
        if self.case.is_routed:
            return probes_routed_like(self.routable, self._cpu_parts, self._seed, self.mixture_ruler).to(self.device)
        operands = self.ffn(self.case.ffn)
        return Tokens(probes_for(operands.matrices, self.ruler(operands)))

    @cached_property
    def mixture_ruler(self) -> Ruler:
        ruler = self.ruler(self.leading_expert())
        if "latent_down" in self.parts:
            return replace(ruler, gain=ruler.gain * gain_of(self.parts["latent_down"]))
        return ruler

    def leading_expert(self) -> Operands:
        """The first of those that the mixture's probes go to."""
        numbers = experts_to_run(self.routable, choose(self.routable, self._cpu_parts, *self._seed))
        if not numbers:
            raise UnconfirmedError("the router sends no probe to a stored expert")
        return self.expert(numbers[0])

    @cached_property
    def _seed(self) -> Tokens:
        return steadiest(self.routable, self._cpu_parts, self.router_probes.to("cpu"))

    def _read_expert(self, number: int) -> Expert:
        raw = self._raw_experts.get(number) or read_parts(self.checkpoint, self.case.ffn, self.first_expert + number)
        if self.checkpoint.source.repo_id and len(self._raw_experts) < _EXPERTS_KEPT:
            self._raw_experts[number] = raw
        return number, raw

    def _stacked(self, experts: list[Expert]) -> Stacked:
        with or_unconfirmed():
            for number, _ in experts:
                self._refuse_odd_biases(self.case.ffn, self.first_expert + number)
            return stacked(experts)

    def _on_device(self, stack: Stacked) -> Batch:
        ffn, numbers = self.case.ffn, [number for number, _ in stack.experts]
        refuse_rounding_in_mixture(ffn)
        self.experts_read.update(self.first_expert + number for number in numbers)
        matrices, stacked_tensors = stack.to(self.device)
        extras, of_extras = self._extras(ffn, numbers[0])
        experts = []
        for index, (number, parts) in enumerate(stack.experts):
            names = [stored.name for stored in stored_of(parts.values())]
            tensors = {name: tensor[index] for name, tensor in zip(names, stacked_tensors, strict=True)}
            tensors = with_factors(parts, tensors)
            experts.append(Operands(ffn, matrices.of_expert(index), extras, tensors | of_extras, number))
        return Batch(numbers, matrices, experts)

    def _load(self, ffn: LayerFfn, parts: Parts) -> Operands:
        with or_unconfirmed():
            self._refuse_odd_biases(ffn, None)
            matrices, tensors = to_device(parts, self.device)
            if ffn.extra("rounding"):
                matrices, tensors = with_rounded_weights(ffn, parts, tensors)
            tensors = with_factors(parts, tensors)
        for stored in stored_of(parts.values()):
            stored.forget_values()
        extras, of_extras = self._extras(ffn)
        matrices = assembled(ffn, matrices, of_extras)
        return Operands(ffn, matrices, extras, of_extras | tensors)

    def _refuse_odd_biases(self, ffn: LayerFfn, expert: int | None) -> None:
        for projection in ffn.projections.values():
            bias, outputs = projection.bias, projection.stored_outputs
            if bias and bias.shape[-1:] != (outputs,):
                raise UnconfirmedError(f"{bias.name} is {list(bias.shape)}, beside a matrix with {outputs} outputs")
        if doubt := ffn.doubt_about_zero_biases(self.checkpoint, expert):
            raise UnconfirmedError(doubt)

    def _extras(self, ffn: LayerFfn, expert: int | None = None) -> tuple[Extras, dict[str, Tensor]]:
        """With their weights by name."""
        tensors: dict[str, Tensor] = {}

        def values_of(weight: Weight) -> Tensor:
            return tensors.setdefault(weight.name, self._of_extra(ffn, weight, expert).to(self.device))

        # If the reference applies such an adapter after all, it is refused for using a weight that was not loaded.
        masked = masked_adapters(ffn)
        applied = [extra for extra in ffn.extras if not is_optional_adapter(extra) and extra not in masked]
        with or_unconfirmed():
            for weight in (w for extra in filter(is_in_matrices, applied) for w in extra.weights.values()):
                values_of(weight)
            exact = (extra for extra in applied if not is_in_matrices(extra) and extra.kind != "rounding")
            return with_rounded_inputs(ffn, load_extras(exact, values_of, after_down=True)), tensors

    def _of_extra(self, ffn: LayerFfn, weight: Weight, expert: int | None) -> Tensor:
        values = self._other(weight)
        is_stacked = any("by_expert" in extra.values and weight in extra.weights.values() for extra in ffn.extras)
        if not is_stacked or expert is None:
            return values
        if len(values) != ffn.experts:
            raise UnconfirmedError(f"{weight.name} is {list(values.shape)}, for {ffn.experts} experts")
        return values[expert : expert + 1]

    def _other(self, weight: Weight) -> Tensor:
        return torch.from_numpy(self._raw.others[weight.name].whole())
