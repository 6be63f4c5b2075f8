"""compressed-tensors' online transforms, as its `transform/factory` applies them: QuIP's and SpinQuant's rotations.

A group named `v` that acts on a module's inputs keeps its matrix in `<module>.v_input.weight`. All modules of a group
whose matrices have one size share a matrix, and transformers saves it under only one of them.
"""

import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ffn_inspect.formats.store import Store
from ffn_inspect.formats.tensors import EXPERT, Stored
from ffn_inspect.layouts.scheme import Quantization
from ffn_inspect.layouts.weight import Transform, Weight
from ffn_inspect.matching import SECONDS_FOR_ALL, Matcher

_HADAMARDS, _RANDOM_MATRIX = ("hadamard", "random-hadamard"), "random-matrix"
_TENSOR = re.compile(
    r"(?P<module>.+)\.(?P<group>[^.]+)_(?P<location>input|output|q_attn|k_cache)\.(?P<part>weight|perm)"
)
_EMBEDDING = re.compile(r"(embed\w*(?<!_out)(?<!_proj)(?<!_projection)|wte|wpe|shared|relative_attention_bias)\Z")
# Routers and GPT-2's projections are `Linear` in some models and releases, and of other classes in others.
_PERHAPS_LINEAR = re.compile(r"(^|\.)(gate|router|c_fc|c_proj|c_attn)\Z")
# Granite's routers keep the name of a `Linear` in the files, and are bare parameters in transformers.
_NOT_LINEAR = ".block_sparse_moe.router.layer.weight"
_CLASSES = ("Linear", "Embedding")
_LONGEST_NAME = 1000


class _Application(Struct, frozen=True):
    targets: list[str] | str
    location: str
    inverse: bool = False
    ignore: list[str] | str = []


class _Group(Struct, frozen=True):
    type: str
    apply: list[_Application] = []
    randomize: bool = False
    head_dim: int | None = None


class _Config(Struct, frozen=True):
    config_groups: dict[str, _Group] = {}


class _UnusableError(Exception):
    """The reason, to follow the name of a weight."""


class _UnmatchableError(Exception):
    """A pattern is invalid, or the patterns are too costly."""


class _Patterns:
    """A `targets` or `ignore` list, whose entries are module names, class names and `re:` patterns."""

    def __init__(self, entries: list[str] | str, deadline: float) -> None:
        entries = [entries] if isinstance(entries, str) else entries
        self.literals = {entry for entry in entries if not entry.startswith("re:")}
        self._deadline = deadline
        self._matcher = Matcher()
        for entry in entries:
            if entry.startswith("re:"):
                self._matcher.add_regex(entry, entry.removeprefix("re:"))
        self._require_sound()

    def name(self, module: str) -> bool:
        is_named = module in self.literals or self._matcher.first_regex([module]) is not None
        self._require_sound()
        return is_named

    def _require_sound(self) -> None:
        if self._matcher.invalid or self._matcher.costly or time.process_time() > self._deadline:
            raise _UnmatchableError


class _Rule:
    """One entry of a group's `apply` that acts at run time."""

    def __init__(self, name: str, group: _Group, application: _Application, deadline: float) -> None:
        self.name = name
        self.group = group
        self.side: Literal["input", "output"] = "input" if application.location == "input" else "output"
        self.inverse = application.inverse
        self.targets = _Patterns(application.targets, deadline)
        self.ignore = _Patterns(application.ignore, deadline)

    def covers(self, module: str, kind: str | None) -> bool:
        is_target = kind in self.targets.literals or self.targets.name(module)
        return is_target and not (kind in self.ignore.literals or self.ignore.name(module))


class _Matrices:
    """The stored tensors of all transforms."""

    def __init__(self, weights: Iterable[Weight], config: _Config) -> None:
        self.by_name: dict[str, Stored] = {}
        self.owners: dict[Stored, str] = {}  # the weight that each is stored under; those of attention have none
        self._shared: dict[tuple[Any, ...], Stored] = {}
        for weight in weights:
            found = _TENSOR.fullmatch(weight.name)
            if not found or found["group"] not in config.config_groups:
                continue
            group = config.config_groups[found["group"]]
            self.by_name[weight.name] = weight.values
            if found["location"] in ("input", "output"):
                self.owners[weight.values] = f"{found['module']}.weight"
            # A random matrix is stored already inverted, so it can stand in only where it is used the same way.
            ways = {entry.inverse for entry in group.apply if entry.location == found["location"]}
            if group.type != _RANDOM_MATRIX:
                self._shared.setdefault((found["group"], found["part"], weight.shape, None), weight.values)
            elif len(ways) == 1:
                self._shared.setdefault((found["group"], found["part"], weight.shape, ways.pop()), weight.values)

    def own(self, module: str, rule: _Rule, part: str) -> Stored | None:
        return self.by_name.get(f"{module}.{rule.name}_{rule.side}.{part}")

    def find(self, module: str, rule: _Rule, part: str, shape: tuple[int, ...]) -> Stored:
        way = rule.inverse if rule.group.type == _RANDOM_MATRIX else None
        stored = self.own(module, rule, part) or self._shared.get((rule.name, part, shape, way))
        if not stored or stored.shape != shape:
            raise _UnusableError(f"for which no {part} of shape {list(shape)} is stored")
        return stored


def with_rotations(weights: list[Weight], scheme: Quantization, store: Store) -> tuple[list[Weight], tuple[str, ...]]:
    """The weights with their transforms, and the keys of the scheme that could not be followed."""
    key = scheme.path_of("transform_config")
    try:
        config = msgspec.convert(scheme.raw["transform_config"], _Config)
        return _apply(weights, config, store, key)
    except (msgspec.ValidationError, _UnmatchableError):
        why = "may have an online transform, but transform_config is invalid or too costly to match"
        return [replace(weight, unexplained=why) if len(weight.shape) > 1 else weight for weight in weights], (key,)


