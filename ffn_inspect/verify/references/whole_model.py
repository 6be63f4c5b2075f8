"""The model's own code, holding only the weights that it is given.

Tensors go in under their stored names and through transformers' own renamings and conversions, so nothing that we
detected about gate, up, order or orientation can reach the reference.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import transformers
from msgspec import Struct
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from ffn_inspect.checkpoint import Checkpoint
from ffn_inspect.detect.config import has_own_code, model_type_of, part_of, scopes
from ffn_inspect.verify.references.containment import contained
from ffn_inspect.verify.references.skeleton import skeletons
from ffn_inspect.verify.results import UnconfirmedError

_USE_THE_FLAG = "--trust-remote-code runs the repository's own code"
_ONLY_A_PART = "own code can be the reference only if the top of the config names it, and here only a part does"


class Placed(Struct, frozen=True):
    """Where the reference put some tensors."""

    model: nn.Module
    names: tuple[str, ...]

    @property
    def holders(self) -> list[nn.Module]:
        return [self.model.get_submodule(path) for path in dict.fromkeys(n.rpartition(".")[0] for n in self.names)]

    @property
    def path(self) -> str:
        """Of the innermost module that holds them all and can be called."""
        path = ".".join(os.path.commonprefix([name.split(".")[:-1] for name in self.names]))  # noqa: RUF071
        while path and type(self.model.get_submodule(path)) in (nn.ModuleList, nn.ModuleDict):
            path = path.rpartition(".")[0]
        return path

    @property
    def owner(self) -> nn.Module:
        return self.model.get_submodule(self.path)

    def __add__(self, other: "Placed") -> "Placed":
        return Placed(self.model, self.names + other.names)

    def free(self) -> None:
        for name in self.names:
            _put(self.model, name, _get(self.model, name).to("meta"))


class Reference:
    """`title` says whose code it is. `doubt` is why that may not be the code that the model was made with."""

    def __init__(
        self, checkpoint: Checkpoint, layers: Collection[int], device: torch.device, trust_remote_code: bool
    ) -> None:
        config = checkpoint.config
        brings_code = any(has_own_code(part_of(config, scope)) for scope in scopes(config))
        self.device = device
        self.is_own_code = trust_remote_code and has_own_code(config)
        self.is_namesake = brings_code and not self.is_own_code
        self._advice = _USE_THE_FLAG if has_own_code(config) else _ONLY_A_PART
        self._checkpoint = checkpoint
        self._skeletons = skeletons(checkpoint, self.is_own_code, layers)
        self._models: list[Any] = []
        self._rules: dict[int, Any] = {}
        self._failure: UnconfirmedError | None = None
        self._placed: list[Placed] = []
        self._shrunk: set[tuple[int, str]] = set()
        self.was_loaded = False

    @property
    def title(self) -> str:
        if not self.is_own_code:
            return f"transformers {transformers.__version__}"
        commit = self._checkpoint.revision
        return "the repository's own code" + (f" at {commit[:7]}" if commit else "")

    @property
    def doubt(self) -> str:
        model_type = model_type_of(self._checkpoint.config)
        return f"the config points at its own code, which may differ from transformers' {model_type}; {self._advice}"

    @property
    def is_the_only_code(self) -> bool:
        """Whether transformers has the very class that the config names, and the repository has no code to differ."""
        targets = [str(target) for target in part_of(self._checkpoint.config, ("auto_map",)).values()]
        is_elsewhere = any("--" in target for target in targets)
        if is_elsewhere or any(file.endswith(".py") for file in self._checkpoint.source.list_files()):
            return False
        return any(type(model).__name__ == target.rpartition(".")[2] for model in self._models for target in targets)

    def load(self, tensors: Mapping[str, Tensor], of_experts: int = 1, beside: Placed | None = None) -> Placed:
        """Give tensors to the first model class that has a place for each.

        If they are one of `of_experts` experts, a parameter that stacks them all is cut down to hold this one.
        """
        refusal = None
        for model in [beside.model] if beside else self._candidates():
            try:
                with contained("loading the weights into the reference"):
                    self._placed.append(placed := self._load(model, tensors, of_experts))
            except UnconfirmedError as error:
                refusal = refusal or error
            else:
                self.was_loaded = True
                return placed
        reason = refusal or self._failure
        raise UnconfirmedError(f"{reason}; {self._advice}" if self.is_namesake else str(reason))

    def free(self) -> None:
        while self._placed:
            self._placed.pop().free()

    def _candidates(self) -> Iterator[Any]:
        yield from self._models
        try:
            for model in self._skeletons:
                self._models.append(model)
                yield model
        except UnconfirmedError as error:
            self._failure = error

    def _load(self, model: Any, tensors: Mapping[str, Tensor], of_experts: int) -> Placed:
        # Some renamings depend on the names that they have seen, so each model keeps its own.
        if id(model) not in self._rules:
            self._rules[id(model)] = get_model_conversion_mapping(model)
        rules = self._rules[id(model)]
        settings = LoadStateDictConfig(weight_mapping=rules, device_map={"": self.device}, dtype=torch.float32)
        report = convert_and_load_state_dict_in_model(model, dict(tensors), settings)[0]
        stacks = [(name, shape) for name, _, shape in report.mismatched_keys if (id(model), name) not in self._shrunk]
        if of_experts > 1 and stacks and all(shape and shape[0] % of_experts == 0 for _, shape in stacks):
            for name, (length, *rest) in stacks:
                self._shrunk.add((id(model), name))
                _put(model, name, torch.empty(length // of_experts, *rest, device="meta"))
            report = convert_and_load_state_dict_in_model(model, dict(tensors), settings)[0]
        who, names = type(model).__name__, tuple(sorted(model.state_dict().keys() - report.missing_keys))
        if report.mismatched_keys:
            name, found, expected = min(report.mismatched_keys)
            raise UnconfirmedError(f"by the config, {who}'s {name} is {list(expected)}, but {list(found)} is stored")
        if report.unexpected_keys or report.conversion_errors or not names:
            name = min(report.unexpected_keys or report.conversion_errors or tensors)
            raise UnconfirmedError(f"{who} has no place for {name}")
        placed = Placed(model, names)
        _compute_buffers(placed, self.device)
        return placed


def _compute_buffers(placed: Placed, device: torch.device) -> None:
    """Constants that no checkpoint stores are filled in as `from_pretrained` would: by the nearest model's own rule."""
    model = placed.model
    for path, module in placed.owner.named_modules(prefix=placed.path):
        computed = [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]
        empty = [name for name in computed if getattr(module, name).is_meta and getattr(module, name).ndim < 2]
        # The rule would also draw new values for the module's own parameters.
        if empty and not module._parameters:
            for name in empty:
                setattr(module, name, torch.full_like(getattr(module, name).float(), torch.nan, device=device))
            words = path.split(".")
            around: list[Any] = [model.get_submodule(".".join(words[:depth])) for depth in range(len(words))]
            next(outer for outer in around[::-1] if isinstance(outer, transformers.PreTrainedModel))._init_weights(
                module
            )


def _get(model: nn.Module, name: str) -> Tensor:
    path, _, leaf = name.rpartition(".")
    tensor: Tensor = getattr(model.get_submodule(path), leaf)
    return tensor


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    setattr(module, leaf, nn.Parameter(tensor, requires_grad=False) if leaf in module._parameters else tensor)
