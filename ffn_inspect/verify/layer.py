"""A case's numbers on the device: our side of every comparison."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from ffn_inspect.checkpoint import EXPERT, Checkpoint, RawWeight, Weight
from ffn_inspect.compute.dequantize import dequantize
from ffn_inspect.compute.formulas import FIXED_ACTIVATIONS
from ffn_inspect.compute.forward import Extras, extras_of
from ffn_inspect.compute.matrices import Matrices, arranged
from ffn_inspect.compute.mixture import choose
from ffn_inspect.compute.mixture_probes import Tokens, probes_routed_like, router_probes, steadiest
from ffn_inspect.compute.probes import Ruler, gain_of, probes_for, ruler_for
from ffn_inspect.compute.rivals import Trial, Variant, rivals_of
from ffn_inspect.detect.blocks import expert_numbers
from ffn_inspect.detect.mixture import Mixture
from ffn_inspect.detect.reading import RawBlock, read_block
from ffn_inspect.errors import InspectError
from ffn_inspect.forms import Form
from ffn_inspect.progress import Progress
from ffn_inspect.verify.plan import Subject
from ffn_inspect.verify.reading import RawCase, read_ahead
from ffn_inspect.verify.results import UnconfirmedError

_EXPERTS_AHEAD = 4
_EXPERTS_KEPT = 16  # as bytes, so that a second use needs no second download


class Operands(Struct, frozen=True):
    """One FFN or one expert. `tensors` are the same numbers as they are stored, for a reference to read its own way."""

    subject: Subject
    matrices: Matrices
    extras: Extras
    tensors: dict[str, Tensor]
    expert: int | None = None

    def on(self, x: Tensor) -> Trial:
        return Trial(self.matrices, self.extras, x)

    def rivals(self, form: Form) -> dict[str, Variant]:
        return rivals_of(form, self.subject.ffn.fused, bool(self.subject.ffn.biases))

    def can_compute(self, form: Form) -> bool:
        has_activation = form.activation in FIXED_ACTIVATIONS or form.beta is not None
        is_learned = self.extras.learned is not None and form.activation == self.subject.ffn.form.activation
        return (has_activation or is_learned) and not (form.gated and self.matrices.gate is None)


class Layer:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, progress: Progress, raw: RawCase) -> None:
        self.checkpoint, self.case, self.device, self.progress = checkpoint, raw.case, device, progress
        self.experts_read: set[int] = set()
        self._raw = raw
        self._blocks: dict[str, Operands] = {}
        self._raw_experts: dict[int, RawBlock] = {}
        self._identified: dict[str, Form] = {}
        self._last_expert: Operands | None = None
        for subject in raw.case.subjects:
            with suppress(UnconfirmedError):  # it is raised again where the block is needed
                self.block(subject)

    def form(self, subject: Subject) -> Form:
        """The form under test."""
        if subject.claim:
            return subject.claim.resolve(subject.ffn.form)
        return self._identified.get(subject.block.down.weight.name, subject.ffn.form)

    def computable_form(self, operands: Operands) -> Form:
        if not operands.can_compute(form := self.form(operands.subject)):
            raise UnconfirmedError(f"{form.spec} cannot be computed from these weights")
        return form

    def refuse_mixing_of_tokens(self) -> None:
        for extra in self.case.main.block.extras:
            if extra.kind == "convolution":
                raise UnconfirmedError(f"test vectors are single tokens, and this block has {extra.text}")

    def adopt(self, subject: Subject, identified: Form) -> None:
        self._identified[subject.block.down.weight.name] = identified

    def ruler(self, operands: Operands) -> Ruler:
        return ruler_for(operands.matrices, operands.extras, (self.form(operands.subject), operands.subject.ffn.form))

    def block(self, subject: Subject) -> Operands:
        key = subject.block.down.weight.name
        if key not in self._raw.blocks:
            why = subject.ffn.extras[0] if subject.ffn.extras else "it is a stack of several experts"
            raise UnconfirmedError(f"this FFN cannot be recomputed: {why}")
        if key not in self._blocks:
            self._blocks[key] = self._operands(subject, self._raw.blocks[key], None)
        return self._blocks[key]

    def expert(self, number: int) -> Operands:
        return self._expert(number, self._read_expert(number))

    def experts(self, numbers: Sequence[int]) -> Generator[Operands]:
        """One at a time, so that memory does not grow with their number."""
        with read_ahead(self._read_expert, numbers, _EXPERTS_AHEAD) as raws:
            for done, (number, raw) in enumerate(zip(numbers, raws, strict=True), 1):
                self.progress(f"experts of {self.case.name}", done, len(numbers))
                yield self._expert(number, raw)

    @property
    def weights_read(self) -> list[Weight]:
        """In whole or, for routed experts, in part."""
        blocks = [subject.block for subject in self.case.subjects if subject.block.down.weight.name in self._raw.blocks]
        if self.experts_read:
            blocks.append(self.case.main.block)
        others = [raw.weight for raw in self._raw.others.values()]
        return [*others, *(weight for block in blocks for weight in block.weights)]

    @cached_property
    def expert_numbers(self) -> Sequence[int]:
        main = self.case.main
        return expert_numbers(self.checkpoint, main.block.down.matrices) or range(main.ffn.experts or 0)

    @cached_property
    def parts(self) -> dict[str, Tensor]:
        """The mixture's weights by role."""
        weights = self.case.mixture.weights if self.case.mixture else {}
        with _or_unconfirmed():
            parts = {
                r: dequantize(self._raw.others[w.name], self.device) for r, w in weights.items() if not w.per_expert
            }
        return {role: values.long() if role == "hash_table" else values for role, values in parts.items()}

    @cached_property
    def width(self) -> int:
        """Of the mixture's input."""
        latent = self.parts.get("latent_down")
        return self.case.main.block.up.inputs if latent is None else latent.shape[-1]

    def routable(self) -> Mixture:
        """The mixture, if its router can be recomputed."""
        return self._routable

    @cached_property
    def _routable(self) -> Mixture:
        mixture, count = self.case.mixture, len(self.expert_numbers)
        if mixture is None or "router" not in self.parts:
            raise UnconfirmedError((mixture and mixture.obstacle) or "no router was found beside the experts")
        routing, router = mixture.routing, self.parts["router"]
        if not (routing.score and routing.top_k):
            raise UnconfirmedError(mixture.obstacle or "the router's rule is not known")
        if sorted(router.shape) != sorted((count, self.width)) or list(self.expert_numbers) != list(range(count)):
            raise UnconfirmedError(mixture.obstacle or f"the router is {list(router.shape)}, for {count} experts")
        table = self.parts.get("hash_table")
        if table is not None and not 0 <= table.min() <= table.max() < count:
            raise UnconfirmedError(f"the hash table names experts beyond the {count} that there are")
        try:  # on the CPU, as an index out of range would abort CUDA for good
            on_cpu = {role: values.cpu() for role, values in self.parts.items()}
            choose(mixture, on_cpu, torch.ones(1, self.width), torch.zeros(1, dtype=torch.long))
        except (RuntimeError, IndexError, InspectError) as error:
            raise UnconfirmedError(f"the rule {routing.text} does not fit the router's weights: {error}") from error
        return mixture

    def whole(self) -> Mixture:
        """The mixture, if all of it can be recomputed."""
        mixture = self.routable()
        after_down = [e.text for s in self.case.subjects for e in s.block.extras if e.kind == "after_down"]
        if obstacle := mixture.obstacle or next((f"it has {text}" for text in after_down), None):
            raise UnconfirmedError(obstacle)
        if len(self.case.shared) > 1:
            raise UnconfirmedError("it has several sets of shared experts")
        return mixture

    @property
    def can_recompute_whole(self) -> bool:
        with suppress(UnconfirmedError):
            return self.whole() is not None
        return False

    @cached_property
    def router_probes(self) -> Tokens:
        return router_probes(self.routable(), self.parts, self.width)

    @cached_property
    def probes(self) -> Tokens:
        """For the case as a whole. They are the same in every run."""
        if self.case.is_routed:
            return probes_routed_like(self.routable(), self.parts, self._seed, self.mixture_ruler)
        operands = self.block(self.case.main)
        return Tokens(probes_for(operands.matrices, self.ruler(operands)))

    @cached_property
    def mixture_ruler(self) -> Ruler:
        ruler = self.ruler(self.leading_expert())
        return (
            replace(ruler, gain=ruler.gain * gain_of(self.parts["latent_down"]))
            if "latent_down" in self.parts
            else ruler
        )

    def leading_expert(self) -> Operands:
        """The first of those that the mixture's probes go to."""
        return self.expert(int(choose(self.routable(), self.parts, *self._seed).experts.min()))

    @cached_property
    def _seed(self) -> Tokens:
        return steadiest(self.routable(), self.parts, self.router_probes)

    def _read_expert(self, number: int) -> RawBlock:
        main = self.case.main
        raw = self._raw_experts.get(number) or read_block(self.checkpoint, main.ffn, main.block, number)
        self.experts_read.add(number)
        if len(self._raw_experts) < _EXPERTS_KEPT:
            self._raw_experts[number] = raw
        return raw

    def _expert(self, number: int, raw: RawBlock) -> Operands:
        if self._last_expert is None or self._last_expert.expert != number:
            self._last_expert = self._operands(self.case.main, raw, number)
        return self._last_expert

    def _operands(self, subject: Subject, raw: RawBlock, expert: int | None) -> Operands:
        tensors: dict[str, Tensor] = {}

        def values_of(stored: RawWeight) -> Tensor:
            name = stored.weight.name.replace(EXPERT, str(expert or 0))
            return tensors.setdefault(name, dequantize(stored, self.device))

        with _or_unconfirmed():
            extras = extras_of(subject.block, lambda weight: values_of(self._raw.others[weight.name]))
            return Operands(subject, arranged(raw, values_of), extras, tensors, expert)


@contextmanager
def _or_unconfirmed() -> Iterator[None]:
    """One block that we cannot recompute must not hide the verdicts on the others."""
    try:
        yield
    except InspectError as error:
        raise UnconfirmedError(error.message) from error
