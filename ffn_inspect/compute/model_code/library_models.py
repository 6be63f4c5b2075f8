"""Build a model of diffusers or timm on the meta device. Only classes of the installed library can be named."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ffn_inspect.detect.catalog.libraries import Library
from ffn_inspect.errors import InspectError

# With these, timm would read a file or go to the network.
_LOADING = ("pretrained", "checkpoint_path", "cache_dir", "device")


def hollow_model(library: Library, name: str, arguments: dict[str, Any]) -> nn.Module:
    package = import_module(library)
    build = _of_diffusers if library == "diffusers" else _of_timm
    with torch.device("meta"), _WithoutInitialising():
        model: nn.Module | None = build(package, name, arguments)
    if model is None:
        raise InspectError(f"{library} {package.__version__} has no model {name}")
    return model.eval()


def _of_diffusers(diffusers: Any, name: str, arguments: dict[str, Any]) -> Any:
    model_class = getattr(diffusers, name, None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        return None
    unquantized = {key: value for key, value in arguments.items() if key != "quantization_config"}
    return model_class.from_config(unquantized)  # type: ignore[attr-defined]


def _of_timm(timm: Any, name: str, arguments: dict[str, Any]) -> Any:
    """Not through `create_model`, to which a name can also be an address."""
    if not timm.is_model(name):
        return None
    harmless = {key: value for key, value in arguments.items() if not key.startswith(_LOADING)}
    return timm.models.model_entrypoint(name)(pretrained=False, **harmless)


class _WithoutInitialising(TorchFunctionMode):
    """Drawing values for tensors that hold none takes most of the time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        target = args[0] if args else kwargs.get("tensor")
        is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if is_in_place and isinstance(target, Tensor) and target.is_meta:
            return target
        return func(*args, **kwargs)
