"""The `Reference` that a repository's own code makes."""

from collections.abc import Iterator

from ffn_inspect.compute.extras import is_optional_adapter
from ffn_inspect.compute.model_code.classes import own_class
from ffn_inspect.detect.config import has_own_code
from ffn_inspect.verify.loaded_case import LoadedCase, Operands
from ffn_inspect.verify.masked_adapters import masked_adapters
from ffn_inspect.verify.references import MixtureReference, Runnable
from ffn_inspect.verify.references.model_references import ModelReference
from ffn_inspect.verify.references.own_code.masked_ffn import MaskedFfn
from ffn_inspect.verify.references.own_code.own_ffn import OwnFfn
from ffn_inspect.verify.references.own_code.own_mixture import OwnMixture
from ffn_inspect.verify.references.own_code.own_model import OwnModel


class OwnReference(ModelReference):
    model: OwnModel

    def __init__(self, model: OwnModel) -> None:
        revision, script = model.builder.checkpoint.revision, model.builder.script
        what = script.file if script else "own code"
        commit = f" at {revision[:7]}" if revision else ""
        super().__init__(f"the repository's {what}{commit}", model)
        self._mixture: OwnMixture | None = None
        self._drops_tokens = self._has_adapters = self._has_second_input = False
        self._has_masked_adapters = self._has_addend = self._has_rounds = False

    def ffn(self, operands: Operands) -> Runnable:
        ffn = MaskedFfn(self.model, operands) if masked_adapters(operands.ffn) else OwnFfn(self.model, operands)
        self._has_masked_adapters |= isinstance(ffn, MaskedFfn)
        self._has_adapters |= any(map(is_optional_adapter, operands.ffn.extras))
        self._ffn_modules.append(ffn.module)
        return ffn

    def mixture(self, loaded: LoadedCase) -> MixtureReference:
        self._mixture = OwnMixture(self.model, loaded, shared=self._ffn_modules)
        return self._mixture

    def free(self) -> None:
        if self._mixture:
            self._drops_tokens |= self._mixture.drops_tokens
            self._has_second_input |= self._mixture.has_second_input
            self._has_addend |= self._mixture.has_addend
            self._has_rounds |= self._mixture.has_rounds
        self._mixture = None
        super().free()

    def notes(self, contradicts_catalog: bool) -> Iterator[str]:
        yield from super().notes(contradicts_catalog)
        checkpoint = self.model.builder.checkpoint
        if has_own_code(checkpoint.config) and "--" in own_class(checkpoint) and not checkpoint.source.repo_id:
            yield f"the config names {own_class(checkpoint)}; the copy of that code in this folder was run"
        for repository in self.model.builder.configs.of_others:
            yield f"the code builds a part from the config of another repository, {repository}"
        if self._has_adapters or self.model.builder.loader.adapters.were_loaded:
            yield "the FFN was run without naming a task, so its low-rank adapters are not covered"
        if self._has_masked_adapters:
            yield "the FFN was run on text, so its low-rank adapters for images or sound are not covered"
        for kernel in self.model.placement.translator.kernels:
            yield f"the CUDA kernel {kernel} was translated for the CPU; --device cuda runs it as it is"
        if self.model.placement.kept_float32:
            yield "the code casts to half precision; it was kept in float32, so that near misses show"
        if self._has_second_input:
            yield "the mixture was given the same tokens for its two inputs, so where each is used is not covered"
        if self._has_addend:
            yield "the mixture adds a tensor that it is given to its output; that was zeros, and is not covered"
        if self._has_rounds:
            yield "the mixture was run for one round, so how its layer repeats it is not covered"
        if self._drops_tokens:
            yield (
                "the mixture treats a token differently among many that choose the same experts, as when an expert "
                "has a capacity, so each token was run alone; that limit is not covered"
            )
