"""What transformers accepts as it loads a model type: the names of FFN tensors, and the values of its keys.

`loading.json` is measured by `python -m tools.census`.
"""

# ruff: noqa: RUF012 - msgspec copies empty defaults

import re
from collections.abc import Collection
from functools import cache
from typing import Literal

from ffn_inspect.detect.catalog import Row, Site, measured_rows
from ffn_inspect.detect.config import Config, model_type_of
from ffn_inspect.detect.names import NUMBER

Kind = Literal["null", "bool", "int", "float", "str", "list", "dict"]

ACTIVATION_NAMES = frozenset(
    "gelu gelu_10 gelu_accurate gelu_fast gelu_new gelu_python gelu_python_tanh gelu_pytorch_tanh hardswish laplace"  # noqa: SIM905
    " leaky_relu linear mish prelu quick_gelu relu relu2 relu6 sigmoid silu sqrtsoftplus swish tanh xielu".split()
)
"""The keys of `transformers.activations.ACT2FN`."""

_MODULE_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]*)(?![^.])")  # `01` names no module


class Renaming(Row, frozen=True):
    """One of transformers' `WeightTransform`s, as far as it changes names."""

    source: str  # a regular expression
    target: str
    within: tuple[str, ...] = ("",)  # it applies to what follows the first of these prefixes that a name has
    converts: bool = False  # it also stacks, joins or transposes

    def matches(self, name: str) -> re.Match[str] | None:
        prefix = next((prefix for prefix in self.within if name.startswith(prefix)), None)
        return None if prefix is None else re.search(self.source, name.removeprefix(prefix))

    def applied_to(self, name: str) -> str:
        found = self.matches(name)
        if not found:
            return name
        target = self.target.replace(r"\1", found[1] or "") if found.groups() else self.target
        return name.removesuffix(found.string) + found.string.replace(found[0], target, 1)


class Loader(Row, frozen=True, kw_only=True):
    """The model classes of a type that take the same names. Patterns are those of parameters in memory."""

    classes: tuple[str, ...]
    prefix: str = ""  # the `base_model_prefix`, which transformers adds or removes once
    renamings: tuple[Renaming, ...] = ()
    downs: tuple[str, ...] = ()  # the patterns of the down projections
    routers: tuple[str, ...] = ()  # the patterns of the routers that are `[experts, hidden]`
    lacks: tuple[str, ...] = ()  # the sites that these classes do not build

    def destination(self, name: str, patterns: Collection[str]) -> str | None:
        """Which of these parameters a stored tensor is loaded into."""
        renamed = name
        for renaming in self.renamings:
            renamed = renaming.applied_to(renamed)
        candidates = (renamed.removeprefix(f"{self.prefix}."), f"{self.prefix}.{renamed}", renamed, name)
        return next((pattern for pattern in map(parameter_pattern, candidates) if pattern in patterns), None)

    def converts(self, name: str) -> bool:
        """Whether loading may change the tensor's shape."""
        for renaming in self.renamings:
            if renaming.converts and renaming.matches(name):
                return True
            name = renaming.applied_to(name)
        return False


class Loading(Row, frozen=True, kw_only=True):
    """Keys are dotted paths from the top of the type's config."""

    loaders: tuple[Loader, ...] = ()
    sites: tuple[str, ...] = ()  # those that were built, and so are known to the loaders
    towers: dict[str, str] = {}  # the model type of each part of the config that may be of any type
    kinds: dict[str, tuple[Kind, ...]] = {}  # the JSON values that the config class lets each key hold
    unbuildable: dict[str, tuple[Kind, ...]] = {}  # those that it lets through, and that the FFN cannot be built from
    exact: tuple[str, ...] = ()  # the activation keys that are looked up in `ACT2FN` as they are spelt
    other_kinds: dict[str, str] = {}  # as `kinds`, for the other keys outside `towers`: `{"null int": "a b"}`
    default_sizes: dict[str, int] = {}  # the hidden size that each of `towers` gets if the config leaves it out
    mixture_parts: tuple[str, ...] = ()  # the roles beside the router that no switch of the config removes

    @property
    def kinds_of_other_keys(self) -> dict[str, list[str]]:
        return {key: kinds.split() for kinds, keys in self.other_kinds.items() for key in keys.split()}


@cache
def loading_for(model_type: str | None) -> Loading | None:
    return next(iter(measured_rows("loading.json", model_type, tuple[Loading, ...])), None)


def loader_named(config: Config) -> Loader | None:
    """That of the class in `architectures`, if transformers has it."""
    loading, classes = loading_for(model_type_of(config)), config.get("architectures")
    if not loading or not isinstance(classes, list) or not classes:
        return None
    return next((loader for loader in loading.loaders if classes[0] in loader.classes), None)


def site_name(site: Site) -> str:
    """How `sites` and `lacks` call it. LiLT has two sites at one path."""
    return f"{site.at}.{site.down}"


def parameter_pattern(name: str) -> str:
    return _MODULE_NUMBER.sub(NUMBER, name)


def kind_of(value: object) -> str:
    return "null" if value is None else type(value).__name__
