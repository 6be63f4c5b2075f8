"""Turn an adapter's tensors into terms on the weights of its base, or say why one cannot be applied."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.checkpoint import Tensor
from ffn_inspect.checkpoint.adapter import LowRank, Whole
from ffn_inspect.detect.adapter.settings import Settings
from ffn_inspect.detect.adapter.targets import Target, Targets
from ffn_inspect.detect.layer_ffn import is_made_linear
from ffn_inspect.errors import InspectError

_LORA_TENSOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<role>[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector(\.weight)?)", re.DOTALL
)
_ROLES = {"A.weight": "a", "B.weight": "b", "B.bias": "bias", "embedding_A": "a", "embedding_B": "b"}
_WRAPPED = ".base_layer"
# With `bias="all"`, peft writes the bias of a saved module under these names too, and loads only the plain one.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)(?=\.)")
_FLOATS = ("F16", "BF16", "F32", "F64")
# The types whose experts tell peft that they are `[inputs, outputs]`, with `is_transposed`.
_DECLARED_TRANSPOSED = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")
_NO_PLACE = "matches no weight in the files of the base"


class MisfitError(InspectError):
    """The adapter was trained on a model of other sizes."""


class _Wrapper(Struct):
    """What peft puts around one module or parameter."""

    module: str
    depth: int  # how many other wrappers lie around it
    tensors: dict[str, Tensor]

    @property
    def sides(self) -> tuple[int, int]:
        """Of `B A`."""
        return self.tensors["b"].shape[0], self.tensors["a"].shape[1]

    def orientations(self, target: Target) -> set[bool]:
        """The values of `is_turned` that the shapes allow."""
        sides = target.shape[-2:]
        return {is_turned for is_turned, own in ((False, sides), (True, sides[::-1])) if own == self.sides}


def own_name(tensor: Tensor) -> str:
    return tensor.name.removeprefix("base_model.model.")


class Placement:
    def __init__(self, tensors: Sequence[Tensor], settings: Settings, targets: Targets, model_type: str | None) -> None:
        self.terms: dict[str, list[LowRank | Whole]] = defaultdict(list)
        self.left_out: dict[Tensor, str] = {}  # each with why, to follow its name
        self.homes: dict[Tensor, str] = {}  # for those of them that have one, the name of their weight
        self._settings, self._targets, self._model_type = settings, targets, model_type
        self._linears: list[tuple[_Wrapper, Target]] = []
        by_module: dict[str, dict[int, _Wrapper]] = defaultdict(dict)
        names = {tensor.name for tensor in tensors}
        for tensor in tensors:
            if _SPARE_COPY.search(tensor.name) and _SPARE_COPY.sub("", tensor.name) in names:
                continue
            found = _LORA_TENSOR.fullmatch(own_name(tensor))
            if tensor.dtype not in _FLOATS:
                self.left_out[tensor] = f"is of dtype {tensor.dtype}, which is not applied"
            elif found:
                module, depth = found["module"].replace(_WRAPPED, ""), found["module"].count(_WRAPPED)
                wrapper = by_module[module].setdefault(depth, _Wrapper(module, depth, {}))
                wrapper.tensors[_ROLES.get(found["role"], "magnitudes")] = tensor
            else:
                self._place_saved(tensor)
        for module, wrappers in by_module.items():
            self._place_module(module, sorted(wrappers.values(), key=lambda wrapper: -wrapper.depth))
        self._place_linears()

    def _place_saved(self, tensor: Tensor) -> None:
        """One of `modules_to_save`, a trained bias, or an embedding."""
        target = self._targets.parameter(own_name(tensor).replace(_WRAPPED, ""))
        if target is None:
            self.left_out[tensor] = _NO_PLACE
        elif target.shape != tensor.shape:
            self._leave([tensor], f"is {list(tensor.shape)}, and the base's is {list(target.shape)}", target)
        else:
            self._add(target, Whole(tensor=tensor, experts=target.shape[0] if len(target.shape) == 3 else 1))

    def _place_module(self, module: str, wrappers: list[_Wrapper]) -> None:
        """The innermost wrapper comes first."""
        tensors = [tensor for wrapper in wrappers for tensor in wrapper.tensors.values()]
        stacks, target = self._targets.stacks(module), self._targets.parameter(f"{module}.weight")
        if why := next(filter(None, map(self._incompleteness, wrappers)), None):
            self._leave(tensors, why, stacks[0] if stacks else target)
        elif stacks:
            self._place_stacks(wrappers, stacks)
        elif target is None or len(wrappers) > 1:
            self._leave(tensors, _NO_PLACE, target)
        elif len(target.shape) != 2 or target.weight.has_unknown_packing:
            self._leave(tensors, "belongs to a weight that is not read as a matrix", target)
        elif not wrappers[0].orientations(target):
            raise MisfitError(
                f"its update of {module} is {list(wrappers[0].sides)}, and that weight is {list(target.shape)}"
            )
        else:
            self._linears.append((wrappers[0], target))

    def _incompleteness(self, wrapper: _Wrapper) -> str | None:
        config, tensors = self._settings.config, wrapper.tensors
        if not all(role in tensors and len(tensors[role].shape) == 2 for role in "ab"):
            return "is not one of two matrices, lora_A and lora_B"
        if not tensors["a"].shape[0] == tensors["b"].shape[1] > 0:
            return "is of a pair whose ranks differ"
        for role, key in (("magnitudes", "use_dora"), ("bias", "lora_bias")):
            if (role in tensors) != bool(config.get(key)):
                return f"is of a module whose tensors do not fit the adapter's {key}"
            if role in tensors and tensors[role].shape != wrapper.sides[:1]:
                return f"is of a module whose {role} cannot be one number for each output"
        return None

    def _place_linears(self) -> None:
        """A square matrix lies the same way round as the others of its layer. `fan_in_fan_out` is one flag for all."""
        of_layers: dict[str, set[bool]] = defaultdict(set)
        for wrapper, target in self._linears:
            if len(fitting := wrapper.orientations(target)) == 1:
                of_layers[_layer_of(wrapper.module)] |= fitting
        for wrapper, target in self._linears:
            fitting, layer = wrapper.orientations(target), _layer_of(wrapper.module)
            if len(fitting) == 1:
                self._place_linear(wrapper, target, fitting.pop())
            elif wrapper.tensors["a"].name.endswith("embedding_A"):
                self._place_linear(wrapper, target, is_turned=True)
            elif layer and len(of_layers[layer]) == 1:
                self._place_linear(wrapper, target, is_turned=True in of_layers[layer])
            else:
                is_conv1d = bool(self._settings.config.get("fan_in_fan_out"))
                self._place_linear(wrapper, target, is_turned=is_conv1d and not is_made_linear(target.weight))

    def _place_linear(self, wrapper: _Wrapper, target: Target, is_turned: bool) -> None:
        name, tensors = wrapper.module, wrapper.tensors
        bias = self._targets.parameter(f"{name}.bias") if "bias" in tensors else None
        if self._settings.targets_parameter(f"{name}.weight"):
            name = f"{name}.weight"
        elif not self._settings.targets_module(name):
            self._leave(tensors.values(), "is of a module that the adapter's config does not target", target)
            return
        if "bias" in tensors and (bias is None or bias.shape != tensors["bias"].shape):
            self._leave(tensors.values(), "is of a module with lora_bias, and the base has no bias there", target)
        elif self._place_low_rank(wrapper, target, name, is_turned) and bias:
            self._add(bias, Whole(tensor=tensors["bias"], scale=self._settings.scale(name)))

    def _place_stacks(self, wrappers: list[_Wrapper], stacks: list[Target]) -> None:
        """The tensors do not name their parameter. peft wraps those that are targeted in the module's order."""
        module = wrappers[0].module
        choices = [
            choice
            for choice in combinations(stacks, len(wrappers))
            if all(map(_Wrapper.orientations, wrappers, choice))
        ]
        if len(choices) > 1:
            is_named = self._settings.targets_parameter
            choices = [choice for choice in choices if all(is_named(f"{module}.{one.name}") for one in choice)]
        tensors = [tensor for wrapper in wrappers for tensor in wrapper.tensors.values()]
        if len(choices) != 1 or len(tensors) != 2 * len(wrappers):
            self._leave(tensors, "fits none of the stacks of experts there", stacks[0])
            return
        fitting = {False, True}.intersection(*map(_Wrapper.orientations, wrappers, choices[0]))
        is_turned = fitting.pop() if len(fitting) == 1 else self._is_square_stack_turned(choices[0][0])
        for wrapper, target in zip(wrappers, choices[0], strict=True):
            if is_turned is None or is_turned not in wrapper.orientations(target):
                self._leave(wrapper.tensors.values(), "may lie either way round on its experts", target)
            else:
                self._place_low_rank(wrapper, target, f"{module}.{target.name}", is_turned)

    def _is_square_stack_turned(self, target: Target) -> bool | None:
        """Until 0.19, peft took every stack for `[inputs, outputs]`; since 0.19.1, only one that declares it."""
        is_declared, version = self._model_type in _DECLARED_TRANSPOSED, self._settings.peft_version
        # transformers turns some other stacks round as it loads them.
        if version == (0, 19, 0) or (target.is_transposed and not is_declared):
            return None
        return is_declared or version < (0, 19)

    def _place_low_rank(self, wrapper: _Wrapper, target: Target, name: str, is_turned: bool) -> bool:
        scale, tensors = self._settings.scale(name), wrapper.tensors
        experts = target.shape[0] if len(target.shape) == 3 else 1
        a, b, magnitudes = tensors["a"], tensors["b"], tensors.get("magnitudes")
        if a.shape[0] != experts * scale.rank:
            why = f"is of rank {a.shape[0] / experts:g}, and the adapter's config gives it {scale.rank}"
            self._leave(tensors.values(), why, target)
            return False
        self._add(target, LowRank(a=a, b=b, magnitudes=magnitudes, scale=scale, is_turned=is_turned, experts=experts))
        return True

    def _add(self, target: Target, term: LowRank | Whole) -> None:
        for piece in target.pieces:
            own = replace(
                term, source_rows=piece.source_rows, target_rows=piece.target_rows, target_expert=piece.target_expert
            )
            self.terms[piece.name].append(own)

    def _leave(self, tensors: Iterable[Tensor], why: str, target: Target | None) -> None:
        for tensor in tensors:
            self.left_out[tensor] = why
            if target:
                self.homes[tensor] = target.weight.name


def _layer_of(module: str) -> str:
    found = re.match(r".*?\.\d+\.", module)
    return found[0] if found else ""
