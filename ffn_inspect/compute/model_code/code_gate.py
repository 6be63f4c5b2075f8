"""Decide whether a repository's code runs, at the functions through which transformers imports it.

A config can name code at any depth and under many keys, so the config is not where this is decided.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

from transformers import GenerationMixin, dynamic_module_utils
from transformers.integrations import hub_kernels
from transformers.models.auto import auto_factory, configuration_auto, tokenization_auto
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.errors import InspectError

READ_THEN_TRUST = "the repository has code of its own: read it, then add --trust-remote-code"


@contextmanager
def code_gate(is_trusted: bool) -> Iterator[None]:
    """Kernels and generation code are never loaded: they come from other repositories, or no FFN needs them."""

    def answer(
        asked: bool | None, name: object, has_local_code: bool, has_remote_code: bool, *_: Any, **__: Any
    ) -> bool:
        """In place of the question that transformers would put on the terminal."""
        is_needed = has_remote_code and not has_local_code
        if is_needed and not is_trusted:
            _refuse_own_code()
        return is_trusted and (is_needed or bool(asked))

    with ExitStack() as gates:
        for module in (auto_factory, configuration_auto, tokenization_auto):
            gates.enter_context(replaced(module, "resolve_trust_remote_code", answer))
        if is_trusted:
            models = auto_factory._LazyAutoMapping
            gates.enter_context(replaced(models, "register", _for_own_configs_only(models.register)))
        else:
            for registry in (auto_factory._LazyAutoMapping, configuration_auto._LazyConfigMapping):
                gates.enter_context(replaced(registry, "__getitem__", _without_own_code(registry.__getitem__)))
            for name in ("get_cached_module_file", "get_class_in_module"):
                gates.enter_context(replaced(dynamic_module_utils, name, _refuse_own_code))
        gates.enter_context(replaced(GenerationMixin, "load_custom_generate", _refuse_optional_code))
        kernel_loaders = [(hub_kernels, "get_kernel"), (hub_kernels, "get_kernel_hub")]
        for owner, name in (*kernel_loaders, (sys.modules.get("kernels"), "get_kernel")):
            if hasattr(owner, name):  # two of them come with the optional `kernels` package
                gates.enter_context(replaced(owner, name, _refuse_optional_code))
        yield


def _for_own_configs_only(register: Callable[..., None]) -> Callable[..., None]:
    """A class that is registered for one of transformers' configs would run for every later model that has it."""

    def register_if_own(registry: object, key: type, value: Any, exist_ok: bool = False) -> None:
        if not key.__module__.startswith("transformers."):
            # transformers may since have gained a class of this name, which would else run in the place of this one.
            register(registry, key, value, exist_ok=True)

    return register_if_own


def _without_own_code(look_up: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Code that was trusted earlier in this process may have registered its classes."""

    def look_up_installed(registry: Any, key: Any) -> Any:
        found = look_up(registry, key)
        if getattr(found, "__module__", "").startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}."):
            _refuse_own_code()
        return found

    return look_up_installed


def _refuse_own_code(*_: Any, **__: Any) -> NoReturn:
    raise InspectError("a part of this model needs the repository's own code, which was not run", READ_THEN_TRUST)


def _refuse_optional_code(*_: Any, **__: Any) -> NoReturn:
    """This is the error on which transformers falls back to its own Python."""
    raise FileNotFoundError("kernels and generation code from the Hub are never loaded")
