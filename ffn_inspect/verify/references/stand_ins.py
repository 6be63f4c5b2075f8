"""Let a repository's code be imported without the GPU kernels and the release of transformers that it was written for.

Only its FFNs are run, and those seldom need either. A stand-in fails rather than take part in a computation.
"""

import builtins
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import dynamic_module_utils
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from ffn_inspect.compute.model_code.process import replaced
from ffn_inspect.errors import InspectError

Result = TypeVar("Result")


class StandIn:
    """It can be an annotation, a decorator, a base class or a part of a module, but never touch a tensor."""

    __iter__ = None
    _missing = "a base class"

    def __init__(self, *_: object, **__: object) -> None: ...

    @staticmethod
    def of(name: str) -> "StandIn":
        stand_in = StandIn()
        stand_in._missing = name
        return stand_in

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):
            raise AttributeError(name)
        return StandIn.of(f"{self._missing}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> object:
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
            self._refuse()
        return False if re.search(r"\.is_\w+_available$", self._missing) else self

    def _refuse(self) -> NoReturn:
        raise ImportError(f"it needs {self._missing}, which cannot be imported")

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (StandIn,)

    def __getitem__(self, _: object) -> "StandIn":
        return self

    __bool__ = _refuse
    __or__ = __ror__ = __getitem__


def with_stand_ins(load: Callable[[], Result]) -> Result:
    """An import gets a stand-in only once it has made `load` fail, so that the code's own fallbacks come first."""
    real_import, failed, excused = builtins.__import__, list[str](), set[str]()

    def lenient_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level or not str((globals or {}).get("__name__")).startswith(f"{TRANSFORMERS_DYNAMIC_MODULE_NAME}."):
            return real_import(name, globals, locals, fromlist, level)
        try:
            module = real_import(name, globals, locals, fromlist, level)
        except ImportError:
            if name in excused:
                return StandIn.of(name if fromlist else name.partition(".")[0])
            failed.append(name)
            raise
        lacking = [f"{name}.{item}" for item in fromlist or () if item != "*" and not hasattr(module, item)]
        if lacking and excused.issuperset(lacking):
            return SimpleNamespace(**{item: getattr(module, item, StandIn.of(f"{name}.{item}")) for item in fromlist})
        failed.extend([item for item in lacking if item not in excused][:1])
        return module

    with (
        replaced(builtins, "__import__", lenient_import),
        replaced(dynamic_module_utils, "check_imports", dynamic_module_utils.get_relative_imports),
    ):
        while True:
            failed.clear()
            try:
                return load()
            except InspectError as error:
                if not (failed and isinstance(error.__cause__, ImportError)):
                    raise
                excused.add(failed[-1])