def _apply(weights: list[Weight], config: _Config, store: Store, key: str) -> tuple[list[Weight], tuple[str, ...]]:
    deadline = time.process_time() + SECONDS_FOR_ALL
    rules = [
        _Rule(name, group, application, deadline)
        for name, group in config.config_groups.items()
        for application in group.apply
        if application.location in ("input", "output")
    ]
    matrices = _Matrices(weights, config)
    result = [weight for weight in weights if weight.values not in matrices.owners]
    modules = {
        place: _modules_of(weight, store)
        for place, weight in enumerate(result)
        if rules and weight.name.endswith(".weight") and weight.name not in matrices.by_name
    }
    names = {module for own in modules.values() for module in own}
    doubted = []
    for rule in rules:
        is_used = False
        for place, own in modules.items():
            weight = result[place]
            try:
                result[place] = _with_rule(weight, own, rule, matrices)
            except _UnusableError as error:
                why = f"has the online transform {rule.name} of its {rule.side}s, {error}"
                result[place] = replace(weight, unexplained=why)
                doubted.append(rule.name)
            is_used |= result[place] is not weight
        if not is_used or _reaches_other_modules(rule, names):
            doubted.append(rule.name)
    result, unused = _with_their_tensors(result, matrices)
    doubted += [stored.name.rsplit(".", 2)[1].rpartition("_")[0] for stored in unused]
    return result, tuple(f"{key}.config_groups.{name}" for name in dict.fromkeys(doubted))


def _modules_of(weight: Weight, store: Store) -> list[str]:
    module = weight.name.removesuffix(".weight")
    numbers = store.expert_ids(weight.values) if weight.per_expert else ()
    return [module.replace(EXPERT, str(number)) for number in numbers] or [module]


def _with_rule(weight: Weight, modules: list[str], rule: _Rule, matrices: _Matrices) -> Weight:
    folded, kind = weight.name.removesuffix(".weight"), _class_of(weight)
    covered = {rule.covers(module, kind) for module in modules}
    if covered == {False}:
        return weight
    if len(covered) > 1:
        raise _UnusableError("in only some of its experts")
    if kind != "Linear":
        raise _UnusableError("but it is no linear layer")
    is_surely_linear = weight.layout or not _PERHAPS_LINEAR.search(folded) or matrices.own(folded, rule, "weight")
    if not is_surely_linear and not rule.covers(modules[0], None):
        raise _UnusableError("if its class is Linear, which the files do not tell")
    if rule.group.type not in (*_HADAMARDS, _RANDOM_MATRIX):
        raise _UnusableError(f"of the type {rule.group.type:.40}, which is not known")
    transform = _transform(weight, rule, matrices)
    # The hook of a later group goes before the earlier ones on inputs, and after them on outputs.
    if rule.side == "input":
        return replace(weight, transforms=(transform, *weight.transforms))
    return replace(weight, transforms=(*weight.transforms, transform))


def _class_of(weight: Weight) -> str | None:
    if len(weight.shape) != 2 or weight.name.endswith(_NOT_LINEAR):
        return None
    return "Embedding" if _EMBEDDING.search(weight.name.removesuffix(".weight").rpartition(".")[2]) else "Linear"


def _transform(weight: Weight, rule: _Rule, matrices: _Matrices) -> Transform:
    module, group = weight.name.removesuffix(".weight"), rule.group
    length = weight.shape[1 if rule.side == "input" else 0]
    size = group.head_dim or length
    if size < 1 or length % size:
        raise _UnusableError(f"whose blocks of {size} do not divide {length}")
    is_hadamard = group.type in _HADAMARDS
    blocks = f", in blocks of {size}" if size < length else ""
    action = "rotated by a Hadamard matrix" if is_hadamard else "multiplied by a matrix"
    return Transform(
        side=rule.side,
        operation="hadamard" if is_hadamard else "matrix",
        text=f"its {rule.side}s are {action}{blocks} (compressed-tensors' transform {rule.name})",
        tensor=matrices.find(module, rule, "weight", (size, size)),
        permutation=matrices.find(module, rule, "perm", (size,)) if is_hadamard and group.randomize else None,
        transposed=is_hadamard and rule.inverse,
    )


def _reaches_other_modules(rule: _Rule, modules: set[str]) -> bool:
    """Whether it names a class that the files do not show, or a module that holds others, such as a whole MLP."""
    if rule.targets.literals - modules - set(_CLASSES):
        return True
    parents = {parent for module in modules for parent in _parents(module)}
    return any(rule.covers(parent, None) for parent in parents)


def _parents(module: str) -> Iterator[str]:
    return (module[: dot.start()] for dot in re.finditer(r"\.", module[:_LONGEST_NAME]))


def _with_their_tensors(weights: list[Weight], matrices: _Matrices) -> tuple[list[Weight], list[Stored]]:
    """Make each tensor a companion of the weight that it is stored under, and give those that are not used there."""
    place_of = {weight.name: place for place, weight in enumerate(weights)}
    weights, unused = list(weights), []
    for stored, owner in matrices.owners.items():
        if owner not in place_of:
            weights.append(Weight(stored.name, stored.shape, stored))
            unused.append(stored)
            continue
        weight = weights[place_of[owner]].with_companion(stored, "transform")
        if not weight.unexplained and not any(stored in transform.stored for transform in weight.transforms):
            weight = replace(weight, unexplained=f"has the tensor {stored.name}, which no declared transform uses")
            unused.append(stored)
        weights[place_of[owner]] = weight
    return weights, unused
