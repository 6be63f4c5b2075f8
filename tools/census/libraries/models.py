"""The models that each library has."""

import logging
import warnings
from importlib import import_module

import torch
from huggingface_hub import constants

from ffn_inspect.detect.catalog.libraries import Library
from fixtures.libraries import import_timm


def families(library: Library) -> dict[str, list[str]]:
    """timm's architectures by their module, the smallest first as far as names tell. A diffusers class stands alone."""
    if library == "timm":
        timm = import_timm()
        return {module: sorted(timm.list_models(module=module), key=_size) for module in timm.list_modules()}
    diffusers = import_module("diffusers")
    names = [name for name in dir(diffusers) if not name.endswith(("Pipeline", "Scheduler", "Blocks", "ModelMixin"))]
    classes = {name: found for name in names if isinstance(found := getattr(diffusers, name), type)}
    # Those named `Multi…` only hold a list of other models.
    return {
        name: [name] for name, kind in classes.items() if issubclass(kind, diffusers.ModelMixin) and "Multi" not in name
    }


def _size(name: str) -> int:
    words = ("atto", "nano", "tiny", "small", "base")
    return next((rank for rank, word in enumerate(words) if word in name), len(words))


def quiet() -> None:
    constants.HF_HUB_OFFLINE = True
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.disable()
    warnings.simplefilter("ignore")
